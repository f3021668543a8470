"""What a purge erases from the data directory, and what it reports as remaining."""

import json
import random
import sqlite3
from contextlib import closing

import pytest

from plateful import errors
from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.server.export_stream import generate_export
from plateful.services.changes.classes import ForgetClass
from plateful.services.changes.learn import LearnSamples
from plateful.services.changes.samples import PurgeSamples
from plateful.storage.samples import NewSample
from plateful.v1.technician_pb2 import ExportSamplesRequest
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    get_sample_counts,
    run_cli,
    wait_until,
    write_files,
)
from support.trays import create_trays


def read_database_files(data_directory):
    """Return the database and its WAL. Closing the `-shm` file would release SQLite's locks."""
    paths = (data_directory / name for name in ("lessons.sqlite", "lessons.sqlite-wal"))
    return b"".join(path.read_bytes() for path in paths if path.exists())


def contains_image(data_directory, jpeg):
    content = read_database_files(data_directory)
    return any(jpeg[offset : offset + 64] in content for offset in range(1000, len(jpeg) - 64, 500))


def purge_class(services, label):
    """Purge a class, and return the kinds of the residuals."""
    outcome = services.change_runner.apply_change(PurgeSamples(label)).outcome
    return [residual["kind"] for residual in json.loads(outcome)]


def list_unique_blocks(jpeg, other_jpeg):
    """Return the 64-byte blocks of `jpeg` that encode detail and are not in `other_jpeg`."""
    blocks = (jpeg[offset : offset + 64] for offset in range(1000, len(jpeg) - 64, 500))
    return [block for block in blocks if len(set(block)) > 48 and block not in other_jpeg]


def get_residuals(change):
    return {residual.kind: list(residual.sample_ids) for residual in change.residuals}


def test_purge_erases_images_while_backup_and_export_are_paused(tmp_path, bundle):
    with open_device(DeviceOptions(tmp_path, bundle.path)) as device:
        services, database = device.services, device.services.database
        new_samples = [
            services.preparer.prepare_sample(label, "", jpeg)
            for label, jpeg in create_samples(*DISH_LABELS)
        ]
        services.change_runner.apply_change(LearnSamples(new_samples))
        backup = backups.stream_backup(device.data_directory, database)
        export = generate_export(database, ExportSamplesRequest())
        next(backup)
        next(export)
        assert purge_class(services, "rice") == ["history"]
        assert database.get_wal_bytes() == 0
        assert not contains_image(tmp_path, new_samples[4].jpeg)
        assert [message.label for message in export] == 3 * ["pizza"] + 4 * ["salad"]
        with pytest.raises(errors.BackupAborted):
            list(backup)


def test_paused_backup_contains_only_its_initial_revision(tmp_path, bundle):
    with open_device(DeviceOptions(tmp_path, bundle.path)) as device:
        services = device.services
        services.change_runner.apply_change(
            LearnSamples([services.preparer.prepare_sample("rice", "", create_jpeg("rice"))])
        )
        backup = backups.stream_backup(device.data_directory, services.database)
        first_block = next(backup)
        services.change_runner.apply_change(
            LearnSamples([services.preparer.prepare_sample("salad", "", create_jpeg("salad"))])
        )
        services.change_runner.apply_change(ForgetClass("rice"))
        (tmp_path / "backup").write_bytes(first_block + b"".join(backup))
    backups.restore_backup(tmp_path / "backup", DataDirectory(tmp_path / "restored"))
    with open_device(DeviceOptions(tmp_path / "restored")) as device:
        assert [record.label for record in device.services.recognizer.snapshot.classes] == ["rice"]


def test_client_restarts_backup_that_purge_aborted(client, tmp_path, monkeypatch):
    open_stream = client._call_streaming_rpc

    def abort_stream(*arguments):
        monkeypatch.undo()
        yield next(open_stream(*arguments))
        raise errors.BackupAborted

    monkeypatch.setattr(client, "_call_streaming_rpc", abort_stream)
    client.back_up(tmp_path / "backup")
    restored, _ = backups.restore_backup(tmp_path / "backup", DataDirectory(tmp_path / "data"))
    assert restored.revision == client.status().revision


