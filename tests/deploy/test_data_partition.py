"""deploy/jetson/mount-data, with real mounts and an ext4 data partition."""

import fcntl
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

DATA_FILES = {"lessons.sqlite": "samples", "bundles/a.plateful": "bundle", "lock": ""}
CONFIG_FILES = {"plateful.toml": "settings", "trusted/fleet.pub": "key", "device.pem": "identity"}
MARKER_FILES = {".on-data-partition": ""}
EXIT_POSTPONED = 75

# Runs the script $2, and kills it before the command with index $1 that modifies a file system.
KILL_AT_STEP = """
    remaining_steps=$1
    for name in cp mv rm mkdir touch sync mount chown chmod; do
        eval "$name() { ((remaining_steps--)) || kill -KILL $$; command $name \\"\\$@\\"; }"
    done
    source "$2"
"""


def populate_root(root, data_files=DATA_FILES, config_files=CONFIG_FILES):
    root.write_files({f"/var/lib/plateful/{name}": text for name, text in data_files.items()})
    root.write_files({f"/etc/plateful/{name}": text for name, text in config_files.items()})
    root.run_shell("install -d -m 700 /var/lib/plateful; chown -R plateful: /var/lib/plateful")


def assert_files_visible(root):
    assert root.read_files("/var/lib/plateful") == DATA_FILES
    assert root.read_files("/etc/plateful") == CONFIG_FILES


def assert_migrated(root):
    assert_files_visible(root)
    assert root.read_files("/data/plateful") == {
        **{f"data/{name}": text for name, text in DATA_FILES.items()},
        **{f"config/{name}": text for name, text in CONFIG_FILES.items()},
    }
    root.drop_bind_mounts()
    for directory in ("/var/lib/plateful", "/etc/plateful"):
        assert root.read_files(directory) == MARKER_FILES
        assert not root.get_path(f"{directory}.migrated").exists()


@pytest.fixture
def root(device_root):
    """A device with samples and settings on its root file system."""
    device_root.run_shell("id plateful || useradd --system --user-group plateful")
    populate_root(device_root)
    device_root.run_shell(
        "chown plateful: /etc/plateful/device.pem; chmod 600 /etc/plateful/device.pem"
    )
    return device_root


@pytest.fixture
def mount_data(root, jetson):
    def run_script(expected_status=0):
        result = root.run(jetson / "mount-data")
        assert result.returncode == expected_status, result.stderr
        return result.stderr

    return run_script


@pytest.mark.parametrize("setup", ["true", "mount -t tmpfs tmpfs /data"])
def test_nothing_moves_without_persistent_data_partition(root, mount_data, setup):
    root.run_shell(setup)
    mount_data()
    assert_files_visible(root)
    assert not any(root.get_path("/data").iterdir())


def test_concurrent_and_repeated_runs_migrate_and_mount_once(root, mount_data):
    root.mount_data_partition()
    with ThreadPoolExecutor() as pool:
        list(pool.map(mount_data, [0] * 3))
    assert mount_data() == ""
    assert root.run_shell("stat -c '%U %a' /var/lib/plateful /etc/plateful/device.pem") == (
        "plateful 700\nplateful 600\n"
    )
    assert_migrated(root)


def test_migration_resumes_after_kill_at_every_step(root, mount_data, jetson):
    root.mount_data_partition()
    for step_index in itertools.count():
        result = root.run("bash", "-c", KILL_AT_STEP, "-", str(step_index), jetson / "mount-data")
        if result.returncode == 0:
            break
        assert result.returncode == -9, result.stderr
        root.drop_bind_mounts()
        mount_data()
        assert_migrated(root)
        root.erase_root_state()
        root.run_shell("rm -r /data/plateful")
        populate_root(root)
    assert step_index > 20


def test_partial_copy_is_discarded(root, mount_data):
    root.mount_data_partition()
    root.write_files({"/data/plateful/staging/lessons.sqlite-wal": "partial"})
    mount_data()
    assert_migrated(root)


