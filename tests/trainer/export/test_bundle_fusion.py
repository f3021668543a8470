"""Fused bundles, built by `plateful-train fuse` and served by a real daemon."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from plateful.bundles.bundle import read_bundle, write_bundle
from plateful.bundles.networks import Blob
from plateful.errors import BadBundle, BadRequest
from plateful.inference.extractor import open_extractor
from plateful.learning.concatenation import fuse_embeddings
from plateful.testing.daemon_process import launch_daemon
from plateful_trainer.export.bundle_fusion import compute_member_weights, fuse_bundles
from support.helpers import DISH_LABELS, create_jpeg, create_samples, get_predictions, write_files


@pytest.fixture(scope="module")
def fused_bundle(run_trainer, bundle, second_bundle, tmp_path_factory):
    path = tmp_path_factory.mktemp("fused") / "fused.plateful"
    run_trainer("fuse", bundle.path, second_bundle.path, "--rule", "N", "--out", path)
    return read_bundle(path)


def test_members_keep_their_preprocessing_and_mask(fused_bundle, bundle, second_bundle, tmp_path):
    members = [bundle, second_bundle]
    fused_embedding, *member_embeddings = (
        open_extractor(b, tmp_path, "cpu")(create_jpeg("pizza")) for b in (fused_bundle, *members)
    )
    assert (
        fused_embedding @ fuse_embeddings(member_embeddings, compute_member_weights(members))
        > 0.999
    )
    widths = [member.width for member in fused_bundle.manifest.learner.members]
    assert widths == [member.mask.sum() for member in members]
    first_norm, second_norm = map(np.linalg.norm, np.split(fused_embedding, widths[:1]))
    assert first_norm**2 * 0.037 == pytest.approx(second_norm**2 * 0.06, rel=1e-3)


def test_fuse_keeps_each_network_and_its_cache_key(fused_bundle, bundle, second_bundle):
    for actual, member in zip(fused_bundle.encoders, (bundle, second_bundle), strict=True):
        assert actual.embedding_key == member.encoders[0].embedding_key


def test_fuse_keeps_other_networks_assets_and_training_images(bundle, second_bundle, tmp_path):
    stored = read_bundle(Path(__file__).parents[2] / "stored" / "bundle-2.plateful")

    def add_parts(source, name, asset):
        return write_bundle(
            tmp_path / name,
            source.manifest,
            source.encoders,
            other_networks=stored.other_networks,
            assets={"words": Blob.from_bytes(asset)},
            training_image_digests={name.encode() * 32},
        )

    first, second = add_parts(bundle, "a", b"rice"), add_parts(second_bundle, "b", b"rice")
    fused = fuse_bundles([first, second], "average", tmp_path / "fused")
    assert [network.role for network in fused.other_networks] == ["text_encoder"]
    assert fused.assets["words"].read() == b"rice"
    assert fused.read_training_image_digests() == {b"a" * 32, b"b" * 32}
    with pytest.raises(BadRequest, match="name='words'"):
        fuse_bundles([first, add_parts(second_bundle, "c", b"pie")], "average", tmp_path / "fused")


def test_evaluate_explains_a_feature_of_the_second_network(run_trainer, fused_bundle, tmp_path):
    files = {f"data/{d}/{n}.jpg": create_jpeg(d, n) for d in DISH_LABELS for n in range(4)}
    write_files(tmp_path, files)
    feature_index = len(fused_bundle.mask) - 1
    options = ["--bundle", fused_bundle.path, "--feature", feature_index]
    options += ["--photo", tmp_path / "data/rice/0.jpg", "--out", tmp_path / "report.html"]
    run_trainer("evaluate", tmp_path / "data", *options)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["top1"], report["features"]) == (1, fused_bundle.mask.sum())
    assert (report["feature"], report["heat_maps"][0]["label"]) == (feature_index, "rice")


def test_daemon_learns_undoes_and_restarts_with_a_fused_bundle(fused_bundle, tmp_path):
    with launch_daemon(tmp_path, "--bundle", fused_bundle.path) as daemon:
        client = daemon.client
        client.learn(create_samples(*DISH_LABELS))
        expected = get_predictions(client)
        assert [candidates[0][0] for _, candidates in expected[:3]] == list(DISH_LABELS)
        assert client.learn(create_samples("tomato soup")).classes[0].expected_recall == 1
        assert client.classify(create_jpeg("tomato soup")).candidates[0].label == "tomato soup"
        assert client.status().balls >= 8
        assert client.classify_items(create_jpeg("pizza")).items
        client.undo()
        assert get_predictions(client) == expected
        client.set_menu("lunch", ["rice"])
        assert not client.classify(create_jpeg("pizza"), menu="lunch").label
    with launch_daemon(tmp_path, "--bundle", fused_bundle.path) as daemon:
        assert get_predictions(daemon.client) == expected


def test_fuse_rejects_invalid_members(run_trainer, fused_bundle, bundle, second_bundle, tmp_path):
    def get_error(*networks, exit_code=1):
        return run_trainer("fuse", *networks, "--out", tmp_path / "fused", exit_code=exit_code)

    assert "is a fusion itself" in get_error(fused_bundle.path, second_bundle.path)
    assert "not a usable bundle" in get_error(bundle.path, tmp_path / "missing.plateful")
    assert "nor a timm model" in get_error(bundle.path, "densenet7")
    assert "two or more" in get_error(bundle.path, exit_code=2)
    assert not (tmp_path / "fused").exists()


def test_member_widths_must_sum_to_the_mask_size(fused_bundle, tmp_path):
    manifest = fused_bundle.manifest
    learner = replace(manifest.learner, members=manifest.learner.members[:1])
    with pytest.raises(BadBundle, match="widths"):
        write_bundle(tmp_path / "fused", replace(manifest, learner=learner), fused_bundle.encoders)
