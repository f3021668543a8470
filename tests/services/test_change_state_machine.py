"""Random sequences of every change and undo, checked against `support.catalog_model`.

Run it longer with `--hypothesis-profile long`.
"""

import copy
import shutil
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.domain.attributes import Attributes
from plateful.domain.catalog import AttributesUpdate
from plateful.domain.changes import ChangeOptions
from plateful.errors import AttributeConflict, BadRequest, CannotUndo, Conflict, NotFound
from plateful.services.changes import classes, menus, samples
from plateful.services.changes.learn import CorrectSamples, LearnSamples
from plateful.services.changes.undo import UndoChange, build_history_entry
from plateful.services.container import Services
from plateful.storage import history
from plateful.storage.database import Database
from plateful.storage.samples import NewSample
from support.catalog_model import CatalogModel, Rejected

LABELS = st.sampled_from("abc")
MENUS = st.sampled_from(["lunch", "dinner"])
AGES = st.integers(0, 7)
"""Selects a sample or a change by how many are newer."""
ATTRIBUTE_VALUES = st.sampled_from(
    [
        {"price": "1.00", "currency": "EUR"},
        {"price": "2.00", "currency": "EUR"},
        {"price": "300", "currency": "JPY"},
        {"price": None, "currency": None},
        *({"allergens": allergens} for allergens in (None, (), ("milk",), ("peanut",))),
        *({"barcodes": barcodes} for barcodes in (None, ("96385074",), ("4006381333931",))),
    ]
)
TABLES = ("changes", "edits", "classes", "attributes", "samples", "menus", "menu_entries")
STEP_COUNT = 30


