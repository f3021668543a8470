"""Runs Plateful from a checkout, on a machine that has only Python (and Node.js, for `test`).

python3 run.py demo [IMAGES]            installs the package on this Python and runs `plateful demo`
python3 run.py test [PYTEST...]         installs the tools too, and runs the linters and the tests
python3 run.py test-device [PYTEST...]  runs the device's tests on JetPack's Python and NumPy
python3 run.py find-python VERSION      prints the path of that Python, such as 3.10
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
CURRENT_VERSION = "{}.{}".format(*sys.version_info)
WORKSTATION_TESTS = ["trainer", "console", "deploy/test_ansible.py"]
"""The paths under tests/ that need PyTorch, Playwright or Ansible."""


def run_command(*command: "str | Path", directory: "Path | None" = ROOT) -> None:
    """Run `command` in `directory`, and exit with its status if it fails."""
    if exit_status := subprocess.run(command, cwd=directory).returncode:
        sys.exit(exit_status)


def has_version(interpreter: Path, version: str) -> bool:
    """Return whether `interpreter` runs and is Python `version`. An inactive pyenv shim is not."""
    command = [str(interpreter), "-c", "import sys; print(*sys.version_info[:2], sep='.')"]
    return (
        os.access(interpreter, os.X_OK)
        and subprocess.run(command, capture_output=True, text=True).stdout.strip() == version
    )


def find_python(version: str) -> Path:
    """Return an interpreter of `version` from PATH, pyenv, uv or `.venv/pythonVERSION`, or exit."""
    pyenv_root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    directories = [
        *map(Path, os.get_exec_path()),
        *pyenv_root.glob(f"versions/{version}*/bin"),
        *Path.home().glob(f".local/share/uv/python/cpython-{version}*/bin"),
        ROOT / f".venv/python{version}/bin",
    ]
    candidates = [Path(sys.executable), *(path / f"python{version}" for path in directories)]
    for interpreter in candidates:
        if has_version(interpreter, version):
            return interpreter
    sys.exit(f"Python {version} is required: run `uv python install {version}`, then try again.")


def install_environment(name: str, version: str, *pip_arguments: str) -> Path:
    """Install into `.venv/NAME` on Python `version`, and return its `bin` directory."""
    directory = ROOT / ".venv" / name
    if not ((directory / "bin/pip").exists() and has_version(directory / "bin/python", version)):
        run_command(find_python(version), "-m", "venv", "--clear", directory)
    print(f"Installing into {directory}", flush=True)
    run_command(directory / "bin/python", "-m", "pip", "install", "--quiet", *pip_arguments)
    return directory / "bin"


def run_demo(*arguments: str) -> None:
    """Run `plateful demo` from a regular installation on the current interpreter."""
    bin_directory = install_environment(f"demo-{CURRENT_VERSION}", CURRENT_VERSION, ".")
    run_command(bin_directory / "plateful", "demo", *arguments, directory=None)


def run_pytest(bin_directory: Path, *arguments: str) -> None:
    """Install TensorRT's bindings into the environment of `bin_directory`, and run pytest there."""
    if (data_directory := ROOT.parent / "shared/data").is_dir():
        os.environ.setdefault("PLATEFUL_DATA", str(data_directory))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning starves the other workers.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # The shortest spin: 2**4 cycles.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each daemon would compile the package again.
    run_command(bin_directory / "python", "tests/support/gpu/install_bindings.py")
    # Three workers keep two cores busy while tests wait for timeouts.
    run_command(bin_directory / "pytest", "--numprocesses=3", "--dist=loadfile", *arguments)


def check_console_scripts(bin_directory: Path) -> None:
    """Run the JavaScript linter and type checker. They call the Python in `bin_directory`."""
    if not shutil.which("npm"):
        sys.exit("Node.js 26 is required to check the console's scripts.")
    run_command("npm", "ci", "--no-audit", "--no-fund")
    run_command("env", f"PATH={bin_directory}:{os.environ['PATH']}", "npm", "run", "check")


def run_tests(*arguments: str) -> None:
    """Run the linters and pytest on the interpreter that `.python-version` names."""
    version = (ROOT / ".python-version").read_text().strip()
    bin_directory = install_environment("dev", version, "--editable", ".[dev]")
    run_command(bin_directory / "ruff", "check")
    run_command(bin_directory / "ruff", "format", "--check")
    run_command(bin_directory / "mypy")
    run_command(bin_directory / "lint-imports", "--no-cache")
    check_console_scripts(bin_directory)
    run_pytest(bin_directory, *arguments)


def run_device_tests(*arguments: str) -> None:
    """Run the tests that need no development tools on JetPack 6's Python 3.10 and NumPy 1."""
    bin_directory = install_environment("device", "3.10", "--editable", ".[test]", "numpy<2")
    ignore_options = [f"--ignore=tests/{name}" for name in WORKSTATION_TESTS]
    run_pytest(bin_directory, *ignore_options, *arguments)


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("Plateful needs Python 3.10 or later.")
    subcommand, arguments = "".join(sys.argv[1:2]), sys.argv[2:]
    if subcommand == "demo":
        run_demo(*arguments)
    elif subcommand == "test":
        run_tests(*arguments)
    elif subcommand == "test-device":
        run_device_tests(*arguments)
    elif subcommand == "find-python" and len(arguments) == 1:
        print(find_python(*arguments))
    else:
        sys.exit(__doc__)
