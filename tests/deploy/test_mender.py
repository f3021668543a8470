"""The Update Module, run by the Mender client in standalone mode against a daemon."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from plateful.fleet.sources import open_source
from plateful.testing.daemon_process import launch_daemon
from support.helpers import (
    DISH_LABELS,
    create_samples,
    get_predictions,
    get_sample_counts,
    inject_engine_failure,
    wait_until,
    write_files,
)

# The client's paths are fixed, so it runs in a mount namespace with test directories over them.
_UNSHARE_COMMAND = ["unshare", "--map-root-user", "--mount"]
_MOUNT_AND_RUN_SCRIPT = """
    mount --bind "$1" /usr/share/mender/modules/v3
    mount --bind etc /etc/mender
    mount -t tmpfs tmpfs /var/lib
    ln -s "$PWD/state" /var/lib/mender
    shift
    exec mender --no-syslog "$@"
"""
_INITIAL_FILES = {
    "etc/mender.conf": b"{}",
    "etc/artifact_info": b"artifact_name=factory\n",
    "state/device_type": b"device_type=jetson\n",
}


class MenderClient:
    """The `mender` command, with its configuration and state in `directory`."""

    def __init__(self, directory, modules_directory):
        self.directory = write_files(directory, _INITIAL_FILES)
        self._modules_directory = modules_directory

    def run_command(self, *arguments):
        """Return the `CompletedProcess` of `mender ARGUMENTS`."""
        shell_command = ["sh", "-ec", _MOUNT_AND_RUN_SCRIPT, "sh", self._modules_directory]
        return subprocess.run(
            [*_UNSHARE_COMMAND, *shell_command, *arguments],
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def install_artifact(self, *payload_paths, name="new", **metadata):
        """Write an artifact that contains `payload_paths`; return the result of installing it."""
        command = ["mender-artifact", "write", "module-image", "-T", "plateful", "-t", "jetson"]
        command += ["-n", name, "-o", "artifact.mender"]
        for path in payload_paths:
            command += ["-f", path]
        (self.directory / "metadata.json").write_text(json.dumps({"trial_seconds": 0} | metadata))
        command += ["--meta-data", "metadata.json"]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)
        return self.run_command("install", "artifact.mender")

    def get_artifact_name(self):
        """Return the name of the committed artifact."""
        return self.run_command("show-artifact").stdout.strip()


@pytest.fixture
def mender(require_programs, jetson, tmp_path):
    require_programs("mender", "mender-artifact", "unshare", "plateful")
    if subprocess.run([*_UNSHARE_COMMAND, "true"], capture_output=True).returncode:
        pytest.skip("requires permission to create a mount namespace")
    return MenderClient(tmp_path / "mender", jetson / "mender")


@pytest.fixture
def daemon(mender, start_daemon, release_factory, monkeypatch):
    """A daemon with three classes, which the Update Module finds through `PLATEFUL_SERVER`."""
    daemon = start_daemon(*release_factory.trust_arguments)
    daemon.client.learn(create_samples(*DISH_LABELS))
    monkeypatch.setenv("PLATEFUL_SERVER", daemon.client.target)
    return daemon


def assert_success(result):
    assert result.returncode == 0, result.stderr


def get_release_state(client):
    """Return the daemon's (release, on_trial)."""
    status = client.status()
    return status.release, status.on_trial


def write_catalog(client, release_factory, path, version):
    """Write the daemon's catalog, with a class "dish VERSION" that it then lacks, and sign it."""
    change = client.create_class(f"dish {version}")
    with open_source(client.target) as source:
        source.write_file(path, release_factory.private_key_path, version)
    client.undo(change.id)
    return path


def get_catalog_dishes(client):
    """Return the labels that `write_catalog` added."""
    return {c.label for c in client.classes(include_empty=True) if c.label.startswith("dish ")}


def test_module_installs_commits_and_rolls_back(mender, daemon, release_factory):
    client, release_path = daemon.client, release_factory.create_release(1)
    assert "trial_seconds" in mender.install_artifact(release_path, trial_seconds="1h").stderr
    assert_success(mender.install_artifact(release_path, name="one", trial_seconds=2))
    assert get_release_state(client) == (1, True)
    assert_success(mender.run_command("commit"))
    assert (get_release_state(client), mender.get_artifact_name()) == ((1, False), "one")

    release_path = release_factory.create_release(2)
    assert_success(mender.install_artifact(release_path, name="two", force=True))
    assert get_release_state(client) == (2, True)
    client.learn(create_samples("tomato soup"))
    assert_success(mender.run_command("rollback"))
    assert (get_release_state(client), mender.get_artifact_name()) == ((1, False), "one")
    assert get_sample_counts(client) == dict.fromkeys([*DISH_LABELS, "tomato soup"], 4)


