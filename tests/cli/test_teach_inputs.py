"""`plateful teach` on annotation formats and symlinks, and commands in the C locale."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from plateful.cli import main
from support.annotation_files import ITEMS, create_tray_jpeg, format_coco, format_yolo
from support.helpers import create_jpeg, get_sample_counts, run_cli, write_files


def invoke_cli(client, *arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--server", client.target])


@pytest.mark.parametrize(
    "files",
    [
        {"all.json": format_coco([*ITEMS, ("rice", (5, 5, 6, 5))])},
        {
            "labels/a.txt": format_yolo() + b"1 0.5 0.5 0.005 0",
            "classes.txt": "crème\nrice".encode(),
        },
    ],
)
def test_teach_learns_boxes_and_warns_of_tiny_box(empty_client, tmp_path, files):
    write_files(tmp_path, files | {"images/a.jpg": create_tray_jpeg()})
    result = invoke_cli(empty_client, "teach", tmp_path)
    assert (result.exit_code, "skipped a box of 'rice'" in result.stderr) == (0, True)
    assert get_sample_counts(empty_client) == {"background": 1, "crème": 1, "rice": 1}


def test_teach_changes_nothing_if_annotations_are_unreadable(empty_client, tmp_path):
    write_files(tmp_path, {"lunch/a.jpg": create_tray_jpeg(), "labels/a.txt": format_yolo()})
    result = invoke_cli(empty_client, "teach", "--json", tmp_path)
    assert (result.exit_code, json.loads(result.stdout)["reason"]) == (1, "BAD_TABLE")
    assert get_sample_counts(empty_client) == {}


def test_commands_skip_symlink_loops_with_a_warning(empty_client, tmp_path):
    directory = write_files(tmp_path / "rice", {"a.jpg": create_jpeg("rice")})
    (directory / "loop.jpg").symlink_to("loop.jpg")
    (directory / "parent").symlink_to(".")
    for arguments in (
        ["teach", tmp_path],
        ["teach", "--label", "rice", directory / "a.jpg", directory / "loop.jpg"],
        ["classify", directory],
    ):
        result = invoke_cli(empty_client, *arguments)
        assert (result.exit_code, "loop.jpg: skipped a symlink" in result.stderr) == (0, True)
    assert get_sample_counts(empty_client) == {"rice": 2}


def test_commands_accept_non_ascii_arguments_in_c_locale(empty_client, tmp_path):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    environment["PLATEFUL_SERVER"] = f"unix:{tmp_path}/é"
    (tmp_path / "é").symlink_to(empty_client.target.removeprefix("unix:"))
    image_path = write_files(tmp_path, {"寿司.jpg": create_jpeg("rice")}) / "寿司.jpg"
    assert run_cli("teach", "--label", "寿司", image_path, env=environment).returncode == 0
    assert get_sample_counts(empty_client) == {"寿司": 1}
    assert str(image_path) in run_cli("classify", image_path, env=environment).stdout
    program = "import sys, plateful.client as c; c.Client().classify(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, image_path], env=environment, check=True)
