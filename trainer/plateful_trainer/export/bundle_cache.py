"""Bundles by backbone name, built once for each cache directory."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from plateful import __version__
from plateful.bundles.bundle import Bundle, read_bundle
from plateful.errors import BadBundle
from plateful_trainer.datasets.records import Dataset

NetworkSource = str | Path
"""A backbone name, or the path of a bundle."""


def load_or_build_bundle(
    source: NetworkSource,
    cache_directory: Path,
    dataset: Dataset | None = None,
    samples_per_class: int = 0,
) -> Bundle:
    """Return the bundle of `source`. That of a backbone name is cached in `cache_directory`."""
    if isinstance(source, Path):
        return read_bundle(source)
    # Imported here because they load PyTorch.
    from plateful_trainer.export.bundle_builder import BundleOptions, build_bundle
    from plateful_trainer.models.backbones import get_backbone_info, load_network

    path = cache_directory / f"{source.replace(os.sep, '_')}-{__version__}.plateful"
    with suppress(BadBundle):
        return read_bundle(path)
    network, info = load_network(source), get_backbone_info(source)
    options = BundleOptions(path, samples_per_class=samples_per_class)
    with tempfile.TemporaryDirectory() as work_directory:
        build_bundle(network, info, dataset, options, Path(work_directory))
    return read_bundle(path)
