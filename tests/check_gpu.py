"""Runs every GPU check on this checkout in a few minutes, with no network.

    python tests/check_gpu.py [--weights DIRECTORY] [--images DIRECTORY] [CHECK...]

It needs Plateful's dependencies, pytest, Hypothesis, ONNX Runtime, pycuda, cuda-bindings and
TensorRT or TensorRT-RTX; `finetune` also needs the trainer's dependencies. A failed check does not
stop the others, and the exit status is the number that failed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE_DIRECTORIES = [str(ROOT / name) for name in ("edge", "trainer", "tests", ".")]
MIN_BACKEND_AGREEMENT = 0.97
"""The fraction of top-1 labels that must match. A heuristic: FP16 rounding can flip a near tie."""


def run_python(*arguments):
    """Run this interpreter with `arguments` in the repository's root; raise if it fails."""
    subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, check=True)


class Inputs:
    """The weights, bundle and images of the checks: the given ones, or else generated ones."""

    def __init__(self, directory, weights, images):
        self.directory, self._weights, self._images = directory, weights, images

    @cached_property
    def weights(self):
        """The path of the DenseNet weights."""
        import safetensors.numpy

        from support.random_densenet import create_random_weights

        if self._weights:
            return self._weights
        path = self.directory / "model.safetensors"
        safetensors.numpy.save_file(create_random_weights("densenet201"), path)
        return path

    @cached_property
    def detector_weights(self):
        """A directory with the given detector's weights, or else with tiny random ones."""
        from plateful.inference.weights import OWLVIT
        from support.random_owlvit import write_random_owlvit_weights

        if self._weights and (self._weights / OWLVIT.name).exists():
            return self._weights
        return write_random_owlvit_weights(self.directory / "detector")

    @cached_property
    def bundle_path(self):
        """The path of a default bundle that is created from `weights`."""
        from plateful.inference.default_bundle import create_default_bundle

        return create_default_bundle(self.directory / "default.plateful", self.weights).path

    @cached_property
    def images(self):
        """A directory with `train/CLASS/` and `test/CLASS/`."""
        from plateful.imaging.synthetic_dishes import DISHES, draw_dish

        if self._images:
            return self._images
        for dish in DISHES:
            for seed in range(40):
                directory = self.directory / "images" / ("train" if seed < 30 else "test") / dish
                directory.mkdir(parents=True, exist_ok=True)
                draw_dish(dish, seed).save(directory / f"{seed}.jpg")
        return self.directory / "images"


def check_tests(inputs):
    """Run the tests marked `gpu`."""
    from plateful.engines.tensorrt import is_gpu_present

    assert is_gpu_present(), "no NVIDIA GPU was found, so every test would be skipped"
    run_python("-m", "pytest", "-q", "-m", "gpu", "--tb=short", "tests/engines")


def check_benchmark(inputs):
    """Run the GPU latency benchmark."""
    run_python("-m", "benchmarks.gpu", inputs.bundle_path)


def predict_labels(client, paths):
    """Return the top-1 label of each image, classifying them concurrently."""
    with ThreadPoolExecutor(8) as pool:
        return [response.candidates[0].label for response in pool.map(client.classify, paths)]


def check_daemon(inputs):
    """Teach and classify through gRPC on the CPU and the GPU, then update and restart."""
    from benchmarks.release_factory import ReleaseFactory
    from plateful.testing.daemon_process import launch_daemon

    samples = [(path.parent.name, path) for path in sorted(inputs.images.glob("train/*/*"))]
    paths = sorted(inputs.images.glob("test/*/*"))
    release_factory, predictions = ReleaseFactory(inputs.directory), {}
    for backend in ("cpu", "tensorrt"):
        options = "--backend", backend, "--precision", "float", *release_factory.trust_arguments
        options += "--weights", inputs.detector_weights
        with launch_daemon(
            inputs.directory / backend, "--bundle", inputs.bundle_path, *options
        ) as daemon:
            daemon.client.learn(samples)
            predictions[backend] = labels = predict_labels(daemon.client, paths)
            for path in paths[:200]:
                daemon.client.classify(path)
            status = daemon.client.status()
            correct_count = sum(map(str.__eq__, labels, (path.parent.name for path in paths)))
            print(
                f"{status.device}, {status.precision}: top-1 {correct_count} of {len(paths)}, "
                f"{status.classify_milliseconds:.1f} ms an image in the daemon"
            )
            assert (status.backend == "tensorrt") == (backend == "tensorrt")
            assert not status.warnings, status.warnings
    agreement = sum(map(str.__eq__, *predictions.values())) / len(paths)
    print(f"The CPU and the GPU agree on {agreement:.1%} of the images")
    assert agreement >= MIN_BACKEND_AGREEMENT

    with launch_daemon(inputs.directory / "tensorrt", *options) as daemon:
        client = daemon.client
        expected_candidates = [client.classify(path).candidates for path in paths[:20]]
        while client.status().detector_state == "loading":  # It may build its engine.
            time.sleep(1)
        assert client.status().detector_engine.startswith("tensorrt"), client.status().warnings
        assert client.classify_items(paths[0]).HasField("totals")
        with ThreadPoolExecutor(1) as pool:
            update = pool.submit(client.install, release_factory.create_release(1), force=True)
            while not update.done():
                client.classify(paths[0])
        assert (update.result().release, update.result().backend) == (1, "tensorrt")
        client.roll_back()
        assert [client.classify(path).candidates for path in paths[:20]] == expected_candidates
    assert daemon.process.returncode == 0


def check_finetune(inputs):
    """Fine-tune for two epochs on CUDA, and serve the bundle."""
    import torch

    from plateful.testing.daemon_process import launch_daemon

    assert torch.cuda.is_available(), "PyTorch has no CUDA device"
    bundle_path = inputs.directory / "finetuned.plateful"
    options = "--weights", inputs.weights, "--epochs", 2, "--no-distill", "--out", bundle_path
    run_python("-m", "plateful_trainer", "finetune", inputs.images, "--model", "fast", *options)
    with launch_daemon(inputs.directory / "finetuned", "--bundle", bundle_path) as daemon:
        status = daemon.client.status()
        print(f"The fine-tuned bundle serves on {status.backend} in {status.precision}")


CHECKS = {
    "tests": check_tests,
    "benchmark": check_benchmark,
    "daemon": check_daemon,
    "finetune": check_finetune,
}


def main():
    """Run the selected checks, and return the number that failed."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}; by default all")
    resolve_path = lambda text: Path(text).resolve()  # noqa: E731
    parser.add_argument("--weights", type=resolve_path, help="DenseNet-201's model.safetensors")
    parser.add_argument("--images", type=resolve_path, help="has train/CLASS/ and test/CLASS/")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"unknown checks: {', '.join(sorted(unknown))}")
    sys.path[:0] = SOURCE_DIRECTORIES
    sys.stdout.reconfigure(line_buffering=True)
    search_path = [*SOURCE_DIRECTORIES, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(search_path), HF_HUB_OFFLINE="1")

    results = {}
    with tempfile.TemporaryDirectory() as directory:
        inputs = Inputs(Path(directory), arguments.weights, arguments.images)
        for name in arguments.checks or CHECKS:
            print(f"== {name}")
            start_time, outcome = time.monotonic(), "passed"
            try:
                CHECKS[name](inputs)
            except Exception:
                traceback.print_exc()
                outcome = "FAILED"
            results[name] = f"{outcome} in {time.monotonic() - start_time:.0f} s"
    for name, result in results.items():
        print(f"{name}: {result}")
    return sum(result.startswith("FAILED") for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
