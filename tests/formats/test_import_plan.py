# ruff: noqa: RUF001
"""Spreadsheets as people and point-of-sale systems save them, and the plan for importing one."""

import datetime
import io
import re

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plateful.domain.attributes import Attributes
from plateful.errors import BadTable
from plateful.formats.attribute_export import export_attributes
from plateful.formats.import_plan import ValueChange, plan_import, read_headings
from plateful.v1.technician_pb2 import Class


def read_values(content, **options):
    """Return the standard fields that `content` sets, by label."""
    data = content.encode() if isinstance(content, str) else content
    return {
        update.label: {
            name: value
            for name, value in Attributes.from_message(update.attributes).to_values().items()
            if not name.startswith("custom.")
        }
        for update in plan_import(data, **options).updates
    }


def read_column(heading, cells, field, **options):
    rows = "".join(f'dish {index};"{cell}"\n' for index, cell in enumerate(cells))
    return [row.get(field) for row in read_values(f"Name;{heading}\n{rows}", **options).values()]


def build_workbook(rows_by_sheet, number_formats=()):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    for coordinate in number_formats:
        sheet[coordinate].number_format = number_formats[coordinate]
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def create_class(label, **fields):
    return Class(label=label, id=f"id of {label}", attributes=Attributes(**fields).to_message())


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("utf-8", ["Piña", "Atún", "Melón"]),
        ("utf-16", ["Piña", "Борщ"]),
        ("utf-16-le", ["Piña", "Atún"]),
        ("cp1252", ["Käsespätzle", "Würstchen", "Grüner Salat"]),
        ("cp1252", ["Köttbullar", "Räksmörgås", "Ärtsoppa"]),
        ("cp1250", ["Żurek", "Śledź", "Naleśniki"]),
        ("cp1251", ["Борщ", "Пельмени", "Блины"]),
        ("mac-roman", ["Pâté de campagne", "Salade niçoise", "Crêpe au sucre", "Thé vert"]),
        ("gb18030", ["麻婆豆腐", "炒青菜"]),
    ],
)
def test_plan_import_detects_encoding(encoding, labels):
    content = "Name;Price\r\n" + "".join(f"{label};3,50 €\r\n" for label in labels)
    expected = {"price": "3.50", "currency": "EUR"}
    assert read_values(content.encode(encoding)) == dict.fromkeys(labels, expected)


def test_plan_import_uses_given_encoding():
    data = "Name;Price\nKäse;1".encode("cp850")
    assert list(read_values(data, encoding="cp850")) == ["Käse"]
    assert "pass --encoding" in plan_import(data).warnings[0]
    for encoding, expected_message in ("utf-8", "not valid utf-8"), ("hex", "not a text encoding"):
        with pytest.raises(BadTable, match=expected_message):
            plan_import(data, encoding=encoding)


def test_plan_import_rejects_label_that_is_existing_one_in_another_code_page():
    data = "Name;Price\nŻurek;1\nŚledź;2\nNaleśniki;3".encode("cp1250")
    with pytest.raises(BadTable, match="pass --encoding cp1252"):
        plan_import(data, [create_class("Żurek".encode("cp1250").decode("cp1252"))])


