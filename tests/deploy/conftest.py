import os
import shutil
import sys
from pathlib import Path

import pytest
from device_root import open_device_root


@pytest.fixture
def jetson():
    """The directory deploy/jetson."""
    return Path(__file__).parents[2] / "deploy/jetson"


@pytest.fixture
def require_programs(monkeypatch):
    """A function that skips the test if a program is not on PATH or in this environment."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def skip_if_missing(*programs):
        if missing := [program for program in programs if not shutil.which(program)]:
            pytest.skip(f"requires {', '.join(missing)}")

    return skip_if_missing


@pytest.fixture
def device_root(require_programs, tmp_path):
    require_programs("unshare", "nsenter", "mkfs.ext4", "useradd")
    with open_device_root(tmp_path) as root:
        yield root
