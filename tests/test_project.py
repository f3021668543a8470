"""Tests of properties of the package as a whole."""

import subprocess
import sys


def test_client_and_cli_import_no_inference_runtime():
    code = "import sys, plateful.cli; plateful.cli.main.list_commands(None); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "grpc" in module_names
    assert not {"numpy", "openvino", "tensorrt", "onnx", "PIL", "scipy"} & set(module_names)
