"""The promotion gate and shadow mode of a running daemon."""

import hashlib
import json

import pytest
from click.testing import CliRunner

from plateful import errors
from plateful.cli import main
from plateful.device.options import DeviceOptions
from plateful.device.stage_jobs import StageJob
from plateful.device.startup import open_device
from plateful.imaging.preprocess import encode_stored_image
from plateful.services.changes.learn import LearnSamples
from support import colour_detector
from support.gate_bundles import write_underconfident_bundle
from support.helpers import DISH_LABELS, create_jpeg, create_samples, encode_image, wait_until
from support.staging import stage_bundle, upload_bundle
from support.trays import create_trays, draw_tray


def compute_digests(samples):
    return {hashlib.sha256(encode_stored_image(jpeg)).digest() for _, jpeg in samples}


def wait_for_shadow(client):
    """Return the complete shadow report, once no job is pending."""
    wait_until(lambda: not client.status().gate.shadow.pending_count)
    return client.run_gate().shadow


@pytest.fixture
def bad_release(bundle, release_factory, tmp_path):
    """Release 1, which charges nothing, and was trained on the default samples."""
    digests = compute_digests(create_samples(*DISH_LABELS))
    path = write_underconfident_bundle(bundle, tmp_path / "bad.plateful", digests)
    return release_factory.sign_release(path, 1)


def test_shadow_traffic_fails_gate_and_outlives_restart(
    start_daemon, release_factory, bad_release, tmp_path
):
    daemon = start_daemon(*release_factory.trust_arguments)
    client = daemon.client
    client.learn(create_samples(*DISH_LABELS))
    for call in client.run_gate, lambda: client.classify(create_jpeg("rice"), staged=True):
        with pytest.raises(errors.NoSuchRelease):
            call()
    for share in -1, float("nan"):
        with pytest.raises(errors.BadRequest, match="shadow_share"):
            client.stage(bad_release, shadow_share=share)
    assert client.stage(bad_release, shadow_share=0.5).gate.verdict == "inconclusive"

    (image_path := tmp_path / "rice.jpg").write_bytes(create_jpeg("rice"))
    arguments = ["classify", "--staged", "--json", str(image_path), "--server", client.target]
    record = json.loads(CliRunner().invoke(main, arguments).stdout)
    assert (record["label"], record["candidates"][0]["label"]) == (None, "rice")
    assert client.status().recent_items == 0

    responses = [client.classify(create_jpeg("rice")) for _ in range(20)]
    assert {response.label for response in responses} == {"rice"}
    shadow = wait_for_shadow(client)
    counts = shadow.compared_count, shadow.active_charged_count, shadow.staged_charged_count
    assert counts == (10, 10, 0)
    (row,) = shadow.disagreements
    assert (row.active, row.HasField("staged"), row.count) == ("rice", False, 10)
    assert row.decision_id == responses[18].decision_id

    daemon.kill()
    client = start_daemon().client
    wait_until(lambda: client.status().gate.shadow.running)
    client.classify(create_jpeg("salad"))
    client.classify(create_jpeg("salad"))
    assert wait_for_shadow(client).compared_count == 11
    assert "release 1 failed the gate" in client.status().warnings[0]
    with pytest.raises(errors.WorseRelease, match="in shadow mode"):
        client.activate()
    status = client.activate(force=True)
    assert (status.release, status.gate.forced, status.gate.shadow.running) == (1, True, False)
    assert "failed the gate, but is forced" in next(client.history()).summary


def test_shadow_scores_each_corrected_image_once_before_it_is_learnt(
    start_daemon, release_factory, bad_release
):
    client = start_daemon(*release_factory.trust_arguments).client
    client.learn(create_samples(*DISH_LABELS))
    client.stage(bad_release)
    for _ in range(2):
        client.correct(create_jpeg("rice"), "rice")
        client.correct(create_jpeg("pizza"), "salad")
    client.correct(create_jpeg("salad"), "salad", dry_run=True)
    shadow = wait_for_shadow(client)
    assert shadow.correction_count == 2
    support = {
        row.active: (row.supports_active, row.supports_staged) for row in shadow.disagreements
    }
    assert support == {"rice": (1, 0), "pizza": (0, 1)}

    client.learn(create_samples("tomato soup", "blueberries", seeds=range(6)))
    prediction = client.classify(create_jpeg("blueberries"), staged=True)
    assert prediction.candidates[0].label == "blueberries"
    with pytest.raises(errors.WorseRelease, match="unseen samples, correct charges fall"):
        client.activate()
    assert "compared release 1 again; failed the gate" in next(client.history()).summary
    client.roll_back(1)
    assert not client.run_gate().shadow.running
    assert client.stage(bad_release, force=True).gate.shadow.correction_count == 0


