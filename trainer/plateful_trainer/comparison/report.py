"""The comparison report: ranked results, the recommendation and the chart."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, LogLocator

from plateful.bundles.bundle import Bundle
from plateful.learning.fusion import SIMILARITY_MEASURES
from plateful_trainer.comparison.experiment import MethodResult
from plateful_trainer.comparison.methods import Comparison
from plateful_trainer.datasets.records import Dataset
from plateful_trainer.datasets.splitting import VALIDATION_FRACTION
from plateful_trainer.export.bundle_cache import NetworkSource
from plateful_trainer.reporting.charts import PRIMARY_COLOR, REFERENCE_COLOR, style_axes
from plateful_trainer.reporting.rendering import encode_chart, render_report

_GROUP_STYLES = {
    "networks": (PRIMARY_COLOR, "o"),
    "fusions": ("#d9730d", "s"),
    "learners": ("#2e8b57", "^"),
    "classical": ("#7a7a7a", "x"),
}


def choose_validation_fraction(bundles: Sequence[Bundle]) -> float:
    """Return the fraction to hold out of a dataset that has no test split.

    It is 0.3, unless a bundle is fine-tuned: that may have trained on all but the default holdout.
    """
    is_finetuned = any(bundle.manifest.learner.sharpness for bundle in bundles)
    return VALIDATION_FRACTION if is_finetuned else 0.3


def compare_methods(
    dataset: Dataset,
    dataset_paths: Sequence[Path],
    networks: Sequence[NetworkSource],
    groups: Sequence[str],
    max_images: int,
    cache_directory: Path,
) -> dict[str, Any]:
    """Return the JSON report of the methods in `groups`. Accuracies are fractions."""
    train, test = dataset.split_for_evaluation()
    train = train.sample_balanced(max(max_images, len(dataset.classes)))
    test = test.sample_balanced(max_images)
    comparison = Comparison(train, test, networks, dataset_paths, cache_directory)
    evaluators: dict[str, Callable[[], Iterator[MethodResult]]] = {
        "networks": comparison.evaluate_networks,
        "fusions": comparison.evaluate_fusions,
        "learners": comparison.evaluate_learners,
        "classical": comparison.evaluate_classical,
    }
    results = [result for group in groups for result in evaluators[group]()]
    results.sort(key=lambda result: (result.top1 is None, -(result.top1 or 0), result.latency_ms))
    return {
        "classes": dataset.classes,
        "taught_photos": len(train),
        "test_photos": len(test),
        "tested_on": dataset.evaluation_split,
        "recommendation": recommend_method(results, len(test)),
        "methods": list(map(asdict, results)),
        "left_out": dataset.errors,
    }


def recommend_method(results: Sequence[MethodResult], test_count: int) -> dict[str, Any] | None:
    """Return the fastest servable method within one standard error of the most accurate.

    This is the one-standard-error rule (Breiman et al., 1984). It is None if none is servable.
    """
    servable = {r.name: (r.top1, r) for r in results if r.command and r.top1 is not None}
    if not servable:
        return None
    best_top1, best = max(servable.values(), key=lambda pair: pair[0])
    standard_error = (best_top1 * (1 - best_top1) / test_count) ** 0.5
    candidates = [r for top1, r in servable.values() if top1 >= best_top1 - standard_error]
    min_latency = min(result.latency_ms or 0 for result in candidates)
    # Methods that share a network differ in latency only by noise, so accuracy breaks the tie.
    fastest = (result for result in candidates if (result.latency_ms or 0) <= 1.1 * min_latency)
    recommended = max(fastest, key=lambda result: (result.top1, result.group == "networks"))
    return asdict(recommended) | {
        "most_accurate": best.name,
        "its_top1": best_top1,
        "standard_error": standard_error,
    }


def write_report(results: dict[str, Any], html_path: Path) -> Path:
    """Write the HTML and JSON reports; return the JSON path."""
    succeeded = [row for row in results["methods"] if not row["why_not"]]
    recommended_name = (results["recommendation"] or {}).get("name")
    return render_report(
        "comparison/report.html",
        results,
        html_path,
        succeeded=succeeded,
        chart=_plot_accuracy_by_latency(succeeded, recommended_name) if succeeded else "",
        measures=SIMILARITY_MEASURES,
    )


def _plot_accuracy_by_latency(rows: list[dict[str, Any]], recommended_name: str | None) -> str:
    """Return the chart as a data URI. Points show ranks: the font may lack a name's glyphs."""
    figure = Figure((9, 5), layout="constrained")
    axes = figure.subplots()
    for group, (color, marker) in _GROUP_STYLES.items():
        if points := [(r["latency_ms"], 100 * r["top1"]) for r in rows if r["group"] == group]:
            xs, ys = zip(*points, strict=True)
            axes.plot(xs, ys, marker, color=color, alpha=0.8, label=group.title())
    pareto_front: list[tuple[float, float]] = []
    for rank, row in enumerate(rows, 1):
        point = row["latency_ms"], 100 * row["top1"]
        if is_on_front := not pareto_front or point[0] < 0.9 * pareto_front[-1][0]:
            pareto_front.append(point)
        if is_on_front or row["group"] == "networks":
            offset = (-12, 9) if is_on_front else (12, -9)
            axes.annotate(
                str(rank), point, offset, textcoords="offset points", ha="center", va="center"
            )
        if row["name"] == recommended_name:
            axes.plot(*point, "o", ms=15, mfc="none", color="black", label="Recommended")
    xs, ys = zip(*pareto_front, strict=True)
    axes.plot(xs, ys, color=REFERENCE_COLOR, drawstyle="steps-pre", zorder=0)
    axes.set(xscale="log", xlabel="Latency, ms", ylabel="Top-1, %", ylim=(0, 105))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(LogFormatter(labelOnlyBase=True))
    style_axes(axes)
    axes.legend(loc="lower right")
    return encode_chart(figure)
