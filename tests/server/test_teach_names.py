"""Classes that are recognised by name, through the daemon, the client and the CLI.

The image encoder is random, except that it embeds every image near the text "pizza". Most names
are vocabulary entries, which need no text encoder.
"""

import json
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pytest
import safetensors.numpy
from click.testing import CliRunner

from plateful import errors, limits
from plateful.cli import main
from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.formats import packs
from plateful.inference import weights
from plateful.inference.default_bundle import create_default_bundle
from plateful.learning import vocabulary
from plateful.storage import name_embeddings
from plateful.testing.daemon_process import launch_daemon
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import Attributes
from support.helpers import create_jpeg, create_samples, get_predictions, wait_until
from support.random_transformer import create_random_siglip_weights

IMAGE = create_jpeg("pizza")
SUFFICIENT, UNRECOGNIZED = pb.NAME_STATUS_SUFFICIENT, pb.NAME_STATUS_UNRECOGNIZED


class HubHandler(BaseHTTPRequestHandler):
    """A model hub that sends 2 MB and stalls until `server.resume_event`, and after that fails."""

    def do_GET(self):
        self.server.request_count += 1
        if self.server.resume_event.is_set():
            self.send_error(404)
            return
        self.send_response(206)
        self.end_headers()
        self.wfile.write(bytes(2_000_000))
        self.server.resume_event.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.request_count, server.resume_event = 0, threading.Event()
        server.resume_event.set()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def aligned_bundle(tmp_path_factory, tiny_weights):
    directory = shutil.copytree(tiny_weights, tmp_path_factory.mktemp("aligned") / "weights")
    tensors = create_random_siglip_weights(width=768)
    tensors["vision_model.head.mlp.fc2.bias"] = 100 * vocabulary.find_embedding("pizza")
    safetensors.numpy.save_file(tensors, directory / weights.SIGLIP_IMAGE.name)
    return create_default_bundle(directory / "aligned.plateful", directory, "accurate")


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory, aligned_bundle, hub, data_path):
    """A client of a daemon that has no text encoder, and cannot download it."""
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as stack:
        for name in "HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_HOME":
            monkeypatch.setenv(name, str(tmp_path_factory.mktemp("hub")))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        daemon = stack.enter_context(launch_daemon(data_path, "--bundle", aligned_bundle.path))
        monkeypatch.undo()
        yield daemon.client


@pytest.fixture
def client(empty_client):
    """A client of the shared daemon, which has two classes by name."""
    empty_client.teach_by_name(["Pizza", "Sushi"])
    return empty_client


def get_statuses(client):
    return {entry.label: entry.name_status for entry in client.classes()}


