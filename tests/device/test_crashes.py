"""A short, seeded run of benchmarks/crashes.py."""

import pytest

from benchmarks import crashes, volatile_disk


@pytest.fixture
def _require_fuse(tmp_path):
    for name in "backing", "mount":
        (tmp_path / name).mkdir()
    try:
        with volatile_disk.mount_file_system(tmp_path / "backing", tmp_path / "mount", 0):
            pass
    except OSError as error:
        pytest.skip(f"needs fuse3: {error}")


def test_daemon_loses_no_change_on_kill(release_factory):
    assert crashes.run_crash_test(release_factory, 8, seed=1).total() == 8


@pytest.mark.usefixtures("_require_fuse")
def test_daemon_loses_no_change_on_power_failure(release_factory):
    assert crashes.run_crash_test(release_factory, 8, seed=2, disk_mode="volatile").total() == 8


@pytest.mark.usefixtures("_require_fuse")
def test_crash_benchmark_detects_disk_that_ignores_fsync(release_factory):
    with pytest.raises(AssertionError, match="a crash in"):
        crashes.run_crash_test(release_factory, 50, seed=2, disk_mode="ignore_fsync")


def test_migration_loses_nothing_on_kill():
    crashes.run_migration_crash_test(2, seed=1)


@pytest.mark.usefixtures("_require_fuse")
def test_migration_loses_nothing_on_power_failure():
    crashes.run_migration_crash_test(2, seed=2, disk_mode="volatile")