@pytest.mark.parametrize(
    "headings",
    [
        "Item Name;Regular price;Energy (kcal);Allergies",
        "product_name;retail_price;energy_kcal;allergen_info",
        "ProductName;UnitPrice;Calories per serving;Contains",
        "*ITEM NAME*;PRICE INCL. VAT:;KCAL;ALLERGENS",
        "Title;Variant Price;Cal;Allergen information (product.metafields.x)",
        "Artikelbezeichnung;Verkaufspreis brutto;Brennwert in kcal;Allergene/Zusatzstoffe",
        "Gericht;VK-Preis;Kalorien;Allergene",
        "Nom de l’article;Prix de vente TTC;Valeur énergétique (kcal);Allergènes",
        "Nombre del artículo;PVP;Calorías;Alérgenos",
        "Piatto;Prezzo di vendita;Calorie;Allergeni",
        "Produto;Preço;Energia (kcal);Alergénios",
        "Gerecht;Verkoopprijs;Calorieën;Allergenen",
        "Nazwa;Cena brutto;Wartość energetyczna [kcal];Alergeny",
        "Název;Cena;Energie (kcal);Alergeny",
        "Namn;Försäljningspris;Energi (kcal);Allergener",
        "Tuote;Myyntihinta;Energia (kcal);Allergeenit",
        "Название;Цена;Калорийность;Аллергены",
        "Name;Price;Energy;Allergens\n;(gross);kcal;",
        "Product;Price;;\nName;Price;kcal;Allergens",
        "sep=;\nName;Canteen 4\nExported;today\n\nName;Price;kcal;Allergens",
        "```csv\nName;Price;kcal;Allergens",
    ],
)
def test_plan_import_recognizes_headings(headings):
    assert read_values(f"{headings}\nSoup;3,50;320;milk\nTotal;3,50;320;\n```") == {
        "Soup": {"price": "3.50", "kcal": 320, "allergens": ["milk"]}
    }


SOUP = {"Soup": {"sku": "007", "price": "3.50"}}
COFFEES = {"Coffee (Small)": {"price": "2.00"}, "Coffee (Large)": {"price": "3.00"}}
EXPORTS = {
    "Square": (
        "Token,Item Name,Variation Name,SKU,GTIN,Price,Online Sale Price,Default Unit Cost,"
        "Contains Alcohol,Modifier Set - Milk,Tax - VAT (20%)\n"
        "A,Soup,Regular,007,,3.50,,1.10,N,Y,Y\n"
        "B,Coffee,Small,,,2.00,,,N,Y,Y\nC,Coffee,Large,,,3.00,,,N,Y,Y\nD,Tip,,,,variable,,,N,N,N",
        SOUP | COFFEES | {"Tip": {}},
    ),
    "SumUp": (
        "Item name,Variations,Price,Cost price,Variable price? (Yes/No),Takeaway price,SKU\n"
        "Soup,,3.50,1.10,No,,007\nCoffee,,,,No,,\n,Small,2.00,,,,\n,Large,3.00,,,,",
        SOUP | COFFEES,
    ),
    "Shopify": (
        "Handle,Title,Option1 Name,Option1 Value,Variant SKU,Variant Price,"
        "Variant Compare At Price,Variant Barcode,Image Src,Cost per item\n"
        "s,Soup,Title,Default Title,'007,3.50,4.00,,a.jpg,1\ns,,,,,,,,b.jpg,\n"
        "c,Coffee,Size,Small,,2.00,,,,\nc,,,Large,,3.00,,,,",
        SOUP | COFFEES,
    ),
    "WooCommerce": (
        'ID,Type,SKU,"GTIN, UPC, EAN, or ISBN",Name,Date sale price starts,Tax class,Sale price,'
        "Regular price,Weight (kg)\n1,simple,007,96385074,Soup,,,,3.50,0.4",
        {"Soup": SOUP["Soup"] | {"barcodes": ["96385074"]}},
    ),
    "Loyverse": (
        "Handle,SKU,Name,Sold by weight,Default price,Cost,Barcode,Price [Main St]\n"
        "soup,007,Soup,N,3.50,1.10,,3.50\nplums,,Plums,Y,4.00,,,4.00",
        SOUP | {"Plums": {}},
    ),
    "Lightspeed": (
        "id,handle,sku,name,supply_price,retail_price,tax_name\n1,s,007,Soup,1.10,3.50,VAT",
        SOUP,
    ),
    "OSPOS": (
        "Id,Barcode,Item Name,Cost Price,Unit Price,Tax 1 Name\n1,17,Soup,1.10,3.50,VAT",
        {"Soup": {"price": "3.50"}},
    ),
}