def test_module_delivers_catalog_and_rolls_back_only_its_own_sync(
    mender, daemon, release_factory, tmp_path
):
    client = daemon.client
    old_path, path, new_path = (
        write_catalog(client, release_factory, tmp_path / f"{version}.catalog", version)
        for version in (1, 2, 3)
    )
    assert_success(mender.install_artifact(path, name="two"))
    assert_success(mender.run_command("commit"))
    assert (get_catalog_dishes(client), mender.get_artifact_name()) == ({"dish 2"}, "two")

    result = mender.install_artifact(old_path, force=True)
    assert result.returncode
    assert "has accepted another with version 2" in result.stderr
    assert_success(mender.install_artifact(path))
    assert_success(mender.run_command("rollback"))
    assert get_catalog_dishes(client) == {"dish 2"}

    assert_success(mender.install_artifact(new_path))
    assert get_catalog_dishes(client) == {"dish 3"}
    client.learn(create_samples("tomato soup"))
    assert_success(mender.run_command("rollback"))
    assert (get_catalog_dishes(client), mender.get_artifact_name()) == ({"dish 2"}, "two")
    assert get_sample_counts(client) == dict.fromkeys([*DISH_LABELS, "tomato soup"], 4)


def test_rollback_keeps_release_that_deployment_did_not_activate(mender, daemon, release_factory):
    client = daemon.client
    client.install(release_factory.create_release(2))
    expected_predictions = get_predictions(client)
    for payload_paths, expected_error in [
        ([release_factory.create_unsigned_bundle(1)], "not signed"),
        ([release_factory.create_release(1)], "above the active release 2"),
        ([release_factory.create_release(3), release_factory.create_release(4)], "one file"),
    ]:
        result = mender.install_artifact(*payload_paths)
        assert result.returncode
        assert expected_error in result.stderr
        assert (get_release_state(client), mender.get_artifact_name()) == ((2, False), "factory")
    assert_success(mender.install_artifact(release_factory.create_release(2)))
    assert_success(mender.run_command("rollback"))
    assert get_release_state(client) == (2, False)
    assert get_predictions(client) == expected_predictions


def test_commit_fails_if_release_fails_during_trial_or_catalog_is_undone(
    mender, start_faulty_daemon, fault_directory, release_factory, tmp_path, monkeypatch
):
    client = start_faulty_daemon(*release_factory.trust_arguments).client
    monkeypatch.setenv("PLATEFUL_SERVER", client.target)
    assert_success(mender.install_artifact(release_factory.create_release(1), trial_seconds=200))
    (error_path,) = mender.directory.glob("state/modules/**/tmp/error")
    error_path.unlink()
    with ThreadPoolExecutor() as pool:
        commit = pool.submit(mender.run_command, "commit")
        wait_until(error_path.exists)  # The module polls the status.
        inject_engine_failure(client, fault_directory / "run.before.fail")
        assert commit.result().returncode
    assert (get_release_state(client), mender.get_artifact_name()) == ((0, False), "factory")

    path = write_catalog(client, release_factory, tmp_path / "catalog", 1)
    assert_success(mender.install_artifact(path))
    client.undo()
    assert "undone or replaced" in mender.run_command("commit").stderr
    assert (get_catalog_dishes(client), mender.get_artifact_name()) == (set(), "factory")


def test_rollback_waits_for_daemon_after_power_cut(mender, daemon, release_factory, tmp_path):
    assert_success(mender.install_artifact(release_factory.create_release(1)))
    daemon.kill()
    (error_path,) = mender.directory.glob("state/modules/**/tmp/error")
    with ThreadPoolExecutor() as pool:
        rollback = pool.submit(mender.run_command, "rollback")
        wait_until(lambda: "no daemon answers" in error_path.read_text())
        with launch_daemon(tmp_path / "data", "--listen", daemon.client.target) as restarted:
            assert_success(rollback.result())
            assert get_release_state(restarted.client) == (0, False)
