"""Crash consistency under SIGKILL and power cuts.

`python -m benchmarks.crashes [KILL_COUNT [POWER_CUT_COUNT [SEED]]]`

A daemon applies random changes until it is killed, at a random time or inside a background refit.
After each restart, its state must equal a reference model's from either before or after the
interrupted change. That change is then retried twice, and must apply once. Some crashes interrupt
the recovery itself, and one in five interrupts the migration of a released data directory.
"""

import contextlib
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from benchmarks import crash_injection, volatile_disk
from benchmarks.common import print_table
from benchmarks.crash_model import (
    Operation,
    ReferenceModel,
    choose_operation,
    read_observable_state,
)
from benchmarks.release_factory import ReleaseFactory
from plateful.client import Client
from plateful.device.data_directory import DataDirectory
from plateful.errors import Unavailable
from plateful.storage import database
from plateful.testing.daemon_process import Daemon, launch_daemon

DiskMode = Literal["durable", "volatile", "ignore_fsync"]
"""The host's file system; a `volatile_disk`; or one that also ignores fsync."""

_RELEASED_DATA_PATH = Path(__file__).parents[1] / "tests/stored/data-2.zip"
# Heuristics.
_CRASHES_PER_DATA_DIRECTORY = 20
_CRASHES_PER_MIGRATION = 5
_RECOVERY_CRASH_PROBABILITY = 0.2
_REFIT_CRASH_PROBABILITY = 0.3
_MAX_RECOVERY_KILL_DELAY_SECONDS = 0.25
_MAX_KILL_DELAY_SECONDS = 0.5
_MAX_REFIT_CALL_COUNT = 5000
_MAX_OPERATIONS_PER_CRASH = 1000


