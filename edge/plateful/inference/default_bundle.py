"""The default bundles, which need no training.

The fast model is a DenseNet with ImageNet weights. The accurate model concatenates its embedding
with that of SigLIP 2's image encoder.
"""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from plateful.bundles.bundle import Bundle, BundleManifest, write_bundle
from plateful.bundles.networks import Blob, EncoderSettings, ImageEncoder, create_reference_pixels
from plateful.domain.arrays import BoolArray, FloatArray
from plateful.domain.models import ModelName
from plateful.engines.cpu import CpuEngine
from plateful.engines.protocol import Graph
from plateful.errors import BadBundle, BadRequest
from plateful.imaging.preprocess import Preprocessing
from plateful.inference import densenet, densenet_int8, siglip
from plateful.inference.graph_writer import Weights
from plateful.inference.tensor_files import TensorFile
from plateful.inference.transformer_int8 import write_int8_model
from plateful.inference.weights import DENSENET, SIGLIP_IMAGE, compute_weights_sha256, fetch_weights
from plateful.learning.settings import LearnerSettings
from plateful.system import memory

log = logging.getLogger(__name__)

POOLING_SIGMA = 0.25
"""The Gaussian pooling's standard deviation, as a fraction of the image side.

Food is usually near the image's center; weighting it gains 4 points on the grocery set.
"""

# The accurate model's settings, chosen on training images of groceries and dishes.
_SIGLIP_GAINS = 0.8, 1.0
_SIGLIP_SPREAD = 0.11
_DENSENET_WEIGHT = 0.6
"""The norm of the default DenseNet's embedding, relative to that of SigLIP's."""
_ACCURATE_SPREAD = 0.09

_TEXT_EMBEDDING_SIZE = 768
"""That of SigLIP2-B. An encoder of another width does not share a space with its text encoder."""
_DENSENET_LICENCE = (
    "torchvision's weights (BSD-3-Clause), trained on ImageNet, whose own terms may apply"
)
_SIGLIP_LICENCE = "Apache-2.0"
_MIN_BATCH_NORM_SCALE = 0.01
"""A channel with a smaller BN scale is almost constant. A heuristic."""
_NON_DENSE_LAYER_COUNT = 5
"""The layers in a DenseNet's depth outside its blocks: stem, 3 transitions and classifier."""
_NORMALIZATION_POWER = 0.5
"""Signed square-root normalization (Perronnin, Sánchez and Mensink, ECCV 2010)."""


def create_default_bundle(
    path: Path, weights_path: Path | None = None, model: ModelName | None = None
) -> Bundle:
    """Write the bundle of `model` to `path` and return it.

    `weights_path` is a directory of weights, or a timm DenseNet's safetensors file. The default
    `model` is the accurate one, unless `weights_path` lacks its weights.
    """
    if not model and weights_path and not (weights_path / SIGLIP_IMAGE.name).exists():
        log.warning("using the fast model: %s has no %s", weights_path, SIGLIP_IMAGE.name)
        model = "fast"
    encoder = _create_densenet_encoder(weights_path)
    licence = "as for the weights that it was made from" if weights_path else _DENSENET_LICENCE
    manifest = BundleManifest(encoder.name, licence)
    if model == "fast":
        return write_bundle(path, manifest, [encoder])
    return write_bundle(path, *add_siglip_encoder(manifest, encoder, weights_path))


def create_accurate_bundle(path: Path, source: Bundle, weights_path: Path | None = None) -> Bundle:
    """Write and return `source`, which has one encoder, with SigLIP 2 added. It is unsigned."""
    if len(source.encoders) > 1 or source.manifest.learner.members:
        raise BadRequest(f"expected a bundle with one image encoder, got {source.manifest.model}")
    return write_bundle(
        path,
        *add_siglip_encoder(source.manifest, source.encoders[0], weights_path),
        list(source.read_initial_samples()),
        other_networks=source.other_networks,
        assets=source.assets,
        training_image_digests=source.read_training_image_digests(),
    )


