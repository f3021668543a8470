"""Oversized spreadsheets and VOC files, each read under a limit on memory and CPU time."""

import io
import json
import subprocess
import sys
import zipfile

import pytest

from support.helpers import create_jpeg, write_files

READER_SCRIPT = """
import json, os, resource, sys
from pathlib import Path

import plateful.formats.xlsx, plateful.imaging.decode
from plateful.formats import annotations, import_plan, tables
from plateful.errors import BadTable

def read(reader, path):
    address_space = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (address_space + (640 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    try:
        if reader == "attributes":
            return f"{len(import_plan.plan_import(path.read_bytes()).updates)} rows read"
        if reader == "list":
            return f"{len(tables.read_table(path, ['label'], ['price']).rows)} rows read"
        directory = annotations.read_annotations(path)
        box_count = sum(len(item.detections) for item in directory.annotations)
        messages = "".join(f" {message}" for _, message in directory.errors)
        return f"{box_count} boxes read{messages}\\n"
    except BadTable as error:
        return str(error)

import_plan.plan_import(b"label,price\\na,1")  # Loads the libraries' data.
for line in sys.stdin:
    reader, path = json.loads(line)
    if os.fork() == 0:
        print(json.dumps(read(reader, Path(path))), flush=True)
        os._exit(0)
    if status := os.wait()[1]:
        print(json.dumps(f"the reader failed with status {status}"), flush=True)
"""
NAMESPACE = "http://schemas.openxmlformats.org"
MAIN_XMLNS = f'xmlns="{NAMESPACE}/spreadsheetml/2006/main"'
CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
HEADINGS = "label,price\n"


@pytest.fixture(scope="module")
def run_reader():
    """A function that returns a reader's result, from a new child of one preloaded process."""
    command, pipe = [sys.executable, "-c", READER_SCRIPT], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def run(reader, path):
            print(json.dumps([reader, str(path)]), file=process.stdin, flush=True)
            result = json.loads(process.stdout.readline())
            assert len(result) < 1000
            return result

        yield run


def format_cell(text, reference=""):
    attribute = f' r="{reference}"' if reference else ""
    return f'<c{attribute} t="inlineStr"><is><t>{text}</t></is></c>'


def format_row(*cells, number=""):
    attribute = f' r="{number}"' if number else ""
    return f"<row{attribute}>{''.join(cells)}</row>"


LABEL_CELL, PRICE_CELL = format_cell("tea"), "<c><v>1</v></c>"


def build_xlsx(
    rows="",
    heading="",
    strings="",
    styles="",
    prolog="",
    sheet_count=1,
    method=zipfile.ZIP_DEFLATED,
):
    """Return a workbook with the headings `label` and `price`, from fragments of XML."""
    headings = format_row(format_cell("label"), format_cell("price"), heading)
    sheets = "".join(
        f'<sheet name="s{index}" sheetId="1" r:id="a"/>' for index in range(sheet_count)
    )
    relationships = f"{NAMESPACE}/officeDocument/2006/relationships"
    members = {
        "[Content_Types].xml": f'<Types xmlns="{NAMESPACE}/package/2006/content-types">'
        f'<Override PartName="/xl/workbook.xml" ContentType="{CONTENT_TYPE}.sheet.main+xml"/>'
        f'<Override PartName="/xl/s.xml" ContentType="{CONTENT_TYPE}.sharedStrings+xml"/></Types>',
        "xl/workbook.xml": f'<workbook {MAIN_XMLNS} xmlns:r="{relationships}">'
        f"<sheets>{sheets}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": "<Relationships>"
        f'<Relationship Id="a" Type="{relationships}/worksheet" Target="a.xml"/></Relationships>',
        "xl/s.xml": f"<sst {MAIN_XMLNS}>{strings}</sst>",
        "xl/a.xml": f'{prolog}<worksheet {MAIN_XMLNS}><dimension ref="A1"/>'
        f"<sheetData>{headings}{rows}</sheetData></worksheet>",
    }
    if styles:
        members["xl/styles.xml"] = (
            f"<styleSheet {MAIN_XMLNS}><cellXfs>{styles}</cellXfs></styleSheet>"
        )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_csv(row_count):
    return HEADINGS + "".join(f"dish number {index:07},3.5\n" for index in range(row_count))


def build_long_headings():
    return "label,price," + ",".join(f"{index}{'x' * 10_000}" for index in range(9)) + "\n"


