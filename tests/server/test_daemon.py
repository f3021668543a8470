"""Starting, stopping and crashing real daemons."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import safetensors.numpy

from plateful import errors
from plateful.client import Client
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.inference.default_bundle import create_default_bundle
from plateful.recognition.classification import ClassifyOptions
from plateful.services.changes.learn import LearnSamples
from plateful.testing.daemon_process import launch_daemon
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    get_predictions,
    get_sample_counts,
    run_cli,
)
from support.random_densenet import create_random_weights


def execute_sql(tmp_path, script):
    with closing(sqlite3.connect(tmp_path / "data/lessons.sqlite")) as db:
        db.executescript(script)


def test_restart_after_kill_keeps_samples_and_rebuilds_corrupt_caches(start_daemon, tmp_path):
    daemon = start_daemon()
    first_response = daemon.client.learn(create_samples(*DISH_LABELS), request_id="one")
    before = get_predictions(daemon.client)
    for corruption, extracted_count in [
        ("", 0),
        ("UPDATE learner SET model = x'00'", 0),
        ("UPDATE learner SET model = CAST(substr(model, 1, length(model) - 1) || 'x' AS BLOB)", 0),
        ("DELETE FROM learner; UPDATE embeddings SET code = x'00'", 12),
        ("UPDATE embeddings SET code = randomblob(length(code)) WHERE photo < 3", 2),
        ("DELETE FROM embeddings WHERE photo = 5", 1),
    ]:
        daemon.kill()
        execute_sql(tmp_path, corruption)
        daemon = start_daemon()
        assert get_predictions(daemon.client) == before
        assert daemon.client.status().extracted_at_start == extracted_count
    assert daemon.client.learn(create_samples(*DISH_LABELS), request_id="one") == first_response


def test_learn_is_atomic_under_kill(start_daemon):
    daemon, acknowledged, enough_acknowledged = start_daemon(), [], threading.Event()

    def learn_classes():
        with suppress(errors.PlatefulError):
            for index in range(500):
                daemon.client.learn((str(index), image) for _, image in create_samples("rice"))
                acknowledged.append(str(index))
                if index == 5:
                    enough_acknowledged.set()

    with ThreadPoolExecutor() as pool:
        pool.submit(learn_classes)
        assert enough_acknowledged.wait(60)
        daemon.client.classify(create_jpeg("rice"))
        daemon.kill()
    sample_counts = get_sample_counts(start_daemon().client)
    assert set(sample_counts.values()) == {4}
    assert set(acknowledged) <= set(sample_counts)


def test_sigterm_drains_running_learn(start_daemon):
    daemon = start_daemon()

    def generate_samples_across_sigterm():
        yield from create_samples("rice")
        daemon.client.status()  # On the same connection, so Learn has reached the daemon.
        daemon.process.send_signal(signal.SIGTERM)
        with suppress(errors.PlatefulError):
            for _ in range(10_000):
                daemon.client.status()
        yield from create_samples("salad")

    assert len(daemon.client.learn(generate_samples_across_sigterm()).classes) == 2
    assert daemon.process.wait(60) == 0
    assert get_sample_counts(start_daemon().client) == {"rice": 4, "salad": 4}


def test_classify_does_not_wait_for_write_transaction(tmp_path, bundle):
    with open_device(DeviceOptions(tmp_path, bundle.path)) as device:
        services = device.services
        services.change_runner.apply_change(
            LearnSamples(
                [
                    services.preparer.prepare_sample(label, "", image)
                    for label, image in create_samples(*DISH_LABELS)
                ]
            )
        )
        with ThreadPoolExecutor() as pool, services.database.write_transaction():
            result = pool.submit(
                services.recognizer.classify_item, [create_jpeg("rice")], ClassifyOptions()
            ).result(60)
    assert result.candidates[0][0].label == "rice"


def test_second_daemon_cannot_share_data_directory_or_socket(start_daemon, tmp_path, bundle):
    client = start_daemon().client
    same_directory = run_cli("serve", "--data", tmp_path / "data", "--listen", tmp_path / "s")
    assert same_directory.returncode == 1
    assert "another daemon is using" in same_directory.stderr
    same_address = run_cli("serve", "--data", tmp_path / "other", "--listen", client.target)
    assert "another daemon listens" in same_address.stderr
    assert client.status().classes == 0


def test_bundle_replacement_keeps_samples_and_persists(start_daemon, tmp_path):
    daemon = start_daemon()
    daemon.client.learn(create_samples(*DISH_LABELS))
    before = get_predictions(daemon.client)
    daemon.kill()
    safetensors.numpy.save_file(create_random_weights(seed=1), tmp_path / "other.safetensors")
    other = create_default_bundle(tmp_path / "other.plateful", tmp_path / "other.safetensors")
    daemon = start_daemon("--bundle", other.path)
    after = get_predictions(daemon.client)
    assert daemon.client.status().extracted_at_start == 12
    assert after != before
    assert [label for label, _ in after[:3]] == list(DISH_LABELS)
    daemon.kill()
    other.path.write_text("corrupt")
    assert (
        "not a usable bundle"
        in run_cli(
            "serve", "--data", tmp_path / "data", "--bundle", other.path, "--listen", tmp_path / "s"
        ).stderr
    )
    with launch_daemon(tmp_path / "data") as daemon:
        assert get_predictions(daemon.client) == after


def test_published_learner_variant_classifies(start_daemon):
    client = start_daemon("--learner", "auto-adj", "--ball-budget", "5").client
    client.learn(create_samples(*DISH_LABELS, "blueberries"))
    status = client.status()
    assert (status.learner, status.backend) == ("auto-adj", "openvino")
    assert 2 <= status.balls <= 5
    # The budget evicts balls at random, but never those of all four classes.
    labels = (*DISH_LABELS, "blueberries")
    assert (
        sum(client.classify(create_jpeg(label)).candidates[0].label == label for label in labels)
        >= 2
    )


def test_storage_budget_rejects_learn_until_purge_erases_images(start_daemon, tmp_path):
    client = start_daemon("--storage-mib", "1").client
    client.learn(create_samples("rice", seeds=range(20)))
    jpeg, before = client.sample_photo(1), client.status()
    with pytest.raises(errors.StorageFull, match="purge"):
        client.learn(create_samples("blueberries", seeds=range(20)))
    after = client.status()
    assert (after.revision, after.samples) == (before.revision, before.samples)

    def is_image_on_disk():
        content = b"".join(path.read_bytes() for path in (tmp_path / "data").glob("lessons.*"))
        return any(jpeg[offset : offset + 64] in content for offset in range(1000, 9000, 1000))

    client.forget("rice")
    assert is_image_on_disk()
    client.forget("rice", purge=True)
    assert not is_image_on_disk()
    assert client.learn(create_samples("blueberries", seeds=range(20))).classes[0].added == 20


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("PRAGMA user_version = 99", errors.NewerFormat),
        ("PRAGMA application_id = 1", errors.StorageFailed),
    ],
)
def test_newer_or_foreign_database_is_not_modified(tmp_path, bundle, script, error):
    options = DeviceOptions(tmp_path / "data", bundle.path)
    with DataDirectory(options.data).acquire_lock(), open_device(options):
        pass
    execute_sql(tmp_path, script)
    before = (options.data / "lessons.sqlite").read_bytes()
    with pytest.raises(error), open_device(options):
        pass
    assert (options.data / "lessons.sqlite").read_bytes() == before


@pytest.mark.parametrize("address", ["0.0.0.0:5000", "[::]:5000", ":5000", "5000"])
def test_serve_rejects_non_loopback_address_without_tls(tmp_path, address):
    result = run_cli("serve", "--data", tmp_path, "--listen", address)
    assert result.returncode == 1
    assert "loopback" in result.stderr or "HOST:PORT" in result.stderr


def test_serve_listens_on_loopback_tcp(tmp_path, bundle):
    arguments = ["serve", "--data", tmp_path, "--bundle", bundle.path, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(
        [sys.executable, "-m", "plateful", *arguments], stderr=subprocess.PIPE
    ) as daemon:
        try:
            address = next(line for line in daemon.stderr if b"serving" in line).split()[-1]
            with Client(address.decode()) as client:
                assert client.status().model == "densenet21"
        finally:
            daemon.terminate()


_AUDITED_PROGRAM = """
import sys
from plateful.cli import main

