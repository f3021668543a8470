"""Synthetic images and small helpers that many test modules use."""

import io
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from plateful.imaging.synthetic_dishes import draw_dish

DISH_LABELS = ("pizza", "rice", "salad")
# Long enough for a heavily loaded machine; a passing test never waits this long.
_WAIT_TIMEOUT_SECONDS = 90
_CLI_TIMEOUT_SECONDS = 120


def encode_image(image, image_format="JPEG", **options):
    """Return `image` encoded in `image_format`, with Pillow's save `options`."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@cache
def create_jpeg(dish, seed=99):
    """Return a synthetic JPEG of `dish`. By default it differs from those of `create_samples`."""
    return encode_image(draw_dish(dish, seed))


def create_samples(*dishes, seeds=range(4)):
    """Return (label, JPEG) pairs for `Client.learn`, one for each dish and seed."""
    return [(dish, create_jpeg(dish, seed)) for dish in dishes for seed in seeds]


def get_sample_counts(client):
    """Return the number of samples of each class, by label."""
    return {class_info.label: class_info.samples for class_info in client.classes()}


def get_predictions(client):
    """Return the label and the exact candidate confidences for each of four held-out images."""
    responses = [client.classify(create_jpeg(dish)) for dish in (*DISH_LABELS, "tomato soup")]
    return [
        (response.label, [(item.label, item.confidence) for item in response.candidates])
        for response in responses
    ]


def write_files(root, files):
    """Write `files`, a mapping from relative path to bytes, under `root`; return `root`."""
    for relative_path, content in files.items():
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).write_bytes(content)
    return root


def fill_disk(mount_point, free_bytes=0):
    """Grow the file `mount_point/filler` until only `free_bytes` remain free."""
    (reserved_path := mount_point / "reserved").write_bytes(bytes(free_bytes))
    with suppress(OSError), (mount_point / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    reserved_path.unlink()


def inject_engine_failure(client, fault_path):
    """Keep the fault at `fault_path` active until the health status is NOT_SERVING.

    Returns when the daemon has restarted. faulty_daemon.py describes the fault files.
    """
    health_updates = health_pb2_grpc.HealthStub(client._channel).Watch(
        health_pb2.HealthCheckRequest(), _WAIT_TIMEOUT_SECONDS
    )
    assert next(health_updates).status == health_pb2.HealthCheckResponse.SERVING
    fault_path.write_text("always")
    with ThreadPoolExecutor() as pool:
        pool.submit(client.classify, create_jpeg("rice"))
        assert next(health_updates).status == health_pb2.HealthCheckResponse.NOT_SERVING
        fault_path.unlink()
    with suppress(grpc.RpcError):
        next(health_updates)


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(predicate):
    """Poll `predicate` and return its first truthy result; fail the test on timeout."""
    deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still {result!r} after {_WAIT_TIMEOUT_SECONDS} s"
        time.sleep(0.02)
    return result


def run_cli(*arguments, **options):
    """Run `plateful ARGUMENTS` in a new process, and return its `CompletedProcess`."""
    command = [sys.executable, "-m", "plateful", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=_CLI_TIMEOUT_SECONDS, **options
    )
