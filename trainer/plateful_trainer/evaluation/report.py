"""The evaluation report and its charts."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from plateful.domain.arrays import IntArray
from plateful_trainer.reporting.charts import PRIMARY_COLOR, REFERENCE_COLOR, style_axes
from plateful_trainer.reporting.rendering import encode_chart, render_report

_MAX_TICK_COUNT = 30


def write_report(results: dict[str, Any], images: dict[str, Any], html_path: Path) -> Path:
    """Write the HTML and JSON reports; return the JSON path. `images` go into the HTML only."""
    charts = {
        "classes": _plot_curve(results["as_classes_are_added"], "classes", "top1", "Classes"),
        "samples": _plot_curve(
            results["as_samples_are_added"], "photos_a_class", "top1", "Maximum samples per class"
        ),
        "online": _plot_curve(results["online"], "photos", "accuracy", "Images seen"),
        "calibration": _plot_curve(results["calibration"], "confidence", "right", "Confidence"),
        "matrix": _plot_confusion_matrix(results["confusion_matrix"]),
    }
    return render_report("evaluation/report.html", results, html_path, charts=charts, **images)


def format_summary(results: dict[str, Any], html_path: Path, json_path: Path) -> str:
    """Return the lines that `evaluate` prints."""
    correct, false = (
        "{value:.1%} ({lower:.1%} to {upper:.1%})".format(**results[key])
        for key in ("correct_charges", "false_charges")
    )
    lines = [
        f"Top-1 {results['top1']:.1%}, top-5 {results['top5']:.1%} on {results['test_photos']} "
        f"{results['tested_on']} images. Wrote {html_path} and {json_path}",
        f"Correct charges {correct}, false charges {false}",
    ]
    if comparison := results["comparison"]:
        lines.append(f"Against the baseline: {comparison['verdict']}; {comparison['reason']}")
    return "\n".join(lines)


def _plot_curve(points: list[dict[str, Any]], x_key: str, y_key: str, x_label: str) -> str:
    figure = Figure((4.6, 3), layout="constrained")
    axes = figure.subplots()
    if x_key == "confidence":
        axes.plot([0, 1], [0, 100], color=REFERENCE_COLOR)
    xs, ys = [point[x_key] for point in points], [100 * point[y_key] for point in points]
    axes.plot(xs, ys, ".-", color=PRIMARY_COLOR)
    axes.set(xlabel=x_label, ylabel="Accuracy, %", ylim=(0, 102))
    style_axes(axes)
    return encode_chart(figure)


def _plot_confusion_matrix(counts: IntArray) -> str:
    """Return the chart as a data URI. Classes are numbered: the font may lack a label's glyphs."""
    figure, class_count = Figure((7, 6), layout="constrained"), len(counts)
    axes = figure.subplots()
    percentages = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    extent = (0.5, class_count + 0.5, class_count + 0.5, 0.5)
    image = axes.imshow(
        percentages, "Blues", PowerNorm(0.5, 0, 100), extent=extent, interpolation="none"
    )
    figure.colorbar(image, label="Images of the true class, %")
    axes.set(xlabel="Predicted class number", ylabel="True class number")
    if class_count <= _MAX_TICK_COUNT:
        axes.set(xticks=range(1, class_count + 1), yticks=range(1, class_count + 1))
    return encode_chart(figure)
