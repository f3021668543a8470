"""Exports and imports of packs and class directories, on a real daemon."""

import json
import os
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from plateful import errors
from plateful.domain import names
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.imaging.preprocess import encode_stored_image
from plateful.imaging.synthetic_dishes import draw_dish
from support.helpers import (
    create_jpeg,
    create_samples,
    encode_image,
    get_predictions,
    get_sample_counts,
    run_cli,
)


def get_prices_and_skus(client):
    return {
        record.label: (record.attributes.price, record.attributes.sku)
        for record in client.classes()
    }


def test_import_pack_accepts_other_model_and_skips_duplicates(
    client, start_daemon, release_factory, tmp_path
):
    client.update_attributes([parse_attributes_update("rice", {"price": "3.50", "sku": "7"})])
    pack_path = tmp_path / "two.lessons"
    other_client = start_daemon("--bundle", release_factory.create_unsigned_bundle(1)).client
    export_result = run_cli(
        "export", "pack", pack_path, "RICE", "salad", "--json", "--server", client.target
    )
    assert json.loads(export_result.stdout) == {"file": str(pack_path), "classes": 2, "samples": 8}
    other_client.learn(create_samples("rice", seeds=[0, 50]))
    other_client.update_attributes([parse_attributes_update("rice", {"price": "4"})])

    assert "taught 7 photos" in run_cli("import", pack_path, "--server", other_client.target).stdout
    assert get_sample_counts(other_client) == {"rice": 5, "salad": 4}
    assert get_prices_and_skus(other_client)["rice"] == ("4.00", "7")
    assert other_client.classify(create_jpeg("salad")).label == "salad"
    for device_client, expected in (other_client, "differs"), (client, "already"):
        revision = device_client.status().revision
        assert expected in run_cli("import", pack_path, "--server", device_client.target).stdout
        assert device_client.status().revision == revision
    other_client.undo()
    assert get_sample_counts(other_client) == {"rice": 2}


def test_import_pack_reproduces_predictions_on_same_model(client, start_daemon, tmp_path):
    client.export_pack(tmp_path / "pack")
    (other_client := start_daemon().client).import_pack(tmp_path / "pack")
    assert get_predictions(other_client) == get_predictions(client)


def test_failed_export_or_import_changes_nothing(client, tmp_path):
    client.export_pack(pack_path := tmp_path / "pack")
    original = pack_path.read_bytes()
    with pytest.raises(errors.ClassNotFound):
        client.export_pack(pack_path, ["rice", "gruel"])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original]
    client.forget("pizza")
    offset = zipfile.ZipFile(pack_path).getinfo("photos/11.jpg").header_offset + 900
    pack_path.write_bytes(original[:offset] + b"!" + original[offset + 1 :])
    with pytest.raises(errors.BadPack):
        client.import_pack(pack_path)
    assert "pizza" not in get_sample_counts(client)


def test_import_pack_rejects_bundle(client, bundle):
    with pytest.raises(errors.BadPack, match="it is a bundle"):
        client.import_pack(bundle.path)


def test_encode_stored_image_is_idempotent_and_strips_metadata():
    stored_jpeg = encode_stored_image(create_jpeg("rice"))
    assert encode_stored_image(stored_jpeg) == stored_jpeg
    (exif := Image.Exif())[0x010E] = "secret"
    jpeg_with_exif = encode_image(
        draw_dish("rice", 0).resize((99, 99)), quality=92, subsampling=0, exif=exif
    )
    for jpeg_with_payload in (
        jpeg_with_exif,
        stored_jpeg + b"secret",
        stored_jpeg[:-2] + b"\xff\xfe\x00\x08secret\xff\xd9",
    ):
        assert b"secret" not in encode_stored_image(jpeg_with_payload)


def test_exported_directories_round_trip_any_label(empty_client, tmp_path):
    labels = ["../up", "a/b", ".hidden", "50% off", "%2F", "=1+1", "<b>", "寿司", "$5"]
    empty_client.learn((label, create_jpeg("rice", seed)) for seed, label in enumerate(labels))
    ascii_environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output_directory, server_arguments = tmp_path / "deep/out", ("--server", empty_client.target)
    for _ in range(2):
        assert (
            run_cli(
                "export", "folders", output_directory, *server_arguments, env=ascii_environment
            ).returncode
            == 0
        )
    assert (
        len(list(tmp_path.rglob("*.jpg")))
        == len(list(output_directory.glob("*/*.jpg")))
        == len(labels)
    )
    empty_client.undo()
    assert (
        run_cli("teach", output_directory, *server_arguments, env=ascii_environment).returncode == 0
    )
    assert get_sample_counts(empty_client) == dict.fromkeys(labels, 1)


@given(st.text("./\\%2F5E_a $é", min_size=1, max_size=12))
def test_encode_directory_name_returns_one_visible_component(label):
    directory_name = names.encode_directory_name(label)
    assert names.decode_directory_name(directory_name) == label
    assert "/" not in directory_name
    assert not directory_name.startswith(".")
