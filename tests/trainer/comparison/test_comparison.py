"""`plateful-train compare`, on synthetic images and tiny networks."""

import json
import shlex

import numpy as np
import pytest

from plateful.bundles.bundle import read_bundle
from plateful.learning.fusion import SIMILARITY_MEASURES
from plateful_trainer.comparison.classifiers import MultipleKernel
from plateful_trainer.comparison.descriptors import DESCRIPTORS
from plateful_trainer.comparison.experiment import MethodResult
from plateful_trainer.comparison.report import recommend_method
from support.helpers import DISH_LABELS, create_jpeg, write_files

LABELS = ["<b>salad", "=1+1", "rice"]


def write_dataset(root, train_count, test_count):
    seeds_by_split = {"train": range(train_count), "test": range(50, 50 + test_count)}
    files = {
        f"{split}/{label}/{seed}.jpg": create_jpeg(dish, seed)
        for split, seeds in seeds_by_split.items()
        for label, dish in zip(LABELS, DISH_LABELS, strict=True)
        for seed in seeds
    }
    return write_files(root, files)


@pytest.fixture(scope="module")
def report(run_trainer, bundle, second_bundle, tmp_path_factory):
    """The JSON results, the HTML and the terminal output of one comparison."""
    directory = tmp_path_factory.mktemp("compare")
    root = write_files(
        write_dataset(directory / "dataset", 6, 3), {"train/<b>salad/bad.jpg": b"no"}
    )
    networks = ["--backbone", "<u>nothing", "--bundle", bundle.path, "--bundle", second_bundle.path]
    output = run_trainer("compare", root, *networks, "--out", directory / "report.html")
    results = json.loads((directory / "report.json").read_text())
    return results, (directory / "report.html").read_text(), output


def test_each_method_has_measurements_or_an_error(report):
    results, _, output = report
    failed = [row for row in results["methods"] if row["why_not"]]
    assert all("<u>nothing" in row["name"] and "timm model" in row["why_not"] for row in failed)
    assert "41 methods succeeded and 7 failed" in output
    succeeded = results["methods"][:41]
    keys = ("seconds_to_add_a_class", "latency_ms", "size_bytes", "macro_f1")
    assert all(row[key] > 0 for row in succeeded for key in keys)
    accuracies = [row["top1"] for row in succeeded]
    assert accuracies == sorted(accuracies, reverse=True)
    by_name = {row["name"]: row for row in succeeded}
    assert by_name["Colour histogram, SVM"]["top1"] == by_name["iCaRL"]["top1"] == 1
    masked_width = by_name["AUTO, with the mask"]["details"]["features"]
    assert masked_width < 0.65 * by_name["AUTO, without the mask"]["details"]["features"]
    (templates,) = (row for row in succeeded if "measures" in row["details"])
    assert list(templates["details"]["measures"]) == list(SIMILARITY_MEASURES)
    assert templates["details"]["measures"]["n"] == templates["top1"]


def test_html_is_self_contained_and_escapes_names(report):
    results, html, output = report
    assert results["classes"] == LABELS
    assert html.count('src="') == html.count('src="data:') == 1
    for tag in "biu":
        assert f"&lt;{tag}&gt;" in html
    assert not any(markup in html for markup in ("<b>salad", "<i>", "<u>"))
    assert results["recommendation"]["command"] in output


def test_reported_command_builds_the_method(report, run_trainer, tmp_path, monkeypatch):
    (row,) = (r for r in report[0]["methods"] if r["name"].endswith("averaged") and r["command"])
    monkeypatch.chdir(tmp_path)
    run_trainer(*shlex.split(row["command"])[1:])
    assert read_bundle(tmp_path / "chosen.plateful").manifest.learner.fusion == "average"


def test_too_few_samples_fail_only_the_classical_methods(run_trainer, bundle, tmp_path):
    options = ["--backbone", "none", "--bundle", bundle.path, "--out", tmp_path / "report.html"]
    root = write_files(
        write_dataset(tmp_path / "dataset", 1, 1), {"train/rice/9.jpg": create_jpeg("salad", 9)}
    )
    run_trainer("compare", root, "--only", "classical", "--only", "networks", *options)
    network, *classical = json.loads((tmp_path / "report.json").read_text())["methods"]
    assert network["top1"] > 0.6
    assert classical
    assert all(row["why_not"].startswith("too few") for row in classical)


def test_recommend_method_selects_the_fastest_within_one_standard_error():
    results = [
        MethodResult("learners", "unservable", "", 0.99, latency_ms=1),
        MethodResult("fusions", "best", "a", 0.9, latency_ms=90),
        MethodResult("networks", "second", "b", 0.88, latency_ms=20),
        MethodResult("networks", "fastest", "c", 0.8, latency_ms=5),
        MethodResult("networks", "failed", "d", why_not="no weights"),
    ]
    assert recommend_method(results, 100)["name"] == "second"
    assert recommend_method(results, 10_000)["name"] == "best"
    assert recommend_method([results[0], results[-1]], 100) is None


def test_multiple_kernel_weights_the_discriminative_block():
    labels, noise = np.arange(60) % 3, np.random.default_rng(0).normal(0, 0.2, (60, 8))
    vectors = np.hstack([noise[:, :5], noise[:, 5:] + np.eye(3)[labels]])
    assert MultipleKernel([5, 3]).fit(vectors, labels).weights_[1] > 0.9


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_descriptor_of_a_black_image_is_finite(name):
    assert np.isfinite(DESCRIPTORS[name].extract_features(np.zeros((224, 224, 3), np.uint8))).all()