def audit_event(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo") or event == "import" and (
        "telemetry" in arguments[0] or arguments[0] in ("torch", "huggingface_hub")
    ):
        print(event, arguments[:2], flush=True)
        raise ImportError

sys.addaudithook(audit_event)
main()
"""


def test_default_serve_has_private_files_and_no_outbound_connection(
    tmp_path_factory, tiny_weights, monkeypatch
):
    home = tmp_path_factory.mktemp("h")
    for name in ("HOME", "XDG_RUNTIME_DIR", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(home))
    for name in ("CI", "PLATEFUL_SERVER"):  # OpenVINO's telemetry is disabled in CI.
        monkeypatch.delenv(name, raising=False)
    command = [sys.executable, "-c", _AUDITED_PROGRAM, "serve", "--weights", tiny_weights]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as daemon, Client() as client:
        try:
            client.wait_until_ready()
            client.learn(create_samples("rice"))
            storage_bytes = client.status().storage_bytes
            client.classify(create_jpeg("salad"))
            assert client.status().storage_bytes == storage_bytes
            assert {path.name for path in home.iterdir()} == {"plateful", f"plateful-{os.getuid()}"}
            assert not any(path.stat().st_mode & 0o077 for path in home.rglob("*"))
        finally:
            daemon.terminate()
        assert daemon.stdout.read() == b""
