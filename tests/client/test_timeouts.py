"""Calls fail when the daemon stops responding, and continue while it is only slow."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from plateful import errors
from plateful.client import Client, aio, liveness
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    get_sample_counts,
    run_cli,
    wait_until,
    write_files,
)
from support.tcp_proxy import run_tcp_proxy

TIMEOUT_SECONDS = 4
HANG_SECONDS = 60
"""A call that is still running after this time counts as hung."""


@pytest.fixture(autouse=True)
def _allow_short_timeouts(monkeypatch):
    monkeypatch.setattr(liveness, "MIN_TIMEOUT_SECONDS", 0)


@contextmanager
def suspend_daemon(daemon):
    """Stop the daemon's process with SIGSTOP for the duration of the block."""
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@pytest.fixture(params=["suspended daemon", "silent network"])
def outage(request, start_daemon, release_factory):
    """The address of a daemon, and a context manager in which it does not respond."""
    daemon = start_daemon(*release_factory.trust_arguments)
    if request.param == "suspended daemon":
        yield daemon.client.target, lambda: suspend_daemon(daemon)
    else:
        with run_tcp_proxy(daemon.client.target) as proxy:
            yield proxy.address, proxy.pause_forwarding


def test_client_fails_every_call_type_during_outage_and_recovers(outage, release_factory, tmp_path):
    address, begin_outage = outage
    bundle_path, large_upload = release_factory.create_release(1), [("rice", bytes(1 << 20))] * 30
    calls = [
        lambda client: client.status(),
        lambda client: client.correct(create_jpeg("rice"), "rice"),
        lambda client: client.learn(create_samples("rice")),
        lambda client: client.stage(bundle_path),
        lambda client: client.back_up(tmp_path / "backup"),
        lambda client: list(client.export_samples()),
        lambda client: list(client.classify_stream([create_jpeg("rice")])),
    ]
    with (
        ThreadPoolExecutor(20) as executor,
        Client(address, TIMEOUT_SECONDS) as connected,
        Client(address, TIMEOUT_SECONDS) as uploading,
        Client(address, TIMEOUT_SECONDS) as unconnected,
    ):
        connected.wait_until_ready()
        uploading.wait_until_ready()
        with begin_outage():
            interrupted = [executor.submit(call, connected) for call in calls]
            interrupted.append(executor.submit(uploading.learn, large_upload))
            unsent = [executor.submit(call, unconnected) for call in calls]
            for future in interrupted + unsent:
                error = future.exception(HANG_SECONDS)
                assert isinstance(error, errors.TimedOut | errors.Unavailable)
                assert address in str(error)
            assert isinstance(interrupted[1].exception(), errors.TimedOut)
        assert connected.wait_until_ready().release == 0
    assert not (tmp_path / "backup").exists()


def test_asyncio_calls_fail_during_outage_even_when_queued(outage, monkeypatch):
    address, begin_outage = outage
    monkeypatch.setattr(aio, "_MAX_THREADS", 2)

    async def generate_frames():
        yield create_jpeg("rice")
        await asyncio.Event().wait()

    async def run_calls():
        async with aio.AsyncClient(address, TIMEOUT_SECONDS) as client:
            await client.wait_until_ready()
            responses = client.classify_stream(generate_frames())
            await anext(responses)
            with begin_outage():
                calls = [anext(responses), *(client.purge() for _ in range(100))]
                results = asyncio.gather(*calls, return_exceptions=True)
                return await asyncio.wait_for(results, HANG_SECONDS)

    assert {type(result) for result in asyncio.run(run_calls())} == {errors.TimedOut}


def test_slow_calls_outlast_timeout(start_faulty_daemon, fault_directory, release_factory):
    target = start_faulty_daemon(*release_factory.trust_arguments).client.target
    resumed = threading.Event()

    def pause_between(first, second):
        yield first
        resumed.wait()
        yield second

    with ThreadPoolExecutor() as executor, Client(target, TIMEOUT_SECONDS, retry_for=0) as client:
        (fault_directory / "open.before.block").touch()
        try:
            stage = executor.submit(client.stage, release_factory.create_release(1), force=True)
            learn = executor.submit(
                client.learn, pause_between(*create_samples("rice", seeds=range(2)))
            )
            frames = pause_between(create_jpeg("rice"), create_jpeg("salad"))
            stream = executor.submit(list, client.classify_stream(frames))
            wait_until((fault_directory / "blocked").exists)
            time.sleep(1.5 * TIMEOUT_SECONDS)
        finally:
            resumed.set()
            (fault_directory / "blocked").unlink(missing_ok=True)
        assert stage.result().release == 1
        assert learn.result().classes[0].added == 2
        assert len(stream.result()) == 2


def test_upload_over_slow_link_outlasts_timeout(start_daemon):
    padded_image = create_jpeg("rice") + bytes(3 << 20)
    with (
        run_tcp_proxy(start_daemon().client.target) as proxy,
        Client(proxy.address, TIMEOUT_SECONDS, retry_for=0) as client,
    ):
        proxy.bytes_per_second = len(padded_image) / (1.5 * TIMEOUT_SECONDS)
        assert client.learn([("rice", padded_image)]).classes[0].added == 1


def test_change_is_retried_when_proxy_drops_only_its_connection(start_daemon):
    daemon = start_daemon()
    with (
        run_tcp_proxy(daemon.client.target) as proxy,
        ThreadPoolExecutor() as executor,
        Client(proxy.address, TIMEOUT_SECONDS / 2) as client,
    ):
        client.wait_until_ready()
        proxy.drop_open_connections()
        executor.submit(client.learn, create_samples("rice")).result(HANG_SECONDS)
    assert get_sample_counts(daemon.client) == {"rice": 4}


def test_server_accepts_keepalive_pings(start_daemon):
    options = {"grpc.keepalive_time_ms": 200, "grpc.http2.max_pings_without_data": 0}
    with grpc.insecure_channel(start_daemon().client.target, list(options.items())) as channel:
        updates = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), 4)
        with pytest.raises(grpc.RpcError) as failure:
            list(updates)
    assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_default_timeouts_detect_outage_within_30_seconds():
    with Client("unix:unused") as client:
        timeouts = liveness.LivenessTimeouts.from_client_timeout(client.timeout)
        options = timeouts.get_channel_options()
        detection_seconds = timeouts.response + 2 * timeouts.probe_interval
        tcp_seconds = options["grpc.keepalive_timeout_ms"] / 1000
        assert detection_seconds < tcp_seconds < 30 - timeouts.probe_interval
        assert options["grpc.min_reconnect_backoff_ms"] / 1000 + client.retry_for < 30


def test_teach_command_retries_when_overloaded(start_faulty_daemon, fault_directory, tmp_path):
    client = start_faulty_daemon().client
    images = {
        f"{label}/{seed}.jpg": create_jpeg(label, seed)
        for label in DISH_LABELS
        for seed in range(2)
    }
    (fault := fault_directory / "change.before.overload").touch()
    result = run_cli("teach", write_files(tmp_path / "images", images), "--server", client.target)
    assert result.returncode == 0, result.stderr
    assert not fault.exists()
    assert get_sample_counts(client) == dict.fromkeys(DISH_LABELS, 2)
