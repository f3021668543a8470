"""The commands that write a bundle without training: `bundle` and `fuse`."""

import tempfile
from pathlib import Path
from typing import Any

import click

from plateful.learning.settings import FUSIONS, Fusion, LearnerSettings
from plateful_trainer.cli.options import (
    bundle_options,
    bundle_output_option,
    create_dataset_option,
    initial_samples_option,
    weights_option,
)
from plateful_trainer.datasets.archives import is_archive
from plateful_trainer.reporting.progress import log_message


def is_bundle_path(path: Path) -> bool:
    """Return whether the `--weights` value `path` is meant as a bundle. It may be corrupt."""
    return is_archive(path, ".plateful")


def log_bundle_path(path: Path) -> None:
    """Tell the user how to serve the bundle at `path`."""
    log_message(f"Wrote {path}. Serve it with `plateful serve --bundle {path}`")


@click.command("bundle")
@bundle_options
@weights_option
@create_dataset_option("Fit the mask to this dataset.")
def run_bundle(
    backbone: str,
    weights_path: Path | None,
    last_block_only: bool,
    dataset_paths: tuple[Path, ...],
    **arguments: Any,
) -> None:
    """Write a bundle from pretrained weights."""
    from plateful_trainer.datasets.loading import load_dataset
    from plateful_trainer.export.bundle_builder import BundleOptions, build_bundle
    from plateful_trainer.export.provenance import create_provenance
    from plateful_trainer.models.backbones import get_backbone_info, load_network

    options = BundleOptions(**arguments)
    if options.samples_per_class and not dataset_paths:
        raise click.UsageError("--lessons requires --photos")
    if weights_path and is_bundle_path(weights_path):
        raise click.UsageError(f"{weights_path} is a bundle, which only `finetune --weights` takes")
    network = load_network(backbone, weights_path, last_block_only)
    info = get_backbone_info(backbone, bool(weights_path or last_block_only))
    with tempfile.TemporaryDirectory() as work_directory:
        dataset = load_dataset(dataset_paths, Path(work_directory)) if dataset_paths else None
        settings = {"backbone": backbone, "last_block_only": last_block_only}
        provenance = create_provenance(dataset, options.settings | settings)
        build_bundle(network, info, dataset, options, Path(work_directory), provenance)
    log_bundle_path(options.output_path)


@click.command("fuse")
@click.argument("networks", metavar="NETWORK...", nargs=-1, required=True)
@bundle_output_option
@click.option(
    "--rule",
    type=click.Choice(FUSIONS, case_sensitive=False),
    default=LearnerSettings.fusion,
    show_default=True,
    help="One learner on the concatenated features; or one learner per network, combined by "
    "averaging or by a decision-template similarity measure.",
)
@create_dataset_option("Fit each backbone's mask to this dataset.")
@initial_samples_option
def run_fuse(
    networks: tuple[str, ...],
    output_path: Path,
    rule: Fusion,
    dataset_paths: tuple[Path, ...],
    samples_per_class: int,
) -> None:
    """Write a bundle that fuses several networks. A NETWORK is a bundle path or a backbone name."""
    from plateful_trainer.datasets.loading import load_dataset
    from plateful_trainer.export.bundle_cache import load_or_build_bundle
    from plateful_trainer.export.bundle_fusion import fuse_bundles

    sources = [Path(n) if Path(n).is_file() or n.endswith(".plateful") else n for n in networks]
    if len(set(sources)) < max(len(sources), 2):
        raise click.UsageError("expected two or more networks, all different")
    if samples_per_class and not dataset_paths:
        raise click.UsageError("--lessons requires --photos")
    if dataset_paths and all(isinstance(source, Path) for source in sources):
        raise click.UsageError("--photos applies to backbone names only; a bundle keeps its mask")
    with tempfile.TemporaryDirectory() as temporary:
        work_directory = Path(temporary)
        dataset = load_dataset(dataset_paths, work_directory) if dataset_paths else None
        bundles = [
            load_or_build_bundle(source, work_directory, dataset, samples_per_class)
            for source in sources
        ]
        fuse_bundles(bundles, rule, output_path)
    log_bundle_path(output_path)


COMMANDS = [run_bundle, run_fuse]