@pytest.mark.parametrize("system", EXPORTS)
def test_plan_import_reads_point_of_sale_export(system):
    content, expected = EXPORTS[system]
    assert read_values(content) == expected


@pytest.mark.parametrize(
    ("heading", "cells", "expected"),
    [
        ("Price", ["3,-", "4.–", "5,--", "35:-"], ["3.00", "4.00", "5.00", "35.00"]),
        ("Price", ["Fr. 4.50", "Fr. 5.-", "CHF 1’250.50"], ["4.50", "5.00", "1250.50"]),
        ("Price", ["3€50", "3,- €", "2 Euro", "-0,25 €"], ["3.50", "3.00", "2.00", "-0.25"]),
        ("Price", ["1\u202f250,50", "３,５０", "3,5E+00"], ["1250.50", "3.50", "3.50"]),
        ("Price", ["¥1,200", "¥980"], ["1200.00", "980.00"]),
        ("Price", ["1,200", "3.50"], ["1200.00", "3.50"]),
        ("Price", ["1,200", "3,50"], ["1.20", "3.50"]),
        ("Price", ["1.200", "1.250.000"], ["1200.00", "1250000.00"]),
        ("Price", ["₹1,20,000"], ["120000.00"]),
        ("Price (CLP)", ["1.200"], ["1200.00"]),
        ("Price (cents)", ["350"], ["3.50"]),
        ("price_in_pence", ["5"], ["0.05"]),
        ("Price (p)", ["350"], ["3.50"]),
        *(
            (heading, ["3"], ["3.00"])
            for heading in [
                "€",
                "Price (C$)",
                "Prix (p.p.)",
                "Price [Store C]",
                "Preis inkl. 7% MwSt.",
            ]
        ),
    ],
)
def test_plan_import_reads_prices(heading, cells, expected):
    assert read_column(heading, cells, "price") == expected


@pytest.mark.parametrize(
    ("heading", "cells", "expected"),
    [
        ("kcal", ["1,250", "320 kcal", "-"], [1250, 320, None]),
        ("kcal", ["1.250", "1 250"], [1250, 1250]),
        ("kcal", ["1.250", "320.5"], [1.25, 320.5]),
        ("kcal", ["5.000", "320.000"], [5, 320]),
        ("Energy (kJ)", ["1046"], [250]),
        ("Calories (kJ)", ["1046"], [250]),
        ("Energy", ["250 kcal", "1046 kJ", "1046 kJ / 250 kcal"], [250, 250, 250]),
    ],
)
def test_plan_import_reads_energy(heading, cells, expected):
    assert read_column(heading, cells, "kcal") == expected


@pytest.mark.parametrize(
    ("heading", "cell", "expected_message"),
    [
        *(
            ("Price", cell, "is not a number")
            for cell in [
                *("3 50", "3'50", "50 CTS", "50p", "320 kcal", "3⁵⁰", "3,50-", "3-4", "3/4", "-"),
                *("3.5.0", "1,23,4", "03. Mai", "ca. 3", "3 €/kg", "10%", "NaN", "3\n500", "--3"),
            ]
        ),
        ("Price", "1,200", "is ambiguous"),
        ("Price", "12.500 €", "is ambiguous"),
        ("Price", "#WERT!", "spreadsheet error"),
        ("Price (cents)", "3.50", "whole number of cents"),
        ("Price per kg", "3", "unit of the column"),
        ("Preis (€/100 g)", "3", "unit of the column"),
        ("Price ('000)", "3", "unit of the column"),
        ("Price (kcal)", "3", "unit of the column"),
        ("kcal (MJ)", "3", "unit of the column"),
        ("Price (XYZ)", "3", "looks like a price"),
        ("Prcie", "3", "looks like a price"),
        ("Price", "3 cup", "is not a number"),
        ("Allergens", "x", "expected a list"),
        ("Cost", "3", "looks like a price"),
        ("Price large", "3", "looks like a price"),
        ("Einkaufspreis", "3", "looks like a price"),
        ("Lunch", "3,50 €", "looks like a price"),
        ("kcal", "$5", "is not in kcal"),
        ("kcal", "1046 kJ", "is not in kcal"),
        ("Energy", "250", "has no unit"),
        ("kcal/100g", "250", "unit of the column"),
        ("Calories from fat", "25", "looks like energy"),
        ("Allergens", "yes", "expected a list"),
        ("Allergens", "#N/A", "spreadsheet error"),
        ("Allergens", "keine, Milch", "contradicts"),
        ("Allergen notes", "ask", "looks like allergens"),
        ("Milk", "?", "expected x, yes, no"),
        ("Milk", "no milk", "expected x, yes, no"),
        ("SKU", "4,00638E+12", "rounded the SKU"),
        ("SKU", "4006380000000", "rounded the SKU"),
        ("Barcode", "4,00638E+12", "rounded the barcode"),
        ("EAN", "5.449e+12", "rounded the barcode"),
        ("EAN", "4006381333932", "not a GTIN"),
    ],
)
def test_plan_import_rejects_doubtful_value(heading, cell, expected_message):
    with pytest.raises(BadTable, match=expected_message):
        read_column(heading, [cell], "")


