"""The `compare-regions` command."""

import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

import click

from plateful.cli.output import Output, json_option
from plateful.domain.models import ModelName
from plateful_trainer.cli.options import EXISTING_FILE, model_option

_METHODS = ("circles", "colour", "windows", "whole", "pooled", "detector")
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command("compare-regions")
@click.argument("training_directory", type=_DIRECTORY)
@click.argument("test_directory", type=_DIRECTORY)
@click.option("--bundle", "bundle_path", type=EXISTING_FILE, help="By default, that of --model.")
@model_option
@click.option(
    "--only", "methods", multiple=True, type=click.Choice(_METHODS), help="Run only this method."
)
@json_option
def run_compare_regions(
    training_directory: Path,
    test_directory: Path,
    bundle_path: Path | None,
    model: ModelName,
    methods: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compare the published region proposals with the device's detector.

    Both directories have images of trays with VOC, YOLO, COCO, CVAT or LabelMe boxes.
    """
    from plateful.bundles.bundle import read_bundle
    from plateful.inference.default_bundle import create_default_bundle
    from plateful.inference.extractor import open_extractor
    from plateful.services.container import Services
    from plateful.storage.database import Database
    from plateful_trainer.comparison.regions import compare_regions, read_trays

    training, test = read_trays(training_directory), read_trays(test_directory)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if bundle_path:
            bundle = read_bundle(bundle_path)
        else:
            bundle = create_default_bundle(directory / "default.plateful", model=model)
        extractor = open_extractor(bundle, directory)
        stack.enter_context(closing(extractor.engine))
        database = stack.enter_context(closing(Database(directory / "samples.sqlite")))
        selected = [method for method in _METHODS if method in (methods or _METHODS)]
        results = compare_regions(Services(database, extractor), training, test, selected)
    for scores in results:
        Output(as_json).print_record(
            asdict(scores),
            f"{scores.method:9} F1 {scores.f1:.2f}, box recall {scores.recall:.0%}, "
            f"{scores.regions_per_image:.1f} regions per image",
        )


COMMANDS = [run_compare_regions]
