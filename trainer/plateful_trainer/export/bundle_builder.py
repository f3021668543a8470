"""Building of a bundle from a network, verified against PyTorch on the daemon's CPU engine."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from plateful.bundles.bundle import Bundle, BundleManifest, Provenance, write_bundle
from plateful.bundles.networks import Blob, EncoderSettings, ImageEncoder, create_reference_pixels
from plateful.domain.arrays import PixelArray
from plateful.domain.models import ModelName
from plateful.engines.cpu import CpuEngine
from plateful.errors import EngineFailed
from plateful.imaging.preprocess import encode_stored_image
from plateful.inference import densenet_int8
from plateful.inference.default_bundle import add_siglip_encoder, compute_feature_mask
from plateful.inference.encoder_runner import load_verified_engine
from plateful.inference.extractor import open_extractor
from plateful.learning.settings import LearnerSettings, Variant
from plateful_trainer.datasets.fingerprints import TrainingHistory
from plateful_trainer.datasets.records import Dataset, ImageSet
from plateful_trainer.export.bundle_weights import create_batch_norm_assets
from plateful_trainer.export.calibration import calibrate_learner, estimate_synthetic_spread
from plateful_trainer.export.feature_mask import select_mask
from plateful_trainer.export.onnx_graph import export_graph, get_graph_options, get_weights
from plateful_trainer.export.quantization import recalibrate_batch_norm, validate_int8_graph
from plateful_trainer.models.backbones import BackboneInfo, DenseNet, Inception, Network
from plateful_trainer.models.features import extract_features
from plateful_trainer.reporting.progress import log_message

_MIN_EXPORT_SIMILARITY = 0.9999
"""The minimum cosine similarity between the exported graph's embeddings and PyTorch's."""
_MAX_TRAIN_IMAGES, _MAX_VALIDATION_IMAGES, _MAX_QUANTIZATION_IMAGES = 8000, 3000, 128
"""Caps that bound the export time on a large dataset."""


@dataclass(frozen=True)
class BundleOptions:
    """The user's choices for a bundle."""

    output_path: Path
    learner: Variant = "metric"
    use_mask: bool = True
    samples_per_class: int = 0
    """The number of initial samples per class, which a new device learns at its first start."""
    model: ModelName = "fast"
    """For "accurate", the bundle has SigLIP 2's image encoder too."""
    weights_path: Path | None = None
    """A directory that may have that encoder's weights."""

    @property
    def settings(self) -> dict[str, object]:
        """The options that a bundle's provenance records: all but local paths."""
        return {name: value for name, value in vars(self).items() if not name.endswith("_path")}