def test_plan_import_restores_barcodes():
    cells = ['=""96385074""', "4.006381333931E+12", "36000291452", "5 449000 000996"]
    expected = [["96385074"], ["4006381333931"], ["036000291452"], ["5449000000996"]]
    assert read_column("Barcode", cells, "barcodes") == expected
    assert read_column("EAN", ["96,385,074"], "barcodes") == [["96385074"]]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("Nuts (pecan, cashew); Gluten [rye/oats]", ["Nuts (pecan, cashew)", "Gluten [rye/oats]"]),
        ("soy/egg\nSoy", ["soy", "egg"]),
        ("a) gluten, b) milk", ["a) gluten", "b) milk"]),
        ("1,3,7", ["1", "3", "7"]),
        ("N", ["N"]),
        ("['soy', 'egg']", ["soy", "egg"]),
        ("w/ nuts", ["w/ nuts"]),
        *((cell, []) for cell in ["None", "–", "keine", "Aucun", "No allergens", "no"]),
        *((cell, None) for cell in ["n/a", "?", "k. A.", "0"]),
    ],
)
def test_plan_import_reads_allergen_list(cell, expected):
    assert read_column("Allergens", [cell], "allergens") == [expected]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Dish,Egg,Fish,Soy,Vegan\na,X,,✓,x", ["Egg", "Soy"]),
        ("Gericht,Eier,Senf,Milch\na,ja,nein,WAHR", ["Eier", "Milch"]),
        ("Dish,Contains egg?,Allergen: Kiwi,Gluten free\na,1,y,y", ["egg", "Kiwi"]),
        ("Dish,Gluten,Nuts,Egg\na,wheat,may contain,-", ["Gluten (wheat)", "Nuts (may contain)"]),
        ("Dish,Allergens,,\n,Egg,Kiwi,Fish\na,x,x,", ["Egg", "Kiwi"]),
        (
            "Dish,Allergen 1,Allergen 2,May contain\na,egg,soy,nuts",
            ["egg", "soy", "nuts (may contain)"],
        ),
        (",,Allergens,\nDish,Price,A,C\na,1,x,x", ["A", "C"]),
        (",Contains,Free from,\nDish,Soy,Egg,Fish\na,x,x,x", ["Soy"]),
        ("Dish,Free from,\n,Egg,Fish\na,x,x", None),
        ("Allergens\nDish,Egg,Vegan\na,x,x", ["Egg"]),
        ("Dish,Price,Egg,Fish\na,1,,", None),
        ("Dish,Egg,Fish,None\na,,,x", []),
    ],
)
def test_plan_import_reads_allergen_columns(content, expected):
    assert read_values(content)["a"].get("allergens") == expected


