"""Bundles with several image encoders: their engines, their cached embeddings and updates."""

import asyncio
import json
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from plateful import errors, limits
from plateful.bundles import bundle as bundle_module
from plateful.bundles.bundle import BundleManifest, read_bundle, write_bundle
from plateful.cli import main
from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.engines import engine_cache, tensorrt
from plateful.engines.cpu import CpuEngine
from plateful.imaging.preprocess import Preprocessing
from plateful.inference.encoder_runner import EncoderRunner
from plateful.inference.extractor import open_extractor
from plateful.learning.concatenation import fuse_quantized_embeddings
from plateful.learning.gallery import dequantize_embeddings
from plateful.server import watchdog
from plateful.services.changes.learn import LearnSamples
from stored.make_bundle import create_encoder
from support.gpu.gpu_double import fake_gpu
from support.helpers import DISH_LABELS, create_jpeg, create_samples
from support.staging import stage_bundle, upload_bundle

# The sizes make a JPEG decode at three different scales.
FIRST = create_encoder(0, Preprocessing(32), weight=0.3)
SECOND = create_encoder(1, Preprocessing(96, 1.0), embedding_size=5, weight=0.9)
THIRD = create_encoder(2, Preprocessing(200, 0.9))
SAMPLE_COUNT = 12


@pytest.fixture
def write_encoders(tmp_path):
    """A function that writes a bundle of its arguments."""
    return lambda *encoders: write_bundle(
        tmp_path / " + ".join(encoder.name for encoder in encoders),
        BundleManifest("fusion", ""),
        encoders,
    )


@pytest.fixture
def options(tmp_path, write_encoders, release_factory):
    """The options of a device that starts on `FIRST` and `SECOND`."""
    (data := tmp_path / "data").mkdir()
    trust = (release_factory.public_key_path,)
    return DeviceOptions(data, write_encoders(FIRST, SECOND).path, trust=trust)


@pytest.fixture
def pop_extraction_counts(monkeypatch):
    """A function that returns and resets the number of images embedded, by encoder name."""
    names, compute_features = [], EncoderRunner.compute_features

    def record_call(runner, pixels):
        names.extend([runner.encoder.name] * len(pixels))
        return compute_features(runner, pixels)

    def pop_counts():
        counts = Counter(names)
        names.clear()
        return counts

    monkeypatch.setattr(EncoderRunner, "compute_features", record_call)
    return pop_counts


@pytest.fixture
def gpu_encoders(release_factory, monkeypatch):
    """Three encoders that the TensorRT double can run."""
    monkeypatch.setattr(tensorrt, "is_gpu_present", lambda: True)
    bundles = [read_bundle(release_factory.create_unsigned_bundle(seed)) for seed in range(3)]
    return [replace(b.encoders[0], name=f"network {index}") for index, b in enumerate(bundles)]


def learn_dishes(device):
    preparer = device.services.preparer
    samples = [preparer.prepare_sample(d, "", jpeg) for d, jpeg in create_samples(*DISH_LABELS)]
    device.services.change_runner.apply_change(LearnSamples(samples))


def get_gallery(device):
    snapshot = device.services.recognizer.snapshot
    return [samples.quantized_embeddings.tobytes() for samples in snapshot.gallery]


def count_embedding_rows(device):
    with device.services.database.read_transaction() as db:
        return [n for (n,) in db.execute("SELECT count(*) FROM embeddings GROUP BY extractor")]


def execute_sql(device, statement):
    with device.services.database.write_transaction() as db:
        db.execute(statement)


def test_extractor_decodes_once_and_weights_each_embedding(write_encoders, tmp_path, monkeypatch):
    target_sides, decode_image = [], bundle_module.decode_network_input
    monkeypatch.setattr(
        bundle_module,
        "decode_network_input",
        lambda source, side: target_sides.append(side) or decode_image(source, side),
    )
    extractor = open_extractor(write_encoders(FIRST, SECOND), tmp_path)
    with closing(extractor.engine):
        embedding = extractor(jpeg := create_jpeg("pizza"))
        stored = np.frombuffer(extractor.compute_quantized_embedding(jpeg), np.int8)
    assert target_sides == [96]
    (sample,) = dequantize_embeddings(fuse_quantized_embeddings(extractor.cache_key, stored[None]))
    assert sample @ embedding > 0.9995
    for vector in embedding, sample:
        norms = list(map(np.linalg.norm, np.split(vector, [8])))
        assert norms == pytest.approx([0.1**0.5, 0.9**0.5], abs=0.01)


def test_open_extractor_names_failed_encoder_and_closes_other_engines(
    write_encoders, tmp_path, monkeypatch
):
    closed_image_sizes, close = [], CpuEngine.close
    monkeypatch.setattr(
        CpuEngine, "close", lambda e: closed_image_sizes.append(e._graph.image_size) or close(e)
    )
    invalid = replace(SECOND, reference_features=-SECOND.reference_features)
    with pytest.raises(errors.EngineFailed, match=r"encoder 1: .*reference check failed"):
        open_extractor(write_encoders(FIRST, invalid), tmp_path)
    assert closed_image_sizes[-1] == 32


