"""Fixtures that tests in several directories use."""

import importlib
import os
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import safetensors.numpy
from hypothesis import settings

from benchmarks.release_factory import ReleaseFactory
from plateful.bundles.bundle import add_detector
from plateful.errors import NoWeights
from plateful.inference import detector_loader
from plateful.inference.default_bundle import create_default_bundle
from plateful.inference.detector_loader import DefaultDetector
from plateful.inference.owlvit import create_detector_model
from plateful.inference.weights import DENSENET, OWLVIT, SIGLIP_IMAGE, fetch_weights, find_weights
from plateful.system.files import compute_file_sha256
from plateful.testing.daemon_process import launch_daemon
from support import colour_detector
from support.gpu.install_bindings import BINDINGS_DIRECTORY, RTX_RELEASE, get_skip_reason
from support.helpers import DISH_LABELS, create_samples
from support.random_densenet import create_random_weights
from support.random_owlvit import write_random_owlvit_weights
from support.random_transformer import create_random_siglip_weights

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=3000)
settings.load_profile("seeded")
# A daemon that is given no bundle would otherwise write and load the accurate one.
os.environ["PLATEFUL_SERVE_MODEL"] = "fast"


@pytest.fixture(scope="session")
def dataset_directory():
    """`$PLATEFUL_DATA`; skips the test if it is not set."""
    if not os.environ.get("PLATEFUL_DATA"):
        pytest.skip("requires the datasets: set PLATEFUL_DATA")
    return Path(os.environ["PLATEFUL_DATA"])


@pytest.fixture(scope="session")
def pretrained_weights():
    """The path of the default pretrained weights; skips the test if they are unavailable."""
    try:
        return fetch_weights(DENSENET)
    except NoWeights as error:
        pytest.skip(f"requires the default weights: {error}")


@pytest.fixture
def tensorrt_rtx(monkeypatch):
    """The TensorRT-RTX bindings; skips the test if they are not installed."""
    if reason := get_skip_reason(RTX_RELEASE):
        pytest.skip(reason)
    monkeypatch.syspath_prepend(BINDINGS_DIRECTORY / RTX_RELEASE)
    importlib.import_module("tensorrt_rtx_libs")
    return importlib.import_module("tensorrt_rtx_bindings")


@pytest.fixture(scope="session")
def load_backbone():
    """A function that returns a pretrained backbone, or skips the test."""
    from plateful_trainer.models.backbones import load_network

    def load_or_skip(name):
        try:
            return load_network(name)
        except NoWeights as error:
            pytest.skip(str(error))

    return load_or_skip


@pytest.fixture(scope="session", autouse=True)
def tiny_detector_weights(tmp_path_factory):
    """A directory with a tiny random detector, which is every device's default `--weights`.

    It keeps a device whose bundle has no detector from writing and compiling the real one.
    """
    directory = write_random_owlvit_weights(tmp_path_factory.mktemp("detector"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLATEFUL_SERVE_WEIGHTS", str(directory))
        digest = compute_file_sha256(directory / OWLVIT.name)
        patch.setattr(detector_loader, "OWLVIT", replace(OWLVIT, sha256=digest))
        patch.setattr(
            detector_loader,
            "find_weights",
            lambda file, path: find_weights(file, path or directory),
        )
        yield directory


@pytest.fixture(scope="session")
def tiny_detector(tiny_detector_weights):
    """The `DetectorModel` of `tiny_detector_weights`."""
    return DefaultDetector(tiny_detector_weights / "tiny", tiny_detector_weights).load_model()


@pytest.fixture(scope="session")
def pretrained_detector():
    """The default `DetectorModel`; skips the test if its weights are unavailable."""
    try:
        return create_detector_model(fetch_weights(OWLVIT), OWLVIT.sha256)
    except NoWeights as error:
        pytest.skip(f"requires the default weights: {error}")


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """A directory with a small random DenseNet, which separates the synthetic dishes by colour."""
    directory = tmp_path_factory.mktemp("weights")
    safetensors.numpy.save_file(create_random_weights(), directory / "model.safetensors")
    return write_random_owlvit_weights(directory)


@pytest.fixture(scope="session")
def bundle(tiny_weights, tiny_detector):
    """A bundle of `tiny_weights`, with `tiny_detector`."""
    return add_detector(
        create_default_bundle(tiny_weights / "tiny.plateful", tiny_weights), tiny_detector
    )


@pytest.fixture(scope="session")
def tiny_accurate_weights(tmp_path_factory, tiny_weights):
    """`tiny_weights` and a small random SigLIP image encoder, in another directory."""
    directory = shutil.copytree(tiny_weights, tmp_path_factory.mktemp("accurate") / "weights")
    safetensors.numpy.save_file(create_random_siglip_weights(), directory / SIGLIP_IMAGE.name)
    return directory


@pytest.fixture(scope="session")
def release_factory(tmp_path_factory):
    """A `ReleaseFactory`, whose key and bundles the whole session shares."""
    return ReleaseFactory(tmp_path_factory.mktemp("fleet"))


@pytest.fixture
def small_tmpfs(tmp_path):
    """The mount point of a 24 MiB tmpfs."""
    (mount_point := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", mount_point]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("requires permission to mount a tmpfs")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


@pytest.fixture
def start_daemon(tmp_path, bundle):
    """A function that starts a daemon; every call uses the same data directory by default."""
    with ExitStack() as stack:
        yield lambda *options, data=tmp_path / "data", **launch_options: stack.enter_context(
            launch_daemon(data, "--bundle", bundle.path, *options, **launch_options)
        )


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory, bundle):
    """A client of a daemon that the tests of one module share; see support/colour_detector.py."""
    directory, program = tmp_path_factory.mktemp("data"), colour_detector.PROGRAM
    with launch_daemon(directory, "--bundle", bundle.path, program=program) as daemon:
        yield daemon.client


@pytest.fixture
def empty_client(shared_client):
    """A client of the shared daemon, after deleting all its classes and menus."""
    for menu in list(shared_client.menus()):
        shared_client.delete_menu(menu.name)
    for class_info in list(shared_client.classes(include_empty=True)):
        shared_client.forget(class_info.id, purge=True)
    return shared_client


@pytest.fixture
def client(empty_client):
    """A client of the shared daemon, which has three classes of four samples each."""
    empty_client.learn(create_samples(*DISH_LABELS))
    return empty_client


@pytest.fixture
def fault_directory(tmp_path):
    """The directory of fault files for `start_faulty_daemon`; see support/faulty_daemon.py."""
    (directory := tmp_path / "faults").mkdir()
    return directory


@pytest.fixture
def start_faulty_daemon(start_daemon, fault_directory):
    """`start_daemon`, with the faults in `fault_directory` injected."""
    return partial(
        start_daemon, program=[Path(__file__).parent / "support/faulty_daemon.py", fault_directory]
    )
