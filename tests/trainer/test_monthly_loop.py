"""The operators' monthly loop: export two devices, fine-tune, sign, stage, and promote."""

import json

import pytest
from click.testing import CliRunner

from plateful import errors
from plateful.bundles.bundle import read_bundle
from plateful.cli import main
from plateful.imaging.synthetic_dishes import DISHES
from plateful_trainer.models import backbones
from support.gate_bundles import write_underconfident_bundle, write_weak_bundle
from support.helpers import create_samples


def run_command(client, *arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--server", client.target])


def test_loop_rejects_bundle_that_charges_less_and_promotes_better_one(
    start_daemon, run_trainer, release_factory, bundle, tiny_densenet, tmp_path, monkeypatch
):
    monkeypatch.setattr(backbones, "load_network", lambda *_: tiny_densenet)
    weak_path = write_weak_bundle(bundle, tmp_path / "weak.plateful")
    options = "--bundle", weak_path, *release_factory.trust_arguments
    canary, other = (
        start_daemon(*options, "--device-name", name, data=tmp_path / name).client
        for name in ("canary", "other")
    )
    for client, seeds in (canary, range(3)), (other, range(3, 6)):
        client.learn(create_samples(*DISHES, seeds=seeds))
        assert run_command(client, "export", "folders", tmp_path / "fleet").exit_code == 0
    tuned_path = tmp_path / "tuned.plateful"
    options = "--model", "fast", "--no-distill", "--epochs", 1, "--out", tuned_path
    run_trainer("finetune", tmp_path / "fleet", *options)
    tuned = read_bundle(tuned_path)
    underconfident_path = write_underconfident_bundle(
        tuned, tmp_path / "underconfident.plateful", tuned.read_training_image_digests()
    )
    release_factory.sign_release(underconfident_path, 1)
    release_factory.sign_release(tuned_path, 2)

    gate = other.stage(underconfident_path).gate
    assert (gate.verdict, gate.items.sample_count, gate.trained_count) == ("inconclusive", 0, 15)
    result = run_command(other, "update", "gate", "--require-pass")
    assert (result.exit_code, "cannot tell" in result.output) == (1, True)

    canary.learn(create_samples(*DISHES, seeds=range(10, 22)))
    with pytest.raises(errors.WorseRelease, match="60 unseen samples, correct charges fall"):
        canary.install(underconfident_path)
    status = canary.status()
    assert (status.release, status.gate.verdict) == (0, "worse")
    assert status.gate.items.accuracy.difference.value > 0
    assert "release 1 failed the gate" in next(canary.history()).summary

    assert run_command(canary, "update", "stage", tuned_path).exit_code == 0
    result = run_command(canary, "update", "gate", "--require-pass", "--json")
    assert result.exit_code == 0, result.output
    assert [row["label"] for row in json.loads(result.stdout)["items"]["classes"]] == sorted(DISHES)
    for step, expected_exit_code in ("activate", 0), ("commit", 1):
        assert run_command(canary, "update", step).exit_code == 0
        result = run_command(canary, "update", "gate", "--require-pass")
        assert result.exit_code == expected_exit_code, result.output
    status = canary.status()
    assert (status.release, status.on_trial, status.gate.verdict) == (2, False, "better")
    summaries = [change.summary for change in canary.history()]
    assert summaries[1].startswith("activated release 2; passed the gate as better")
