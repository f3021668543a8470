"""Interpretability: occlusion heat maps, first-layer filters and activation maximization."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from matplotlib import colormaps
from onnx import numpy_helper
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch.nn import functional

from plateful.bundles.bundle import Bundle
from plateful.domain import names
from plateful.domain.arrays import FloatArray, PixelArray
from plateful.errors import BadRequest
from plateful.imaging.preprocess import Preprocessing
from plateful.inference.extractor import Extractor
from plateful.learning.classifier import Classifier
from plateful_trainer.evaluation.metrics import EmbeddedImages
from plateful_trainer.evaluation.torch_graph import TorchGraph
from plateful_trainer.models.predictions import predict_classes
from plateful_trainer.reporting.failures import capture_error
from plateful_trainer.reporting.progress import map_in_parallel, track_progress

_HEAT_MAP_GRID_SIZE = 7
_HEAT_MAP_COUNT, _TOP_ACTIVATION_COUNT, _MAX_FILTER_COUNT = 4, 8, 64
_FILTERS_PER_ROW = 16
_GRADIENT_ASCENT_STEPS = 60


@dataclass(frozen=True)
class InterpretabilityOptions:
    """The images, class and feature to explain. Each one that is unset is chosen automatically."""

    image_paths: Sequence[Path] = ()
    label: str | None = None
    feature_index: int | None = None

    def validate(self, bundle: Bundle, classes: list[str]) -> None:
        """Raise `BadRequest` if an option is invalid, before the evaluation takes minutes."""
        self.find_class_index(classes)
        if (self.feature_index or 0) >= len(bundle.mask):
            raise BadRequest(
                f"expected --feature from 0 to {len(bundle.mask) - 1}, got {self.feature_index}"
            )
        for path in self.image_paths:
            result = capture_error(bundle.preprocess_source, path.read_bytes())
            if isinstance(result, str):
                raise BadRequest(f"{path}: {result}")

    def find_class_index(self, classes: list[str]) -> int | None:
        """Return the index of `label` in `classes`, or None if `label` is unset."""
        if self.label is None:
            return None
        if (key := names.compute_name_key(self.label)) not in (
            keys := list(map(names.compute_name_key, classes))
        ):
            raise BadRequest(f"the dataset has no class {self.label!r}")
        return keys.index(key)


def explain_model(
    extractor: Extractor,
    model: Classifier,
    test: EmbeddedImages,
    classes: list[str],
    options: InterpretabilityOptions,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the results for the JSON report, and the images for the HTML report."""
    bundle, target_class = extractor.bundle, options.find_class_index(classes)
    paths, labels = test.images.paths, test.images.labels
    heat_maps, overlays = [], []
    for path in options.image_paths or _select_examples(model, test, target_class):
        pixels = _get_display_preprocessing(bundle)(path.read_bytes())
        class_index, heat_map = compute_heat_map(extractor, model, pixels, target_class)
        heat_maps.append(
            {
                "photo": path,
                "label": classes[class_index],
                "true_label": classes[labels[paths.index(path)]] if path in paths else None,
                "heat": heat_map.round(4),
            }
        )
        overlays.append(np.hstack([pixels, _overlay_heat_map(pixels, heat_map)]))
    if (feature_index := options.feature_index) is None:
        feature_index = _find_discriminative_feature(bundle, test)
    top_activations = [
        {"photo": paths[index], "label": classes[labels[index]]}
        for index in np.argsort(-test.features[:, feature_index], kind="stable")[
            :_TOP_ACTIVATION_COUNT
        ]
    ]
    graphs = [onnx.load_from_string(encoder.model.read()).graph for encoder in bundle.encoders]
    graph, size, encoder_feature_index = next(
        (graph, encoder.preprocessing.size, feature_index - columns.start)
        for graph, encoder, columns in zip(
            graphs, bundle.encoders, bundle.feature_columns, strict=True
        )
        if feature_index < columns.stop
    )
    synthetic = capture_error(
        lambda: maximize_activation(TorchGraph(graph), size, encoder_feature_index)
    )
    filters = [grid for graph in graphs for grid in render_first_filters(graph)]
    results = {"heat_maps": heat_maps, "feature": feature_index, "most_exciting": top_activations}
    images = {"overlays": overlays, "filters": filters, "synthetic": synthetic}
    return results, images


def _get_display_preprocessing(bundle: Bundle) -> Preprocessing:
    """Return the preprocessing with the widest crop, which contains every encoder's input."""
    return max(
        (encoder.preprocessing for encoder in bundle.encoders), key=attrgetter("crop", "size")
    )


