"""The cache of TensorRT plans and timings, on the test doubles."""

import errno
import os
from contextlib import closing
from dataclasses import replace

import pytest

from plateful.engines import engine_cache
from plateful.engines.tensorrt import TensorRTEngine
from support.gpu.gpu_double import fake_gpu
from support.gpu.sample_graphs import assert_features, create_images, create_tiny_graph


def start_engine(cache_directory, graph=None, **platform):
    """Start an engine, check its features, and return the records of the builds that it ran."""
    graph = graph or create_tiny_graph()
    with fake_gpu(**platform) as gpu, closing(TensorRTEngine(graph, cache_directory)) as engine:
        assert_features(engine.compute_features(create_images(1)), graph, create_images(1))
    return gpu.builds


@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_cached_plan_loads_with_its_precision_without_reading_graph(tmp_path, precision):
    graph = create_tiny_graph(precision)
    assert start_engine(tmp_path / "new", graph, version="11.4.0")
    unreadable_graph = replace(graph, read_model=None)
    with fake_gpu("11.4.0"), closing(TensorRTEngine(unreadable_graph, tmp_path / "new")) as engine:
        assert engine.precision == precision
        assert_features(engine.compute_features(create_images(2)), graph, create_images(2))


@pytest.mark.parametrize(
    "other_platform", [{"version": "10.16.1"}, {"name": "Thor"}, {"multiprocessor_count": 16}]
)
def test_each_platform_has_its_own_plan_and_timings(tmp_path, other_platform):
    start_engine(tmp_path)
    (build,) = start_engine(tmp_path, **other_platform)
    assert build.previous_build_count == 0
    assert not start_engine(tmp_path)


def test_each_graph_has_its_own_plan_but_shares_timings(tmp_path):
    start_engine(tmp_path)
    (build,) = start_engine(tmp_path, create_tiny_graph(seed=1))
    assert build.previous_build_count == 1
    assert not start_engine(tmp_path)


CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated in digest": lambda data: data[:10],
    "truncated": lambda data: data[:-1],
    "one bit flipped": lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:],
    "zeroed": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_files_are_rebuilt(tmp_path, corruption, caplog):
    start_engine(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    (build,) = start_engine(tmp_path)
    assert build.previous_build_count == 0
    assert caplog.text.count("is corrupt") == 2
    assert not start_engine(tmp_path)


def test_valid_plan_under_another_key_is_not_loaded(tmp_path):
    start_engine(tmp_path / "a")
    start_engine(tmp_path / "b", create_tiny_graph(seed=1))
    (plan_path,), (other_plan_path,) = (
        (tmp_path / "a").glob("*.plan"),
        (tmp_path / "b").glob("*.plan"),
    )
    other_plan_path.replace(plan_path)
    assert start_engine(tmp_path / "a")


def test_plan_that_tensorrt_rejects_is_rebuilt(tmp_path):
    start_engine(tmp_path)
    assert start_engine(tmp_path, failing=["deserialize_cuda_engine"])


@pytest.mark.parametrize("call", ["create_timing_cache", "set_timing_cache"])
@pytest.mark.parametrize(("rejection_count", "previous_build_count"), [(1, 0), (2, None)])
def test_rejected_timing_cache_is_replaced_or_omitted(
    tmp_path, call, rejection_count, previous_build_count
):
    start_engine(tmp_path)
    (build,) = start_engine(tmp_path, create_tiny_graph(seed=1), failing={call: rejection_count})
    assert build.previous_build_count == previous_build_count


def test_timing_cache_is_not_written_if_serialization_fails(tmp_path):
    start_engine(tmp_path, failing=["serialize"])
    assert [path.suffix for path in tmp_path.iterdir()] == [".plan"]


def test_engine_starts_if_cache_directory_cannot_be_created(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert start_engine(tmp_path / "file" / "cache")
    assert "Cannot write" in caplog.text


def test_engine_starts_on_full_disk_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    def raise_enospc(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_enospc)
    assert start_engine(tmp_path)
    assert not list(tmp_path.iterdir())


def test_least_recently_used_plan_is_evicted(tmp_path):
    graphs = [
        replace(create_tiny_graph(), sha256=str(index))
        for index in range(engine_cache.MAX_FILES_PER_KIND + 1)
    ]
    unrelated_path = tmp_path / "other.plan"
    unrelated_path.touch()
    for graph in [*graphs[:-1], graphs[0], graphs[-1]]:
        start_engine(tmp_path, graph)
        for path in tmp_path.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 60))
    assert len(list(tmp_path.glob("tensorrt-*.plan"))) == engine_cache.MAX_FILES_PER_KIND
    assert unrelated_path.exists()
    assert not start_engine(tmp_path, graphs[0])
    assert start_engine(tmp_path, graphs[1])