def test_watchdog_detects_hang_and_failure_of_second_engine(write_encoders, tmp_path):
    extractor = open_extractor(write_encoders(FIRST, SECOND), tmp_path)
    recognizer = SimpleNamespace(snapshot=SimpleNamespace(extractor=extractor))
    runner = extractor.runners[1]
    with closing(extractor.engine):
        runner.call_start_times[0] = time.monotonic() - limits.ENGINE_TIMEOUT_SECONDS - 1
        assert asyncio.run(watchdog.wait_for_engine_failure(recognizer)) == "the engine hangs"
        runner.call_start_times.clear()
        runner.engine.close()
        with pytest.raises(errors.EngineFailed):
            extractor(create_jpeg("rice"))
        failure = asyncio.run(watchdog.wait_for_engine_failure(recognizer))
    assert failure == "the engine fails: encoder 1: the engine is closed"


def test_update_extracts_only_new_network_and_equals_rebuild(
    options, write_encoders, release_factory, pop_extraction_counts
):
    reweighted = replace(FIRST, settings=replace(FIRST.settings, weight=0.8))
    with open_device(options) as device:
        learn_dishes(device)
        original_gallery = get_gallery(device)
        assert pop_extraction_counts() == {FIRST.name: SAMPLE_COUNT, SECOND.name: SAMPLE_COUNT}
        stage_bundle(
            device, release_factory.sign_release(write_encoders(THIRD, reweighted).path, 1)
        )
        device.activate()
        assert pop_extraction_counts() == {THIRD.name: SAMPLE_COUNT}
        assert count_embedding_rows(device) == [SAMPLE_COUNT] * 3
        updated_gallery = get_gallery(device)
        execute_sql(device, "UPDATE embeddings SET code = x'00' WHERE rowid = 1")
    with open_device(options) as device:
        assert (get_gallery(device), pop_extraction_counts()) == (updated_gallery, {FIRST.name: 1})
        device.commit()
        device.roll_back()
        assert (get_gallery(device), pop_extraction_counts()) == (original_gallery, {})
        assert count_embedding_rows(device) == [SAMPLE_COUNT] * 2
        stage_bundle(
            device, release_factory.sign_release(write_encoders(THIRD, reweighted).path, 2)
        )
        device.activate()
        execute_sql(device, "DELETE FROM embeddings")
    with open_device(options) as device:
        assert get_gallery(device) == updated_gallery


def test_backup_keeps_each_network_embedding(options, tmp_path, pop_extraction_counts, monkeypatch):
    monkeypatch.setattr(backups, "_PART_BYTES", 1)  # A part ends after every image.
    with open_device(options) as device:
        learn_dishes(device)
        expected = get_gallery(device)
        blocks = backups.stream_backup(device.data_directory, device.services.database)
        (backup_path := tmp_path / "backup").write_bytes(b"".join(blocks))
    pop_extraction_counts()
    backups.restore_backup(backup_path, DataDirectory(tmp_path / "restored"))
    with open_device(DeviceOptions(tmp_path / "restored")) as device:
        assert (get_gallery(device), pop_extraction_counts()) == (expected, {})


def test_prebuild_adds_a_plan_for_each_network(write_encoders, gpu_encoders, tmp_path, monkeypatch):
    monkeypatch.setattr(engine_cache, "MAX_FILES_PER_KIND", 1)
    path = write_encoders(*gpu_encoders[:2]).path
    with fake_gpu():
        assert "Added 3 engines" in CliRunner().invoke(main, ["prebuild", str(path)]).output
    with fake_gpu() as gpu:
        extractor = open_extractor(read_bundle(path, is_verified=True), tmp_path / "engines")
        assert extractor.detector.get_network().engine.backend == "tensorrt"
        extractor.engine.close()
        assert (extractor.engine.backend, len(gpu.builds)) == ("tensorrt", 0)


def test_doctor_fails_if_any_encoder_runs_on_the_cpu(write_encoders, gpu_encoders, tmp_path):
    arguments = ["doctor", "--json", "--data", tmp_path / "data", "--server", tmp_path / "none"]
    arguments += ["--bundle", write_encoders(*gpu_encoders[:2]).path]
    with fake_gpu(failing={"build_serialized_network": 2}):
        output = CliRunner().invoke(main, list(map(str, arguments))).stdout
    (finding,) = (f for f in map(json.loads, output.splitlines()) if f["check"] == "engine")
    assert finding["level"] == "fail"
    assert finding["mend"].startswith("network 0: not running on TensorRT")


def test_stage_rejects_release_only_if_it_adds_a_network_to_the_cpu(
    options, write_encoders, gpu_encoders, release_factory
):
    first, second, third = gpu_encoders
    options = replace(options, bundle=write_encoders(first).path)
    mixed_path = release_factory.sign_release(write_encoders(first, second).path, 1)
    with fake_gpu() as gpu, open_device(options) as device:
        gpu.failing["build_serialized_network"] = 100
        with pytest.raises(errors.WorseRelease, match=r"on the CPU \(network 1: not running"):
            stage_bundle(device, mixed_path)
        release_factory.sign_release(mixed_path, 2)
        list(device.stage(upload_bundle(device, mixed_path), force=True))
        device.activate()
        device.commit()
        extractor = device.services.recognizer.snapshot.extractor
        assert [runner.engine.backend for runner in extractor.runners] == ["tensorrt", "openvino"]
        assert extractor.engine.backend == "openvino"
        assert all(warning.startswith("network 1: ") for warning in extractor.warnings)
        with pytest.raises(errors.WorseRelease, match="network 2"):
            stage_bundle(device, release_factory.sign_release(write_encoders(first, third).path, 3))
        stage_bundle(device, release_factory.sign_release(mixed_path, 4))
        assert device.releases.staged.release == 4
