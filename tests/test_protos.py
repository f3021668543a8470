"""Tests of protos/: the generated stubs, the error reasons and compatibility with the release."""

import json
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.rpc import error_details_pb2, status_pb2

from plateful import errors
from plateful.v1.errors_pb2 import ErrorReason
from protos.generate import PROTO_DIRECTORY, generate_stubs, run_protoc

ROOT = Path(__file__).parent.parent
RELEASED_PROTOS = ROOT / "tests/stored/protos-0.1.0.binpb"
"""A FileDescriptorSet. It has source locations, without which buf merges equal violations."""
STANDARD_LINT_CONFIG = json.dumps({"version": "v2", "lint": {"use": ["STANDARD"]}})

requires_buf = pytest.mark.skipif(not shutil.which("buf"), reason="requires buf on PATH")


@pytest.fixture(scope="module")
def file_descriptors(tmp_path_factory):
    """The descriptor of every file in protos/, by its relative path."""
    output_path = tmp_path_factory.mktemp("protos") / "protos.binpb"
    sources = PROTO_DIRECTORY.rglob("*.proto")
    run_protoc(f"-I{PROTO_DIRECTORY}", f"--descriptor_set_out={output_path}", *sources)
    return {file.name: file for file in FileDescriptorSet.FromString(output_path.read_bytes()).file}


def run_buf(*arguments, directory=PROTO_DIRECTORY):
    return subprocess.run(["buf", *arguments], cwd=directory, capture_output=True, text=True)


def find_unreleased_lint_violations(directory):
    """Return the violations of the STANDARD rules in `directory` that the release does not have."""

    def count_violations(source):
        options = "--config", STANDARD_LINT_CONFIG, "--error-format=json"
        result = run_buf("lint", source, *options, directory=directory)
        assert result.stdout, result.stderr
        return Counter(
            (violation["type"], violation["path"], violation["message"])
            for violation in map(json.loads, result.stdout.splitlines())
            if not violation["path"].startswith("google/")
        )

    return list(count_violations(".") - count_violations(RELEASED_PROTOS))


def copy_protos_with_edit(directory, old_text, new_text):
    """Copy protos/ into `directory`, with `old_text` of kiosk.proto replaced."""
    shutil.copytree(PROTO_DIRECTORY, directory, dirs_exist_ok=True)
    path = directory / "plateful/v1/kiosk.proto"
    path.write_text(path.read_text().replace(old_text, new_text))


def test_generate_stubs_reproduces_committed_stubs(tmp_path):
    generate_stubs(tmp_path)
    expected, actual = (
        {path.name: path.read_text() for path in directory.glob("plateful/v1/*_pb2*")}
        for directory in (tmp_path, ROOT / "edge")
    )
    assert expected
    assert actual == expected, "run protos/generate.py"
    assert not (tmp_path / "google").exists(), "it would shadow googleapis-common-protos"


def test_error_reason_enum_matches_error_classes():
    reasons = [value.reason() for value in vars(errors).values() if isinstance(value, type)]
    expected = {f"ERROR_REASON_{reason}" for reason in ["UNSPECIFIED", *reasons]}
    assert set(ErrorReason.keys()) == expected


def test_file_options_keep_released_package_and_class_names(file_descriptors):
    # Without java_package, protoc uses the proto package. Any further Java option renames classes.
    options = [
        {field.name: value for field, value in file.options.ListFields()}
        for name, file in file_descriptors.items()
        if name.startswith("plateful/")
    ]
    assert options
    assert options == [{"go_package": "plateful/v1", "java_package": "plateful.v1"}] * len(options)


@pytest.mark.parametrize("message_class", [status_pb2.Status, error_details_pb2.ErrorInfo])
def test_google_rpc_declaration_matches_official_descriptor(file_descriptors, message_class):
    def describe_message(message):
        fields = [(f.name, f.number, f.label, f.type, f.type_name) for f in message.field]
        return message.name, fields, list(map(describe_message, message.nested_type))

    expected = FileDescriptorProto.FromString(message_class.DESCRIPTOR.file.serialized_pb)
    actual = file_descriptors[expected.name]
    assert actual.package == expected.package
    (actual_message,) = actual.message_type
    assert actual_message.name == message_class.DESCRIPTOR.name
    assert describe_message(actual_message) in map(describe_message, expected.message_type)
    for option in "go_package", "java_package", "java_outer_classname", "java_multiple_files":
        assert getattr(actual.options, option) == getattr(expected.options, option)


@requires_buf
def test_buf_lint_passes_with_only_released_names_exempt():
    result = run_buf("lint")
    assert result.returncode == 0, result.stdout + result.stderr
    assert find_unreleased_lint_violations(PROTO_DIRECTORY) == []


@requires_buf
def test_buf_lint_reports_new_violation_in_exempt_file(tmp_path):
    copy_protos_with_edit(tmp_path, "OFF_MENU = 4;", "OFF_MENU = 4; BLURRED = 999;")
    ((rule, _, message),) = find_unreleased_lint_violations(tmp_path)
    assert (rule, "BLURRED" in message) == ("ENUM_VALUE_PREFIX", True)


@requires_buf
def test_buf_breaking_passes_against_released_protos():
    result = run_buf("breaking", "--against", RELEASED_PROTOS)
    assert result.returncode == 0, result.stdout + result.stderr


@requires_buf
def test_buf_breaking_reports_renamed_field(tmp_path):
    copy_protos_with_edit(tmp_path, "bool rerank =", "bool reorder =")
    result = run_buf("breaking", "--against", RELEASED_PROTOS, directory=tmp_path)
    assert result.returncode != 0
    assert '"rerank" to "reorder"' in result.stdout
