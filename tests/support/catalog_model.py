"""A reference model of the catalog, its changes and their undos, with no SQL and no product code.

The state is one dictionary of facts. Each change copies it, and an undo reverts the facts in which
the copies differ. A method raises `Rejected` where the daemon must fail.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field

LIVE = (None, "declared")
ATTRIBUTES = ("price", "currency", "allergens", "barcodes")


class Rejected(Exception):
    """The change is invalid or conflicts."""


def require(condition):
    if not condition:
        raise Rejected


@dataclass
class Record:
    """One change: its old and new facts and, for an undo, the change that it toggles."""

    kind: str
    diff: dict = field(default_factory=dict)
    original_id: int = 0
    undone_by: int = 0
    is_purged: bool = False


class CatalogModel:
    """Facts are keyed by (name, subject): a class or a sample number, or a menu with a class."""

    def __init__(self):
        self.facts, self.records = {}, {}
        self.class_count = self.sample_count = 0

    def select(self, name):
        return {subject: value for (key, subject), value in self.facts.items() if key == name}

    def assign(self, name, subject, value):
        self.facts[name, subject] = value
        if value is None:
            del self.facts[name, subject]

    def is_live(self, number):
        return self.facts.get(("state", number)) in LIVE

    def is_in_use(self, sample):
        facts = self.facts
        return not (("deleted", sample) in facts or self.records[facts["added", sample]].undone_by)

    def list_samples(self, number):
        return [s for s, c in self.select("class").items() if c == number and self.is_in_use(s)]

    def list_menus(self, number):
        return [menu for menu, member in self.select("entry") if member == number]

    def get_attributes(self, number):
        return {
            name: self.facts[name, number] for name in ATTRIBUTES if (name, number) in self.facts
        }

    def list_classes(self):
        return [
            number
            for number in self.select("label")
            if self.is_live(number)
            and (
                ("state", number) in self.facts
                or self.list_samples(number)
                or self.get_attributes(number)
                or self.list_menus(number)
            )
        ]

    def find_class(self, label):
        return next((c for c in self.list_classes() if self.facts["label", c] == label), None)

    def require_class(self, label):
        require(number := self.find_class(label))
        return number

    def ensure_class(self, label):
        numbers = [c for c, name in self.select("label").items() if name == label]
        number = self.find_class(label) or max(filter(self.is_live, numbers), default=0)
        if not number:
            number = self.class_count = self.class_count + 1
            self.facts["label", number] = label
        return number

    def check_invariants(self):
        classes = self.list_classes()
        for name in ("label", "barcodes"):
            values = [self.facts[name, c] for c in classes if (name, c) in self.facts]
            values = [code for value in values for code in ([value] if name == "label" else value)]
            require(len(values) == len(set(values)))
        require(len({self.facts.get(("currency", c)) for c in classes} - {None}) <= 1)
        require(all(self.is_live(c) or not self.list_samples(c) for c in self.select("label")))
        require(all(("menu", menu) in self.facts for menu, _ in self.select("entry")))
        for number in self.select("merged_into"):
            require(not (self.get_attributes(number) or self.list_menus(number)))

    @contextmanager
    def record_change(self, kind):
        """Yield the record of a new change. After `Rejected`, the model must be discarded."""
        before = dict(self.facts)
        record = self.records[len(self.records) + 1] = Record(kind)
        yield record
        self.check_invariants()
        for key in before.keys() | self.facts.keys():
            is_creation = key[0] in ("label", "class", "added") and key not in before
            if before.get(key) != self.facts.get(key) and not is_creation and kind != "purge":
                record.diff[key] = before.get(key), self.facts.get(key)

    def learn(self, label, count, price=None, kind="lesson"):
        with self.record_change(kind):
            number = self.ensure_class(label) if kind == "lesson" else self.require_class(label)
            self.assign("price", number, self.facts.get(("price", number), price))
            for _ in range(count):
                self.sample_count += 1
                self.facts["class", self.sample_count] = number
                self.facts["added", self.sample_count] = len(self.records)

    def create(self, label):
        with self.record_change("create"):
            require(not self.find_class(label))
            self.facts["state", self.ensure_class(label)] = "declared"

    def follow_merges(self, number):
        target = self.facts.get(("merged_into", number))
        return self.follow_merges(target) if target else number

    def is_former_label(self, label):
        numbers = [c for c in self.select("merged_into") if self.facts["label", c] == label]
        numbers += [
            number
            for record in self.records.values()
            for (name, number), (old, _) in record.diff.items()
            if (record.kind, record.undone_by, name, old) == ("rename", 0, "label", label)
        ][-1:]
        return any(self.follow_merges(number) in self.list_classes() for number in numbers)

    def set_attributes(self, label, values):
        with self.record_change("attributes"):
            require(self.find_class(label) or not self.is_former_label(label))
            number = self.ensure_class(label)
            for name, value in values.items():
                self.assign(name, number, value)

    def absorb(self, source, target, force):
        for name, value in self.get_attributes(source).items():
            current = self.facts.get((name, target), value)
            if isinstance(value, tuple):
                current = tuple(dict.fromkeys(current + value))
            else:
                require(force or current == value)
            self.facts[name, target] = current
            del self.facts[name, source]
        self.facts["state", source], self.facts["merged_into", source] = "merged", target
        for menu in self.list_menus(source):
            self.facts["entry", (menu, target)] = self.facts.pop(("entry", (menu, source)))
        for sample, number in self.select("class").items():
            self.facts["class", sample] = target if number == source else number

    def rename(self, label, new_label):
        with self.record_change("rename"):
            number, other = self.require_class(label), self.find_class(new_label)
            if other not in (None, number):
                require(other not in self.select("class").values())
                self.absorb(other, number, force=False)
            self.facts["label", number] = new_label

    def merge(self, label, into, force):
        with self.record_change("merge"):
            source, target = self.require_class(label), self.require_class(into)
            require(source != target)
            allergens = {self.facts.get(("allergens", c)) for c in (source, target)}
            self.absorb(source, target, force)
            if allergens == {None, ()}:
                del self.facts["allergens", target]

    def forget(self, label):
        with self.record_change("forget"):
            self.facts["state", number := self.require_class(label)] = "forgotten"
            self.facts |= {("deleted", sample): True for sample in self.list_samples(number)}

    def move(self, sample, label):
        with self.record_change("move"):
            require(("class", sample) in self.facts and self.is_in_use(sample))
            self.facts["class", sample] = self.ensure_class(label)

    def delete(self, sample):
        with self.record_change("delete"):
            require(("class", sample) in self.facts and self.is_in_use(sample))
            self.facts["deleted", sample] = True

    def set_menu(self, menu, labels):
        with self.record_change("menu"):
            numbers = [self.require_class(label) for label in labels]
            for number in self.list_classes():
                self.assign("entry", (menu, number), number in numbers or None)
            self.facts["menu", menu] = True

    def update_menu(self, menu, label, is_added):
        with self.record_change("menu"):
            require(("menu", menu) in self.facts)
            self.assign("entry", (menu, self.require_class(label)), is_added or None)

    def delete_menu(self, menu):
        with self.record_change("menu"):
            require(self.facts.pop(("menu", menu), None))
            for number in self.select("label"):
                self.assign("entry", (menu, number), None)

    def purge(self, label=None):
        with self.record_change("purge"):
            states, classes = self.select("state"), self.select("class")
            if label is None:
                numbers = [c for c, state in states.items() if state == "forgotten"]
                samples = [sample for sample in classes if not self.is_in_use(sample)]
            else:
                numbers = [self.find_class(label)]
                if numbers == [None]:
                    numbers = [c for c, name in self.select("label").items() if name == label]
                    numbers = [c for c in numbers if states.get(c) not in ("merged", "purged")]
                require(numbers)
                samples = [sample for sample, number in classes.items() if number in numbers]
            numbers += [c for c in self.select("merged_into") if self.follow_merges(c) in numbers]
            erased = {(name, s) for name in ("class", "added", "deleted") for s in samples}
            erased |= {(name, c) for name in ATTRIBUTES for c in numbers}
            erased |= {("entry", (menu, c)) for menu in ("lunch", "dinner") for c in numbers}
            self.facts = {key: value for key, value in self.facts.items() if key not in erased}
            self.facts |= {("state", number): "purged" for number in numbers}
            erased |= {(name, c) for name in ("label", "state", "merged_into") for c in numbers}
            for record in self.records.values():
                diff = {key: pair for key, pair in record.diff.items() if key not in erased}
                if any(("merged_into", number) in record.diff for number in numbers):
                    diff = {}
                record.is_purged |= bool(record.diff) and not diff
                record.diff = diff

    def find_default_undo_target(self):
        kinds = ("undo", "correction")
        return max(
            (i for i, r in self.records.items() if not r.undone_by and r.kind not in kinds),
            default=0,
        )

    def undo(self, change_id):
        require(change_id in self.records)
        change = self.records[change_id]
        original_id = change.original_id or change_id
        original = self.records[original_id]
        is_learn, is_redo = original.kind in ("lesson", "correction"), bool(original.undone_by)
        require(not change.undone_by and original.undone_by in (0, change_id))
        require(original.kind != "purge" and (is_learn or not change.is_purged))
        if is_learn and is_redo and any(r.kind == "purge" for r in self.list_after(change_id)):
            added = [s for s, i in self.select("added").items() if i == original_id]
            require(any(("deleted", sample) not in self.facts for sample in added))
        used_samples = {sample for sample in self.select("class") if self.is_in_use(sample)}
        with self.record_change("undo") as record:
            record.original_id, change.undone_by = original_id, len(self.records)
            original.undone_by = 0 if is_redo else len(self.records)
            moves_samples = is_learn or original.kind in ("move", "delete")
            self.revert_facts(change, is_learn, moves_samples)
            for (name, number), (old, _) in change.diff.items():
                if moves_samples and (name, old) == ("state", "forgotten"):
                    if self.is_live(number) and not self.list_samples(number):
                        self.facts["state", number] = "forgotten"
                elif name == "merged_into" and old:
                    require(self.is_live(old))
                    allergens = change.diff.get(("allergens", number), (None, None))[1] or ()
                    require(set(allergens) <= set(self.facts.get(("allergens", old), ())))
            for sample, number in self.select("class").items():
                is_back = sample not in used_samples or ("class", sample) in change.diff
                is_forgotten = self.facts.get(("state", number)) == "forgotten"
                if is_back and self.is_in_use(sample) and is_forgotten:
                    require(moves_samples or original.kind == "forget")
                    del self.facts["state", number]

    def list_after(self, change_id):
        return [record for i, record in self.records.items() if i > change_id]

    def revert_facts(self, change, is_learn, moves_samples):
        for (name, subject), (old, new) in change.diff.items():
            current = self.facts.get((name, subject))
            if name == "state" and moves_samples and not (is_learn and old in LIVE):
                continue
            if current == new:
                self.assign(name, subject, old)
            elif name == "state" and current in LIVE and old in LIVE:
                self.assign(name, subject, old or current)
            else:
                require(is_learn)