@pytest.mark.parametrize(
    ("content", "expected_message", "columns", "expected"),
    [
        (
            "Name,Sale price,Regular price\na,2,3",
            "several columns could be the price: 'Sale price', 'Regular price'",
            [("price", "regular PRICE")],
            {"price": "3.00"},
        ),
        (
            "Name,Preis,\n,Klein,Groß\na,2,3",
            "several columns could be the price",
            [("price", "column 2")],
            {"price": "2.00"},
        ),
        ("What,Price\na,2", "no row has headings", [("label", "What")], {"price": "2.00"}),
        ("Name,Energy\na,2", "no unit", [("kcal", "Energy")], {"kcal": 2}),
        ("Name,Milk\na,skimmed", "custom=Milk", [("custom", "Milk")], {}),
        ("Name,Price,\na,3,50", "is a comma", [("ignore", "column 3")], {"price": "3.00"}),
        (
            "Name,Egg,Kiwi,Fish\na,,x,",
            "'Kiwi' looks like an allergen",
            [("allergen", "Kiwi")],
            {"allergens": ["Kiwi"]},
        ),
    ],
)
def test_plan_import_needs_columns_for_ambiguous_sheet(
    content, expected_message, columns, expected
):
    with pytest.raises(BadTable, match=re.escape(expected_message)):
        read_values(content)
    assert read_values(content, columns=columns) == {"a": expected}
    assert read_headings(content.encode())[0] == content.partition(",")[0]


