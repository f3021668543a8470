"""One test for each kind of invalid update, none of which changes the device's state."""

import shutil
import zipfile
from dataclasses import replace

import pytest

from plateful import errors, limits
from plateful.bundles import signing
from plateful.bundles.bundle import read_bundle, write_bundle
from plateful.bundles.networks import Blob
from plateful.formats.archives import ArchiveWriter
from plateful.testing.daemon_process import launch_daemon
from plateful.v1.operator_pb2 import StageRequest
from support.helpers import (
    DISH_LABELS,
    create_samples,
    fill_disk,
    get_predictions,
    get_sample_counts,
    wait_until,
)


@pytest.fixture(scope="module")
def device(tmp_path_factory, release_factory):
    data_directory = tmp_path_factory.mktemp("device")
    with launch_daemon(
        data_directory,
        "--bundle",
        release_factory.create_release(5),
        *release_factory.trust_arguments,
    ) as daemon:
        daemon.client.learn(create_samples(*DISH_LABELS))
        wait_until(lambda: daemon.client.status().detector_state == "ready")  # It writes a file.
        yield daemon.client, data_directory


@pytest.fixture
def assert_rejected(device):
    client, data_directory = device

    def get_device_state():
        file_names = sorted(
            path.name
            for path in data_directory.rglob("*")
            # The predictions below write the decision log and the camera's map.
            if path.suffix != ".blob" and path.stem not in ("decisions", "cameras")
        )
        return (
            get_predictions(client),
            client.status().revision,
            client.status().release,
            file_names,
        )

    def assert_install_fails(update_path, error_type, match=None):
        expected = get_device_state()
        with pytest.raises(error_type, match=match):
            client.install(update_path, force=True)
        wait_until(lambda: get_device_state() == expected)

    return assert_install_fails


@pytest.fixture
def update_path(release_factory, tmp_path):
    """A copy of a valid update, which the test may corrupt."""
    return shutil.copyfile(release_factory.create_release(6), tmp_path / "update.plateful")


def test_install_rejects_unsigned_bundle(assert_rejected, release_factory):
    assert_rejected(release_factory.create_unsigned_bundle(1), errors.Unsigned)


def test_install_rejects_untrusted_key(assert_rejected, update_path, tmp_path):
    signing.generate_key_pair(tmp_path / "a.key", tmp_path / "a.pub")
    signing.sign_bundle(update_path, tmp_path / "a.key", 6)
    assert_rejected(update_path, errors.UntrustedKey)


def test_install_fails_without_trusted_key(start_daemon, update_path):
    with pytest.raises(errors.UntrustedKey, match="--trust"):
        start_daemon().client.install(update_path)


