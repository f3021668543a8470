"""The client commands, run as subprocesses against a real daemon."""

import json
import os

import pytest
from PIL import Image

from plateful.imaging.synthetic_dishes import draw_dish
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    encode_image,
    get_sample_counts,
    run_cli,
    write_files,
)


@pytest.fixture
def run_command(empty_client):
    """A function that runs a `plateful` command against an empty daemon."""
    return lambda *arguments, **options: run_cli(
        *arguments, "--server", empty_client.target, **options
    )


def parse_json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture
def image_directory(tmp_path):
    """Class directories with three images each, and operating system metadata files."""
    files = {
        f"{dish}/{seed}.JPG": create_jpeg(dish, seed) for dish in DISH_LABELS for seed in range(3)
    }
    ignored_files = [".DS_Store", "rice/._0.JPG", "rice/Thumbs.db", "__MACOSX/rice/x", "rice/0.AAE"]
    return write_files(tmp_path / "images", files | dict.fromkeys(ignored_files, b"metadata"))


def test_commands_teach_classify_forget_and_undo_a_class(run_command, image_directory, tmp_path):
    assert "There are no classes" in run_command("classes").stdout
    teach_result = run_command("teach", image_directory)
    assert teach_result.returncode == 0
    assert "Expected recall" in teach_result.stdout
    assert [
        (record["label"], record["samples"])
        for record in parse_json_lines(run_command("classes", "--json"))
    ] == [(dish, 3) for dish in DISH_LABELS]
    format_by_name = {
        "a.png": "PNG",
        "b.webp": "WEBP",
        "c.avif": "AVIF",
        "d.HEIC": "HEIF",
        "e": "JPEG",
    }
    query_directory = write_files(
        tmp_path / "queries",
        {
            name: encode_image(draw_dish("salad", 9), image_format)
            for name, image_format in format_by_name.items()
        },
    )
    result = run_command("classify", query_directory, "--json")
    assert result.returncode == 0
    assert [(record["file"], record["label"]) for record in parse_json_lines(result)] == [
        (str(query_directory / name), "salad") for name in format_by_name
    ]
    assert "forgot 'salad'" in run_command("forget", "salad").stdout
    write_files(tmp_path, {"sky.png": encode_image(Image.new("RGB", (99, 99), "blue"), "PNG")})
    (unknown,) = parse_json_lines(run_command("classify", tmp_path / "sky.png", "--json"))
    assert (unknown["label"], unknown["unknown_reason"]) == (None, "UNFAMILIAR")
    assert {"label", "confidence"} <= unknown["candidates"][0].keys()
    assert run_command("undo").returncode == 0
    assert "salad" in run_command("classify", query_directory / "e").stdout
    (status,) = parse_json_lines(run_command("status", "--json"))
    assert (status["release"], status["backend"], status["classes"]) == (0, "openvino", 3)
    assert "densenet21" in run_command("status").stdout
    assert [
        record["kind"]
        for record in parse_json_lines(run_command("history", "--last", "3", "--json"))
    ] == [
        "undo",
        "forget",
        "lesson",
    ]


def test_teach_and_classify_report_invalid_files_and_continue(
    run_command, empty_client, image_directory
):
    write_files(image_directory, {"rice/bad.jpg": b"no image", "stray.jpg": create_jpeg("rice")})
    teach_result = run_command("teach", image_directory, "--json")
    assert teach_result.returncode == 1
    assert {record["file"] for record in parse_json_lines(teach_result) if "error" in record} == {
        f"{image_directory}/rice/bad.jpg",
        f"{image_directory}/stray.jpg",
    }
    assert get_sample_counts(empty_client) == dict.fromkeys(DISH_LABELS, 3)
    result = run_command(
        "classify",
        image_directory / "rice/bad.jpg",
        image_directory / "gone.jpg",
        image_directory / "stray.jpg",
        "--json",
    )
    assert result.returncode == 1
    assert [record.get("reason") or record["label"] for record in parse_json_lines(result)] == [
        "NOT_AN_IMAGE",
        "UNREADABLE_FILE",
        "rice",
    ]
    assert "bad.jpg: not a JPEG" in result.stderr


