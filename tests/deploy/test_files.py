"""Static checks of the deployment scripts and systemd units."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def run_command(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_scripts_are_executable_and_pass_shellcheck(require_programs, jetson):
    require_programs("shellcheck")
    names = ("install.sh", "mount-data", "plateful", "mender/plateful", "../../.ci/run")
    scripts = [*(jetson / name for name in names), *Path(__file__).parent.glob("*.sh")]
    result = run_command("shellcheck", *scripts)
    assert result.returncode == 0, result.stdout
    assert all(script.stat().st_mode & 0o100 for script in scripts)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--trust", "missing.pub"], "--trust requires an existing file"),
        (["--bundle"], "--bundle requires an existing file"),
        (["--kiosk", "no such user"], "--kiosk requires an existing user"),
        (["--camera", __file__], "--camera requires an existing NAME.toml"),
        (["--fast"], "unknown option '--fast'"),
    ],
)
def test_installer_rejects_invalid_options_while_parsing(jetson, arguments, expected_error):
    result = run_command(jetson / "install.sh", *arguments, "--help")
    assert result.returncode == 1
    assert expected_error in result.stdout


def test_units_pass_systemd_verification_and_security_threshold(require_programs, jetson, tmp_path):
    require_programs("systemd-analyze")
    for source in jetson.glob("*.service"):
        text = re.sub(r"/opt/plateful/\S+", sys.executable, source.read_text())
        (tmp_path / source.name).write_text(text)
    result = run_command("systemd-analyze", "verify", *tmp_path.iterdir())
    assert result.returncode == 0, result.stdout
    assert "plateful" not in result.stdout
    for unit in tmp_path / "plateful.service", tmp_path / "plateful-watch@.service":
        result = run_command(
            "systemd-analyze", "security", "--offline=true", "--threshold=30", unit
        )
        assert result.returncode == 0, result.stdout


def test_sandbox_allows_gpu_access(jetson):
    directives = "PrivateDevices|Device.*|ProtectClock|PrivateUsers|MemoryDeny.*|ProcSubset"
    text = (jetson / "plateful.service").read_text()
    assert not re.search(f"^({directives})=", text, re.MULTILINE)
