"""The bundle format and the feature mask."""

import json
import zipfile

import numpy as np
import pytest

from plateful.bundles.bundle import read_bundle, write_bundle
from plateful.errors import BadBundle, NewerFormat
from plateful.inference.default_bundle import compute_feature_mask, create_default_bundle
from plateful.inference.extractor import open_extractor
from support.helpers import create_jpeg
from support.random_densenet import create_random_weights


def write_modified_bundle(bundle, path, mutate):
    """Copy `bundle` to `path`, after `mutate` has edited its manifest and members."""
    with zipfile.ZipFile(bundle.path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    mutate(manifest, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    return path


def get_settings(manifest):
    return manifest["networks"][0]["settings"]


def test_compute_embeddings_ignores_masked_features(bundle, tmp_path):
    mask = np.arange(len(bundle.mask)) % 3 > 0
    masked_bundle = write_bundle(tmp_path / "b", bundle.manifest, bundle.with_mask(mask).encoders)
    features = bundle.encoders[0].reference_features
    assert np.array_equal(
        masked_bundle.compute_embeddings(np.where(mask, features, 99)),
        masked_bundle.compute_embeddings(features),
    )
    assert open_extractor(masked_bundle, tmp_path)(create_jpeg("rice")).shape == (mask.sum(),)
    assert masked_bundle.encoders[0].embedding_key != bundle.encoders[0].embedding_key


def test_compute_feature_mask_drops_channels_with_near_zero_scale():
    weights = create_random_weights()
    weights["features.norm5.weight"][-3:] = 1e-4
    assert compute_feature_mask(weights).tolist()[-4:] == [True, False, False, False]


@pytest.mark.parametrize(
    ("mutate", "cause"),
    [
        (
            lambda manifest, members: members.update(
                {"networks/0.onnx": members["networks/0.onnx"][:-1]}
            ),
            "digest",
        ),
        (lambda manifest, members: members.pop("networks/0.safetensors"), "networks/0.safetensors"),
        (lambda manifest, members: get_settings(manifest).update(blocks=[5]), "mask"),
        (lambda manifest, members: manifest.update(release="one"), "release"),
        (
            lambda manifest, members: get_settings(manifest)["preprocessing"].update(size=64),
            "64 pixels",
        ),
        (lambda manifest, members: manifest["learner"].update(variant="other"), "variant"),
        (lambda manifest, members: get_settings(manifest).update(weight=0), "weight=0"),
        (lambda manifest, members: manifest.update(networks=[]), "at least 1 network"),
        (lambda manifest, members: manifest["networks"][0].update(role="x"), "at least 1 network"),
        (
            lambda manifest, members: manifest.update(networks=manifest["networks"] * 2),
            "networks/2",
        ),
        (lambda manifest, members: manifest.update(provenance={"seed": "x"}), "seed"),
    ],
)
def test_read_bundle_rejects_invalid_bundle_with_cause(bundle, tmp_path, mutate, cause):
    with pytest.raises(BadBundle, match=cause):
        read_bundle(write_modified_bundle(bundle, tmp_path / "b", mutate))


def test_read_bundle_rejects_newer_format(bundle, tmp_path):
    with pytest.raises(NewerFormat, match="upgrade"):
        read_bundle(
            write_modified_bundle(
                bundle, tmp_path / "b", lambda manifest, _: manifest.update(format=3, networks=None)
            )
        )


def test_unrelated_file_is_rejected_as_bundle_and_as_weights(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(create_jpeg("rice"))
    with pytest.raises(BadBundle):
        read_bundle(path)
    with pytest.raises(BadBundle, match="DenseNet"):
        create_default_bundle(tmp_path / "b", tmp_path)
