"""`plateful` with fault injection: `python faulty_daemon.py FAULT_DIRECTORY serve ...`.

A file `POINT.PHASE.ACTION` in FAULT_DIRECTORY injects a fault. POINT is a key of
`INJECTION_POINTS`, PHASE is `before` or `after` the call of that function, and ACTION is one of:

- `die`: the process sends itself SIGKILL.
- `fail`, `overload`: the call raises `EngineFailed` or `Overloaded`.
- `hang`: every call blocks until the file is deleted.
- `block`: the first call renames the file to `blocked`, and blocks until that is deleted.

`die`, `fail` and `overload` delete their file, unless its content is `always`. A file `NAME=VALUE`
sets that integer of `plateful.limits` at start-up.
"""

import os
import signal
import sys
import time
from pathlib import Path

from plateful import limits
from plateful.bundles import signing
from plateful.cli import main
from plateful.device import updater
from plateful.engines.cpu import CpuEngine
from plateful.errors import EngineFailed, Overloaded
from plateful.inference import detector_loader
from plateful.services.change_runner import ChangeRunner
from plateful.services.snapshot_loader import SnapshotLoader
from plateful.storage import caches, history

FAULT_DIRECTORY = Path(sys.argv[1])
INJECTION_POINTS = {
    "verify": (signing, "verify_signature"),
    "publish": (updater, "replace_file_durably"),
    "open": (updater.DeviceOptions, "open_extractor"),
    "embed": (caches, "put_embedding"),
    "read": (SnapshotLoader, "load_snapshot"),
    "finish": (history, "finish_change"),
    "change": (ChangeRunner, "apply_change"),
    "delete_embeddings": (caches, "delete_other_embeddings"),
    "detector": (detector_loader, "open_network"),
    "run": (CpuEngine, "compute_features"),
}


def trigger_faults(point, phase):
    """Perform the action of each fault file for `point` and `phase`."""
    for path in FAULT_DIRECTORY.glob(f"{point}.{phase}.*"):
        action = path.suffix.removeprefix(".")
        if action == "block":
            path = path.rename(FAULT_DIRECTORY / "blocked")
        if action in ("hang", "block"):
            while path.exists():
                time.sleep(0.01)
            continue
        if path.read_text() != "always":
            path.unlink()
        if action == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        raise (Overloaded if action == "overload" else EngineFailed)("injected")


def patch_function(point, owner, function_name):
    """Replace the function of `owner`, a module or class, with one that triggers faults."""
    original_function = getattr(owner, function_name)

    def call_with_faults(*arguments, **options):
        trigger_faults(point, "before")
        result = original_function(*arguments, **options)
        trigger_faults(point, "after")
        return result

    setattr(owner, function_name, call_with_faults)


for point, (owner, function_name) in INJECTION_POINTS.items():
    patch_function(point, owner, function_name)
for limit_path in FAULT_DIRECTORY.glob("*=*"):
    limit_name, value = limit_path.name.split("=")
    setattr(limits, limit_name, int(value))
main(sys.argv[2:])
