"""The report of `plateful-train evaluate`, checked against a real daemon."""

import hashlib
import json

import numpy as np
import pytest

from plateful.bundles.bundle import write_bundle
from plateful.testing.daemon_process import launch_daemon
from support.helpers import DISH_LABELS, create_jpeg, write_files

LABELS = ["pizza", "rice", "<b>salad"]


def test_report_is_self_contained_and_matches_the_daemon(
    run_trainer, bundle, second_bundle, tmp_path
):
    pairs = zip(LABELS, DISH_LABELS, strict=True)
    files = {
        f"train/{label}/{n}.jpg": create_jpeg(dish, n) for label, dish in pairs for n in range(5)
    }
    queries = [("pizza", "pizza"), ("rice", "rice"), ("<b>salad", "salad"), ("<b>salad", "rice")]
    files |= {f"test/{label}/{dish}.jpg": create_jpeg(dish) for label, dish in queries}
    files |= {
        "test/rice/copy.jpg": create_jpeg("rice", 1),
        "test/rice/seen.jpg": (seen := create_jpeg("rice", 9)),
    }
    root = write_files(tmp_path / "dataset", files)
    baseline = write_bundle(
        tmp_path / "baseline",
        second_bundle.manifest,
        second_bundle.encoders,
        training_image_digests={hashlib.sha256(seen).digest()},
    )
    options = "--bundle", bundle.path, "--baseline", baseline.path
    output = run_trainer("evaluate", root, *options, "--out", tmp_path / "report.html")
    assert "Excluded 1 test image with a duplicate in another split" in output
    assert "Excluded 1 test image with a duplicate in a bundle's training images" in output
    assert "Against the baseline: inconclusive" in output
    results = json.loads((tmp_path / "report.json").read_text())
    html = (tmp_path / "report.html").read_text()
    assert (results["top1"], results["top5"], results["tested_on"]) == (0.75, 1, "test")
    assert results["confusion_matrix"] == [[1, 0, 1], [0, 1, 0], [0, 0, 1]]
    scores = [[row[key] for key in ("precision", "recall", "f1")] for row in results["classes"]]
    assert np.allclose(scores, [[1, 1 / 2, 2 / 3], [1, 1, 1], [1 / 2, 1, 2 / 3]])
    assert [(p["label"], p["taken_for"]) for p in results["worst_pairs"]] == [("<b>salad", "rice")]
    assert [point["photos_a_class"] for point in results["as_samples_are_added"]] == [1, 2, 5]
    assert results["online_accuracy"] == 0
    assert "&lt;b&gt;salad" in html
    assert "<b>salad" not in html
    assert html.count('src="') == html.count('src="data:') == 19
    with launch_daemon(tmp_path / "data", "--bundle", bundle.path) as daemon:
        daemon.client.learn((path.parent.name, path) for path in root.glob("train/*/*"))
        responses = [daemon.client.classify(create_jpeg(dish)) for _, dish in queries]
    outcomes = [
        r.label == label for r, (label, _) in zip(responses, queries, strict=True) if r.label
    ]
    for key, is_correct in (("correct_charges", True), ("false_charges", False)):
        assert results[key] == results["comparison"][key]["candidate"]
        assert results[key]["value"] == outcomes.count(is_correct) / len(queries)
    expected = sum(response.candidates[0].confidence for response in responses)
    actual = sum(row["confidence"] * row["photos"] for row in results["calibration"])
    assert actual == pytest.approx(expected, abs=1e-3)
