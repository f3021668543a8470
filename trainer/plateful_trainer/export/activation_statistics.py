"""Writes the activation statistics from which a device quantizes the default transformers.

`python -m plateful_trainer.export.activation_statistics DATA_DIRECTORY` reads training images of
the benchmarks' datasets. Run it after pinning other weights.
"""

import random
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from PIL import Image

from plateful.domain.arrays import FloatArray, PixelArray
from plateful.engines.cpu import CpuEngine
from plateful.engines.protocol import Graph
from plateful.formats.image_directories import find_images
from plateful.imaging.decode import decode_image
from plateful.inference import owlvit, siglip
from plateful.inference.tensor_files import TensorFile
from plateful.inference.transformer import Linear, TransformerWriter
from plateful.inference.transformer_int8 import get_input_name, get_statistics_path
from plateful.inference.weights import OWLVIT, SIGLIP_IMAGE, fetch_weights

_TRAY_DATASETS = "kiosk", "plates", "trays", "cafeteria", "coolers"
_IMAGES_PER_TRAY_DATASET = 4
_NETWORKS: Any = (SIGLIP_IMAGE, siglip.write_graph, 224, 24), (OWLVIT, owlvit.write_graph, 768, 4)
"""The weights, the graph writer, the image size and the image count of each close-up dataset."""


class _RecordingWriter(TransformerWriter):
    """A writer that adds the mean and mean square of each encoder layer's inputs as outputs."""

    def __init__(self, *arguments: Any, shapes: dict[str, tuple[int, ...]], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._shapes = shapes

    def add_affine(self, x: str, layer: Linear) -> str:
        name = get_input_name(layer)
        if ".encoder." in name and name not in self._shapes:
            y = self.add_cast(x, np.float32)
            powers = y, self.add_node("Mul", y, y)
            rows = [self.add_node("ReduceMean", power, axes=[1]) for power in powers]
            self._shapes[name] = shape = len(rows), layer.matrix.shape[1]
            self.add_output(name, self.add_node("Concat", *rows, axis=1), *shape)
        return super().add_affine(x, layer)


def compute_statistics(
    write_graph: Callable[..., bytes], pixels: PixelArray
) -> dict[str, FloatArray]:
    """Return the `ActivationStatistics` of the network of `write_graph`, on a batch of images."""
    shapes: dict[str, tuple[int, ...]] = {}
    model = write_graph(create_writer=partial(_RecordingWriter, shapes=shapes))
    graph = Graph(lambda: model, "", pixels.shape[1], shapes)
    with closing(CpuEngine(graph, force_float32=True)) as engine:
        outputs = engine.compute_outputs(pixels)
    statistics = {}
    for name, batch in outputs.items():
        mean, mean_square = batch.mean(axis=0)
        deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
        statistics[name] = np.stack([mean, deviation])
    return statistics


def _select_images(data_directory: Path, close_up_count: int) -> list[Path]:
    def sample_paths(paths: Iterable[Path], count: int) -> list[Path]:
        return random.Random(0).sample(sorted(paths), count)

    food10_names = (data_directory / "food10/meta/train.txt").read_text().split()
    paths = sample_paths(data_directory.glob("grocery/train/*/*"), close_up_count)
    paths += sample_paths(
        (data_directory / f"food10/images/{name}.jpg" for name in food10_names), close_up_count
    )
    for name in _TRAY_DATASETS:
        tray_paths = find_images([data_directory / name / "teach"]).images
        paths += sample_paths(tray_paths, _IMAGES_PER_TRAY_DATASET)
    return paths


def write_statistics(data_directory: Path) -> None:
    """Write the statistics of SigLIP's image encoder and of OWL-ViT into the device's package."""
    for weights_file, write_graph, size, close_up_count in _NETWORKS:
        images = (
            decode_image(path.read_bytes(), size).resize((size, size), Image.Resampling.BICUBIC)
            for path in _select_images(data_directory, close_up_count)
        )
        weights = TensorFile(fetch_weights(weights_file))
        statistics = compute_statistics(
            partial(write_graph, weights), np.stack(list(map(np.asarray, images)))
        )
        safetensors.numpy.save_file(
            {name: rows.astype(np.float16) for name, rows in statistics.items()},
            get_statistics_path(weights_file.sha256),
        )


if __name__ == "__main__":
    write_statistics(Path(sys.argv[1]))
