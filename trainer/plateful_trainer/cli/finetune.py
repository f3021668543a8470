"""The `finetune` command."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from plateful.bundles.bundle import Bundle, add_detector, read_bundle
from plateful.errors import BadRequest
from plateful_trainer.cli.bundles import is_bundle_path, log_bundle_path
from plateful_trainer.cli.options import (
    EXISTING_PATH,
    bundle_options,
    datasets_argument,
    model_option,
    pop_dataclass,
    selection_options,
)
from plateful_trainer.datasets.selection import Selection
from plateful_trainer.reporting.progress import log_message
from plateful_trainer.training.augmentation import PRESETS, write_preview
from plateful_trainer.training.config import TrainingConfig


@click.command("finetune")
@datasets_argument
@bundle_options
@click.option(
    "--weights",
    "weights_paths",
    multiple=True,
    type=EXISTING_PATH,
    help="A bundle to continue from, or a directory with pretrained weights. Repeat it for both.",
)
@selection_options
@model_option
@click.option("--epochs", type=click.IntRange(1), default=TrainingConfig.epochs, show_default=True)
@click.option(
    "--batch",
    "batch_size",
    type=click.IntRange(2),
    help="The batch size of each process. By default 16 on a CPU, and up to 256 on a GPU.",
)
@click.option(
    "--learning-rate",
    type=click.FloatRange(0, min_open=True),
    help="By default 0.0001 at a batch size of 16, scaled by the square root of larger ones.",
)
@click.option(
    "--augment",
    "augmentation",
    type=click.Choice(list(PRESETS)),
    default=TrainingConfig.augmentation,
    show_default=True,
)
@click.option(
    "--distill/--no-distill",
    default=TrainingConfig.distill,
    show_default=True,
    help="Add a distillation loss with SigLIP2 as the teacher.",
)
@click.option(
    "--unlabelled",
    "unlabelled_paths",
    multiple=True,
    type=EXISTING_PATH,
    help="Additional images for distillation.",
)
@click.option("--all-layers", "train_all_layers", is_flag=True, help="Also train the lower layers.")
@click.option("--seed", type=click.IntRange(0), default=TrainingConfig.seed, show_default=True)
def run_finetune(
    dataset_paths: tuple[Path, ...],
    weights_paths: tuple[Path, ...],
    unlabelled_paths: tuple[Path, ...],
    **arguments: Any,
) -> None:
    """Fine-tune a network and write a bundle. Repeat the command to resume an interrupted run."""
    from plateful.inference.weights import SIGLIP_IMAGE, fetch_weights
    from plateful_trainer.datasets.fingerprints import create_training_history
    from plateful_trainer.datasets.loading import load_dataset
    from plateful_trainer.export.bundle_builder import BundleOptions, build_bundle
    from plateful_trainer.export.bundle_weights import find_tunable_encoder, load_bundle_network
    from plateful_trainer.export.provenance import create_provenance
    from plateful_trainer.models.backbones import get_backbone_info, load_network
    from plateful_trainer.training.finetune import finetune_network
    from plateful_trainer.training.runtime import open_runtime

    config, selection = (
        pop_dataclass(TrainingConfig, arguments),
        pop_dataclass(Selection, arguments),
    )
    if unlabelled_paths and not config.distill:
        raise click.UsageError("--unlabelled cannot be combined with --no-distill")
    parent, weights_path = _split_weights_paths(weights_paths)
    parents = [parent] if parent else []
    arguments |= _inherit_options(parent, arguments) if parent else {}
    backbone, last_block_only = arguments.pop("backbone"), arguments.pop("last_block_only")
    options = BundleOptions(weights_path=weights_path, **arguments)
    output_path = options.output_path
    if parent and output_path.exists() and output_path.samefile(parent.path):
        raise click.UsageError(
            "--out must differ from --weights, which `evaluate --baseline` needs"
        )
    work_directory = output_path.with_name(f"{output_path.name}.work")
    with open_runtime() as runtime:
        with runtime.run_local_main_first():
            if parent:
                network = load_bundle_network(parent, weights_path)
            else:
                network = load_network(backbone, weights_path, last_block_only)
            network.get_upper_parameters()  # Raises if the backbone cannot be fine-tuned.
            if options.model == "accurate":
                fetch_weights(SIGLIP_IMAGE, weights_path)  # A failure must precede the training.
            dataset = load_dataset(
                dataset_paths,
                work_directory,
                unlabelled_paths,
                bundles=parents,
                selection=selection,
            )
        if not dataset.validation:
            raise BadRequest(
                "cannot create a validation split: --weights was trained on every image"
            )
        if runtime.is_main_process:
            preview_path, paths = output_path.with_suffix(".augmentation.jpg"), dataset.train.paths
            write_preview(paths[:: len(paths) // 6 + 1], config.augmentation, preview_path)
            log_message(f"Wrote a preview of the augmentation to {preview_path}")
        result = finetune_network(network, dataset, config, runtime, work_directory)
    if not runtime.is_main_process:
        return
    info = get_backbone_info(backbone, bool(weights_paths or last_block_only))
    info = replace(info, name=f"{info.name}, fine-tuned", is_finetuned=True)
    if parent and not last_block_only and (min_spread := get_backbone_info(backbone).spread):
        # Without this lower bound, the child would answer "unknown" more often than its parent.
        info = replace(
            info, spread=min(min_spread, find_tunable_encoder(parent)[1].settings.spread)
        )
    settings = options.settings | asdict(result.config) | selection.settings
    settings |= {"backbone": backbone, "last_block_only": last_block_only}
    settings["process_count"] = runtime.world_size
    provenance = create_provenance(dataset, settings, result.metrics, parent)
    history = create_training_history(dataset.training_images, dataset.validation_images, parents)
    build_bundle(network, info, dataset, options, work_directory, provenance, history)
    if parent and parent.detector:
        add_detector(read_bundle(output_path), parent.detector)
    shutil.rmtree(work_directory)
    log_bundle_path(output_path)


def _split_weights_paths(paths: Sequence[Path]) -> tuple[Bundle | None, Path | None]:
    """Return the parent bundle and the path of the pretrained weights."""
    bundle_paths = list(filter(is_bundle_path, paths))
    other_paths = [path for path in paths if path not in bundle_paths]
    if max(len(bundle_paths), len(other_paths)) > 1:
        raise click.UsageError("--weights takes at most one bundle and one directory")
    return next(map(read_bundle, bundle_paths), None), next(iter(other_paths), None)


def _inherit_options(parent: Bundle, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `parent` for the options that the command line does not give."""
    from plateful_trainer.export.bundle_weights import find_tunable_encoder

    backbone, encoder = find_tunable_encoder(parent)
    architecture = {"backbone": backbone, "last_block_only": len(encoder.settings.blocks) == 1}
    values = architecture | {
        "model": "accurate" if len(parent.encoders) > 1 else "fast",
        "learner": parent.manifest.learner.variant,
    }
    get_source = click.get_current_context().get_parameter_source
    given = {name for name in values if get_source(name) is not ParameterSource.DEFAULT}
    for name in given & architecture.keys():
        if arguments[name] != values[name]:
            raise click.UsageError(
                f"{parent.path} has {name}={values[name]}, got {arguments[name]}"
            )
    return {name: value for name, value in values.items() if name not in given}


COMMANDS = [run_finetune]
