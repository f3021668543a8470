"""Fuzz tests of Plateful's file formats: a corrupt file is either read or cleanly rejected.

`pytest tests/test_fuzz.py --hypothesis-profile long` runs fifty times as many examples.
"""

import hashlib
import json
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plateful.bundles.bundle import read_bundle
from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.errors import BadInput, NewerFormat
from plateful.formats import packs

STORED_DIRECTORY = Path(__file__).parent / "stored"
READERS = {
    "bundle-1.plateful": lambda path: list(read_bundle(path).read_initial_samples()),
    "bundle-2.plateful": lambda path: read_bundle(path).read_training_image_digests(),
    "pack-1.lessons": lambda path: list(packs.read_pack(path)),
    "pack-2.lessons": lambda path: list(packs.read_pack(path)),
    "backup-1.backup": lambda path: backups.restore_backup(
        path, DataDirectory(path.parent / "data")
    ),
}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values),
    max_leaves=4,
)
# A ZIP file's structure is mostly in its first header and in its central directory, at the end.
HEADER_BYTES, TRAILER_BYTES = 200, 1500

pytestmark = pytest.mark.parametrize("file_name", READERS)


def assert_read_or_rejected(file_name, write_file):
    """Check that the reader succeeds, or raises an input error and restores no database."""
    with tempfile.TemporaryDirectory() as directory:
        write_file(path := Path(directory, file_name))
        with suppress(BadInput, NewerFormat):
            READERS[file_name](path)
            return
        assert not (path.parent / "data/lessons.sqlite").exists()


def splice_random_bytes(data, content):
    """Return `content` with a range replaced by up to 8 random bytes, usually near either end."""
    size = len(content)
    offset = data.draw(
        st.integers(0, min(size, HEADER_BYTES))
        | st.integers(max(size - TRAILER_BYTES, 0), size)
        | st.integers(0, size)
    )
    inserted = data.draw(st.binary(max_size=8))
    removed_count = data.draw(st.sampled_from([len(inserted), 1, size]))
    return content[:offset] + inserted + content[offset + removed_count :]


def create_archive_writer(file_name, mutate):
    """Return a function that writes the stored archive after `mutate(manifest, members)`."""
    with zipfile.ZipFile(STORED_DIRECTORY / file_name) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    mutate(manifest, members)

    def write_archive(path):
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
                archive.writestr(name, content)

    return write_archive


@given(data=st.data())
def test_reader_accepts_or_rejects_corrupt_bytes(file_name, data):
    content = splice_random_bytes(data, (STORED_DIRECTORY / file_name).read_bytes())
    assert_read_or_rejected(file_name, lambda path: path.write_bytes(content))


@given(data=st.data())
def test_reader_accepts_or_rejects_any_manifest_value(file_name, data):
    def replace_random_value(node, _members):
        while True:
            keys = node if isinstance(node, dict) else range(len(node))
            key = data.draw(st.sampled_from(list(keys)))
            has_children = node[key] and isinstance(node[key], dict | list)
            if not (has_children and data.draw(st.integers(0, 3))):
                break
            node = node[key]
        node[key] = data.draw(JSON_VALUES)

    assert_read_or_rejected(file_name, create_archive_writer(file_name, replace_random_value))


@given(data=st.data())
def test_reader_accepts_or_rejects_corrupt_member_with_matching_digest(file_name, data):
    def corrupt_random_member(manifest, members):
        name = data.draw(st.sampled_from(sorted(members)))
        members[name] = splice_random_bytes(data, members[name])
        manifest["sha256"][name] = hashlib.sha256(members[name]).hexdigest()

    assert_read_or_rejected(file_name, create_archive_writer(file_name, corrupt_random_member))
