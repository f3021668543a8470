"""Generates the Python stubs: `python protos/generate.py [OUTPUT_DIRECTORY]`, by default `edge`."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

PROTO_DIRECTORY = Path(__file__).resolve().parent
_GENERATORS = ("python", "grpc_python", "mypy", "mypy_grpc")


def run_protoc(*arguments: str | Path) -> None:
    """Run grpcio-tools' protoc, with this environment's plugins on PATH."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", *arguments],
        env=os.environ | {"PATH": search_path},
        check=True,
    )


def generate_stubs(output_directory: Path) -> None:
    """Write the stubs of `plateful/`. Those of `google/rpc` come from googleapis-common-protos."""
    output_flags = [f"--{generator}_out={output_directory}" for generator in _GENERATORS]
    sources = sorted(PROTO_DIRECTORY.glob("plateful/**/*.proto"))
    run_protoc(f"-I{PROTO_DIRECTORY}", *output_flags, *sources)


if __name__ == "__main__":
    generate_stubs(Path(sys.argv[1]) if len(sys.argv) > 1 else PROTO_DIRECTORY.parent / "edge")