class CatalogMachine(RuleBasedStateMachine):
    """Submits each change to a real database and to the model, which must agree."""

    def __init__(self, template_path, extractor):
        super().__init__()
        self.stack, self.extractor = ExitStack(), extractor
        directory = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.database = Database(shutil.copyfile(template_path, directory / "database"))
        self.stack.callback(self.database.close)
        self.services, self.model = Services(self.database, extractor), CatalogModel()
        self.generator, self.uuids = np.random.default_rng(0), {}

    def teardown(self):
        self.stack.close()

    def dump_tables(self):
        with self.database.read_transaction() as db:
            return [db.execute(f"SELECT * FROM {table}").fetchall() for table in TABLES]

    def try_change(self, request, **options):
        try:
            return self.services.change_runner.apply_change(request, ChangeOptions(**options)).entry
        except (AttributeConflict, BadRequest, CannotUndo, Conflict, NotFound):
            return None

    def predict(self, method, *arguments):
        """Return the model after a change, or None if it rejects the change."""
        model = copy.deepcopy(self.model)
        try:
            getattr(model, method)(*arguments)
        except Rejected:
            return None
        return model

    def submit(self, request, method, *arguments):
        tables, snapshot = self.dump_tables(), self.services.recognizer.snapshot
        preview = self.try_change(request, dry_run=True)
        assert self.dump_tables() == tables
        assert self.services.recognizer.snapshot.revision == snapshot.revision
        entry, expected = self.try_change(request), self.predict(method, *arguments)
        assert bool(preview) == bool(entry) == bool(expected)
        if entry:
            assert preview.change.summary == entry.change.summary
            assert [e.describe() for e in preview.edits] == [e.describe() for e in entry.edits]
            self.model = expected
        else:
            assert self.dump_tables() == tables

    def create_samples(self, label, count, attributes=None):
        feature_count, create_bytes = int(self.extractor.bundle.mask.sum()), self.generator.bytes
        key = self.extractor.cache_key
        return [
            NewSample(label, "", create_bytes(9), create_bytes(feature_count), key, attributes)
            for _ in range(count)
        ]

    @initialize(values=st.tuples(ATTRIBUTE_VALUES, ATTRIBUTE_VALUES))
    def create_two_classes(self, values):
        self.learn("a", 2, None)
        self.learn("b", 1, "5.00")
        self.set_or_delete_menu("lunch", ["a"])
        for label, class_values in zip("ab", values, strict=True):
            self.set_attributes(label, class_values)

    @rule(label=LABELS, count=st.integers(1, 2), price=st.sampled_from([None, "5.00"]))
    def learn(self, label, count, price):
        request = LearnSamples(self.create_samples(label, count, Attributes(price=price or "")))
        self.submit(request, "learn", label, count, price)

    @rule(label=LABELS)
    def correct(self, label):
        request = CorrectSamples(self.create_samples(label, 1))
        self.submit(request, "learn", label, 1, None, "correction")

    @rule(label=LABELS)
    def create(self, label):
        self.submit(classes.CreateClass(label), "create", label)

    @rule(label=LABELS, values=ATTRIBUTE_VALUES)
    def set_attributes(self, label, values):
        update = AttributesUpdate(label, Attributes.from_values(values), list(values))
        self.submit(classes.UpdateAttributes([update]), "set_attributes", label, values)

    @rule(label=LABELS, new_label=LABELS)
    def rename(self, label, new_label):
        self.submit(classes.RenameClass(label, new_label), "rename", label, new_label)

    @rule(label=LABELS, into=LABELS, force=st.booleans())
    def merge(self, label, into, force):
        self.submit(classes.MergeClass(label, into, force), "merge", label, into, force)

    @rule(label=LABELS)
    def forget(self, label):
        self.submit(classes.ForgetClass(label), "forget", label)

    @rule(age=AGES, label=st.none() | LABELS)
    def move_or_delete(self, age, label):
        sample_id = self.model.sample_count - age % self.model.sample_count
        if label:
            self.submit(samples.MoveSamples([sample_id], label), "move", sample_id, label)
        else:
            self.submit(samples.DeleteSamples([sample_id]), "delete", sample_id)

    @rule(menu=MENUS, labels=st.lists(LABELS, max_size=2))
    def set_or_delete_menu(self, menu, labels):
        if labels:
            self.submit(menus.SetMenu(menu, labels), "set_menu", menu, labels)
        else:
            self.submit(menus.DeleteMenu(menu), "delete_menu", menu)

    @rule(menu=MENUS, label=LABELS, is_added=st.booleans())
    def update_menu(self, menu, label, is_added):
        request = menus.UpdateMenu(menu, *(([label], []) if is_added else ([], [label])))
        self.submit(request, "update_menu", menu, label, is_added)

    @rule(label=st.none() | LABELS)
    def purge(self, label):
        self.submit(samples.PurgeSamples(label), "purge", label)

    @rule(ages=st.lists(AGES, min_size=1, max_size=3))
    def undo(self, ages):
        for age in ages:
            change_id = len(self.model.records) - age % len(self.model.records)
            self.submit(UndoChange(change_id), "undo", change_id)

    @rule()
    def undo_without_id(self):
        self.submit(UndoChange(), "undo", self.model.find_default_undo_target())

    @rule()
    def check_undo_and_redo_are_identity(self):
        """This holds whatever the model says about undo."""
        expected = self.describe_device()
        if self.predict("undo", change_id := len(self.model.records)):
            self.submit(UndoChange(change_id), "undo", change_id)
            self.submit(UndoChange(change_id + 1), "undo", change_id + 1)
            assert (len(self.model.records), self.describe_device()) == (change_id + 2, expected)

    @rule()
    def restart(self):
        self.services = Services(self.database, self.extractor)

    def describe_device(self):
        snapshot = self.services.recognizer.snapshot
        sample_ids = {r.id: sorted(s.sample_ids) for r, s in snapshot.classes_with_background}
        labels = {record.id: record.label for record in snapshot.catalog}
        assert len(set(labels.values())) == len(labels)
        return (
            {r.label: (r.attributes, sample_ids.get(r.id, [])) for r in snapshot.catalog},
            {m.name: {labels[i] for i in m.class_ids} for m in snapshot.menus.values()},
        )

    @invariant()
    def check_catalog(self):
        model, labels = self.model, self.model.select("label")
        numbers = model.list_classes()
        assert self.describe_device() == (
            {
                labels[c]: (Attributes.from_values(model.get_attributes(c)), model.list_samples(c))
                for c in numbers
            },
            {
                m: {labels[c] for c in numbers if m in model.list_menus(c)}
                for m in model.select("menu")
            },
        )
        for record in self.services.recognizer.snapshot.catalog:
            assert self.uuids.setdefault(model.find_class(record.label), record.uuid) == record.uuid
        assert len(set(self.uuids.values())) == len(self.uuids)

    @invariant()
    def check_can_undo(self):
        with self.database.read_transaction() as db:
            assert db.execute("PRAGMA foreign_key_check").fetchall() == []
            for change in history.list_changes(db, 0, 8):
                undo_error = build_history_entry(db, change).undo_error
                assert bool(undo_error) == (not self.predict("undo", change.id)), change


def test_changes_and_undos_match_reference_model(tmp_path, bundle):
    Database(template_path := tmp_path / "template").close()
    with open_device(DeviceOptions(tmp_path, bundle.path)) as device:
        run_state_machine_as_test(
            partial(CatalogMachine, template_path, device.services.recognizer.snapshot.extractor),
            settings=settings(
                max_examples=settings().max_examples // 2,
                stateful_step_count=STEP_COUNT,
                suppress_health_check=list(HealthCheck),
            ),
        )
