"""Launchers of the peer servers that Plateful is timed against."""

import json
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import grpc

import run
from benchmarks import common
from plateful.client import Client
from plateful.domain.models import ModelName
from plateful.engines.tensorrt.float32 import convert_to_float32
from plateful.inference import owlvit
from plateful.inference.tensor_files import TensorFile
from plateful.inference.weights import OWLVIT, fetch_weights

ClassifyFunction = Callable[[bytes], object]
Samples = Sequence[tuple[str, Path]]

_REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
_TIMEOUT_SECONDS = 120


def _write_float32_graph(serialized_model: bytes) -> str:
    path = common.create_temporary_directory() / "graph.onnx"
    path.write_bytes(convert_to_float32(serialized_model))
    return str(path)


@cache
def _get_graph_paths(model: ModelName) -> list[str]:
    """Return the paths of the image encoders of `model`, in float32."""
    encoders = common.get_default_bundle(model).encoders
    return [_write_float32_graph(encoder.graph.read_model()) for encoder in encoders]


@contextmanager
def _launch_process(*command: str | Path) -> Iterator[None]:
    """Run `command`, with this checkout on its import path, until the block exits."""
    python_path = os.pathsep.join([str(_REPOSITORY_ROOT), str(_REPOSITORY_ROOT / "edge")])
    with subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": python_path},
        cwd=common.create_temporary_directory(),
        stdout=subprocess.DEVNULL,
    ) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def launch_baseline_server(
    model: ModelName, thread_count: int, samples: Samples, computes_bills: bool = False
) -> Iterator[ClassifyFunction]:
    """Yield Classify, or ClassifyItems, of a `baseline_server` that has learned `samples`."""
    address, detector_path = f"unix:{common.create_temporary_directory()}/socket", ""
    if computes_bills:
        detector_path = _write_float32_graph(owlvit.write_graph(TensorFile(fetch_weights(OWLVIT))))
    arguments = (address, str(thread_count), detector_path, *_get_graph_paths(model))
    with _launch_process(sys.executable, "-m", "benchmarks.baseline_server", *arguments):
        with grpc.insecure_channel(address) as channel:
            grpc.channel_ready_future(channel).result(_TIMEOUT_SECONDS)
        with Client(address) as client:
            client.learn(samples)
            yield client.classify_items if computes_bills else client.classify


def _install_mlserver() -> Path:
    """Return MLServer's virtual environment, which is separate because its pins conflict."""
    environment = _REPOSITORY_ROOT / ".venv/mlserver"
    if not (environment / "bin/mlserver").exists():
        interpreter = run.find_python("3.12")  # The newest that MLServer accepts.
        subprocess.run([interpreter, "-m", "venv", "--clear", environment], check=True)
        requirements = ["mlserver==1.7.1", "onnxruntime", "pillow"]
        # These two must have the same version, which pip does not resolve by itself.
        requirements += [
            f"opentelemetry-instrumentation-{name}==0.60b1" for name in ("fastapi", "grpc")
        ]
        subprocess.run([environment / "bin/pip", "install", "--quiet", *requirements], check=True)
    return environment


def _write_mlserver_settings(model: ModelName, grpc_port: int, thread_count: int) -> Path:
    """Return a new model directory for `mlserver start`."""
    server_settings = {
        "host": "127.0.0.1",
        "grpc_port": grpc_port,
        "http_port": common.find_free_port(),
        "grpc_max_message_length": 2**28,
        # The access log, worker processes and metrics would each add latency.
        "debug": False,
        "parallel_workers": 0,
        "metrics_endpoint": None,
    }
    model_settings = {
        "name": "food",
        "implementation": "benchmarks.mlserver_model.BaselineModel",
        "parameters": {
            "extra": {"graph_paths": _get_graph_paths(model), "thread_count": thread_count}
        },
    }
    directory = common.create_temporary_directory()
    (directory / "settings.json").write_text(json.dumps(server_settings))
    (directory / "model-settings.json").write_text(json.dumps(model_settings))
    return directory


@contextmanager
def launch_mlserver(
    model: ModelName, thread_count: int, samples: Samples
) -> Iterator[ClassifyFunction]:
    """Yield the classify function of an MLServer that has learned `samples`."""
    environment, port = _install_mlserver(), common.find_free_port()
    model_directory = _write_mlserver_settings(model, port, thread_count)
    messages = runpy.run_path(str(next(environment.glob("lib/*/*/mlserver/grpc/dataplane_pb2.py"))))
    with (
        _launch_process(environment / "bin/mlserver", "start", model_directory),
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):

        def call_rpc(method: str, **fields: object) -> object:
            request = messages[f"{method}Request"](**fields).SerializeToString()
            stub = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")  # type: ignore[var-annotated]
            response = stub(request, _TIMEOUT_SECONDS, wait_for_ready=True)
            return messages[f"{method}Response"].FromString(response)

        def run_inference(*tensors: list[bytes]) -> object:
            inputs = [
                {"datatype": "BYTES", "shape": [len(items)], "contents": {"bytes_contents": items}}
                for items in tensors
            ]
            return call_rpc("ModelInfer", model_name="food", inputs=inputs)

        while not getattr(call_rpc("ServerReady"), "ready", False):
            time.sleep(0.2)
        run_inference(
            [path.read_bytes() for _, path in samples], [label.encode() for label, _ in samples]
        )
        yield lambda image: run_inference([image])