def test_install_rejects_flipped_bit(assert_rejected, update_path, release_factory):
    original, trusted_keys = (
        update_path.read_bytes(),
        signing.load_trusted_keys([release_factory.public_key_path]),
    )
    for offset in [
        *range(len(original) - 400, len(original)),
        *range(0, len(original), len(original) // 50),
    ]:
        update_path.write_bytes(
            original[:offset] + bytes([original[offset] ^ 1 << offset % 8]) + original[offset + 1 :]
        )
        with pytest.raises((errors.BadSignature, errors.Unsigned, errors.UntrustedKey)):
            signing.verify_signature(update_path, trusted_keys)
    update_path.write_bytes(original[:99] + bytes([original[99] ^ 1]) + original[100:])
    assert_rejected(update_path, errors.BadSignature)


@pytest.mark.parametrize("end_offset", [0, 1000, -1])
def test_install_rejects_truncated_bundle(assert_rejected, update_path, end_offset):
    update_path.write_bytes(update_path.read_bytes()[:end_offset])
    assert_rejected(update_path, errors.Unsigned, "truncated")


def test_stage_rejects_upload_with_wrong_declared_size(device, update_path):
    client, content = device[0], update_path.read_bytes()
    for size in len(content) + 1, len(content) - 1:
        with pytest.raises(errors.BadRequest, match="declared size"):
            list(
                client._call_streaming_rpc(
                    client._operator.Stage, iter([StageRequest(size=size, data=content)])
                )
            )


@pytest.mark.parametrize("release", [4, 5])
def test_install_rejects_release_that_is_not_newer(
    assert_rejected, update_path, release_factory, release
):
    assert_rejected(release_factory.sign_release(update_path, release), errors.NotNewer)


def test_install_rejects_oversized_bundle(assert_rejected, update_path):
    with update_path.open("r+b") as sparse_file:
        sparse_file.truncate(limits.MAX_BUNDLE_BYTES + 1)
    assert_rejected(update_path, errors.BundleTooLarge)


@pytest.mark.parametrize("name", ["../evil", "/tmp/evil", "engines/../../evil", "engines/.."])
def test_install_rejects_path_traversal(
    assert_rejected, update_path, release_factory, monkeypatch, name
):
    original_finish = ArchiveWriter.finish

    def finish_with_member(writer, *arguments):
        writer.add_member(name, b"evil")
        original_finish(writer, *arguments)

    monkeypatch.setattr(ArchiveWriter, "finish", finish_with_member)
    assert name in zipfile.ZipFile(release_factory.sign_release(update_path, 6)).namelist()
    assert_rejected(update_path, errors.BadBundle, "does not belong")


def test_install_rejects_wrong_reference_embeddings(assert_rejected, update_path, release_factory):
    source = read_bundle(update_path)
    (encoder,) = source.encoders
    encoder = replace(encoder, reference_features=encoder.reference_features[::-1])
    write_bundle(update_path, source.manifest, [encoder])
    assert_rejected(
        release_factory.sign_release(update_path, 6), errors.EngineFailed, "reference embeddings"
    )


def test_install_rejects_invalid_graph(assert_rejected, update_path, release_factory):
    source = read_bundle(update_path)
    encoder = replace(source.encoders[0], model=Blob.from_bytes(b"no graph"), int8_model=None)
    write_bundle(update_path, replace(source.manifest, model="broken"), [encoder])
    assert_rejected(release_factory.sign_release(update_path, 6), errors.EngineFailed)


def test_install_fails_on_full_disk_and_succeeds_later(
    small_tmpfs, start_faulty_daemon, fault_directory, update_path, release_factory
):
    client = start_faulty_daemon(*release_factory.trust_arguments, data=small_tmpfs / "data").client
    client.learn(create_samples(*DISH_LABELS))
    client.purge()  # Truncates the WAL, whose allocated space could otherwise take the writes.
    expected = get_predictions(client)

    def fill_disk_during_build(step):
        if step.step == "building the engine":
            fill_disk(small_tmpfs)
            hang_path.unlink()

    (hang_path := fault_directory / "open.after.hang").touch()
    # The disk fills during the first install, and is full throughout the second.
    for progress in fill_disk_during_build, print:
        with pytest.raises((errors.StorageFull, errors.StorageFailed), match="disk"):
            client.install(update_path, progress=progress)
        assert (get_predictions(client), client.status().release) == (expected, 0)
    (small_tmpfs / "filler").unlink()
    assert client.install(update_path).release == 6


def test_update_steps_are_atomic_when_daemon_is_killed(
    start_faulty_daemon, fault_directory, release_factory, tmp_path
):
    daemon = start_faulty_daemon(*release_factory.trust_arguments)
    daemon.client.learn(create_samples(*DISH_LABELS))
    predictions_by_release = {0: get_predictions(daemon.client)}
    crash_points = [
        ("stage", ["publish.after", "embed.after", "finish.after"], False),
        ("stage", ["change.after"], True),
        ("activate", ["finish.after"], False),
        ("activate", ["change.after"], True),
        ("commit", ["change.after"], True),
        ("roll_back", ["finish.after"], False),
        ("roll_back", ["delete_embeddings.after"], True),
    ]
    for step, fault_points, is_applied in crash_points:
        for fault_point in fault_points:
            revision = daemon.client.status().revision
            (fault_directory / f"{fault_point}.die").touch()
            with pytest.raises(errors.Unavailable):
                getattr(daemon.client, step)(
                    release_factory.create_release(1) if step == "stage" else 1
                )
            daemon.process.wait()
            daemon = start_faulty_daemon(*release_factory.trust_arguments)
            status, predictions = daemon.client.status(), get_predictions(daemon.client)
            assert (status.revision, status.extracted_at_start) == (revision + is_applied, 0), (
                step,
                fault_point,
            )
            assert predictions == predictions_by_release.setdefault(status.release, predictions)
            assert get_sample_counts(daemon.client) == dict.fromkeys(DISH_LABELS, 4)
            slot_count = 1 + status.HasField("staged_release") + status.HasField("previous_release")
            assert len(list((tmp_path / "data/bundles").iterdir())) == slot_count
    assert (status.release, list(predictions_by_release), list(status.warnings)) == (0, [0, 1], [])
