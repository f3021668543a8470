"""The trainer's commands on an accurate bundle, which has two encoders but is one network."""

import json
from dataclasses import replace

import numpy as np
import pytest

from plateful.inference.default_bundle import create_default_bundle
from plateful.learning.concatenation import fuse_embeddings
from plateful_trainer.export.bundle_fusion import compute_member_weights, fuse_bundles
from support.helpers import DISH_LABELS, create_jpeg, write_files


@pytest.fixture(scope="module")
def accurate_bundle(tmp_path_factory, tiny_accurate_weights):
    path = tmp_path_factory.mktemp("bundle") / "accurate.plateful"
    return create_default_bundle(path, tiny_accurate_weights)


def test_evaluate_explains_a_siglip_feature(run_trainer, accurate_bundle, tmp_path):
    files = {f"{dish}/{n}.jpg": create_jpeg(dish, n) for dish in DISH_LABELS for n in range(3)}
    root = write_files(tmp_path / "dataset", files)
    options = "--photo", root / "rice/0.jpg", "--out", tmp_path / "report.html"
    run_trainer("evaluate", root, "--bundle", accurate_bundle.path, *options)
    results = json.loads((tmp_path / "report.json").read_text())
    assert results["top1"] == 1
    assert results["feature"] >= accurate_bundle.feature_columns[1].start
    assert 'alt="Synthetic image"' in (tmp_path / "report.html").read_text()


def test_fuse_bundles_takes_accurate_bundle_as_one_member(accurate_bundle, second_bundle, tmp_path):
    learner = replace(accurate_bundle.manifest.learner, text_aligned_columns=(10, 20))
    manifest = replace(accurate_bundle.manifest, learner=learner)
    members = [second_bundle, replace(accurate_bundle, manifest=manifest)]
    fused = fuse_bundles(members, "n", tmp_path / "fused.plateful")
    features = [np.hstack([e.reference_features for e in b.encoders]) for b in members]
    embeddings = [b.compute_embeddings(x) for b, x in zip(members, features, strict=True)]
    expected = fuse_embeddings(embeddings, compute_member_weights(members))
    assert np.allclose(fused.compute_embeddings(np.hstack(features)), expected, atol=1e-6)
    offset = second_bundle.mask.sum()
    assert fused.manifest.learner.text_aligned_columns == (offset + 10, offset + 20)