def test_teach_reads_nested_non_ascii_directories_in_c_locale(run_command, empty_client, tmp_path):
    relative_paths = [
        "hot/寿司 set/1.jpg",
        "hot/寿司 set/more/2.jpg",
        "cold/[b]salad/" + os.fsdecode(b"\xff.jpg"),
    ]
    write_files(
        tmp_path, {name: create_jpeg("rice", seed) for seed, name in enumerate(relative_paths)}
    )
    assert run_command("teach", tmp_path, env=os.environ | {"LC_ALL": "C"}).returncode == 0
    assert get_sample_counts(empty_client) == {"寿司 set": 2, "[b]salad": 1}
    assert "[b]salad" in run_command("classes").stdout


def test_teach_rejects_ambiguous_class_directories(run_command, empty_client, tmp_path):
    write_files(
        tmp_path,
        {"pizza/day 1/a.jpg": create_jpeg("pizza"), "rice/day 1/a.jpg": create_jpeg("rice")},
    )
    assert "would both be the class 'day 1'" in run_command("teach", tmp_path).stderr
    assert "--label" in run_command("teach", tmp_path / "rice/day 1").stderr
    assert get_sample_counts(empty_client) == {}
    assert (
        run_command(
            "teach", "--label", "rice", tmp_path / "rice", tmp_path / "pizza/day 1/a.jpg"
        ).returncode
        == 0
    )
    assert get_sample_counts(empty_client) == {"rice": 2}


def test_commands_edit_attributes_menus_and_samples(
    run_command, empty_client, image_directory, tmp_path
):
    run_command("teach", image_directory)
    write_files(tmp_path, {"menu.csv": b"Dish;Price\nRice;3,50\nsoup;2\n"})
    assert "'soup'" in run_command("attributes", "import", tmp_path / "menu.csv").stderr
    run_command("attributes", "set", "rice", "Allergens=soy, egg", "shelf=4")
    run_command("rename", "salad", "greens")
    run_command("menu", "set", "today", "rice", "greens")
    assert "rice, greens" in run_command("menu", "list").stdout
    (prediction,) = parse_json_lines(
        run_command(
            "classify",
            image_directory / "rice/0.JPG",
            "--menu",
            "today",
            "--matches",
            "1",
            "--json",
        )
    )
    assert prediction["attributes"] == {
        "sku": "",
        "price": "3.50",
        "allergens": ["soy", "egg"],
        "custom": {"shelf": "4"},
        "no_allergens": False,
        "currency": "",
        "pinned_price": "",
        "description": "",
        "by_name": False,
        "barcodes": [],
    }
    sample_id = prediction["matches"][0]["sample_id"]
    run_command("samples", "save", sample_id, tmp_path / "saved.jpg")
    run_command("samples", "delete", sample_id)
    assert len(parse_json_lines(run_command("samples", "list", "rice", "--json"))) == 2
    run_command("correct", tmp_path / "saved.jpg", "rice")
    assert get_sample_counts(empty_client)["rice"] == 3
    assert run_command("purge", input="n").returncode == 1
    assert "purged" in run_command("purge", "--yes").stdout


def test_errors_are_one_line_with_cause_or_remedy(run_command, tmp_path):
    assert "plateful serve" in run_cli("status", "--server", tmp_path / "socket").stderr
    result = run_command("forget", "soup")
    assert (result.returncode, result.stderr) == (1, "Error: there is no class 'soup'\n")


def test_demo_classifies_held_out_images_across_restart(image_directory, tiny_weights):
    result = run_cli("demo", image_directory, "--weights", tiny_weights)
    assert result.returncode == 0
    assert "Of 3 held-out images, 3 have the correct class first" in result.stdout
    assert "same after the restart" in result.stdout


def test_status_prints_size_of_whole_data_directory(start_daemon, tmp_path):
    client = start_daemon().client
    initial_mib = client.status().data_directory_bytes / 2**20
    write_files(tmp_path, {"data/replaced-1/lessons.sqlite": bytes(20 << 20)})
    output = run_cli("status", "--server", client.target).stdout
    (line,) = (line for line in output.splitlines() if line.startswith("Directory "))
    assert float(line.split()[1]) == pytest.approx(initial_mib + 20, abs=1)


def test_classify_draw_writes_owner_only_file(client, tmp_path):
    write_files(tmp_path, {"tray.jpg": create_jpeg("rice")})
    options = ["--items", "--draw", tmp_path / "drawn", "--server", client.target]
    result = run_cli("classify", tmp_path / "tray.jpg", *options, umask=0)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "drawn/tray.items.png").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "drawn").stat().st_mode & 0o777 == 0o700