def _select_examples(
    model: Classifier, test: EmbeddedImages, target_class: int | None
) -> list[Path]:
    """Return test images of `target_class`, or of several classes; up to half are misclassified."""
    images = test.images
    order = np.lexsort((np.random.default_rng(0).random(len(images)), images.rank_within_class()))
    if target_class in images.labels:
        order = order[images.labels[order] == target_class]
    predicted = predict_classes(model, test.embeddings[order]).labels
    misclassified = order[predicted != images.labels[order]][: _HEAT_MAP_COUNT // 2]
    others = order[~np.isin(order, misclassified)][: _HEAT_MAP_COUNT - len(misclassified)]
    return images[np.append(others, misclassified)].paths


def compute_heat_map(
    extractor: Extractor, model: Classifier, pixels: PixelArray, class_index: int | None = None
) -> tuple[int, FloatArray]:
    """Return the class, by default the top-1, and the drop in its score as each region is blurred.

    This is occlusion sensitivity (Zeiler and Fergus, ECCV 2014). It needs no gradients, so it
    measures the engine and the learner that serve. `pixels` is the widest crop of any encoder.
    """
    bundle = extractor.bundle
    display_crop = _get_display_preprocessing(bundle).crop
    preprocessings = [
        Preprocessing(encoder.preprocessing.size, encoder.preprocessing.crop / display_crop)
        for encoder in bundle.encoders
    ]
    blurred, spans = gaussian_filter(pixels, (len(pixels) / 8,) * 2 + (0,)), []
    for cell in range(_HEAT_MAP_GRID_SIZE):
        start, stop = (
            round((cell + offset) * len(pixels) / _HEAT_MAP_GRID_SIZE) for offset in (-0.5, 1.5)
        )
        spans.append(slice(max(start, 0), stop))

    def score_occluded(region: tuple[slice, slice]) -> FloatArray:
        occluded = pixels.copy()
        occluded[region] = blurred[region]
        batches = [p.preprocess_image(Image.fromarray(occluded))[None] for p in preprocessings]
        return model.compute_scores(bundle.compute_embeddings(extractor.compute_features(batches)))

    regions = [(slice(0), slice(0)), *((rows, columns) for rows in spans for columns in spans)]
    scores = np.concatenate(list(map_in_parallel(score_occluded, regions, "Heat map")))
    baseline, occluded_scores = scores[0], scores[1:]
    class_index = int(baseline.argmax()) if class_index is None else class_index
    drops = (baseline - occluded_scores)[:, class_index]
    return class_index, drops.reshape(_HEAT_MAP_GRID_SIZE, _HEAT_MAP_GRID_SIZE)


def _overlay_heat_map(pixels: PixelArray, heat_map: FloatArray) -> PixelArray:
    normalized = Image.fromarray((heat_map / max(float(heat_map.max()), 1e-6)).astype(np.float32))
    upscaled = np.asarray(normalized.resize(pixels.shape[:2], Image.Resampling.BICUBIC)).clip(0, 1)
    colors, gray = colormaps["inferno"](upscaled)[..., :3], pixels.mean(axis=2, keepdims=True)
    blended: PixelArray = (0.6 * 255 * colors + 0.4 * gray).astype(np.uint8)
    return blended


def render_first_filters(graph: onnx.GraphProto) -> list[PixelArray]:
    """Return an image grid of the largest filters of each convolution with RGB input."""
    initializers, grids = {tensor.name: tensor for tensor in graph.initializer}, []
    for node in graph.node:
        kernel = initializers.get(node.input[1]) if node.op_type == "Conv" else None
        if kernel and len(kernel.dims) == 4 and kernel.dims[1] == 3:
            filters = numpy_helper.to_array(kernel).astype(np.float32).transpose(0, 2, 3, 1)
            magnitudes = np.abs(filters).max(axis=(1, 2, 3), keepdims=True)
            largest = np.sort(np.argsort(-magnitudes.ravel())[:_MAX_FILTER_COUNT])
            tiles = (127.5 + 127.5 * filters / np.maximum(magnitudes, 1e-12))[largest]
            padding = ((0, -len(tiles) % _FILTERS_PER_ROW), (0, 1), (0, 1), (0, 0))
            tiles = np.pad(tiles, padding, constant_values=255).astype(np.uint8)
            rows = np.split(tiles, len(tiles) // _FILTERS_PER_ROW)
            grids.append(np.vstack([np.hstack(list(row)) for row in rows]))
    return grids


def _find_discriminative_feature(bundle: Bundle, test: EmbeddedImages) -> int:
    """Return the last block's kept feature with the highest between-class variance ratio."""
    last_block_width = bundle.encoders[-1].settings.blocks[-1]
    in_last_block = np.arange(len(bundle.mask)) >= len(bundle.mask) - last_block_width
    is_candidate = bundle.mask & in_last_block
    candidates = np.flatnonzero(is_candidate if is_candidate.any() else bundle.mask)
    features, labels = test.features[:, candidates], test.images.labels
    class_means = np.stack([features[labels == label].mean(axis=0) for label in np.unique(labels)])
    return int(candidates[np.argmax(class_means.var(axis=0) / (features.var(axis=0) + 1e-9))])


def maximize_activation(graph: TorchGraph, size: int, feature_index: int) -> PixelArray:
    """Return an image that maximizes one feature, by gradient ascent (Erhan et al., 2009).

    An image pyramid and random jitter regularize it against high-frequency noise.
    """
    generator = torch.Generator().manual_seed(0)
    sides = [max(size >> level, 2) for level in range(1, 6)]
    pyramid = [(0.2 * torch.randn(1, 3, n, n, generator=generator)).requires_grad_() for n in sides]
    optimizer = torch.optim.Adam(pyramid, 0.05)

    def render_image() -> torch.Tensor:
        levels = [functional.interpolate(level, size, mode="bicubic") for level in pyramid]
        x = torch.stack(levels).sum(0)
        # Adding the channel mean correlates the channels, as in natural images.
        return 255 * torch.sigmoid((x + x.mean(1, keepdim=True)) / 2).permute(0, 2, 3, 1)

    steps = range(_GRADIENT_ASCENT_STEPS)
    for _ in track_progress(steps, len(steps), "Maximizing activation"):
        jitter = torch.randint(-size // 32, size // 32 + 1, (2,), generator=generator).tolist()
        optimizer.zero_grad()
        (-graph(render_image().roll(jitter, (1, 2)))[0, feature_index]).backward()
        optimizer.step()
    return render_image()[0].detach().to(torch.uint8).numpy()
