"""Writes random histories with the code of data format 2, and what that code says about them.

    PYTHONPATH=CHECKOUT_OF_7cc233f/edge python tests/stored/make_histories.py OUTPUT.zip COUNT

Each history is a backup and an `expected.json` with the catalog, the history, and the catalog after
each undo in several sequences of undos that succeed.
"""

import io
import json
import random
import sys
import tempfile
import zipfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from PIL import Image
from plateful.attributes import Attributes
from plateful.store import catalogue, history, samples
from plateful.updates import Options

from plateful import backups
from plateful.device import open_device
from plateful.errors import CannotUndo, PlatefulError

LABELS = ("apple", "Apple", "pie", "leek", "cook's soup", "rice")
STEP_COUNT = 40
ACTION_WEIGHTS = {
    **{"learn": 8, "attributes": 5, "undo": 5, "forget": 3, "rename": 4, "merge": 3, "menu": 3},
    **{"move": 2, "delete": 2, "correct": 1, "delete_menu": 1, "purge": 0.5},
}


def make_change(recognizer, generator):
    """Make one random change, which can be invalid."""
    label, other_label = generator.choices(LABELS, k=2)
    menu = generator.choice(["lunch", "dinner"])
    attributes = Attributes(
        price=f"{generator.randrange(9)}.50",
        allergens=generator.choice([(), ("milk",), ("peanut",)]),
        custom=generator.choice([{}, {"shelf": "4"}]),
    )
    with recognizer.database.reading() as db:
        sample_ids = [sample.id for sample in samples.oldest_first(db, "", 0, -1)]
    sample_ids = generator.sample(sample_ids, min(2, len(sample_ids)))
    Image.frombytes("RGB", (2, 2), generator.randbytes(12)).resize((32, 32)).save(
        png := io.BytesIO(), "PNG"
    )
    defaults = generator.choice([None, None, attributes])
    sample = recognizer.prepare(label, "name.jpg", png.getvalue(), defaults)
    update = catalogue.AttributesUpdate(label, attributes, generator.choice([(), ("price",)]))
    actions = {
        "learn": lambda: recognizer.learn([sample]),
        "correct": lambda: recognizer.correct([sample]),
        "attributes": lambda: recognizer.update_attributes([update]),
        "undo": lambda: recognizer.undo(
            max(0, recognizer.snapshot.revision - generator.randrange(4))
        ),
        "forget": lambda: recognizer.forget(label),
        "rename": lambda: recognizer.rename(label, other_label),
        "merge": lambda: recognizer.merge(label, other_label),
        "move": lambda: recognizer.move_samples(sample_ids, label),
        "delete": lambda: recognizer.delete_samples(sample_ids),
        "menu": lambda: recognizer.set_menu(menu, [label, other_label]),
        "delete_menu": lambda: recognizer.delete_menu(menu),
        "purge": lambda: recognizer.purge(generator.choice([None, label])),
    }
    actions[generator.choices(list(ACTION_WEIGHTS), ACTION_WEIGHTS.values())[0]]()


def describe_catalog(db):
    """Return the classes that have samples, and the menus."""
    classes = {record.id: record for record in catalogue.taught_classes(db)}
    return {
        "classes": {
            record.label: [
                asdict(record.attributes),
                [sample.id for sample in samples.oldest_first(db, record.label, 0, -1)],
            ]
            for record in classes.values()
        },
        "menus": {
            menu.name: [classes[i].label for i in menu.classes if i in classes]
            for menu in catalogue.menus(db)
        },
    }


def run_undos(db, change_ids):
    """Return each change that could be undone with the catalog after that, and roll back."""
    results = []
    db.execute("SAVEPOINT sequence")
    for change_id in change_ids:
        db.execute("SAVEPOINT attempt")
        try:
            history.undo(db, history.begin(db, "undo", "", b""), change_id)
            results.append([change_id, describe_catalog(db)])
        except CannotUndo:
            db.execute("ROLLBACK TO attempt")
    db.execute("ROLLBACK TO sequence")
    return results


def describe_device(db, generator):
    """Return the contents of `expected.json`."""
    changes = history.newest_first(db, 0, -1)
    change_ids = [change.id for change in changes]
    shuffled_ids = generator.sample(change_ids, len(change_ids))
    sequences = [change_ids, shuffled_ids + change_ids, *([i] for i in change_ids)]
    removals = " ".join(c.summary.casefold() for c in changes if not c.undone_by)
    return {
        "catalog": describe_catalog(db),
        "history": [asdict(change) for change in changes],
        "attributes": {  # Those of labels with no samples too.
            label: json.loads(text)
            for key, label, text in db.execute("SELECT key, label, attributes FROM classes")
            if f"forgot {key!r}" not in removals and f"merged {key!r}" not in removals
        },
        "undos": [results for ids in sequences if (results := run_undos(db, ids))],
    }


def write_history(archive, seed):
    """Add one history to `archive`."""
    generator, bundle_path = random.Random(seed), Path(__file__).with_name("bundle-1.plateful")
    with (
        tempfile.TemporaryDirectory() as directory,
        open_device(
            Options(Path(directory), bundle_path, trust=(bundle_path.with_suffix(".pub"),))
        ) as device,
    ):
        recognizer = device.recognizer
        while recognizer.snapshot.revision < STEP_COUNT:
            with suppress(PlatefulError):
                make_change(recognizer, generator)
        with recognizer.database.writing() as db:
            archive.writestr(f"{seed}/expected.json", json.dumps(describe_device(db, generator)))
        backup = b"".join(backups.back_up(device.folder, recognizer.database))
        archive.writestr(f"{seed}/backup", backup)


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as output:
        for history_seed in range(int(sys.argv[2])):
            write_history(output, history_seed)