SPREADSHEETS = {
    "maximum rows": (lambda: build_csv(50_000), "50000 rows read"),
    "too many rows": (lambda: build_csv(50_001), "over 50,000 rows"),
    "only newlines": (lambda: "\n" * 31_000_000, "it is empty"),
    "trailing newlines": (lambda: build_csv(1) + "\n" * 31_000_000, "empty ones included"),
    "empty rows of Excel": (lambda: build_csv(1) + ",\n" * 2**20, "1 rows read"),
    "wide row": (lambda: HEADINGS + "," * 31_000_000, "row 2: it has over 1,048,576 characters"),
    "wide quoted row": (lambda: HEADINGS + '"a\n",' * 6_000_000, "row 2: it has over"),
    "wide headings": (lambda: "label" + ",a" * 20_000 + "\ntea", "over 16,384 columns"),
    "padded rows": (lambda: "label" + "," * 16_000 + "a\n" + "tea\n" * 50_000, "4,000,000 cells"),
    "long headings": (
        lambda: build_long_headings() + "".join(f"d{index},1\n" for index in range(5000)),
        "of one request",
    ),
    "XFD value": (
        lambda: build_xlsx(format_row(LABEL_CELL, format_cell("x", "XFD2")) * 10_000),
        "row 2: it has more cells",
    ),
    "XFD heading": (
        lambda: build_xlsx(format_row(LABEL_CELL, PRICE_CELL) * 10_000, format_cell("x", "XFD1")),
        "16,384 columns in each row",
    ),
    "XFD empty heading": (
        lambda: build_xlsx(format_row(LABEL_CELL, PRICE_CELL) * 10_000, '<c r="XFD1"/>'),
        "1 rows read",
    ),
    "XFD empty cells": (
        lambda: build_xlsx(format_row('<c r="XFD2"/>') * 10_000),
        "cells, empty ones included",
    ),
    "last row": (
        lambda: build_xlsx(format_row(LABEL_CELL, PRICE_CELL, number=2**20)),
        "1 rows read",
    ),
    "impossible row": (
        lambda: build_xlsx(format_row(LABEL_CELL, number=10**12)),
        "empty ones included",
    ),
    "compressed row": (lambda: build_xlsx(format_row("<c/>" * 10**7)), "XML in one row"),
    "compressed styles": (lambda: build_xlsx(styles="<xf/>" * 10**6), "style and other records"),
    "bzip2": (lambda: build_xlsx(method=zipfile.ZIP_BZIP2), "compression method"),
    "repeated sheet": (
        lambda: build_xlsx(format_row(LABEL_CELL) * 500, sheet_count=20_000),
        "too large",
    ),
    "huge shared string": (
        lambda: build_xlsx(strings=f"<si><t>{'x' * 101_000_000}</t></si>"),
        "bytes of XML",
    ),
    "many shared strings": (lambda: build_xlsx(strings="<si/>" * 10**7), "text elements"),
    "repeated shared string": (
        lambda: build_xlsx(
            format_row('<c t="s"><v>0</v></c>' * 1000), strings=f"<si><t> {'x' * 10**7}</t></si>"
        ),
        "characters in its cells",
    ),
    "entity": (lambda: build_xlsx(prolog='<!DOCTYPE a [<!ENTITY b "c">]>'), "ENTITY"),
    "missing shared string": (
        lambda: build_xlsx(format_row('<c t="s"><v>7</v></c>')),
        "not a valid xlsx",
    ),
}


@pytest.mark.parametrize("case", SPREADSHEETS)
def test_spreadsheet_is_read_or_rejected_within_limits(run_reader, tmp_path, case):
    build_content, expected = SPREADSHEETS[case]
    content = build_content()
    (path := tmp_path / "sheet").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    assert expected in run_reader("attributes", path)
    path.unlink()


def test_dataset_list_has_a_higher_row_limit(run_reader, tmp_path):
    (path := tmp_path / "list.csv").write_text(build_csv(500_001))
    assert "over 500,000 rows" in run_reader("list", path)


def build_voc(object_count=1, size="", xmin="1", extra=""):
    box = f"<xmin>{xmin}</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>"
    objects = f"<object><name>rice</name><bndbox>{box}</bndbox></object>" * object_count
    size = f"<size><width>{size}</width><height>{size}</height></size>"
    return f"<annotation>{size}{objects}{extra}</annotation>"


ANNOTATIONS = {
    "maximum objects": (lambda: build_voc(10_000), "10000 boxes read"),
    "too many objects": (lambda: build_voc(20_000), "over 10,000 objects"),
    "huge file": (lambda: build_voc(extra="<a/>" * 7_000_000), "over 4 MiB"),
    "huge file of another kind": (lambda: f"<a>{'<a/>' * 7_000_000}</a>", "0 boxes read\n"),
    "deep nesting": (lambda: build_voc(extra="<a>" * 500_000 + "</a>" * 500_000), "1 boxes read"),
    "huge size": (lambda: build_voc(size="1e300"), "is impossible"),
    "huge coordinate": (lambda: build_voc(xmin="9" * 10**6), "is not four numbers"),
    "entity": (lambda: '<!DOCTYPE a [<!ENTITY b "c">]>' + build_voc(), "ENTITY"),
}


@pytest.mark.parametrize("case", ANNOTATIONS)
def test_annotation_is_read_or_rejected_within_limits(run_reader, tmp_path, case):
    build_content, expected = ANNOTATIONS[case]
    write_files(tmp_path, {"tray.jpg": create_jpeg("rice"), "tray.xml": build_content().encode()})
    assert expected in run_reader("voc", tmp_path)
