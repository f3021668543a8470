"""Random transformer weights, with Hugging Face's parameter names."""

import numpy as np


class RandomWeights(dict):
    """Seeded float32 tensors by name, for a transformer whose tokens have `width` features."""

    def __init__(self, width=32, seed=0):
        super().__init__()
        self.width, self._rng = width, np.random.default_rng(seed)

    def add_tensor(self, name, *shape, std=0.1, mean=0):
        self[name] = self._rng.normal(mean, std, shape).astype(np.float32)

    def add_linear(self, name, output_width=None, input_width=None):
        output_width, input_width = output_width or self.width, input_width or self.width
        self.add_tensor(f"{name}.weight", output_width, input_width, std=input_width**-0.5)
        self.add_tensor(f"{name}.bias", output_width)

    def add_layer_norm(self, name):
        self.add_tensor(f"{name}.weight", self.width, mean=1)
        self.add_tensor(f"{name}.bias", self.width)

    def add_mlp(self, name):
        self.add_linear(f"{name}.fc1", output_width=2 * self.width)
        self.add_linear(f"{name}.fc2", input_width=2 * self.width)

    def add_encoder(self, prefix, layer_count=2):
        for name in (f"{prefix}.layers.{index}" for index in range(layer_count)):
            self.add_layer_norm(f"{name}.layer_norm1")
            self.add_layer_norm(f"{name}.layer_norm2")
            self.add_mlp(f"{name}.mlp")
            for projection in "q", "k", "v", "out":
                self.add_linear(f"{name}.self_attn.{projection}_proj")

    def add_patch_embedding(self, prefix, side, patch_size, has_class_token=False):
        """Add CLIP's embeddings if `has_class_token`, and otherwise SigLIP's, which have a bias."""
        shape = self.width, 3, patch_size, patch_size
        self.add_tensor(f"{prefix}.patch_embedding.weight", *shape, std=1 / patch_size)
        token_count = side * side + has_class_token
        self.add_tensor(f"{prefix}.position_embedding.weight", token_count, self.width)
        name = "class_embedding" if has_class_token else "patch_embedding.bias"
        self.add_tensor(f"{prefix}.{name}", self.width)


def create_random_siglip_weights(width=32, seed=0):
    """Return the weights of a small SigLIP image encoder for 224-pixel images."""
    weights = RandomWeights(width, seed)
    weights.add_patch_embedding("vision_model.embeddings", side=7, patch_size=32)
    weights.add_encoder("vision_model.encoder")
    weights.add_layer_norm("vision_model.post_layernorm")
    head = "vision_model.head"
    weights.add_tensor(f"{head}.probe", 1, 1, width, std=1)
    weights.add_tensor(f"{head}.attention.in_proj_weight", 3 * width, width, std=width**-0.5)
    weights.add_tensor(f"{head}.attention.in_proj_bias", 3 * width)
    weights.add_linear(f"{head}.attention.out_proj")
    weights.add_layer_norm(f"{head}.layernorm")
    weights.add_mlp(f"{head}.mlp")
    return dict(weights)
