"""The commands that edit the catalog, against a real daemon."""

import json
from datetime import timedelta, timezone

import pytest
from click.testing import CliRunner

from plateful.cli import main
from plateful.cli.classify import _format_bill
from plateful.v1.kiosk_pb2 import ClassifyItemsResponse
from support.helpers import create_jpeg, encode_image, get_sample_counts, write_files
from support.trays import create_trays, draw_tray


@pytest.fixture
def run_command(client):
    """A function that runs a command in this process, and asserts its exit status."""

    def run(*arguments, exit_code=0):
        arguments = [*map(str, arguments), "--server", client.target]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    yield run
    for entry in list(client.classes(include_empty=True)):
        client.forget(entry.id, purge=True)


@pytest.fixture
def image_path(tmp_path):
    return write_files(tmp_path, {"rice.jpg": create_jpeg("rice", 50)}) / "rice.jpg"


def parse_records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def get_attributes(client, label):
    return next(c.attributes for c in client.classes(include_empty=True) if c.label == label)


def test_change_commands_take_dry_run_and_expected_revision(
    run_command, client, image_path, tmp_path
):
    client.set_menu("lunch", ["rice", "pizza"])
    client.export_pack(pack := tmp_path / "all.pack")
    deleted_id, sample_id = [sample.id for sample in client.samples("rice")][:2]
    client.delete_samples([deleted_id])
    (sheet := tmp_path / "prices.csv").write_text("label,price\nrice,3")
    revision = client.status().revision
    for command in [
        ("teach", "--label", "rice", image_path),
        ("correct", image_path, "rice"),
        ("import", pack, "--restore-deleted"),
        ("create", "pie"),
        ("rename", "rice", "pilaf"),
        ("merge", "rice", "salad"),
        ("forget", "rice", "--purge"),
        ("undo",),
        ("purge", "--yes"),
        ("samples", "move", sample_id, "--to", "salad"),
        ("samples", "delete", sample_id),
        ("attributes", "set", "rice", "price=3"),
        ("attributes", "import", sheet),
        ("menu", "set", "lunch", "salad"),
        ("menu", "add", "lunch", "salad"),
        ("menu", "remove", "lunch", "rice"),
        ("menu", "delete", "lunch"),
    ]:
        assert run_command(*command, "--dry-run").stdout.startswith("Dry run, nothing was changed")
        options = "--dry-run", "--json", "--expected-revision", revision
        (record,) = parse_records(run_command(*command, *options))
        assert record.get("change", record)["id"] == 0
        result = run_command(*command, "--expected-revision", revision - 1, exit_code=1)
        assert f"the device is at {revision}" in result.stderr
    assert "purged" in run_command("purge", "--dry-run").stdout
    assert client.status().revision == revision


def test_created_class_is_listed_with_all_and_taught_by_sku(run_command, client, image_path):
    run_command("create", "pie", "sku=1001", "ean=96385074", "price=€3,50", "allergens=none")
    result = run_command("classes")
    assert "pie" not in result.stdout
    assert "1 with no samples" in result.stderr
    pie = next(c for c in client.classes(include_empty=True) if c.label == "pie")
    row = run_command("classes", "--all").stdout.splitlines()[1]
    assert row.split() == ["pie", "0", "1001", "3.50", "EUR", "none", "96385074", pie.id]
    assert "of 'pie'" in run_command("teach", "--label", "1001", image_path).stdout
    assert "of 'pie'" in run_command("correct", image_path, "96385074", "--reviewed").stdout
    assert get_sample_counts(client)["pie"] == 2
    assert run_command("classes").stderr == ""


def test_merge_shows_conflicts_and_requires_force(run_command, client):
    run_command("attributes", "set", "rice", "price=1", "allergens=peanut")
    run_command("attributes", "set", "salad", "price=2", "allergens=milk")
    error = run_command("merge", "rice", "salad", exit_code=1).stderr
    assert "price ('1.00' and '2.00')" in error
    assert "--force" in error
    assert "price ('1.00' and '2.00')" in run_command("merge", "rice", "salad", "--force").stderr
    assert get_attributes(client, "salad").allergens == ["milk", "peanut"]


def test_menu_add_and_remove_change_menu_items(run_command):
    run_command("attributes", "set", "salad", "sku=7", "price=2 EUR", "pinned_price=2.50")
    run_command("menu", "set", "lunch", "rice", "pizza")
    run_command("menu", "add", "lunch", "7")
    run_command("menu", "remove", "lunch", "pizza")
    rows = [line.split() for line in run_command("menu", "items", "lunch").stdout.splitlines()]
    assert rows == [["Class", "SKU", "Price"], ["rice"], ["salad", "7", "2.50", "EUR"]]


def test_samples_are_listed_and_deleted_by_filter(run_command, client, image_path):
    actor = client.correct(image_path, "rice", reviewed=True).actor
    (record,) = parse_records(run_command("samples", "list", "--source", "corrected", "--json"))
    row = run_command("samples", "list", "--since", record["time"]).stdout.splitlines()[-1]
    assert row.split()[-2:] == [actor, "corrected"]
    time = next(client.samples(source="corrected")).time.ToDatetime(timezone(timedelta(hours=9)))
    assert "corrected" not in run_command("samples", "list", "--before", time.isoformat()).stdout
    for arguments in [], [1, "--source", "taught"], ["--actor", ""], ["--since", "yesterday"]:
        run_command("samples", "delete", *arguments, exit_code=2)
    run_command("samples", "delete", "--before", "2001-01-01", exit_code=1)
    conditions = "--label", "rice", "--source", "taught", "--actor", actor
    assert "deleted 4 samples" in run_command("samples", "delete", *conditions).stdout
    assert get_sample_counts(client) == {"pizza": 4, "rice": 1, "salad": 4}