def test_gate_compares_bills_of_unseen_trays(start_daemon, release_factory, bundle, tmp_path):
    client = start_daemon(*release_factory.trust_arguments, program=colour_detector.PROGRAM).client
    client.learn(create_trays())
    crop = client.sample_photo(next(client.samples("salad")).id)
    digests = {hashlib.sha256(crop).digest()}
    path = write_underconfident_bundle(bundle, tmp_path / "bad.plateful", digests)
    gate = client.stage(release_factory.sign_release(path, 1), force=True, shadow_share=1).gate
    assert (gate.bills.sample_count, gate.items.sample_count, gate.trained_count) == (3, 9, 3)
    assert gate.bills.correct_charges.baseline.value == 1

    tray = encode_image(draw_tray("rice", "pizza", seed=9)[0])
    assert {item.label for item in client.classify_items(tray).items} == {"rice", "pizza"}
    staged_bill = client.classify_items(tray, staged=True)
    assert {item.candidates[0].label for item in staged_bill.items} == {"rice", "pizza"}
    shadow = wait_for_shadow(client)
    assert (shadow.compared_count, shadow.active_charged_count) == (1, 1)


def test_rollback_during_comparison_leaves_nothing_staged(
    release_factory, bundle, bad_release, tmp_path
):
    options = DeviceOptions(tmp_path, bundle.path, trust=(release_factory.public_key_path,))
    with open_device(options) as device:
        stage_bundle(device, bad_release)
        prepare_sample = device.services.preparer.prepare_sample
        samples = [prepare_sample(label, "", jpeg) for label, jpeg in create_samples("rice")]
        device.services.change_runner.apply_change(LearnSamples(samples))
        next(steps := device.run_gate())
        device.roll_back(1)
        with pytest.raises(errors.NoSuchRelease):
            list(steps)
        assert (device.releases.staged, device.gate.model) == (None, None)


def test_repeated_stage_sets_shadow_share_of_unloaded_release(
    release_factory, bundle, bad_release, tmp_path
):
    options = DeviceOptions(tmp_path, bundle.path, trust=(release_factory.public_key_path,))
    with open_device(options) as device:
        for share in 0, 0.5:
            device.gate.close()  # As after a restart.
            list(device.stage(upload_bundle(device, bad_release), job=StageJob(shadow_share=share)))
        device.resume_shadow()
        assert device.services.shadow.run.report.share == 0.5


def test_rejection_refers_to_gate_command_only_if_nothing_is_staged(
    release_factory, bundle, bad_release, tmp_path, monkeypatch
):
    options = DeviceOptions(tmp_path, bundle.path, trust=(release_factory.public_key_path,))
    with open_device(options) as device:
        stage_bundle(device, bad_release)
        monkeypatch.setattr("plateful.device.gate.find_defect", lambda *_: "defect")
        rejected_path = release_factory.derive_release(bundle.path, 2)
        with pytest.raises(errors.WorseRelease, match=r"defect\. Use --force"):
            stage_bundle(device, rejected_path)
        device.roll_back(1)
        with pytest.raises(errors.WorseRelease, match="See `plateful update gate`"):
            stage_bundle(device, rejected_path)


def test_shadow_does_not_resume_after_two_unfinished_loads(
    release_factory, bundle, bad_release, tmp_path
):
    options = DeviceOptions(tmp_path, bundle.path, trust=(release_factory.public_key_path,))
    with open_device(options) as device:
        stage_bundle(device, bad_release)
        device.gate.set_unfinished_load_count(2)
    with open_device(options) as device:
        device.resume_shadow()
        assert device.gate.model is None
        assert "twice" in device.gate.load_error
        device.activate()
        assert device.releases.active.release == 1