class CrashEnvironment:
    """A data directory on a disk of `disk_mode`, and the daemons that use it."""

    def __init__(self, root: Path, disk_mode: DiskMode, rng: random.Random) -> None:
        self._disk_mode, self._rng = disk_mode, rng
        self.backing_directory = root / "backing"
        self._mount_point = self.backing_directory if disk_mode == "durable" else root / "mount"
        for directory in self.backing_directory, self._mount_point:
            directory.mkdir(exist_ok=True)
        self.data_directory = self._mount_point / "data"
        self.trigger_path = root / "trigger"

    @contextlib.contextmanager
    def mount_disk(self) -> Iterator[None]:
        """Mount a volatile disk, and cut its power on exit. Cancel any scheduled kill on exit."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.trigger_path.unlink, missing_ok=True)
            if self._disk_mode != "durable":
                mount = volatile_disk.mount_file_system(
                    self.backing_directory,
                    self._mount_point,
                    self._rng.getrandbits(32),
                    ignore_fsync=self._disk_mode == "ignore_fsync",
                )
                stack.enter_context(mount)
            yield

    @contextlib.contextmanager
    def launch_daemon(self, *options: str) -> Iterator[Daemon]:
        """Yield a ready daemon that watches `trigger_path`."""
        program = crash_injection.get_program(self.trigger_path)
        with (
            self.mount_disk(),
            launch_daemon(
                self.data_directory, *options, log=subprocess.DEVNULL, program=program
            ) as daemon,
        ):
            yield daemon


def run_crash_test(
    releases: ReleaseFactory, crash_count: int, seed: int, disk_mode: DiskMode = "durable"
) -> Counter[str]:
    """Crash a daemon `crash_count` times on one data directory; count the interrupted operations.

    Raises `AssertionError` if a recovered state differs from the reference model.
    """
    rng, model, crash_counts = random.Random(seed), ReferenceModel(), Counter[str]()
    operation: Operation | None = None
    options = ["--bundle", str(releases.create_unsigned_bundle(0)), *releases.trust_arguments]
    with tempfile.TemporaryDirectory() as root:
        environment = CrashEnvironment(Path(root), disk_mode, rng)
        while True:
            if (
                crash_counts.total() < crash_count - 1
                and rng.random() < _RECOVERY_CRASH_PROBABILITY
            ):
                with environment.mount_disk():
                    delay_seconds = rng.uniform(0, _MAX_RECOVERY_KILL_DELAY_SECONDS)
                    _kill_during_startup(environment.data_directory, options, delay_seconds)
                crash_counts["recovery"] += 1
            with environment.launch_daemon(*options) as daemon:
                if operation:
                    _verify_recovery(daemon.client, model, operation)
                    model = operation.next_model
                if crash_counts.total() >= crash_count:
                    return crash_counts
                if is_refit_crash := rng.random() < _REFIT_CRASH_PROBABILITY:
                    call_count = rng.randrange(_MAX_REFIT_CALL_COUNT)
                    crash_injection.schedule_kill(environment.trigger_path, "refit", call_count)
                else:
                    threading.Timer(rng.uniform(0, _MAX_KILL_DELAY_SECONDS), daemon.kill).start()
                with contextlib.suppress(Unavailable):
                    for _ in range(_MAX_OPERATIONS_PER_CRASH):
                        operation = choose_operation(model, rng, releases)
                        operation.send_request(daemon.client)
                        model = operation.next_model  # It must survive, as it is acknowledged.
                        while is_refit_crash and daemon.client.status().refit_pending:
                            time.sleep(0.01)
                    raise AssertionError(f"the daemon was not killed, with {is_refit_crash=}")
                daemon.process.wait()
                assert operation
                crash_counts["refit" if is_refit_crash else operation.name] += 1


def run_migration_crash_test(crash_count: int, seed: int, disk_mode: DiskMode = "durable") -> None:
    """Crash a daemon `crash_count` times while it migrates a released data directory.

    Raises `AssertionError` if the content then differs from that of an uninterrupted migration.
    """
    rng, contents = random.Random(seed), []
    max_call_count = _count_migration_calls()
    for count in 0, crash_count:
        with tempfile.TemporaryDirectory() as root:
            environment = CrashEnvironment(Path(root), disk_mode, rng)
            shutil.unpack_archive(_RELEASED_DATA_PATH, environment.backing_directory / "data")
            for _ in range(count):
                call_count = rng.randrange(max_call_count)
                crash_injection.schedule_kill(environment.trigger_path, "migration", call_count)
                with contextlib.suppress(Unavailable), environment.launch_daemon():
                    raise AssertionError(f"the daemon survived a kill at {call_count=}")
            for _ in range(2):  # The second start follows a crash after the migration.
                with environment.launch_daemon() as daemon:
                    contents.append(_read_content(daemon.client))
                    daemon.kill()
    if any(content != contents[0] for content in contents):
        raise AssertionError(f"an interrupted migration changed the content: {contents}")


def _count_migration_calls() -> int:
    """Return the number of function calls in a migration of the released data directory."""
    counter = crash_injection.CallCounter()
    with tempfile.TemporaryDirectory() as directory:
        shutil.unpack_archive(_RELEASED_DATA_PATH, directory)
        path = DataDirectory(Path(directory)).database_path
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            with counter.count_calls():
                database.apply_migrations(db, version, len(database.MIGRATIONS))
    return counter.count


def _read_content(client: Client) -> object:
    """Return what a migration must preserve. Class ids are random, so they are omitted."""
    return (
        list(client.status().warnings),
        [(s.label, hash(s.photo.encoded)) for s in client.export_samples()],
        [(entry.label, entry.attributes) for entry in client.classes()],
        [(menu.name, list(menu.labels)) for menu in client.menus()],
        [(change.id, change.summary, change.can_undo) for change in client.history()],
    )


def _verify_recovery(client: Client, model: ReferenceModel, interrupted: Operation) -> None:
    """Check that the `interrupted` operation was atomic, and that retrying it is idempotent."""
    before, after = model.get_observable_state(), interrupted.next_model.get_observable_state()
    if (actual := read_observable_state(client)) not in (before, after):
        raise AssertionError(
            f"a crash in {interrupted.name} left {actual}; expected {before} or {after}"
        )
    for _ in range(2):
        interrupted.send_request(client)
    if (actual := read_observable_state(client)) != after:
        raise AssertionError(f"retrying {interrupted.name} left {actual}; expected {after}")


def _kill_during_startup(data_directory: Path, options: list[str], delay_seconds: float) -> None:
    """Start a daemon, and kill it `delay_seconds` after it creates its socket's lock file.

    At that point it is about to open the database.
    """
    with tempfile.TemporaryDirectory() as socket_directory:
        command = [sys.executable, "-m", "plateful", "serve", "--data", str(data_directory)]
        command += ["--listen", f"{socket_directory}/socket", *options]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not Path(socket_directory, "socket.lock").exists():
                time.sleep(0.002)
            time.sleep(delay_seconds)
            process.kill()


def generate_rows(
    kill_count: int = 500, power_cut_count: int = 100, seed: int = 0
) -> Iterator[tuple[object, ...]]:
    """Yield a row for the kills and one for the power cuts. The first fault raises instead."""
    cases: list[tuple[str, DiskMode, int]] = [
        ("Kills", "durable", kill_count),
        ("Power cuts", "volatile", power_cut_count),
    ]
    with tempfile.TemporaryDirectory() as directory:
        releases = ReleaseFactory(Path(directory))
        for name, disk, total_count in cases:
            crash_counts = Counter[str]()
            while remaining_count := total_count - crash_counts.total():
                run_seed = 1000 * seed + crash_counts.total() + (disk == "durable")
                count = min(_CRASHES_PER_MIGRATION, remaining_count)
                run_migration_crash_test(count, run_seed, disk)
                crash_counts["migration"] += count
                if count := min(_CRASHES_PER_DATA_DIRECTORY, remaining_count - count):
                    crash_counts += run_crash_test(releases, count, run_seed, disk)
            breakdown = ", ".join(f"{key} {count}" for key, count in crash_counts.most_common())
            yield name, crash_counts.total(), breakdown, 0


if __name__ == "__main__":
    print_table(["Crashes", "Count", "During", "Faults"], generate_rows(*map(int, sys.argv[1:])))