def test_purge_reports_blocked_checkpoint_and_completes_it_later(start_daemon, tmp_path):
    client, data_directory = start_daemon().client, tmp_path / "data"
    client.learn(create_samples(*DISH_LABELS))
    jpeg = client.sample_photo(1)
    with closing(sqlite3.connect(data_directory / "lessons.sqlite")) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM jpegs;")
        assert "wal" in get_residuals(client.forget("pizza", purge=True))
        assert "checkpoint" in client.status().warnings[0]
        client.rename("rice", "risotto")
    wait_until(lambda: not client.status().warnings)
    assert not contains_image(data_directory, jpeg)


def test_purge_erases_file_names_and_attributes(start_daemon, tmp_path):
    client = start_daemon().client
    write_files(tmp_path, dict.fromkeys(["secret-1.jpg", "secret-2.jpg"], create_jpeg("rice")))
    pairs = [("rice", path) for path in sorted(tmp_path.glob("secret-*"))]
    assert "secret" in client.learn(pairs, request_id="lesson").flags[0].name
    for sku in ("secret-sku", "other"):
        client.update_attributes([parse_attributes_update("rice", {"sku": sku})])
    client.forget("rice", purge=True)
    assert b"secret" not in read_database_files(tmp_path / "data")
    assert list(client.learn(pairs, request_id="lesson").flags) == []


@pytest.mark.parametrize("can_vacuum", [True, False])
def test_purge_erases_or_lists_unallocated_page_space(tmp_path, bundle, monkeypatch, can_vacuum):
    if not can_vacuum:
        monkeypatch.setattr("plateful.storage.database.MAX_VACUUM_BYTES", 0)
    generator, feature_count = random.Random(0), int(bundle.mask.sum())
    with open_device(DeviceOptions(tmp_path, bundle.path)) as device:
        services = device.services
        key = services.recognizer.snapshot.extractor.cache_key
        labels = [f"{index:02}" for index in range(12)]
        services.change_runner.apply_change(
            LearnSamples(
                [
                    NewSample(
                        label,
                        f"name-{label}" + "x" * generator.randrange(30),
                        f"jpeg-{label}".encode() * generator.randrange(1, 1500)
                        + bytes([index % 256]),
                        generator.randbytes(feature_count),
                        key,
                    )
                    for index, label in enumerate(generator.choices(labels, k=600))
                ]
            )
        )
        for label in labels:
            services.change_runner.apply_change(ForgetClass(label))
            kinds = purge_class(services, label)
            content = read_database_files(tmp_path)
            assert f"name-{label}".encode() not in content
            assert ("page_fragments" not in kinds) == can_vacuum
            assert not (can_vacuum and f"jpeg-{label}".encode() in content)


def test_purge_lists_trays_and_shared_images_until_they_are_erased(start_daemon, tmp_path):
    client = start_daemon().client
    client.learn(create_trays()[:2])
    removed_id, tray_id = (sample.id for sample in client.samples("background"))
    jpegs = [client.sample_photo(sample_id) for sample_id in (removed_id, tray_id)]
    blocks_by_tray = [list_unique_blocks(*jpegs), list_unique_blocks(*jpegs[::-1])]

    def find_trays_on_disk():
        content = read_database_files(tmp_path / "data")
        return [any(block in content for block in blocks) for blocks in blocks_by_tray]

    assert find_trays_on_disk() == [True, True]
    client.delete_samples([removed_id])
    client.learn([("rice", create_jpeg("rice")), ("risotto", create_jpeg("rice"))])
    shared_id = next(client.samples("risotto")).id

    change = client.forget("rice", purge=True, request_id="purge")
    expected = {"trays": [tray_id], "shared_images": [shared_id], "history": []}
    assert get_residuals(change) == expected
    assert client.forget("rice", purge=True, request_id="purge") == change
    assert find_trays_on_disk() == [False, True]
    output = run_cli("forget", "pizza", "--purge", "--server", client.target).stdout
    assert f"`plateful samples delete {tray_id}`" in output

    client.delete_samples([tray_id])
    assert get_residuals(client.purge()) == {}
    assert find_trays_on_disk() == [False, False]
    assert get_sample_counts(client) == {"risotto": 1, "salad": 2}


def test_purge_lists_replaced_directories(client, start_daemon, tmp_path):
    client.back_up(tmp_path / "backup")
    for _ in range(2):
        _, replaced_directory = backups.restore_backup(
            tmp_path / "backup", DataDirectory(tmp_path / "data"), True
        )
    output = run_cli("purge", "--yes", "--json", "--server", start_daemon().client.target).stdout
    (residual,) = json.loads(output)["residuals"]
    assert (residual["kind"], residual["path"]) == ("replaced_directory", str(replaced_directory))
