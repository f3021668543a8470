"""The commands that write a report: `evaluate` and `compare`."""

import json
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from plateful_trainer.cli.options import (
    EXISTING_FILE,
    datasets_argument,
    json_option,
    model_option,
    pop_dataclass,
    report_options,
    selection_options,
)
from plateful_trainer.datasets.selection import Selection
from plateful_trainer.reporting.failures import capture_error

_METHOD_GROUPS = ("networks", "fusions", "learners", "classical")


def _get_html_path(output_path: Path) -> Path:
    is_json = output_path.suffix.lower() == ".json"
    return output_path.with_suffix(".html") if is_json else output_path


@click.command("evaluate")
@datasets_argument
@report_options
@click.option(
    "--bundle",
    "bundle_path",
    type=EXISTING_FILE,
    help="The bundle to evaluate; by default, the default bundle of --model.",
)
@click.option(
    "--baseline",
    "baseline_path",
    type=EXISTING_FILE,
    help="A bundle to compare with, on the images that neither was trained on.",
)
@selection_options
@json_option
@model_option
@click.option(
    "--photo", "image_paths", multiple=True, type=EXISTING_FILE, help="An image for a heat map."
)
@click.option("--label", help="The class of the heat maps; by default, each image's top-1 class.")
@click.option(
    "--feature",
    "feature_index",
    type=click.IntRange(0),
    help="Show the images that activate this feature most.",
)
def run_evaluate(
    dataset_paths: tuple[Path, ...],
    output_path: Path,
    cache_directory: Path | None,
    bundle_path: Path | None,
    baseline_path: Path | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Evaluate a bundle with the device's engine and learner, and write a report."""
    from threadpoolctl import threadpool_limits

    from plateful.bundles.bundle import read_bundle
    from plateful.inference.default_bundle import create_default_bundle
    from plateful.inference.extractor import open_extractor
    from plateful_trainer.datasets.loading import load_dataset
    from plateful_trainer.evaluation.charges import compute_outcomes, summarize_charges
    from plateful_trainer.evaluation.interpretability import InterpretabilityOptions, explain_model
    from plateful_trainer.evaluation.metrics import compute_metrics, embed_images
    from plateful_trainer.evaluation.report import format_summary, write_report

    model_name, selection = arguments.pop("model"), pop_dataclass(Selection, arguments)
    html_path, options = _get_html_path(output_path), InterpretabilityOptions(**arguments)
    with tempfile.TemporaryDirectory() as temporary, threadpool_limits(1):
        work_directory = Path(temporary)
        if bundle_path:
            bundle = read_bundle(bundle_path)
        else:
            bundle = create_default_bundle(work_directory / "default.plateful", model=model_name)
        baselines = [read_bundle(baseline_path)] if baseline_path else []
        dataset = load_dataset(
            dataset_paths, work_directory, bundles=[bundle, *baselines], selection=selection
        )
        options.validate(bundle, dataset.classes)
        train_images, test_images = dataset.split_for_evaluation()
        outcomes = []
        for evaluated in (*baselines, bundle):
            extractor = open_extractor(evaluated, work_directory)
            with closing(extractor.engine):
                test = embed_images(extractor, test_images, cache_directory=cache_directory)
                train = embed_images(
                    extractor, train_images, as_samples=True, cache_directory=cache_directory
                )
                outcomes.append(compute_outcomes(extractor, train, test))
                if evaluated is bundle:
                    results, model = compute_metrics(extractor, dataset, train, test)
                    explained, images = explain_model(
                        extractor, model, test, dataset.classes, options
                    )
        results["baseline"] = baselines[0].manifest.model if baselines else None
        results |= summarize_charges(dataset, test_images.labels, *reversed(outcomes))
        json_path = write_report(results | explained, images, html_path)
    if as_json:
        click.echo(json.dumps(json.loads(json_path.read_bytes())))
    else:
        click.echo(format_summary(results, html_path, json_path))


@click.command("compare")
@datasets_argument
@report_options
@click.option(
    "--backbone",
    "backbones",
    multiple=True,
    default=("densenet201", "inception_v3", "dinov2", "siglip2"),
    show_default=True,
    help="Repeatable; `none` for no backbone. The learners use the first backbone's features.",
)
@click.option(
    "--bundle", "bundle_paths", multiple=True, type=EXISTING_FILE, help="Also compare this bundle."
)
@click.option(
    "--only",
    "selected_groups",
    multiple=True,
    type=click.Choice(_METHOD_GROUPS),
    help="Run only this group of methods.",
)
@click.option(
    "--most-photos",
    "max_images",
    type=click.IntRange(2),
    default=3000,
    show_default=True,
    help="The maximum number of training images, and of test images, balanced over the classes.",
)
def run_compare(
    dataset_paths: tuple[Path, ...],
    output_path: Path,
    cache_directory: Path | None,
    backbones: tuple[str, ...],
    bundle_paths: tuple[Path, ...],
    selected_groups: tuple[str, ...],
    max_images: int,
) -> None:
    """Rank networks, fusions, learners and classical methods on a dataset, and recommend one."""
    from threadpoolctl import threadpool_limits

    from plateful.bundles.bundle import read_bundle
    from plateful_trainer.comparison import report
    from plateful_trainer.datasets.loading import load_dataset

    networks: list[str | Path] = [name for name in dict.fromkeys(backbones) if name != "none"]
    networks += dict.fromkeys(bundle_paths)
    if not networks:
        raise click.UsageError("--backbone none requires --bundle")
    groups = [group for group in _METHOD_GROUPS if group in (selected_groups or _METHOD_GROUPS)]
    html_path = _get_html_path(output_path)
    with tempfile.TemporaryDirectory() as temporary, threadpool_limits(1):
        work_directory = Path(temporary)
        readable = (capture_error(read_bundle, path) for path in bundle_paths)
        bundles = [bundle for bundle in readable if not isinstance(bundle, str)]
        fraction = report.choose_validation_fraction(bundles)
        dataset = load_dataset(dataset_paths, work_directory, (), fraction, bundles=bundles)
        results = report.compare_methods(
            dataset, dataset_paths, networks, groups, max_images, cache_directory or work_directory
        )
        json_path = report.write_report(results, html_path)
    if recommended := results["recommendation"]:
        click.echo(
            f"Recommended: {recommended['name']}, with a top-1 of {recommended['top1']:.1%} in "
            f"{recommended['latency_ms']:.0f} ms\n  {recommended['command']}"
        )
    failure_count = sum(bool(row["why_not"]) for row in results["methods"])
    success_count = len(results["methods"]) - failure_count
    click.echo(
        f"{success_count} methods succeeded and {failure_count} failed. "
        f"Wrote {html_path} and {json_path}"
    )


COMMANDS = [run_evaluate, run_compare]