def invoke_cli(client, *arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--server", client.target])


def update_attributes(client, label, *fields, **values):
    update = pb.AttributesUpdate(label=label, attributes=Attributes(**values), fields=fields)
    return client.update_attributes([update])


def write_named_pack(path, label, embedding):
    attributes = Attributes(by_name=True)
    message = pb.LearnRequest(label=label, attributes=attributes, name_embedding=embedding)
    packs.write_pack(path, [message])
    return path


def test_classify_charges_class_with_no_samples(client):
    response = client.classify(IMAGE, matches=3)
    assert (response.label, len(response.matches)) == ("Pizza", 0)
    client.set_menu("japanese", ["Sushi"])
    assert client.classify(IMAGE, menu="japanese").label == ""
    client.learn([("background", create_jpeg("rice"))])
    assert client.classify(IMAGE).candidates[0].label == "Pizza"


def test_class_that_is_not_taught_by_name_is_not_recognised(empty_client, hub):
    request_count = hub.request_count
    empty_client.create_class("Pizza")
    update_attributes(empty_client, "Margherita", description="pizza with basil")
    empty_client.set_menu("lunch", ["Pizza", "Margherita"])
    assert not empty_client.classify(IMAGE).candidates
    assert (get_statuses(empty_client), hub.request_count) == ({}, request_count)


def test_teach_by_name_asks_for_photos_of_code(client):
    (report,) = client.teach_by_name("A-4711").classes
    assert (report.status, report.needs_photos) == (UNRECOGNIZED, True)
    client.learn([("A-4711", create_jpeg("salad"))])
    assert not client.teach_by_name("A-4711").classes[0].needs_photos


def test_teach_by_name_reports_earlier_class_that_becomes_ambiguous(client):
    reports = client.teach_by_name({"17": "pizza"}).classes
    assert [(r.label, r.status, r.needs_photos) for r in reports] == [
        ("17", pb.NAME_STATUS_AMBIGUOUS, True),
        ("Pizza", pb.NAME_STATUS_AMBIGUOUS, True),
    ]
    assert client.classify(IMAGE).label == ""


def test_teach_by_name_supports_dry_run_retry_and_undo(empty_client):
    client = empty_client
    assert client.teach_by_name(["Pizza"], dry_run=True).classes[0].status == SUFFICIENT
    assert get_statuses(client) == {}
    response = client.teach_by_name(["Pizza"], menu="lunch", request_id="retry")
    assert client.teach_by_name(["Pizza"], menu="lunch", request_id="retry") == response
    with pytest.raises(errors.RequestIdReused):
        client.teach_by_name(["Sushi"], menu="lunch", request_id="retry")
    undo = client.undo()
    assert not [*client.classes(include_empty=True), *client.menus()]
    client.undo(undo.id)
    assert client.classify(IMAGE, menu="lunch").label == "Pizza"


def test_edits_of_name_change_predictions(client):
    client.rename("Pizza", "Baklava")
    assert client.classify(IMAGE).label == ""
    client.rename("Baklava", "17")
    update_attributes(client, "17", description="Pizza")
    assert client.classify(IMAGE).label == "17"
    update_attributes(client, "17", "*", description="Pizza", price="3")
    assert client.classify(IMAGE).label == "17"
    update_attributes(client, "17", "by_name")
    assert get_statuses(client) == {"Sushi": SUFFICIENT}


def test_named_class_is_merged_only_on_request(client):
    with pytest.raises(errors.LabelTaken):
        client.rename("Sushi", "Pizza")
    client.merge("Sushi", "Pizza")
    assert get_statuses(client) == {"Pizza": SUFFICIENT}
    client.undo()
    assert get_statuses(client) == {"Pizza": SUFFICIENT, "Sushi": SUFFICIENT}


def test_named_class_gains_and_loses_samples(client):
    expected = get_predictions(client)
    correction = client.correct(IMAGE, "Pizza")
    report = client.learn(create_samples("rice", "salad"))
    assert [entry.samples for entry in report.classes] == [4, 4]
    assert len(client.classify(IMAGE, matches=3).matches) == 1
    client.undo(report.change.id)
    client.undo(correction.id)
    assert get_predictions(client) == expected
    assert not client.status().refit_pending


@pytest.mark.parametrize(
    ("labels", "error"),
    [
        ([], errors.BadRequest),
        (["Ramen", " "], errors.BadName),
        (["Ramen", "Background"], errors.BadName),
        (map(str, range(limits.MAX_NAMED_CLASSES)), errors.BadRequest),
        (["Ramen", "Linsensuppe"], errors.NoWeights),
    ],
)
def test_teach_by_name_changes_nothing_on_error(client, labels, error):
    revision = client.status().revision
    with pytest.raises(error):
        client.teach_by_name(labels)
    assert (client.status().revision, len(get_statuses(client))) == (revision, 2)


def test_download_reports_progress_and_blocks_no_change(client, hub, caplog):
    hub.resume_event.clear()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(client.teach_by_name, ["Linsensuppe"])
        try:
            wait_until(lambda: "downloading the text encoder: 2 of 1164 MB" in caplog.text)
            client.correct(IMAGE, "Pizza")
        finally:
            hub.resume_event.set()
        with pytest.raises(errors.NoWeights, match=r"nothing was changed.*--weights"):
            future.result()


def test_pack_needs_no_text_encoder_and_purge_erases_name(client, tmp_path, data_path):
    embedding = name_embeddings.encode_embedding(vocabulary.find_embedding("lentil soup"))
    client.import_pack(write_named_pack(tmp_path / "soup.pack", "Linsensuppe", embedding))
    client.learn([("Linsensuppe", create_jpeg("rice"))])
    client.rename("Linsensuppe", "Borscht")
    client.undo()
    client.export_pack(tmp_path / "all.pack")
    client.forget("Linsensuppe", purge=True)
    with closing(sqlite3.connect(DataDirectory(data_path).database_path)) as db:
        assert {*db.execute("SELECT text FROM name_embeddings")} == {("pizza",), ("sushi",)}
    client.import_pack(tmp_path / "all.pack", restore_deleted=True)
    assert get_statuses(client)["Linsensuppe"] == SUFFICIENT


@pytest.mark.parametrize("embedding", [b"short", bytes(1536), b"\xff" * 1536])
def test_import_rejects_invalid_name_embedding(client, tmp_path, embedding):
    with pytest.raises(errors.BadRequest, match="name_embedding"):
        client.import_pack(write_named_pack(tmp_path / "bad.pack", "Linsensuppe", embedding))


def test_names_survive_backup_and_model_updates(
    client, tmp_path, start_daemon, aligned_bundle, release_factory, bundle
):
    client.correct(IMAGE, "Pizza")
    expected, data = get_predictions(client), tmp_path / "data"
    client.back_up(tmp_path / "backup")
    backups.restore_backup(tmp_path / "backup", DataDirectory(data))
    daemon = start_daemon(*release_factory.trust_arguments)
    assert set(get_statuses(daemon.client).values()) == {pb.NAME_STATUS_UNAVAILABLE}
    assert any("by name" in warning for warning in daemon.client.status().warnings)
    with pytest.raises(errors.WrongModel, match="accurate"):
        daemon.client.teach_by_name(["Pizza"])
    with pytest.raises(errors.WrongModel):
        update_attributes(daemon.client, "Ramen", by_name=True)

    def sign_release(path, number):
        return release_factory.sign_release(shutil.copy(path, tmp_path / "release"), number)

    daemon.client.install(sign_release(aligned_bundle.path, 1))
    assert get_predictions(daemon.client) == expected
    with pytest.raises(errors.WorseRelease, match="by name"):
        daemon.client.install(sign_release(bundle.path, 2))


def test_restore_refuses_device_that_has_only_names(empty_client, tmp_path):
    empty_client.back_up(tmp_path / "backup")
    (directory := DataDirectory(tmp_path / "data")).path.mkdir()
    with closing(directory.open_database()) as database, database.write_transaction() as db:
        db.execute("INSERT INTO classes (id, uuid, key, label) VALUES (1, '', 'pizza', 'Pizza')")
        db.execute("INSERT INTO attributes VALUES (1, 'by_name', 'true')")
    with pytest.raises(errors.FileExists):
        backups.restore_backup(tmp_path / "backup", directory)


def test_teach_by_name_repairs_corrupt_embedding(client, data_path):
    with closing(sqlite3.connect(DataDirectory(data_path).database_path)) as db, db:
        db.execute("UPDATE name_embeddings SET embedding = zeroblob(1540) WHERE text = 'pizza'")
    client.set_menu("lunch", ["Pizza"])
    assert get_statuses(client)["Pizza"] == pb.NAME_STATUS_UNAVAILABLE
    assert client.teach_by_name(["Pizza"]).classes[0].status == SUFFICIENT


@pytest.mark.parametrize(
    "content", ["Dish;Price;Description\nMains;;\nPizza;3,50;\n17;2;\n", "Dish\nPizza\n17\n"]
)
def test_cli_teaches_spreadsheet_as_menu(empty_client, tmp_path, content):
    (path := tmp_path / "menu.csv").write_text(content)
    result = invoke_cli(empty_client, "teach", "--by-name", path, "--menu", "lunch")
    assert "The name is not enough for '17'." in result.stderr
    assert [list(menu.labels) for menu in empty_client.menus()] == [["Pizza", "17"]]
    response = empty_client.classify(IMAGE, menu="lunch")
    assert (response.label, response.attributes.price) == ("Pizza", "3.50" * (";" in content))
    assert "no: not a known food" in invoke_cli(empty_client, "classes").stdout


def test_cli_takes_description_and_warns_when_it_is_cleared(empty_client):
    result = invoke_cli(empty_client, "teach", "--by-name", "17", "--description=pizza", "--json")
    assert json.loads(result.stdout)["classes"][0]["status"] == "NAME_STATUS_SUFFICIENT"
    result = invoke_cli(empty_client, "attributes", "set", "17", "description=")
    assert "The name is not enough for '17'." in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["--by-name", __file__],
        ["--by-name", "Pizza", "--label", "Pizza"],
        ["--by-name", "Pizza", "Sushi", "--description", "round"],
        ["--by-name", "Pizza", "--description", "\udcff"],
        ["Pizza", "--menu", "lunch"],
    ],
)
def test_cli_rejects_conflicting_arguments(shared_client, arguments):
    assert invoke_cli(shared_client, "teach", *arguments).exit_code == 2


def test_text_encoder_embeds_new_name_in_child_process(tmp_path, aligned_bundle):
    for file in weights.SIGLIP_TOKENIZER, weights.SIGLIP_TEXT:
        try:
            (tmp_path / file.name).symlink_to(weights.fetch_weights(file))
        except errors.NoWeights as error:
            pytest.skip(str(error))
    options = "--bundle", aligned_bundle.path, "--weights", tmp_path
    with launch_daemon(tmp_path / "data", *options) as daemon:
        daemon.client.teach_by_name(["Linsensuppe"], dry_run=True)
        assert not psutil.Process(daemon.process.pid).children()
        (tmp_path / weights.SIGLIP_TEXT.name).unlink()  # The change reuses the dry run's embedding.
        daemon.client.teach_by_name(["Linsensuppe"])
        daemon.client.export_pack(tmp_path / "pack")
    (message,) = packs.read_pack(tmp_path / "pack")
    embedding = name_embeddings.decode_embedding(message.name_embedding)
    nearest_row = np.argmax(vocabulary.load_vocabulary_embeddings() @ embedding)
    assert "lentil" in list(vocabulary.load_entries())[nearest_row]