def build_bundle(
    network: Network,
    info: BackboneInfo,
    dataset: Dataset | None,
    options: BundleOptions,
    work_directory: Path,
    provenance: Provenance | None = None,
    history: TrainingHistory | None = None,
) -> None:
    """Write the bundle of `network`. The mask and learner settings are fitted to any `dataset`."""
    network = network.cpu().eval()
    pixels, graph = create_reference_pixels(network.preprocessing), export_graph(network)
    with torch.no_grad():
        features = network(torch.from_numpy(pixels)).numpy()
    manifest = BundleManifest(info.name, info.license, provenance=provenance)
    settings = EncoderSettings(network.compute_block_widths(), network.power, network.preprocessing)
    mask = np.ones(features.shape[1], bool)
    if isinstance(network, DenseNet) and options.use_mask:
        mask = compute_feature_mask(get_weights(network))[-len(mask) :]
    encoder = ImageEncoder(info.name, settings, Blob.from_bytes(graph), mask, pixels, features)
    uncalibrated = write_bundle(work_directory / "uncalibrated.plateful", manifest, [encoder])
    _verify_graph(encoder)

    extractor, initial_samples = open_extractor(uncalibrated, work_directory, "cpu"), []
    spread = info.spread or estimate_synthetic_spread(extractor)
    learner = LearnerSettings(options.learner, spread=spread)
    if dataset:
        train = dataset.train.sample_balanced(_MAX_TRAIN_IMAGES)
        validation = dataset.validation.sample_balanced(_MAX_VALIDATION_IMAGES)
        train_features = extract_features(extractor, train.paths)[0]
        validation_features = extract_features(extractor, validation.paths)[0]
        if options.use_mask:
            mask = select_mask(
                uncalibrated,
                train_features,
                train.labels,
                validation_features,
                validation.labels,
                options.output_path.with_suffix(".mask.png"),
            )
        embed = uncalibrated.with_mask(mask).compute_embeddings
        learner = calibrate_learner(
            learner,
            embed(train_features),
            train.labels,
            embed(validation_features),
            validation.labels,
            info.is_finetuned,
        )
        # Validation images underestimate the spread of new scenes and of classes learned later.
        learner = replace(learner, spread=max(learner.spread, info.spread or 0))
        initial_samples = _select_initial_samples(dataset, options.samples_per_class)
    elif info.spread is None:
        log_message(
            'The "unknown" threshold is estimated from synthetic images; '
            "--photos calibrates it on real ones."
        )
    encoder = replace(encoder, settings=replace(settings, spread=learner.spread), mask=mask)
    if isinstance(network, DenseNet):
        weights = get_weights(network)
        validation_pixels = _load_pixels(network, dataset.validation) if dataset else None
        if dataset and info.is_finetuned:
            weights = recalibrate_batch_norm(network, weights, _load_pixels(network, dataset.train))
        int8_graph = densenet_int8.write_graph(weights, **get_graph_options(network))
        candidate = encoder.with_int8_model(Blob.from_bytes(int8_graph))
        if validate_int8_graph(candidate, extractor.runners[0], validation_pixels, work_directory):
            encoder = candidate
    extractor.engine.close()
    manifest, encoders = replace(manifest, learner=learner), [encoder]
    assets = history.create_assets() if history else {}
    if isinstance(network, DenseNet | Inception):
        assets |= create_batch_norm_assets(network, encoder)
    if options.model == "accurate":
        manifest, encoders = add_siglip_encoder(manifest, encoder, options.weights_path)
        if dataset and info.is_finetuned:
            uncalibrated = write_bundle(uncalibrated.path, manifest, encoders)
            manifest = replace(manifest, learner=_calibrate_sharpness(uncalibrated, dataset))
    write_bundle(
        options.output_path,
        manifest,
        encoders,
        initial_samples,
        assets=assets,
        training_image_digests=history.digests if history else (),
    )


def _calibrate_sharpness(bundle: Bundle, dataset: Dataset) -> LearnerSettings:
    """Return the learner settings of `bundle`, with the sharpness of its fused embeddings."""
    train = dataset.train.sample_balanced(_MAX_TRAIN_IMAGES)
    validation = dataset.validation.sample_balanced(_MAX_VALIDATION_IMAGES)
    extractor, prior = open_extractor(bundle, bundle.path.parent, "cpu"), bundle.manifest.learner
    with closing(extractor.engine):
        train_embeddings, validation_embeddings = (
            bundle.compute_embeddings(extract_features(extractor, images.paths)[0])
            for images in (train, validation)
        )
    calibrated = calibrate_learner(
        prior, train_embeddings, train.labels, validation_embeddings, validation.labels, True
    )
    return replace(prior, sharpness=calibrated.sharpness)


def _select_initial_samples(dataset: Dataset, samples_per_class: int) -> list[tuple[str, bytes]]:
    images = dataset.train + dataset.validation
    images = images[np.flatnonzero(images.rank_within_class() < samples_per_class)]
    return [
        (dataset.classes[label], encode_stored_image(path.read_bytes()))
        for path, label in zip(images.paths, images.labels, strict=True)
    ]


def _load_pixels(network: Network, images: ImageSet) -> PixelArray:
    paths = images.sample_balanced(_MAX_QUANTIZATION_IMAGES).paths
    return np.stack([network.preprocessing(path.read_bytes()) for path in paths])


def _verify_graph(encoder: ImageEncoder) -> None:
    try:
        load_verified_engine(
            lambda: CpuEngine(encoder.graph, force_float32=True), encoder, _MIN_EXPORT_SIMILARITY
        ).close()
    except EngineFailed as error:
        raise EngineFailed(f"the exported graph differs from PyTorch's network: {error}") from None
    log_message(
        f"The exported graph matches PyTorch: cosine similarity >= {_MIN_EXPORT_SIMILARITY}"
    )
