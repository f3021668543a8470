"""Exports into class directories that several devices share."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from plateful.errors import BadPack, StorageFailed
from plateful.formats import export_trees
from plateful.formats.export_trees import read_manifests, update_tree
from plateful.v1.technician_pb2 import ExportSource, LearnRequest
from support.helpers import create_jpeg, run_cli, write_files


def create_messages(device_id, images_by_label):
    yield LearnRequest(export_source=ExportSource(device_name="ubuntu", device_id=device_id))
    for label, images in images_by_label.items():
        yield LearnRequest(label=label)
        yield from (LearnRequest(label=label, photo={"encoded": i.encode()}) for i in images)


def export(root, device_id, is_partial=False, **images_by_label):
    return update_tree(root, create_messages(device_id, images_by_label), is_partial, "address")


def read_tree(root):
    """Return the sorted one-letter contents of each directory's files."""
    directories = (path for path in root.iterdir() if path.is_dir())
    return {d.name: "".join(sorted(path.read_text() for path in d.iterdir())) for d in directories}


def test_export_follows_moves_purges_and_renames_on_a_device(empty_client, tmp_path):
    items = [("rice", (10, 10, 90, 90))]
    empty_client.learn([*(("pizza", create_jpeg("pizza", n)) for n in range(3))])
    empty_client.learn([(items, create_jpeg("rice"))])
    empty_client.export_directories(tmp_path)
    moved, purged, _ = empty_client.samples("pizza")
    empty_client.move_samples([moved.id], "rice")
    empty_client.delete_samples([purged.id])
    empty_client.purge()
    empty_client.rename("pizza", "pie")
    result = run_cli("export", "folders", tmp_path, "--json", "--server", empty_client.target)
    assert json.loads(result.stdout)["removed"] == 3
    labels = sorted(path.parent.name for path in tmp_path.glob("*/*"))
    assert labels == ["background", "pie", "rice", "rice"]
    (manifest,) = read_manifests(tmp_path).values()
    assert manifest.source.device_name == empty_client.status().device_name
    assert len(manifest.source.device_id) == 32
    assert {tmp_path / image.file for image in manifest.images} == set(tmp_path.glob("*/*"))
    assert all(image.class_id and image.time and image.source for image in manifest.images)
    ((box,),) = (image.boxes for image in manifest.images if image.boxes)
    assert [i.label for i in manifest.images if i.sha256 == box.crop_sha256] == ["rice"]


def test_update_tree_keeps_the_files_of_other_devices_and_of_the_user(tmp_path):
    write_files(tmp_path, {"rice/mine.jpg": b"u"})
    export(tmp_path, "1", rice="ab", soup="c")
    export(tmp_path, "2", rice="bd")
    assert export(tmp_path, "1").removed_count == 2
    assert read_tree(tmp_path) == {"rice": "bdu"}


def test_partial_update_keeps_other_classes_except_moved_images(tmp_path):
    export(tmp_path, "1", rice="ab", soup="cd", tea="e")
    export(tmp_path, "1", is_partial=True, soup="bc", tea="")
    assert read_tree(tmp_path) == {"rice": "a", "soup": "bc"}


def test_update_tree_adopts_files_that_no_manifest_lists(tmp_path):
    contents = (b"a", b"b", b"c")
    write_files(tmp_path, {f"rice/{hashlib.sha256(c).hexdigest()[:16]}.jpg": c for c in contents})
    assert export(tmp_path, "1", rice="a", soup="b").unlisted_count == 1
    assert read_tree(tmp_path) == {"rice": "ac", "soup": "b"}


def test_update_tree_keeps_users_copies_of_exported_files(tmp_path):
    export(tmp_path, "1", rice="a", soup="b")
    (path,) = (tmp_path / "rice").iterdir()
    write_files(
        tmp_path, {f"best/{path.name}": b"a", f"soup/{path.name}": b"u", ".staging/x": b"v"}
    )
    for device_id in "12":
        assert export(tmp_path, device_id, rice="a", soup="b").removed_count == 0
    assert read_tree(tmp_path) == {"rice": "a", "soup": "bu", "best": "a", ".staging": "v"}


def test_interrupted_update_is_completed_by_the_next(tmp_path):
    def fail_midway():
        yield from create_messages("1", {"soup": "b"})
        raise OSError

    export(tmp_path, "1", rice="a")
    with pytest.raises(StorageFailed):
        update_tree(tmp_path, fail_midway(), False, "")
    assert read_tree(tmp_path) == {"rice": "a"}
    with (
        patch.object(export_trees, "_remove_files", side_effect=OSError),
        pytest.raises(StorageFailed),
    ):
        export(tmp_path, "1", soup="b")
    export(tmp_path, "1", tea="c")
    assert read_tree(tmp_path) == {"tea": "c"}


def test_concurrent_updates_lose_no_file(tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: export(tmp_path, name, rice=f"x{name}"), "abcd"))
    assert read_tree(tmp_path) == {"rice": "abcdx"}


@pytest.mark.parametrize("directory", ["..", "/tmp", "rice/../.."])
def test_manifest_with_a_path_outside_the_tree_is_rejected(tmp_path, directory):
    export(tmp_path, "1", rice="a")
    (path,) = read_manifests(tmp_path)
    path.write_text(path.read_text().replace("rice/", f"{directory}/"))
    with pytest.raises(BadPack, match="not a usable export manifest"):
        export(tmp_path, "1")
    assert read_tree(tmp_path) == {"rice": "a"}