def test_migration_waits_for_daemon_to_release_its_lock(root, mount_data):
    root.mount_data_partition()
    with root.get_path("/var/lib/plateful/lock").open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        assert "locked by a daemon" in mount_data(EXIT_POSTPONED)
    assert_files_visible(root)
    assert not root.get_path("/data/plateful/data").exists()
    mount_data()
    assert_migrated(root)


def test_insufficient_space_leaves_data_usable(root, mount_data):
    root.mount_data_partition(size_mib=4)
    large_file = root.get_path("/var/lib/plateful/large")
    large_file.write_bytes(b"x" * (5 << 20))
    assert "KiB available" in mount_data(EXIT_POSTPONED)
    assert not root.get_path("/data/plateful/data").exists()
    large_file.unlink()
    assert_files_visible(root)
    mount_data()
    assert_migrated(root)


def test_failed_copy_leaves_data_usable(root, mount_data, jetson):
    root.mount_data_partition()
    failing_copy = 'cp() { command cp "$@"; return 1; }; source "$0"'
    assert root.run("bash", "-c", failing_copy, jetson / "mount-data").returncode == EXIT_POSTPONED
    assert_files_visible(root)
    assert root.read_files("/data/plateful") == {}


def test_system_update_keeps_data_and_remaps_user_id(root, mount_data):
    root.mount_data_partition()
    mount_data()
    root.erase_root_state()
    root.run_shell("groupmod -g 54321 plateful; usermod -d /nonexistent -u 54320 plateful")
    populate_root(root, {}, {"plateful.toml": "defaults", "trusted/retired.pub": "retired key"})
    mount_data()
    assert_files_visible(root)
    paths = "/var/lib/plateful/lessons.sqlite /etc/plateful/device.pem /etc/plateful/plateful.toml"
    assert root.run_shell(f"stat -c %u:%g {paths}").split() == ["54320:54321", "54320:54321", "0:0"]


def test_partition_takes_precedence_and_different_root_data_is_saved(root, mount_data):
    root.mount_data_partition()
    mount_data()
    for is_first_update in (True, False):
        root.erase_root_state()
        populate_root(root, {"lessons.sqlite": "other samples"})
        assert ("saved as /data/plateful/superseded/data-" in mount_data()) == is_first_update
        assert_files_visible(root)
        assert list(root.read_files("/data/plateful/superseded").values()) == ["other samples"]


def test_read_only_partition_is_mounted_and_different_root_data_is_kept(root, mount_data):
    root.mount_data_partition()
    mount_data()
    root.erase_root_state()
    populate_root(root, {"lessons.sqlite": "other samples"})
    root.run_shell("mount -o remount,ro /data")
    assert "stays under the mount" in mount_data()
    assert_files_visible(root)
    root.drop_bind_mounts()
    assert root.read_files("/var/lib/plateful") == {"lessons.sqlite": "other samples"}


def test_read_only_root_file_system_initializes_partition(root, mount_data):
    root.mount_data_partition()
    root.run_shell("mount -o remount,bind,ro /etc; mount -o remount,bind,ro /var")
    mount_data()
    root.write_files({"/etc/plateful/plateful.toml": "edited"})
    root.drop_bind_mounts()
    mount_data()
    assert root.read_files("/etc/plateful") == CONFIG_FILES | {"plateful.toml": "edited"}


@pytest.mark.parametrize("fault", ["umount /data", "rm -r /data/plateful"])
def test_missing_partition_is_error_after_migration(root, mount_data, fault):
    root.mount_data_partition()
    mount_data()
    root.drop_bind_mounts()
    root.run_shell(fault)
    assert "/data/plateful/data, which is missing" in mount_data(expected_status=1)


def test_relocated_data_directory_is_not_migrated(root, mount_data):
    root.mount_data_partition()
    root.run_shell("mv /var/lib/plateful /var/lib/relocated; ln -s relocated /var/lib/plateful")
    mount_data()
    assert root.read_files("/var/lib/relocated") == DATA_FILES
    assert not root.get_path("/data/plateful/data").exists()
