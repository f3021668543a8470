"""Installs NVIDIA's real bindings for the tests, in a separate directory under `sys.prefix`.

TensorRT-RTX is installed in full, and builds plans without a GPU. For TensorRT, only the bindings
are installed: stub libraries make them importable, so that their names and signatures can be read.
"""

import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

BINDINGS_DIRECTORY = Path(
    sys.prefix, "share", "plateful-test-bindings", sys.implementation.cache_tag
)

# For each release: its wheels, and the newest Python for which they are published.
WHEELS = {
    "rtx-1.7.1": (
        ["tensorrt-rtx-cu13-libs==1.7.1.116", "tensorrt-rtx-cu13-bindings==1.7.1.116"],
        (3, 14),
    ),
    "8.6.1": (["tensorrt-bindings==8.6.1"], (3, 11)),
    "10.3.0": (["tensorrt-cu12-bindings==10.3.0"], (3, 12)),
    "10.16.1": (["tensorrt-cu13-bindings==10.16.1.11"], (3, 13)),
    "11.4.0": (["tensorrt-cu13-bindings==11.4.0.106"], (3, 14)),
}
RTX_RELEASE, *RELEASES = WHEELS

LIBRARIES = ["nvinfer", "nvinfer_plugin", "nvonnxparser", "nvparsers"]
SYMBOLS = [
    "createInferBuilder_INTERNAL",
    "createInferRefitter_INTERNAL",
    "createInferRuntime_INTERNAL",
    "createNvOnnxParser_INTERNAL",
    "createNvOnnxParserRefitter_INTERNAL",
    "getBuilderPluginRegistry",
    "getNvOnnxParserVersion",
    "getPluginRegistry",
    "initLibNvInferPlugins",
    "_ZN11nvuffparser15createUffParserEv",
    "_ZN11nvuffparser8FieldMapC1EPKcPKvNS_9FieldTypeEi",
    "_ZN14nvcaffeparser117createCaffeParserEv",
    "_ZN14nvcaffeparser123shutdownProtobufLibraryEv",
]


def get_unsupported_reason(release):
    """Return the reason why `release` cannot be installed on this platform, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "its wheels are for x86-64 Linux"
    libc, version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 28):
        return "its wheels need glibc 2.28"
    if sys.implementation.name != "cpython" or sys.abiflags:
        return "its wheels are for the standard build of CPython"
    if sys.version_info[:2] > WHEELS[release][1]:
        return f"it has no wheel for Python {platform.python_version()}"
    if release != RTX_RELEASE and not shutil.which("cc"):
        return "its stub libraries need a C compiler"
    return None


def get_skip_reason(release):
    """Return the reason to skip a test that needs `release`, or None if it is installed."""
    if (BINDINGS_DIRECTORY / release).is_dir():
        return None
    reason = get_unsupported_reason(release) or f"run {Path(__file__).name}"
    return f"TensorRT {release} is missing: {reason}"


def compile_stub_libraries(directory, major_version):
    """Compile libraries in `directory` that export only the symbols that the bindings link to."""
    source = "".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in SYMBOLS)
    for library in LIBRARIES:
        target = directory / f"lib{library}.so.{major_version}"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", target]
        subprocess.run(command, input=source, text=True, check=True)


def install_release(release):
    """Install `release` atomically in its own directory."""
    BINDINGS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BINDINGS_DIRECTORY) as temporary_directory:
        staging_directory = Path(temporary_directory, release)
        pip_command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--only-binary",
            ":all:",
        ]
        subprocess.run(
            [*pip_command, "--target", staging_directory, *WHEELS[release][0]], check=True
        )
        if release != RTX_RELEASE:
            compile_stub_libraries(staging_directory / "tensorrt_bindings", release.split(".")[0])
        staging_directory.rename(BINDINGS_DIRECTORY / release)


def main():
    """Install every release that is missing and supports this platform."""
    for release in WHEELS:
        if (BINDINGS_DIRECTORY / release).is_dir():
            print(f"TensorRT {release}: already installed")
        elif reason := get_unsupported_reason(release):
            print(f"TensorRT {release}: skipped, because {reason}")
        else:
            install_release(release)
            print(f"TensorRT {release}: installed")


if __name__ == "__main__":
    main()
