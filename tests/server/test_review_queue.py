"""The review queue through the API and the CLI."""

import json
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from click.testing import CliRunner
from PIL import Image

from plateful import errors
from plateful.cli import main
from plateful.client import Client
from plateful.device.backups import restore_backup
from plateful.device.data_directory import DataDirectory
from plateful.v1 import common_pb2 as pb
from support.corrections import list_entry_ids, queue_correction
from support.helpers import (
    create_jpeg,
    create_samples,
    encode_image,
    get_predictions,
    get_sample_counts,
    wait_until,
)


@pytest.fixture
def entry_id(client):
    """The id of the only entry: a pizza that is claimed to be rice."""
    client.purge()
    return queue_correction(client, create_jpeg("pizza"), "rice")


def run_command(client, *arguments, exit_code=0):
    arguments = [*map(str, arguments), "--server", client.target]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def test_accept_is_idempotent_and_undo_queues_entry_again(client, entry_id):
    expected = get_predictions(client)
    assert client.accept_review_entries([entry_id], dry_run=True).id == 0
    change = client.accept_review_entries([entry_id, entry_id], request_id="accept")
    assert client.accept_review_entries([entry_id], request_id="accept") == change
    assert (get_sample_counts(client)["rice"], list_entry_ids(client)) == (5, [])
    assert not any(sample.unreviewed for sample in client.samples())
    with pytest.raises(errors.CannotUndo, match=f"change {change.id} has resolved"):
        client.undo(change.id - 1)

    undo = client.undo()
    assert (get_predictions(client), list_entry_ids(client)) == (expected, [entry_id])
    client.accept_review_entries([entry_id], "calzone")
    assert get_sample_counts(client) == {"calzone": 1, "pizza": 4, "rice": 4, "salad": 4}
    with pytest.raises(errors.CannotUndo, match="has resolved"):
        client.undo(undo.id)


def test_concurrent_accepts_store_entry_once(client, entry_id):
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(client.accept_review_entries, [entry_id]) for _ in range(3)]
    failures = [type(future.exception()) for future in futures if future.exception()]
    assert failures == [errors.ReviewEntryNotFound] * 2
    assert get_sample_counts(client)["rice"] == 5


def test_reject_is_atomic_and_reversible_until_purge(client, entry_id):
    with pytest.raises(errors.ReviewEntryNotFound):
        client.reject_review_entries([entry_id, entry_id + 1])
    client.undo(client.reject_review_entries([entry_id]).id)
    change = client.reject_review_entries([entry_id])
    client.purge()
    assert client.status().review_queue_bytes == 0
    with pytest.raises(errors.CannotUndo, match="erased"):
        client.undo(change.id)


def test_entry_follows_merge_and_outlives_forgotten_class(client, entry_id):
    client.merge("rice", "salad")
    assert next(client.list_review_entries()).claimed[0].label == "salad"
    forget = client.forget("salad")
    client.learn(create_samples("salad"))
    with pytest.raises(errors.ClassNotFound, match="another label"):
        client.accept_review_entries([entry_id])
    client.undo(forget.id + 1)
    client.undo(forget.id)
    client.accept_review_entries([entry_id])
    assert get_sample_counts(client) == {"pizza": 4, "salad": 9}


def test_class_purge_erases_only_entries_that_name_it(client, entry_id):
    queue_correction(client, create_jpeg("pizza", 5), "salad")
    assert "1 pending in the review queue" in client.forget("salad", purge=True).summary
    assert list_entry_ids(client) == [entry_id]


def test_unknown_item_is_not_queued_by_default(client, entry_id):
    assert not client.classify(create_jpeg("blueberries")).label
    client.reject_review_entries([entry_id])
    assert client.status().review_queue_entries == 0


def test_review_commands_list_accept_and_reject(client, entry_id, tmp_path):
    (image_path := tmp_path / "salad.jpg").write_bytes(create_jpeg("salad"))
    assert f"review accept {entry_id + 1}" in run_command(client, "correct", image_path, "rice")
    assert "contradicts_prediction" in run_command(client, "review", "list")
    lines = run_command(client, "review", "list", "--json", "--images", tmp_path).splitlines()
    record = json.loads(lines[0])
    assert (record["claimed"][0]["label"], record["actor"]) == ("rice", "local")
    assert record["image"] == str(tmp_path / f"entry-{entry_id}.jpg")
    assert (tmp_path / f"entry-{entry_id}.jpg").read_bytes() == client.get_review_image(entry_id)
    run_command(client, "review", "accept", exit_code=2)
    run_command(client, "review", "accept", entry_id, "--label", "", exit_code=1)
    run_command(client, "review", "reject", "--cluster", entry_id, exit_code=1)
    assert "of 'pizza'" in run_command(client, "review", "accept", entry_id, "--label", "pizza")
    run_command(client, "review", "reject", entry_id + 1)
    assert run_command(client, "review", "list") == "The queue is empty.\n"
    assert "taught" in run_command(client, "correct", image_path, "rice", "--reviewed")


def test_unknown_items_are_clustered_backed_up_expired_and_purged(start_daemon, tmp_path):
    client = start_daemon("--review-queue", "items").client
    client.learn(create_samples("pizza", "rice"))
    client.correct(create_jpeg("rice"), "rice")
    with Client(client.target, role="technician") as console:
        console.classify(create_jpeg("blueberries", 20))
    images = [jpeg for _, jpeg in create_samples("blueberries", seeds=range(3))]
    images += [encode_image(Image.new("RGB", (400, 320), (255, 9 * n, 255))) for n in range(3)]
    for jpeg in [create_jpeg("rice"), images[0], *images]:
        assert bool(client.classify(jpeg).label) == (jpeg not in images)
    wait_until(lambda: client.status().review_queue_entries == len(images))
    entries = list(client.list_review_entries())
    assert [entry.cluster_id for entry in entries] == [1, 1, 1, 4, 4, 4]
    assert {(e.reason, e.width, e.height) for e in entries} == {
        (pb.QUEUE_REASON_UNKNOWN_ITEM, 320, 320)
    }
    with pytest.raises(errors.BadRequest, match="give its label"):
        client.accept_review_entries([1])
    run_command(client, "review", "accept", "--cluster", 1, "--label", "blueberries")
    assert client.classify(create_jpeg("blueberries")).label == "blueberries"

    expected = client.classify(create_jpeg("pizza")).candidates, client.get_review_image(6)
    client.back_up(backup_path := tmp_path / "backup")
    restored = DataDirectory(tmp_path / "restored")
    restore_backup(backup_path, restored)
    with closing(sqlite3.connect(restored.database_path)) as db, db:
        db.execute("UPDATE review_entries SET time = time - 3 * 86400 WHERE id = 4")
        db.execute("DELETE FROM review_images WHERE entry = 5")
    client = start_daemon("--review-days", "2", data=restored.path, log=subprocess.DEVNULL).client
    wait_until(lambda: list_entry_ids(client) == [6])
    assert (
        client.classify(create_jpeg("pizza")).candidates,
        client.get_review_image(6),
    ) == expected
    scan_offset = expected[1].index(b"\xff\xda")
    fragment = expected[1][scan_offset : scan_offset + 40]
    assert fragment in restored.database_path.read_bytes()
    client.purge()
    assert not any(fragment in path.read_bytes() for path in restored.path.glob("lessons.*"))
