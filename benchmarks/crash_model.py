"""The reference model of `benchmarks.crashes`, and the random operations that change it."""

import hashlib
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from PIL import Image

from benchmarks.release_factory import ReleaseFactory
from plateful.client import Client
from plateful.client.photos import to_photo_message
from plateful.formats import packs
from plateful.imaging.decode import RawFrame
from plateful.imaging.preprocess import encode_stored_image
from plateful.v1.technician_pb2 import LearnRequest

Sample = tuple[str, bytes]
"""A label and a stored JPEG."""

_LABELS = "abcde"
# Heuristics.
_IMAGE_SIDE_PIXELS = 48
_ROLLBACK_PROBABILITY = 0.3


@dataclass(frozen=True)
class ObservableState:
    """The state that a client can read, for comparing a daemon with the reference model."""

    revision: int
    release: int
    previous_release: int | None
    staged_release: int | None
    on_trial: bool
    sample_count: int
    sample_digests: list[tuple[str, bytes]] = field(repr=False)


def _hash_samples(samples: Iterable[Sample]) -> list[tuple[str, bytes]]:
    return sorted((label, hashlib.sha256(jpeg).digest()) for label, jpeg in samples)


class AppliedChange(NamedTuple):
    """A change of the samples that has not been undone."""

    id: int
    added: frozenset[Sample] = frozenset()
    removed: frozenset[Sample] = frozenset()


@dataclass(frozen=True)
class ReferenceModel:
    """The expected state of the daemon."""

    revision: int = 0
    changes: tuple[AppliedChange, ...] = ()
    release: int = 0
    previous_release: int | None = None
    staged_release: int | None = None
    on_trial: bool = False

    @property
    def samples(self) -> frozenset[Sample]:
        """The samples that a change added and none removed."""
        added = frozenset(sample for change in self.changes for sample in change.added)
        return added.difference(*(change.removed for change in self.changes))

    def get_observable_state(self) -> ObservableState:
        """Return what `read_observable_state` must return for a daemon in this state."""
        return ObservableState(
            self.revision,
            self.release,
            self.previous_release,
            self.staged_release,
            self.on_trial,
            len(self.samples),
            _hash_samples(self.samples),
        )


def read_observable_state(client: Client) -> ObservableState:
    """Return the daemon's state; raise `AssertionError` if it is inconsistent or was repaired."""
    status = client.status()
    if status.warnings or status.extracted_at_start:
        raise AssertionError(f"expected no warnings and extracted_at_start=0, got {status}")
    response = client.classify(Image.new("RGB", (32, 32)), candidates=len(_LABELS))
    digests = _hash_samples(
        (sample.label, sample.photo.encoded) for sample in client.export_samples()
    )
    candidate_labels = {candidate.label for candidate in response.candidates}
    if candidate_labels != (stored_labels := {label for label, _ in digests}):
        raise AssertionError(f"{candidate_labels=} differ from {stored_labels=}")
    return ObservableState(
        status.revision,
        status.release,
        status.previous_release if status.HasField("previous_release") else None,
        status.staged_release or None,
        status.on_trial,
        status.samples,
        digests,
    )


@dataclass(frozen=True)
class Operation:
    """An idempotent request, and the reference model after it."""

    name: str
    send_request: Callable[[Client], object]
    next_model: ReferenceModel


def choose_operation(
    model: ReferenceModel, rng: random.Random, releases: ReleaseFactory
) -> Operation:
    """Return a random operation that is valid in the state `model`."""
    revision = model.revision + 1
    model, request_id = replace(model, revision=revision), f"request {revision}"
    name = rng.choice(["learn", "correct", "import", "forget", "undo", "update"])
    if name == "update":
        return _choose_release_operation(model, rng, releases)
    labels = sorted({label for label, _ in model.samples})
    if name == "correct" and labels:
        label, jpeg = rng.choice(labels), _create_random_sample(rng)[1]
        change = AppliedChange(revision, added=frozenset([(label, jpeg)]))
        return Operation(
            name,
            lambda client: client.correct(jpeg, label, reviewed=True, request_id=request_id),
            replace(model, changes=(*model.changes, change)),
        )
    if name == "forget" and labels:
        label = rng.choice(labels)
        removed = frozenset(sample for sample in model.samples if sample[0] == label)
        return Operation(
            name,
            lambda client: client.forget(label, request_id=request_id),
            replace(model, changes=(*model.changes, AppliedChange(revision, removed=removed))),
        )
    # A forgotten class cannot be restored while another class has its label.
    undoable_changes = [
        change
        for change in model.changes
        if not any(label in labels for label, _ in change.removed)
    ]
    if name == "undo" and undoable_changes:
        undone = rng.choice(undoable_changes)
        return Operation(
            name,
            lambda client: client.undo(undone.id, request_id=request_id),
            replace(model, changes=tuple(change for change in model.changes if change != undone)),
        )
    samples = [_create_random_sample(rng) for _ in range(rng.randint(1, 6))]
    change = AppliedChange(revision, added=frozenset(samples))
    next_model = replace(model, changes=(*model.changes, change))
    if name != "import":
        return Operation(
            "learn", lambda client: client.learn(samples, request_id=request_id), next_model
        )
    # The import must skip the samples that the daemon already has.
    pack_path, pack_samples = releases.directory / "pack", [*samples, *sorted(model.samples)[:2]]
    packs.write_pack(
        pack_path,
        (LearnRequest(label=label, photo=to_photo_message(jpeg)) for label, jpeg in pack_samples),
    )
    return Operation(name, lambda client: client.import_pack(pack_path), next_model)


def _create_random_sample(rng: random.Random) -> Sample:
    side = _IMAGE_SIDE_PIXELS
    frame = RawFrame(rng.randbytes(3 * side * side), side, side)
    return rng.choice(_LABELS), encode_stored_image(frame)


def _choose_release_operation(
    model: ReferenceModel, rng: random.Random, releases: ReleaseFactory
) -> Operation:
    """Return the next step of an update, or a rollback. `model` already has the next revision."""
    if model.staged_release:
        next_model = replace(
            model,
            release=model.staged_release,
            previous_release=model.release,
            staged_release=None,
            on_trial=True,
        )
        return Operation("activate", Client.activate, next_model)
    if model.previous_release is not None and rng.random() < _ROLLBACK_PROBABILITY:
        next_model = replace(
            model, release=model.previous_release, previous_release=None, on_trial=False
        )
        # A rollback is idempotent only if it names its release.
        return Operation("roll back", lambda client: client.roll_back(model.release), next_model)
    if model.on_trial:
        return Operation("commit", Client.commit, replace(model, on_trial=False))
    release_path = releases.create_release(model.release + 1)
    return Operation(
        "stage",
        lambda client: client.stage(release_path, force=True),
        replace(model, staged_release=model.release + 1),
    )
