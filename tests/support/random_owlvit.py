"""A tiny OWL-ViT with random weights, which has the default detector's grid of 24 x 24 cells."""

import safetensors.numpy

from plateful.bundles.detector import QUERY_WIDTH
from plateful.inference.weights import OWLVIT

from .random_transformer import RandomWeights  # Benchmarks import this as `tests.support`.


def create_random_owlvit_weights(seed=0):
    """Return the weights of a detector for 192-pixel images, with 32-wide tokens."""
    weights, tower = RandomWeights(seed=seed), "owlvit.vision_model"
    weights.add_patch_embedding(f"{tower}.embeddings", side=24, patch_size=8, has_class_token=True)
    weights.add_encoder(f"{tower}.encoder", layer_count=1)
    for name in f"{tower}.pre_layernorm", f"{tower}.post_layernorm", "layer_norm":
        weights.add_layer_norm(name)
    for name, width in {
        "box_head.dense0": weights.width,
        "box_head.dense1": weights.width,
        "box_head.dense2": 4,
        "class_head.dense0": QUERY_WIDTH,
        "class_head.logit_shift": 1,
        "class_head.logit_scale": 1,
    }.items():
        weights.add_linear(name, width)
    # No cell matches a query, so there are no candidates, and a close-up is one item.
    weights["class_head.logit_shift.bias"][:] = -20
    weights["class_head.logit_scale.bias"][:] = 2
    return dict(weights)


def write_random_owlvit_weights(directory, seed=0):
    """Write the weights into `directory`, as `--weights` takes them, and return the directory."""
    directory.mkdir(exist_ok=True)
    safetensors.numpy.save_file(create_random_owlvit_weights(seed), directory / OWLVIT.name)
    return directory