def test_history_shows_values_and_whether_undo_is_possible(run_command, client):
    for price in "12":
        run_command("attributes", "set", "rice", f"price={price}")
    _, second_row, first_row = run_command("history", "--last", 2).stdout.splitlines()
    assert " ".join(second_row.split()).endswith("yes price of 'rice': '1.00' -> '2.00'")
    assert " ".join(first_row.split()).endswith("no price of 'rice': '' -> '1.00'")
    revision = client.status().revision
    assert f"change {revision} edited it since" in run_command("history", revision - 1).stdout
    run_command("history", revision + 1, exit_code=1)


def test_import_reports_differences_and_deleted_samples(run_command, client, tmp_path):
    run_command("attributes", "set", "rice", "price=1")
    client.export_pack(pack := tmp_path / "all.pack")
    assert run_command("import", pack).stdout == "The device already has every sample.\n"
    run_command("attributes", "set", "rice", "price=2")
    output = run_command("import", pack).stdout
    assert "already" not in output
    assert output.splitlines()[-1].split() == ["rice", "price", "2.00", "1.00"]
    client.delete_samples(label="salad")
    assert "Skipped 4 samples" in run_command("import", pack).stdout
    (record,) = parse_records(run_command("import", pack, "--json"))
    assert (record["change"], record["deleted_count"], len(record["differences"])) == (None, 4, 1)
    assert "2.00" in run_command("import", pack, "--restore-deleted").stdout
    assert get_sample_counts(client)["salad"] == 4


def test_attributes_set_rejects_second_currency(run_command, client):
    assert "Currency  unspecified" in run_command("status").stdout
    run_command("attributes", "set", "rice", "currency=eur")
    run_command("attributes", "set", "rice", "sku=1")
    assert "Currency  EUR" in run_command("status").stdout
    run_command("attributes", "set", "rice", "price=3.50")
    revision = client.status().revision
    for label, value in (
        ("salad", "price=300 JPY"),
        ("salad", "price=¥300"),
        ("rice", "pinned_price=300 JPY"),
    ):
        assert "EUR" in run_command("attributes", "set", label, value, exit_code=1).stderr
    assert client.status().revision == revision
    run_command("attributes", "set", "rice", "price=300 JPY")
    assert client.status().currency == "JPY"


def test_attributes_import_shows_plan_and_reads_back_export(run_command, client, tmp_path):
    run_command("attributes", "set", "rice", "price=1")
    (sheet := tmp_path / "a.csv").write_text("Item;Sale price;Price\nrice;2;3\nKäse;4;5", "cp850")
    command = "attributes", "import", sheet, "--encoding", "cp850"
    assert "--column 'price=Sale price'" in run_command(*command, exit_code=1).stderr
    command += "--column", "price=Sale price", "--column", "Price=ignore"
    preview = run_command(*command, "--dry-run").stdout.splitlines()
    assert ["Sale", "price", "price"] in map(str.split, preview)
    assert ["rice", "price", "1.00", "2.00"] in map(str.split, preview)
    assert preview[-1] == "New classes: 'Käse'"
    assert get_attributes(client, "rice").price == "1.00"
    assert run_command(*command).stdout.splitlines()[1:] == preview[1:]
    assert get_attributes(client, "rice").price == "2.00"
    for name in "b.csv", "b.xlsx":
        run_command("attributes", "export", tmp_path / name)
        (record,) = parse_records(run_command("attributes", "import", tmp_path / name, "--json"))
        assert (record["plan"]["changes"], record["edit_count"]) == ([], 0)


def test_attributes_import_skips_row_without_values(run_command, client, tmp_path):
    for label in "rice", "salad":
        run_command("attributes", "set", label, "price=1", "allergens=none")
    expected = get_attributes(client, "rice")
    (sheet := tmp_path / "sheet.csv").write_text("label,price,allergens\nrice,,\nsalad,2,")
    assert "no values: 'rice'" in run_command("attributes", "import", sheet).stderr
    assert get_attributes(client, "rice") == expected
    assert not get_attributes(client, "salad").no_allergens


def test_classify_items_shows_currency_and_allergens(run_command, client, tmp_path):
    client.learn(create_trays())
    (image_path := tmp_path / "tray.jpg").write_bytes(encode_image(draw_tray("rice", seed=7)[0]))
    run_command("attributes", "set", "rice", "price=3.50 EUR")
    for value, expected in ("", "not stated"), ("none", "none"), ("soy", "soy"):
        run_command("attributes", "set", "rice", f"allergens={value}")
        totals, item = run_command("classify", "--items", image_path).stdout.splitlines()
        assert f"1 item, price 3.50 EUR, allergens: {expected}; confidence " in totals
        assert item.endswith(f"price 3.50 EUR; allergens: {expected}")


def test_format_bill_marks_incomplete_allergens():
    item = {"label": "rice", "candidates": [{"label": "rice"}]}
    totals = {"count": 1, "allergens": ["soy"], "allergens_incomplete": True}
    response = ClassifyItemsResponse(items=[item], totals=totals)
    assert "allergens: soy (incomplete);" in _format_bill(response, response.items[0])[1][0]
