"""Import the GPU modules, and on failure exit with the name of the missing apt package.

Uses only the standard library, since install.sh also runs it before the environment exists.
"""

import argparse
import importlib
import re
import sys

# A missing library or module, its apt package, and whether that package is part of the driver.
# The first match applies.
_PACKAGES = [
    (r"tensorrt$", "python3-libnvinfer", False),
    (r"libnvdla_compiler\.", "nvidia-l4t-dla-compiler", True),
    (r"libcuda\.", "nvidia-l4t-cuda", True),
    (r"lib(cu|nvinfer|nvonnxparser|nvparsers|nvrtc|nvJitLink)", "nvidia-jetpack", False),
    (r"libnv", "nvidia-l4t-core", True),
]
# Container images have empty placeholders for the driver's libraries, hence "file too short".
_MISSING_DEPENDENCY = re.compile(
    r"(lib[\w.+-]+): (?:cannot open shared object file|file too short)|No module named '(\w+)'"
)


def find_package(error: Exception) -> tuple[str | None, bool]:
    """Return the apt package whose absence caused `error`, and whether it is a driver package."""
    if match := _MISSING_DEPENDENCY.search(str(error)):
        for pattern, package, is_driver in _PACKAGES:
            if re.match(pattern, match[1] or match[2]):
                return package, is_driver
    return None, False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="+")
    parser.add_argument("--allow-missing-driver", action="store_true", help="for image builds")
    arguments = parser.parse_args()
    for module in arguments.modules:
        try:
            importlib.import_module(module)
        except Exception as error:  # A broken native extension raises more than ImportError.
            package, is_driver = find_package(error)
            message = f"cannot import {module}: {type(error).__name__}: {error}"
            if not (is_driver and arguments.allow_missing_driver):
                sys.exit(f"{message}\nRun: sudo apt install {package}" if package else message)
            print(f"{message}\nThe container's host must provide {package}.", file=sys.stderr)


if __name__ == "__main__":
    main()
