"""The commands that prepare default networks for a device: `weights download` and `bundle`."""

from pathlib import Path

import click

from plateful.cli.output import EXISTING_FILE, Output, json_option
from plateful.domain.models import MODEL_NAMES, ModelName
from plateful.errors import FileExists
from plateful.system import logs

model_option = click.option(
    "--model", type=click.Choice(MODEL_NAMES, False), default="accurate", show_default=True
)


@click.group("weights")
def weights_group() -> None:
    """Manage the default networks' weights."""


@weights_group.command("download")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@model_option
@click.option(
    "--text/--no-text",
    "include_text",
    default=True,
    show_default=True,
    help="Include the text encoder (1.1 GB), which only `teach --by-name` needs.",
)
@json_option
def download_weights(directory: Path, model: ModelName, include_text: bool, as_json: bool) -> None:
    """Fill DIRECTORY for an offline device's `serve --weights`. Repeat the command to resume."""
    from plateful.inference import weights

    logs.configure_logging()
    files = [weights.DENSENET, weights.OWLVIT]
    if model == "accurate":
        files.append(weights.SIGLIP_IMAGE)
        if include_text:
            files += [weights.SIGLIP_TOKENIZER, weights.SIGLIP_TEXT]
    for file in files:
        path = directory / file.name
        if path.exists() and not weights.is_intact(file, path):
            raise FileExists(f"{path} is not the default weights, and was not overwritten")
        weights.save_weights(file, directory)
        Output(as_json).print_record(
            {"file": str(path), "size_bytes": file.size, "sha256": file.sha256},
            f"{path}: {file.size / 1e6:.0f} MB, verified",
        )


@click.command("bundle")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@model_option
@click.option(
    "--weights", type=click.Path(exists=True, path_type=Path), help="As for `plateful serve`."
)
@click.option(
    "--from",
    "source_path",
    type=EXISTING_FILE,
    help="Use this bundle's network, such as a fine-tuned one, in place of the default DenseNet.",
)
@json_option
def create_bundle(
    file: Path, model: ModelName, weights: Path | None, source_path: Path | None, as_json: bool
) -> None:
    """Write a default model's bundle to FILE, to move existing devices to that model."""
    from plateful.bundles.bundle import read_bundle
    from plateful.inference.default_bundle import create_accurate_bundle, create_default_bundle

    if source_path and model != "accurate":
        raise click.UsageError("--from requires --model accurate")
    if file.exists():
        raise FileExists(f"{file} already exists and was not overwritten; choose another name")
    logs.configure_logging()
    if source_path:
        bundle = create_accurate_bundle(file, read_bundle(source_path), weights)
    else:
        bundle = create_default_bundle(file, weights, model)
    Output(as_json).print_record(
        {"file": str(file), "model": bundle.manifest.model},
        f"Wrote {file} ({bundle.manifest.model}). Sign it for `plateful update install`, "
        "or pass it to `plateful serve --bundle`.",
    )


COMMANDS = [weights_group, create_bundle]
