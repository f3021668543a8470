"""Parsing of class attributes from CSV, xlsx and typed text."""

import openpyxl
import pytest

from plateful.errors import BadInput, BadTable
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.formats.import_plan import plan_import
from plateful.v1.common_pb2 import Attributes

CANONICAL_CSV = (
    'label,sku,price,kcal,allergens,shelf\nCrème brûlée,007,3.50,320,"milk, egg",A\nTea,,1,,,\n'
)
EXPECTED_ATTRIBUTES = [
    (
        "Crème brûlée",
        Attributes(
            sku="007", price="3.50", kcal=320, allergens=["milk", "egg"], custom={"shelf": "A"}
        ),
    ),
    ("Tea", Attributes(price="1.00")),
]


def parse_table(content):
    return [(update.label, update.attributes) for update in plan_import(content).updates]


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_CSV.encode(),
        CANONICAL_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CANONICAL_CSV.replace(",", ";").replace("3.50", "3,50").encode(),
        CANONICAL_CSV.replace(",", "\t").replace("milk\t", "milk,").encode("utf-16"),
        ("Name,Canteen 4\n\n" + CANONICAL_CSV.replace("\nTea", "\n,,,\nTea") + "\n\n").encode(),
        CANONICAL_CSV.replace("label,sku,price,kcal", "Dish, SKU ,Price (net),Calories").encode(),
    ],
)
def test_plan_import_accepts_csv_encodings_separators_and_titles(content):
    assert parse_table(content) == EXPECTED_ATTRIBUTES


def test_plan_import_finds_sheet_and_headings_in_xlsx(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in (
        ["Week 3"],
        [],
        CANONICAL_CSV.split("\n")[0].split(","),
        ["Crème brûlée", 7, 3.5, 320, "milk\negg", "A"],
        ["Tea", None, 1],
    ):
        sheet.append(row)
    sheet["B4"].number_format = "000"
    workbook.save(tmp_path / "book.xlsx")
    assert parse_table((tmp_path / "book.xlsx").read_bytes()) == EXPECTED_ATTRIBUTES


@pytest.mark.parametrize(
    ("text", "expected_price"),
    [
        ("$1,234.50", "1234.50"),
        ("1.234,5", "1234.50"),
        ("1 200", "1200.00"),
        ("0,125", "0.125"),
        ("-.5", "-0.50"),
        ("12 kr", "12.00"),
        ("3.5E+01", "35.00"),
    ],
)
def test_parse_attributes_update_normalizes_price(text, expected_price):
    assert parse_attributes_update("x", {"price": text}).attributes.price == expected_price


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("label;price\na;1.234", "row 2: the price '1.234' is ambiguous"),
        ("label,price\na,free", "row 2: the price 'free' is not a number"),
        ("label,price\na,3,50", "row 2: it has more cells"),
        ("label,price\na,1\nA,2", "row 3: 'A' is also in an earlier row"),
        ("label,price\n,1", "row 2: the label is empty"),
        ("label,price,Price\na,1,2", "several columns could be the price"),
        ("a,1\nb,2", "no row has headings"),
        ("label,price\n", "no rows"),
        ("PK\x03\x04 junk", "zip"),
    ],
)
def test_plan_import_rejects_ambiguous_or_invalid_table(content, expected_message):
    with pytest.raises(BadTable, match=expected_message):
        parse_table(content.encode())


@pytest.mark.parametrize(
    ("text", "device_currency", "expected_currency"),
    [
        ("3.50 EUR", "", "EUR"),
        ("JPY3.50", "", "JPY"),
        ("€3,50", "", "EUR"),
        ("3,50 zł", "", "PLN"),
        ("R$ 3,50", "", "BRL"),
        ("$3.50 CAD", "", "CAD"),
        ("$3.50", "", ""),
        ("$3.50", "AUD", ""),
        ("3,50 kr.", "DKK", ""),
        ("3.50", "EUR", ""),
    ],
)
def test_parse_attributes_update_keeps_unambiguous_currency(
    text, device_currency, expected_currency
):
    update = parse_attributes_update("x", {"price": text}, device_currency)
    assert update.attributes == Attributes(price="3.50", currency=expected_currency)


@pytest.mark.parametrize(
    ("cells", "expected_message"),
    [
        ({"price": "¥300"}, "cannot be the device's currency, EUR"),
        ({"pinned_price": "$3"}, "cannot be the device's currency, EUR"),
        ({"price": "€3 USD"}, "different currencies"),
        ({"price": "3 EUR", "pinned_price": "300 JPY"}, "different currencies"),
        ({"price": "3 kr", "currency": "eur"}, "different currencies"),
        ({"price": "3 PCS"}, "not an ISO 4217 code"),
        ({"currency": "coins"}, "not an ISO 4217 code"),
        ({"allergens": "none, milk"}, "contradicts"),
        ({"barcodes": "4006381333932"}, "not a GTIN"),
    ],
)
def test_parse_attributes_update_rejects_contradictory_values(cells, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        parse_attributes_update("x", cells, "EUR")


@pytest.mark.parametrize(
    ("content", "expected_currency"),
    [
        ("label,Price (EUR)\na,3", "EUR"),
        ("label,Price €\na,3", "EUR"),
        ("label,Price [usd]\na,$3", "USD"),
        ("label,Price ($)\na,3", ""),
        ("label,Price (per cup)\na,3", ""),
        ("label,price,currency\na,¥3,jpy", "JPY"),
    ],
)
def test_plan_import_takes_currency_of_column(content, expected_currency):
    expected = Attributes(price="3.00", currency=expected_currency)
    assert parse_table(content.encode()) == [("a", expected)]


@pytest.mark.parametrize(
    "content",
    [
        "label,price\na,3.50 EUR\nb,300 JPY",
        "label,price\na,3.50 EUR\nb,¥300",
        "label,price\na,$3.50\nb,¥300",
        "label,Price (EUR)\na,3.50\nb,¥300",
        "label,price,currency\na,3.50,EUR\nb,300,JPY",
    ],
)
def test_plan_import_rejects_two_currencies(content):
    with pytest.raises(BadTable, match=r"row 3: .* different currencies"):
        parse_table(content.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_plan_import_keeps_currency_symbol_in_each_encoding(encoding):
    content = "label;price\nCrème brûlée;3,50 €".encode(encoding)
    expected = Attributes(price="3.50", currency="EUR")
    assert parse_table(content) == [("Crème brûlée", expected)]


@pytest.mark.parametrize("heading", ["barcodes", "Barcode", "GTIN", "EAN"])
def test_plan_import_parses_barcodes_description_and_pinned_price(heading):
    content = f"label,{heading},Description,Pinned price\na,4006381333931; 96385074,Hot,2"
    expected = Attributes(
        barcodes=["4006381333931", "96385074"], description="Hot", pinned_price="2.00"
    )
    assert parse_table(content.encode()) == [("a", expected)]


def test_plan_import_distinguishes_none_not_stated_and_empty_row():
    plan = plan_import(b"label,sku,allergens\na,1,None\nb,2,-\nc,3,\nd,,")
    assert [(u.attributes.no_allergens, "allergens" in u.fields) for u in plan.updates] == [
        (True, True),
        (True, True),
        (False, True),
    ]
    assert [row.label for row in plan.skipped_rows] == ["d"]
    assert plan_import(b"label,allergens\na,").updates[0].fields == ["allergens"]