def add_siglip_encoder(
    manifest: BundleManifest, encoder: ImageEncoder, weights_path: Path | None = None
) -> tuple[BundleManifest, list[ImageEncoder]]:
    """Return the accurate model's manifest and encoders, given those of its first network."""
    siglip_encoder = _create_siglip_encoder(weights_path)
    # Any first network adds the same within-class variance as the default DenseNet does.
    weight = _DENSENET_WEIGHT * (LearnerSettings.spread / manifest.learner.spread) ** 0.5
    spread = _ACCURATE_SPREAD * (1 + _DENSENET_WEIGHT**2) / (1 + weight**2)
    start, width = encoder.embedding_size, siglip_encoder.settings.blocks[0]
    learner = replace(
        manifest.learner,
        spread=round(spread, 6),
        text_aligned_columns=(start, start + width) if width == _TEXT_EMBEDDING_SIZE else None,
    )
    manifest = replace(
        manifest,
        model=f"{manifest.model} + {siglip_encoder.name}",
        licence=f"{manifest.licence}; {siglip_encoder.name}: {_SIGLIP_LICENCE}",
        learner=learner,
    )
    return manifest, [
        replace(e, settings=replace(e.settings, weight=round(w / max(1, weight), 6)))
        for e, w in ((encoder, weight), (siglip_encoder, 1))
    ]


def _create_densenet_encoder(weights_path: Path | None) -> ImageEncoder:
    source = weights_path or fetch_weights(DENSENET)
    source = source / DENSENET.name if source.is_dir() else source
    try:
        weights = TensorFile(source)
        float32_graph = densenet.write_graph(
            weights, precision="float32", pooling_sigma=POOLING_SIGMA
        )
    except (BadBundle, KeyError) as error:
        raise BadBundle(f"{source} does not hold a timm DenseNet's weights: {error}") from None
    settings = EncoderSettings(densenet.get_block_widths(weights), _NORMALIZATION_POWER)
    depth = _NON_DENSE_LAYER_COUNT + sum(
        name.endswith((".conv1.weight", ".conv2.weight")) for name in weights
    )
    int8_graph = densenet_int8.write_graph(weights, pooling_sigma=POOLING_SIGMA)
    return ImageEncoder(
        f"densenet{depth}" if weights_path else DENSENET.repository,
        settings,
        Blob.from_bytes(densenet.write_graph(weights, pooling_sigma=POOLING_SIGMA)),
        compute_feature_mask(weights),
        create_reference_pixels(settings.preprocessing),
        _compute_reference_features(float32_graph, settings),
    ).with_int8_model(Blob.from_bytes(int8_graph))


def _create_siglip_encoder(weights_path: Path | None) -> ImageEncoder:
    source = fetch_weights(SIGLIP_IMAGE, weights_path)
    try:
        weights = TensorFile(source)
        write_graph = partial(siglip.write_graph, weights, pooling_sigma=POOLING_SIGMA)
        graph = write_graph()
    except KeyError as error:
        raise BadBundle(f"{source} does not hold a SigLIP image encoder: {error}") from None
    weights_sha256 = compute_weights_sha256(SIGLIP_IMAGE, source, weights_path)
    settings = EncoderSettings(
        siglip.get_block_widths(weights),
        preprocessing=Preprocessing(siglip.get_image_size(weights)),
        gain=_SIGLIP_GAINS,
        spread=_SIGLIP_SPREAD,
    )
    return ImageEncoder(
        "siglip2" if source.parent == weights_path else SIGLIP_IMAGE.repository,
        settings,
        Blob.from_bytes(graph),
        np.ones(sum(settings.blocks), bool),
        create_reference_pixels(settings.preprocessing),
        # Its weights are rounded to FP16, because an FP32 graph would double the peak memory.
        _compute_reference_features(graph, settings),
    ).with_int8_model(write_int8_model(write_graph, weights_sha256))


def _compute_reference_features(model: bytes, settings: EncoderSettings) -> FloatArray:
    """Return the features of the reference pixels, computed in FP32."""
    memory.trim_heap()
    graph = Graph(lambda: model, "", settings.preprocessing.size, sum(settings.blocks))
    engine = CpuEngine(graph, force_float32=True)
    features = engine.compute_features(create_reference_pixels(settings.preprocessing))
    engine.close()
    memory.trim_heap()
    return features


def compute_feature_mask(weights: Weights) -> BoolArray:
    """Return a mask, computed without images, that drops channels with a near-zero BN scale."""
    scales = [
        weights[f"{densenet.get_final_norm_name(block)}.weight"] for block in densenet.ALL_BLOCKS
    ]
    mask: BoolArray = np.abs(np.concatenate(scales)) > _MIN_BATCH_NORM_SCALE
    return mask
