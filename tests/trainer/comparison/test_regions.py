"""`plateful-train compare-regions`, on synthetic trays."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from plateful.formats.annotations.voc import BOX_FIELDS
from plateful.imaging.boxes import compute_iou
from plateful.imaging.synthetic_dishes import draw_dish
from plateful_trainer.cli import main
from plateful_trainer.comparison.region_proposals import propose_by_colour, propose_by_hough_circles
from support.helpers import DISH_LABELS, encode_image, write_files
from support.trays import draw_tray


def write_trays(directory, seeds):
    for seed in seeds:
        image, items = draw_tray(*DISH_LABELS[seed % 3 :], *DISH_LABELS[: seed % 3], seed=seed)
        objects = "".join(
            f"<object><name>{label}</name><bndbox>"
            + "".join(f"<{f}>{value}</{f}>" for f, value in zip(BOX_FIELDS, box, strict=True))
            + "</bndbox></object>"
            for label, box in items
        )
        xml = f"<annotation>{objects}</annotation>".encode()
        write_files(directory, {f"{seed}.jpg": encode_image(image), f"{seed}.xml": xml})
    return str(directory)


def test_compare_regions_scores_every_method(bundle, tmp_path):
    directories = write_trays(tmp_path / "teach", range(4)), write_trays(tmp_path / "test", [7])
    arguments = ["compare-regions", *directories, "--bundle", str(bundle.path), "--json"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    scores = {row["method"]: row for row in map(json.loads, result.stdout.splitlines())}
    assert list(scores) == ["circles", "colour", "windows", "whole", "pooled", "detector"]
    assert scores["windows"]["recall"] == scores["pooled"]["recall"] == 1
    assert min(scores["windows"]["f1"], scores["colour"]["f1"]) > 0.5
    assert (scores["whole"]["regions_per_image"], scores["whole"]["recall"]) == (1, 0)


@pytest.mark.parametrize("propose", [propose_by_hough_circles, propose_by_colour])
def test_region_proposals_cover_dish(propose):
    image = draw_dish("tomato soup", 1)
    ys, xs = np.nonzero((np.asarray(image) == (0xCF, 0x3F, 0x22)).all(axis=2))
    expected_box = np.array([[xs.min(), ys.min(), xs.max(), ys.max()]]) / (image.size * 2)
    assert compute_iou(expected_box, propose(image)).max() > 0.8


def test_compare_regions_rejects_directory_without_boxes(tmp_path):
    result = CliRunner().invoke(main, ["compare-regions", str(tmp_path), str(tmp_path)])
    assert result.exit_code == 1
    assert "no image with annotated boxes" in result.stderr
