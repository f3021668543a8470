"""Runs the examples and the docs' code snippets against a real daemon."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from PIL import Image

from examples.checkout import resolve_item
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.imaging.synthetic_dishes import draw_dish
from plateful.v1.kiosk_pb2 import TOO_CLOSE, UNFAMILIAR, Item
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    encode_image,
    get_sample_counts,
    write_files,
)

ROOT = Path(__file__).parent.parent


def run_command(client, *command, cwd=None):
    """Run `command` with the daemon of `client` as its default server."""
    environment = os.environ | {"PLATEFUL_SERVER": client.target}
    return subprocess.run(
        command, capture_output=True, text=True, input="", env=environment, cwd=cwd
    )


def write_tray_image(path, *labels):
    image = Image.new("RGB", (800, 320), "grey")
    for index, label in enumerate(labels):
        image.paste(draw_dish(label, 50), (400 * index, 0))
    path.write_bytes(encode_image(image))
    return path


def require_programs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"requires {missing[0]} on PATH")


def test_checkout_prints_bill_of_daemon(client, tmp_path):
    client.update_attributes(
        [parse_attributes_update(label, {"price": "2.10 EUR"}) for label in DISH_LABELS]
    )
    tray_path = write_tray_image(tmp_path / "tray.jpg", "pizza", "salad")
    client.learn([("pizza", tray_path)])  # Guarantees an item, whichever boxes are detected.
    bill = client.classify_items(tray_path)
    assert bill.items
    command = sys.executable, ROOT / "examples/checkout.py", tray_path
    result = run_command(client, *command)
    *rows, last_row = (line.split() for line in result.stdout.splitlines() if "Which" not in line)
    assert rows == [[i.label, "2.10"] if i.label else ["Unknown", "item", "?"] for i in bill.items]
    if bill.totals.price_incomplete:
        assert (result.returncode, " ".join(last_row)) == (1, "Please wait for staff.")
    else:
        assert (result.returncode, Decimal(last_row[1])) == (0, Decimal(bill.totals.price))
        assert last_row[2] == "EUR"

    result = run_command(client, *command, "supper")
    assert re.match("Please wait for staff: .*supper", result.stderr)


def test_resolve_item_stores_only_selected_candidate(client, tmp_path, monkeypatch):
    tray_path = str(write_tray_image(tmp_path / "tray.jpg", "rice"))
    box, candidates = {"right": 300, "bottom": 300}, [{"label": "salad"}, {"label": "rice"}]
    monkeypatch.setattr("sys.stdin", io.StringIO("2\nnone of them\n1\n"))
    ambiguous_item = Item(box=box, unknown_reason=TOO_CLOSE, candidates=candidates)
    unfamiliar_item = Item(unknown_reason=UNFAMILIAR, candidates=candidates)
    assert resolve_item(client, tray_path, ambiguous_item, "").label == "rice"
    assert resolve_item(client, tray_path, ambiguous_item, "") is None
    assert resolve_item(client, tray_path, unfamiliar_item, "") is None
    assert get_sample_counts(client) == {"pizza": 4, "rice": 5, "salad": 4}


def test_node_client_teaches_classifies_and_decodes_reasons_from_protos_alone(client, tmp_path):
    require_programs("node", "npm")
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    directory = tmp_path / "examples/node"
    shutil.copytree(
        ROOT / "examples/node", directory, ignore=shutil.ignore_patterns("node_modules")
    )
    required_version = json.loads((directory / "package.json").read_text())["engines"]["node"]
    actual_version = run_command(client, "node", "--version").stdout
    assert int(actual_version[1:].split(".")[0]) >= int(required_version.removeprefix(">=")) == 26
    npm_flags = "--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"
    result = run_command(client, "npm", "install", "--prefer-offline", *npm_flags, cwd=directory)
    if result.returncode:
        pytest.skip(f"requires the example's packages: {result.stderr[-200:]}")
    samples = create_samples("blueberries")
    images = {f"{index}.jpg": jpeg for index, (_, jpeg) in enumerate(samples)}
    write_files(directory, images | {"new.jpg": create_jpeg("blueberries")})

    def run_example(*arguments, address=client.target):
        return run_command(client, "node", "client.js", address, *arguments, cwd=directory)

    assert re.search(
        r"\b4 (photos|images|samples)", run_example("teach", "Myrtille", *images).stdout
    )
    assert get_sample_counts(client)["Myrtille"] == 4
    result = run_example("classify", "new.jpg", "package.json")
    assert re.match(r"new.jpg: .* \(Myrtille [01]\.\d\d, ", result.stdout)
    assert result.returncode == 1
    assert re.match("NOT_AN_IMAGE: .*not a JPEG", result.stderr)
    assert re.match(  # No class has a price.
        r"new.jpg: \[.*\] needs review: REVIEW_REASON_.* \(confidence [01]\.\d\d\)",
        run_example("bill", "new.jpg").stdout,
    )
    assert run_example("teach", " ", "new.jpg").stderr.startswith("BAD_NAME: ")
    # gRPC's own failures have no details.
    result = run_example("classify", "new.jpg", address=f"unix:{tmp_path}/none")
    assert (result.returncode, result.stderr[:15]) == (1, "14 UNAVAILABLE:")


def test_grpcurl_script_teaches_classifies_and_undoes(client, tmp_path):
    require_programs("grpcurl")
    initial_counts = get_sample_counts(client)
    write_files(
        tmp_path, {"a.jpg": create_jpeg("blueberries", 1), "b.jpg": create_jpeg("blueberries", 2)}
    )
    address = client.target.replace("unix:", "unix://")
    command = ROOT / "examples/grpcurl.sh", address, "a.jpg", "b.jpg"
    result = run_command(client, *command, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "plateful.v1.Kiosk.Classify" in result.stdout
    assert re.search(r'"candidates": \[\s*{\s*"label": "Example dish"', result.stdout)
    assert get_sample_counts(client) == initial_counts


def test_kiosks_page_snippets_run(client, tmp_path):
    write_files(tmp_path, {"lunch.jpg": create_jpeg("pizza")})
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kiosks.md").read_text(), re.DOTALL)
    sync_output, async_output = (
        run_command(client, sys.executable, "-c", snippet, cwd=tmp_path).stdout
        for snippet in snippets[:2]  # The others are fragments.
    )
    assert "pizza" in sync_output
    assert async_output.startswith("[")
