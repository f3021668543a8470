"""The stored bundles of each format version, and the copies that signing and prebuilding make.

bundle-1-fused.plateful is a format 1 fusion, with one spliced graph and a placeholder plan.
"""

import json
import shutil
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from plateful.bundles.bundle import copy_bundle, read_bundle, write_bundle
from plateful.inference.extractor import open_extractor
from stored.make_bundle import PROVENANCE, TRAINING_IMAGE_DIGESTS

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def read_members(path):
    """Return the parsed manifest, and the content of every other member by name."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return json.loads(members.pop("manifest.json")), members


@pytest.mark.parametrize(
    ("name", "released_key", "released_values"),
    [
        ("bundle-1", "0fc548844ac7ce1bdf10ca59", [0.36812806, 0.18699139]),
        ("bundle-1-fused", "a6928c7f509a8bf02619f902", [0.28947151, 0.15642266]),
    ],
)
def test_format_1_is_one_encoder_with_released_keys_and_embeddings(
    name, released_key, released_values, tmp_path
):
    bundle = read_bundle(STORED_DIRECTORY / f"{name}.plateful")
    (encoder,) = bundle.encoders
    assert encoder.graph.sha256 == read_members(bundle.path)[0]["sha256"]["graph.onnx"]
    assert encoder.settings.spread == bundle.manifest.learner.spread
    embedding = bundle.compute_embeddings(encoder.reference_features)[0]
    assert embedding[[0, -1]] == pytest.approx(released_values, abs=1e-6)
    rewritten = write_bundle(tmp_path / "rewritten", bundle.manifest, bundle.encoders)
    for source in bundle, rewritten:
        extractor = open_extractor(source, tmp_path, "cpu")
        with closing(extractor.engine) as engine:
            assert extractor.cache_key == f"{released_key} openvino {engine.precision}"


@pytest.mark.parametrize(("is_verified", "expected"), [(True, b"plan"), (False, b"")])
def test_format_1_prebuilt_plan_is_read_only_if_verified(is_verified, expected):
    (encoder,) = read_bundle(STORED_DIRECTORY / "bundle-1-fused.plateful", is_verified).encoders
    assert encoder.graph.read_prebuilt("tensorrt-0.plan") == expected


@pytest.mark.parametrize("name", ["bundle-1", "bundle-1-fused", "bundle-2"])
def test_prebuild_and_sign_change_only_release_and_plans(name, release_factory, tmp_path):
    original_path, path = STORED_DIRECTORY / f"{name}.plateful", tmp_path / "copy"
    (plan_path := tmp_path / "tensorrt-1.plan").write_bytes(b"new plan")
    with path.open("wb") as file:
        copy_bundle(read_bundle(original_path), file, 0, [plan_path])
    manifest, members = read_members(release_factory.sign_release(path, 9))
    assert members.pop("engines/tensorrt-1.plan") == b"new plan"
    del manifest["sha256"]["engines/tensorrt-1.plan"]
    original_manifest, original_members = read_members(original_path)
    assert (manifest, members) == (original_manifest | {"release": 9}, original_members)


def test_format_2_optional_parts_survive_rewriting(tmp_path):
    stored = read_bundle(shutil.copyfile(STORED_DIRECTORY / "bundle-2.plateful", tmp_path / "b"))
    bundle = write_bundle(
        tmp_path / "rewritten",
        stored.manifest,
        stored.encoders,
        other_networks=stored.other_networks,
        assets=stored.assets,
        training_image_digests=stored.read_training_image_digests(),
    )
    assert [(e.preprocessing.size, e.embedding_size) for e in bundle.encoders] == [(32, 8), (48, 4)]
    (network,) = bundle.other_networks
    assert (network.role, network.settings["preprocessing"]["length"]) == ("text_encoder", 4)
    assert np.array_equal(network.reference_inputs["tokens"], [[1, 2, 3, 4]])
    assert network.reference_outputs["embeddings"].dtype == np.float32
    assert bundle.assets["vocabulary.txt"].read() == b"pizza\nsalad\n"
    assert bundle.manifest.provenance == PROVENANCE
    assert bundle.read_training_image_digests() == TRAINING_IMAGE_DIGESTS
