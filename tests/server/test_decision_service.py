"""The decision log and the statistics, through the API and the CLI of a real daemon."""

import csv
import io
import json
from collections import Counter
from contextlib import closing
from datetime import datetime, timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner
from PIL import Image

from plateful import errors
from plateful.cli import main
from plateful.client import use_traceparent
from plateful.domain.decisions import CountKey
from plateful.server.decisions import DecisionService
from plateful.services.class_statistics import rank_classes
from plateful.services.decision_counts import list_recent_dates
from plateful.storage import decisions
from plateful.storage.decision_file import DecisionFile
from plateful.v1 import decisions_pb2
from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import AttributesUpdate
from support.helpers import DISH_LABELS, create_jpeg, create_samples, encode_image, wait_until

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def set_attributes(client, label, **fields):
    update = AttributesUpdate(label=label, attributes=Attributes(**fields), fields=list(fields))
    return client.update_attributes([update]).change


def run_command(client, *arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--server", client.target])


def get_statistics(client):
    """Return the entries of the current classes by label; the daemon is shared."""
    class_ids = {class_info.id for class_info in client.classes()}
    return {e.label: e for e in client.list_class_statistics() if e.class_id in class_ids}


def test_decisions_command_explains_price_after_it_was_put_back(client):
    set_attributes(client, "pizza", price="3.50", currency="EUR")
    change = set_attributes(client, "pizza", price="12.00")
    response = client.classify(create_jpeg("pizza"), transaction_id="sale 1")
    client.classify(create_jpeg("rice"))
    client.undo(change.id)
    client.rename("pizza", "margherita")

    (decision,) = client.list_decisions(response.decision_id)
    minute = datetime.fromtimestamp(decision.time.seconds).strftime("%H:%M")
    output = run_command(client, "decisions", minute, "--price", "12").stdout
    assert output.count("Classify by local") == 1
    assert "1 x pizza: 12.00 EUR (now 3.50)" in output
    assert f"price set by change {change.id}, from 3.50, by local" in output
    for query in response.decision_id, "sale 1":
        assert run_command(client, "decisions", query).stdout == output
    next_minute = datetime.fromtimestamp(decision.time.seconds + 60).strftime("%Y-%m-%d %H:%M")
    nearby = run_command(client, "decisions", next_minute, "--price", "12,00")
    assert (nearby.stdout, "within 5 minutes" in nearby.stderr) == (output, True)
    assert (response.transaction_id, decision.revision) == ("sale 1", response.revision)
    assert decision.confidence == response.candidates[0].confidence


def test_price_change_follows_pinned_price(client):
    set_attributes(client, "rice", price="2")
    pin = set_attributes(client, "rice", pinned_price="2.50")
    set_attributes(client, "rice", price="3")
    client.classify(create_jpeg("rice"), transaction_id="pins")
    unpin = set_attributes(client, "rice", pinned_price="")
    client.classify(create_jpeg("rice"), transaction_id="pins")
    items = [decision.items[0] for decision in client.list_decisions(transaction_id="pins")]
    actual = [(item.price, item.price_change.change_id) for item in items]
    assert actual == [("3", unpin.id), ("2.50", pin.id)]


def test_bill_is_logged_as_it_was_sent(client):
    before = client.status()
    response = client.classify_items(create_jpeg("rice"), transaction_id="tray", camera="top")
    (decision,) = client.list_decisions(response.decision_id)
    assert (response.transaction_id, decision.camera) == ("tray", "top")
    assert [(i.label, i.box) for i in decision.items] == [(i.label, i.box) for i in response.items]
    assert decision.review_reasons == response.totals.review_reasons
    status = client.status()
    assert status.recent_bills == before.recent_bills + 1
    assert status.flagged_share > 0  # The classes have no prices.


def test_stream_echoes_ids_and_logs_repeated_frames_as_one_decision(client):
    frames = [create_jpeg("rice")] * 30 + [b"text"]
    transaction_ids = map(str, range(len(frames)))
    responses = client.classify_stream(frames, transaction_id=transaction_ids.__next__)
    assert [r.transaction_id for r in responses] == list(map(str, range(len(frames))))

    answers = []

    def generate_frames():
        for index, dish in enumerate(["salad"] * 3 + ["pizza"]):
            wait_until(lambda index=index: len(answers) == index)
            yield create_jpeg(dish)

    for response in client.classify_stream(generate_frames(), transaction_id="frames"):
        assert response.decision_id == response.answer.decision_id
        answers.append(response.answer)
    assert len({answer.decision_id for answer in answers}) == 4
    for answer in answers:
        (decision,) = client.list_decisions(answer.decision_id)
        assert (decision.id, decision.items[0].label) == (answer.decision_id, answer.label)
    assert [d.frame_count for d in client.list_decisions(transaction_id="frames")] == [1, 3]
    assert get_statistics(client)["salad"].charged == 1


def test_correct_names_decision_and_replaces_earlier_correction_in_statistics(client):
    set_attributes(client, "rice", sku="R1")
    image = create_jpeg("pizza")
    decision_id = client.classify(image).decision_id
    client.classify(create_jpeg("salad"))
    client.correct(image, "salad", decision_id=decision_id)
    client.correct(image, "salad", decision_id=decision_id, dry_run=True)
    for _ in range(2):
        client.correct(image, "R1", decision_id=decision_id, request_id="retried")

    (decision,) = client.list_decisions(decision_id)
    assert [c.items[0].label for c in decision.corrections] == ["salad", "rice"]
    assert "queued for review by change" in run_command(client, "decisions", decision_id).stdout
    worst = next(iter(get_statistics(client).values()))
    assert (worst.label, worst.charged, worst.corrected) == ("pizza", 1, 1)
    assert [(target.label, target.count) for target in worst.corrected_to] == [("rice", 1)]
    assert worst.remedy == decisions_pb2.REMEDY_SEPARATE_CLASSES
    assert "confused with 'rice'" in run_command(client, "stats").stdout


def test_correct_without_decision_id_is_counted_against_prediction(client):
    client.correct(create_jpeg("salad"), "pizza")
    targets = get_statistics(client)["salad"].corrected_to
    assert [(target.label, target.count) for target in targets] == [("pizza", 1)]


def test_csv_exports_keep_text_as_text(client, tmp_path):
    client.rename("rice", "=1+1")
    set_attributes(client, "=1+1", price="-0.50")
    client.classify(create_jpeg("rice"), transaction_id="@SUM(A1)")
    run_command(client, "decisions", "--transaction", "@SUM(A1)", "--csv", tmp_path / "log.csv")
    (row,) = csv.DictReader(io.StringIO((tmp_path / "log.csv").read_text("utf-8-sig")))
    assert (row["label"], row["transaction_id"], row["total"]) == ("'=1+1", "'@SUM(A1)", "-0.50")
    assert (tmp_path / "log.csv").stat().st_mode & 0o077 == 0
    assert '"\'=1+1"' in run_command(client, "stats", "--daily", "--csv").stdout


@pytest.mark.parametrize("daily", [False, True])
def test_statistics_pages_equal_one_ranking_and_read_only_their_days(tmp_path, monkeypatch, daily):
    dates = list_recent_dates(9)
    counts = Counter(
        {
            CountKey(day, f"class {index}", kind): 1 + index
            for day in dates[::2]
            for index in range(5)
            for kind in ("charged", "unknown")
        }
    )
    recognizer = SimpleNamespace(snapshot=SimpleNamespace(catalog=[]))
    service, read_counts = DecisionService(None, recognizer, None), decisions.read_class_counts
    with closing(DecisionFile(tmp_path)) as file, file.write_transaction() as db:
        decisions.add_counts(db, counts, {}, 0)
        expected = rank_classes(read_counts(db, dates[-1], dates[0], daily), {}, [])
        monkeypatch.setattr(decisions, "read_class_counts", spy := Mock(wraps=read_counts))
        for page_size in 1, 2, 5:
            request = decisions_pb2.ListClassStatisticsRequest(
                days=9, daily=daily, page_size=page_size
            )
            actual = []
            while not actual or request.page_token:
                spy.reset_mock()
                page = service._list_class_statistics(db, request)
                actual += page.classes
                request.page_token = page.next_page_token
                assert spy.call_count <= 3  # Two days with counts, and the empty one between them.
            assert actual == expected


def test_invalid_ids_and_filters_are_rejected(client):
    image, revision = create_jpeg("rice"), client.status().revision
    for call in (
        lambda: client.classify(image, transaction_id="x" * 201),
        lambda: list(client.classify_stream([image], transaction_id="x" * 201)),
        lambda: client.correct(image, "rice", decision_id="12:03"),
        lambda: list(client.list_decisions(price="NaN")),
        lambda: list(client.list_class_statistics(401)),
    ):
        with pytest.raises(errors.BadRequest):
            call()
    assert client.status().revision == revision
    with pytest.raises(errors.ImageNotRetained):
        client.get_decision_image(client.classify(image).decision_id)
    result = run_command(client, "decisions", "0" * 24)
    assert (result.exit_code, "the log starts at" in result.stderr) == (1, True)
    assert list(client.list_decisions(since=datetime.now() + timedelta(1))) == []


def test_status_warns_of_menus_until_they_are_fixed(client):
    def get_menu_warnings():
        return [warning for warning in client.status().warnings if "a menu" in warning]

    client.set_menu("lunch", ["rice"])
    assert get_menu_warnings() == ["a class on a menu has no price: 'rice'"]
    set_attributes(client, "rice", pinned_price="0")
    assert get_menu_warnings() == []
    client.forget("rice")
    assert get_menu_warnings() == ["a menu is empty: 'lunch'"]


def test_status_warns_of_dark_camera(client):
    dark_image = encode_image(Image.new("RGB", (64, 64), (9, 9, 9)))

    def is_camera_dark(image):
        client.classify(image, camera="door")
        return any("'door' are dark" in warning for warning in client.status().warnings)

    wait_until(lambda: is_camera_dark(dark_image))
    assert not any("'local' are dark" in warning for warning in client.status().warnings)


def test_daemon_logs_name_and_trace_and_retains_images_until_purge(start_daemon, tmp_path):
    options = "--device-name", "till 7", "--decision-image-days", "2", "--log-format", "json"
    with (tmp_path / "log").open("wb") as log:
        daemon = start_daemon(*options, log=log)
    daemon.client.learn(create_samples(*DISH_LABELS))
    with use_traceparent(TRACEPARENT):
        with pytest.raises(errors.NotAnImage):
            daemon.client.classify(b"text")
        decision_id = daemon.client.classify(create_jpeg("rice")).decision_id
    daemon.process.terminate()
    daemon.process.wait()
    records = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    assert {record["device_name"] for record in records} == {"till 7"}
    assert [r["reason"] for r in records if r.get("traceparent") == TRACEPARENT] == ["NOT_AN_IMAGE"]

    client = start_daemon(*options).client
    assert client.status().device_name == "till 7"
    (decision,) = client.list_decisions()
    assert (decision.id, decision.traceparent) == (decision_id, TRACEPARENT)
    run_command(client, "decisions", decision_id, "--save-images", tmp_path / "images")
    jpeg = (tmp_path / "images" / f"{decision_id}_0.jpg").read_bytes()

    def is_image_on_disk():
        content = b"".join(path.read_bytes() for path in (tmp_path / "data").glob("decisions.*"))
        return any(jpeg[offset : offset + 64] in content for offset in range(700, 5000, 500))

    assert is_image_on_disk()
    client.purge()
    assert not is_image_on_disk()
    assert [decision.image_count for decision in client.list_decisions()] == [0]