@pytest.mark.parametrize(
    ("data", "options", "expected_message"),
    [
        (b"", {}, "it is empty"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", {}, "Excel 97-2003"),
        (b"PK\x03\x04 mimetypeapplication/vnd.oasis.opendocument.spreadsheet", {}, "OpenDocument"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", {}, "not text"),
        (b'Name,Allergens\na,"milk\nb,egg\n', {}, "row 2: a quotation mark is not closed"),
        (b"Name,Price\na,1", {"columns": [("price", "Cost")]}, "no heading is 'Cost'"),
        (b"Name,Price\na,1", {"columns": [("sku", "Name")]}, "no column for the label"),
        (b"Name,Price,Notes\na,3,50\nb,4,hot", {}, "is 3,50 unquoted"),
        (b"Name,A,C\na,x,x", {}, "'A' looks like an allergen"),
        (b",,per 100 g\nName,Price,kcal\na,1,2", {}, "unit of the column"),
        (b"Name,kcal\n,per 100 g\na,2", {}, "unit of the column"),
        (b",Price,\nName,Small,Large\na,1,2", {}, "several columns could be the price"),
        (b"Name,Price,Allergens\n,,milk\na,1,egg", {}, "row 2: the label is empty"),
        (b"Name,A,A\na,1,2", {}, "same heading twice"),
        (b"Name,Price,SKU\na,,", {}, "no row has values"),
    ],
)
def test_plan_import_names_cause_of_unreadable_file(data, options, expected_message):
    with pytest.raises(BadTable, match=expected_message):
        plan_import(data, **options)


@pytest.mark.parametrize(
    ("heading", "value", "expected_message"),
    [
        ("Price", "=1+2", "formula with no stored result"),
        ("Price", datetime.date(2026, 5, 3), "into the date 2026-05-03"),
        ("Allergens", 1.3, "into the number 1.3"),
        ("SKU", 1234567890123456789, "rounded"),
    ],
)
def test_plan_import_rejects_xlsx_cell_that_lost_its_value(heading, value, expected_message):
    with pytest.raises(BadTable, match=expected_message):
        plan_import(build_workbook({"a": [["Name", heading], ["Soup", value]]}))


def test_plan_import_reads_xlsx_cells_as_displayed():
    rows = [["Name", "Price", "Allergens", "EAN"], ["a", 2.94 * 1.19, "soy_x000D_\negg", 96385074]]
    assert read_values(build_workbook({"a": rows}, {"B2": '#,##0.00 "€"'})) == {
        "a": {"price": "3.50", "allergens": ["soy", "egg"], "barcodes": ["96385074"]}
    }


def test_plan_import_needs_sheet_only_among_equal_matches():
    sheets = {"Notes": [["Name", "Ann"], ["Week", 3]], "Mon": [["Name", "Price"], ["a", 1]]}
    assert list(read_values(build_workbook(sheets))) == ["a"]
    data = build_workbook(sheets | {"Tue": [["Name", "Price"], ["b", 2]]})
    assert list(read_values(data, sheet="tue")) == ["b"]
    for sheet, expected_message in (None, "'Mon', 'Tue'"), ("Wed", "no sheet 'Wed'"):
        with pytest.raises(BadTable, match=expected_message):
            plan_import(data, sheet=sheet)


def test_plan_import_lists_changes_new_classes_and_losses():
    classes = [create_class("Soup", price="3.00", allergens=("egg",)), create_class("Tea", sku="9")]
    plan = plan_import(b"Name,Price,Allergens,Cost\nSOUP,3.00,soy,\n9,2,,\nPie,4,,1", classes)
    assert plan.changes == [
        ValueChange("Soup", "allergens", "egg", "soy"),
        ValueChange("Tea", "price", "", "2.00"),
        ValueChange("Pie", "price", "", "4.00"),
    ]
    assert plan.new_labels == ["Pie"]
    assert "'Cost' looks like a purchase price, so it is ignored" in plan.warnings[0]
    assert plan.warnings[1:] == ["An allergen is removed or renamed: 'Soup'."]
    with pytest.raises(BadTable, match="also in an earlier row"):
        plan_import(b"Name,Price\nTea,1\n9,2", classes)


EXPORTED_CLASSES = [
    create_class("=1+1", sku="007", price="1.125", kcal=1.125, allergens=("Nuts (a, b)", "+x")),
    create_class("Total", sku="1E+5", price="-0.25", currency="EUR", no_allergens=True),
    create_class("Борщ", barcodes=("96385074",), description='a;"b"\n\x01c', by_name=True),
    create_class(
        "'@a", custom={"=k": "-v", "Staff price": "2", "Milk": "oat", "Unit": "kg", "name": "'=x"}
    ),
    create_class("Tea", pinned_price="9.00", sku="100000000000", custom={"a;b": "#N/A"}),
]


@pytest.mark.parametrize("file_format", ["csv", "xlsx"])
def test_export_attributes_round_trips_without_changes(file_format):
    plan = plan_import(export_attributes(EXPORTED_CLASSES, file_format), EXPORTED_CLASSES)
    assert (len(plan.updates), plan.changes, plan.new_labels, plan.warnings) == (5, [], [], [])


def test_export_attributes_keeps_text_as_text():
    text = export_attributes(EXPORTED_CLASSES, "csv").decode()
    assert not re.search('(?m)(^|,)"[-=+@]', text)
    assert "9.00" not in text
    sheet = openpyxl.load_workbook(io.BytesIO(export_attributes(EXPORTED_CLASSES, "xlsx"))).active
    assert [(cell.value, cell.data_type) for cell in sheet[2][:3]] == [
        ("=1+1", "s"),
        ("007", "s"),
        (1.125, "n"),
    ]


HEADINGS = ["Name", "Price", "kcal", "Energy", "Allergens", "Egg", "EAN", "SKU", "Currency", ""]
CELLS = st.lists(
    st.sampled_from([*"0139.,-' €$x(/)", "000", "E+", "kJ", "EUR", "none"]), max_size=5
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(HEADINGS), st.sampled_from(HEADINGS), st.lists(CELLS, min_size=2, max_size=2)
)
def test_plan_import_returns_plan_or_raises_bad_table(first_heading, second_heading, cells):
    content = f"Dish;{first_heading};{second_heading}\na;" + ";".join(map("".join, cells))
    try:
        plan = plan_import(content.encode())
    except BadTable:
        return
    assert [update.label for update in plan.updates] == ["a"]
