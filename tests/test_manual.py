"""Checks the README and the docs against the code: commands, links, reasons, roles and paths."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from plateful import errors
from plateful.rpc import roles, statuses
from support.helpers import DISH_LABELS, create_jpeg, write_files

ROOT = Path(__file__).parent.parent
PACKAGE_ROOT = ROOT / "edge/plateful"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_readme_commands_teach_and_classify(pretrained_weights, tmp_path):
    """The `run.py` and `pip` lines are omitted: CI runs them, and the package is installed."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    commands = [c for c in blocks.splitlines() if not c.startswith(("python3 run", "pip "))]
    images = {f"photos/{d}/{n}.jpg": create_jpeg(d, n) for d in DISH_LABELS for n in range(5)}
    write_files(tmp_path, images | {"lunch.jpg": create_jpeg("salad")})
    with tempfile.TemporaryDirectory() as socket_directory:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PLATEFUL_SERVE")}
        environment |= {"XDG_DATA_HOME": str(tmp_path), "XDG_RUNTIME_DIR": socket_directory}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        # A failed command must also terminate the daemon, which holds the pipe open.
        shell = ["bash", "-ec", "\n".join(["trap 'kill 0' EXIT", *commands])]
        options = {"cwd": tmp_path, "env": environment, "start_new_session": True, "text": True}
        with subprocess.Popen(shell, stdout=subprocess.PIPE, **options) as process:
            try:
                output_lines = []
                while (line := process.stdout.readline()) and "http://127.0.0.1" not in line:
                    output_lines.append(line)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
    assert re.search(r"^lunch.jpg +salad \d+%", "".join(output_lines), re.MULTILINE), output_lines
    assert line, "the console printed no URL"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_api_page_lists_every_role_and_method():
    page = (ROOT / "docs/api.md").read_text()
    for role, methods in roles.METHODS_BY_ROLE.items():
        assert f"| `{role}` |" in page
        assert all(f"`{method.partition('/')[2]}`" in page for method in methods)


def test_api_page_lists_every_reason_with_its_status_code():
    lines = (ROOT / "docs/api.md").read_text().splitlines()
    for error_class in vars(errors).values():
        if isinstance(error_class, type) and not error_class.__subclasses__():
            reason, code = error_class.reason(), statuses.error_to_status(error_class("")).code.name
            assert any(f"`{reason}`" in line and code in line for line in lines), error_class


def test_development_page_names_only_existing_modules():
    paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/development.md").read_text())
    assert paths
    assert [p for p in paths if not any((root / p).exists() for root in (ROOT, PACKAGE_ROOT))] == []


def test_development_page_traces_only_existing_functions():
    page = (ROOT / "docs/development.md").read_text()
    steps = re.findall(r"^\| `(\S+\.py)` \| `([\w.]+)` \|", page, re.MULTILINE)
    assert steps
    for path, qualified_name in steps:
        defined_names = re.findall(r"(?:def|class) (\w+)", (PACKAGE_ROOT / path).read_text())
        assert set(qualified_name.split(".")) <= set(defined_names), path
