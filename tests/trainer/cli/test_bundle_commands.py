"""Short runs of `plateful-train finetune`, `inspect` and `bundle`, mostly with a tiny network."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest
import safetensors.numpy
from PIL import Image

from plateful.bundles.bundle import read_bundle, write_bundle
from plateful.inference.weights import SIGLIP_IMAGE
from plateful.testing.daemon_process import launch_daemon
from plateful_trainer.datasets.loading import load_dataset
from support import tiny_backbones
from support.helpers import DISH_LABELS, create_jpeg, get_sample_counts, write_files
from support.random_densenet import create_random_weights

LABELS = ["pizza", "rice", "<b>salad"]
TORCHRUN_ARGUMENTS = [
    *("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"),
    *("--nproc-per-node", "2"),
]
TRAINING_OPTIONS = ["--backbone", "densenet121", "--epochs", "2", "--batch", "4", "--no-distill"]


def run_subprocess(*arguments, launcher=(), exit_code=0, cwd=None, **variables):
    """Run the trainer, assert that it has no deprecation warning, and return its stderr."""
    tests_directory = str(Path(tiny_backbones.__file__).parents[1])
    python_path = os.pathsep.join([tests_directory, *map(os.path.abspath, sys.path)])
    result = subprocess.run(
        [sys.executable, *launcher, "-m", tiny_backbones.__name__, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": python_path, "PYTHONWARNINGS": "default"} | variables,
    )
    assert result.returncode == exit_code, result.stderr
    assert not re.search("(Deprecation|Future)Warning", result.stderr), result.stderr
    return result.stderr


def write_dataset(directory, seeds):
    pairs = zip(LABELS, DISH_LABELS, strict=True)
    files = {f"{label}/{n}.jpg": create_jpeg(dish, n) for label, dish in pairs for n in seeds}
    return write_files(directory, files)


@pytest.fixture(scope="module")
def run_tiny_trainer(run_trainer):
    return tiny_backbones.use_tiny_backbones()(run_trainer)


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("dataset"), range(5))


@pytest.fixture(scope="module")
def options(tiny_accurate_weights, tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    safetensors.numpy.save_file(create_random_weights(), directory / "model.safetensors")
    shutil.copy(tiny_accurate_weights / SIGLIP_IMAGE.name, directory)
    return [*TRAINING_OPTIONS, "--weights", directory]


@pytest.fixture(scope="module")
def finetuned_bundle(run_tiny_trainer, dataset_root, options, tmp_path_factory):
    path = tmp_path_factory.mktemp("output") / "tuned.plateful"
    run_tiny_trainer("finetune", dataset_root, *options, "--lessons", 3, "--out", path)
    return read_bundle(path)


def test_initial_samples_are_learned_only_at_the_first_start(finetuned_bundle, tmp_path):
    with launch_daemon(tmp_path, "--bundle", finetuned_bundle.path) as daemon:
        client = daemon.client
        assert get_sample_counts(client) == dict.fromkeys(LABELS, 3)
        assert [
            client.classify(create_jpeg(dish)).candidates[0].label for dish in DISH_LABELS
        ] == LABELS
        assert "fine-tuned" in client.status().model
        stored = {hashlib.sha256(m.photo.encoded).digest() for m in client.export_samples()}
        assert stored < finetuned_bundle.read_training_image_digests()
        client.forget("rice")
    with launch_daemon(tmp_path, "--bundle", finetuned_bundle.path) as daemon:
        assert "rice" not in get_sample_counts(daemon.client)


def test_finetune_writes_a_masked_accurate_bundle_and_two_images(finetuned_bundle):
    assert [e.name for e in finetuned_bundle.encoders] == ["densenet121, fine-tuned", "siglip2"]
    assert finetuned_bundle.encoders[0].mask.mean() <= 0.65
    assert finetuned_bundle.manifest.learner.sharpness
    directory = finetuned_bundle.path.parent
    expected = ["tuned.augmentation.jpg", "tuned.mask.png", "tuned.plateful"]
    assert sorted(path.name for path in directory.iterdir()) == expected
    for name in expected[:2]:
        with Image.open(directory / name) as image:
            assert image.width > 1000


def test_inspect_shows_the_provenance(run_trainer, finetuned_bundle, dataset_root, tmp_path):
    provenance = json.loads(run_trainer("inspect", finetuned_bundle.path, "--json"))["provenance"]
    moved_root = shutil.copytree(dataset_root, tmp_path / "moved")
    assert provenance["dataset_digest"] == load_dataset([moved_root], tmp_path).digest
    assert (provenance["seed"], provenance["parent"]) == (0, "")
    assert provenance["settings"].items() >= {"batch_size": 4, "learning_rate": 1e-4}.items()
    assert provenance["metrics"]["training_image_count"] == 12
    assert provenance["metrics"]["validation_loss"] > 0
    assert datetime.fromisoformat(provenance["date"]).tzinfo
    assert re.search(r"Batch size +4\n", run_trainer("inspect", finetuned_bundle.path))


def test_finetune_continues_from_a_bundle_and_inherits_its_images(
    run_tiny_trainer, finetuned_bundle, dataset_root, tmp_path
):
    new_root, path = write_dataset(tmp_path / "new", range(5, 8)), tmp_path / "child.plateful"
    arguments = ["finetune", new_root, "--weights", finetuned_bundle.path, "--model", "fast"]
    arguments += ["--epochs", 1, "--batch", 6, "--no-distill", "--no-mask", "--out", path]
    output = run_tiny_trainer(*arguments, "--backbone", "densenet201", exit_code=2)
    assert "has backbone=densenet121" in output
    run_tiny_trainer(*arguments)
    child, parent_digest = read_bundle(path), hashlib.sha256(finetuned_bundle.path.read_bytes())
    assert child.manifest.provenance.parent == parent_digest.hexdigest()
    assert child.read_training_image_digests() > finetuned_bundle.read_training_image_digests()
    splits = tmp_path / "splits"
    write_dataset(splits / "train", range(10, 12))
    write_dataset(splits / "test", range(8))
    dataset = load_dataset([splits], tmp_path, bundles=[child])
    assert [exclusion.count for exclusion in dataset.exclusions] == [12 + 6]
    assert len(dataset.test) == 3 + 3  # The validation images of both runs.


def test_finetune_keeps_the_spread_of_a_default_parent(
    run_tiny_trainer, bundle, dataset_root, options, tmp_path
):
    encoders = [replace(bundle.encoders[0], name="timm/densenet201.tv_in1k")]
    parent = write_bundle(tmp_path / "parent", bundle.manifest, encoders)
    arguments = [*options[2:], "--epochs", 1, "--weights", parent.path, "--no-mask"]
    run_tiny_trainer("finetune", dataset_root, *arguments, "--out", tmp_path / "child")
    (encoder,) = read_bundle(tmp_path / "child").encoders
    assert encoder.settings.spread >= encoders[0].settings.spread


def test_killed_run_resumes_to_identical_weights_from_another_path(
    run_tiny_trainer, dataset_root, options, finetuned_bundle, tmp_path
):
    options = [*options, "--model", "fast", "--no-mask", "--out", tmp_path / "bundle"]
    run_subprocess(
        *("finetune", dataset_root.name, *options),
        exit_code=-signal.SIGKILL,
        cwd=dataset_root.parent,
        KILL_AFTER_FIRST_EPOCH="1",
    )
    assert "Resuming after step 3 of 6" in run_tiny_trainer("finetune", dataset_root, *options)
    (encoder,) = read_bundle(tmp_path / "bundle").encoders
    assert encoder.model.sha256 == finetuned_bundle.encoders[0].model.sha256


def test_two_processes_train_with_distillation(dataset_root, options, finetuned_bundle, tmp_path):
    images = write_files(
        tmp_path / "unlabelled", {f"{n}.jpg": create_jpeg("blueberries", n) for n in range(4)}
    )
    options = [*options, "--model", "fast", "--no-mask", "--distill", "--unlabelled", images]
    arguments = "finetune", dataset_root, *options, "--out", tmp_path / "bundle"
    assert "Training on 2 x" in run_subprocess(*arguments, launcher=TORCHRUN_ARGUMENTS)
    assert (
        read_bundle(tmp_path / "bundle").encoders[0].model.sha256
        != finetuned_bundle.encoders[0].model.sha256
    )


def test_bundle_builds_the_published_densenet169_from_local_weights(run_trainer, tmp_path):
    safetensors.numpy.save_file(
        create_random_weights("densenet169"), tmp_path / "model.safetensors"
    )
    options = ["--weights", tmp_path, "--last-layer", "--learner", "auto-adj"]
    run_trainer("bundle", "--backbone", "densenet169", *options, "--out", tmp_path / "bundle")
    bundle = read_bundle(tmp_path / "bundle")
    assert bundle.encoders[0].settings.blocks == (1664,)
    assert bundle.manifest.learner.variant == "auto-adj"
