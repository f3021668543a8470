"""The release rules, as a state machine with no I/O.

    COMMITTED --activate--> ON_TRIAL --mark_active_failed--> FAILED
        ^                    |    |                            |
        +------ commit ------+    +-- roll_back, fall_back ----+--> COMMITTED (previous release)

Each transition returns a new `Releases`, returns an equal one if it has been applied already, or
raises. The caller verifies bundles, builds engines and stores the result.

Invariants:

1. Exactly one release is active. The previous release was committed, so a release that never left
   its trial is never the target of a rollback.
2. Release numbers increase from the previous to the active to the staged release.
3. A bundle that is rolled back, discarded, invalid or superseded before its commit is rejected.
   Only `stage`, an explicit request, clears a rejection; `serve --bundle` and a restore never do.
4. No bundle in a slot is rejected.
5. `serve --bundle` does not end a trial or drop a staged release while the device can start.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from plateful.errors import NoSuchRelease, NotNewer

MAX_REJECTED_DIGESTS = 1000
"""The newest rejections that are retained: 67 kB of JSON, or 19 years at one a week."""
MAX_UNFINISHED_STARTS_ON_TRIAL = 2
"""A heuristic: it tolerates one start that a power failure interrupts."""
MAX_UNFINISHED_STARTS_COMMITTED = 5
"""Above the limit on trial: for a committed release, a power failure is the likelier cause."""
_MAX_CAUSE_LENGTH = 600
"""In characters. Bounds the stored cause, which the status repeats. A heuristic."""


class ReleaseState(Enum):
    """The state of the active release."""

    COMMITTED = auto()
    ON_TRIAL = auto()
    FAILED = auto()
    """Its engine failed on trial, so the next start falls back to the previous release."""


class BundleDecision(Enum):
    """What a start does with the file that `serve --bundle` names."""

    ADOPT = auto()
    ALREADY_ACTIVE = auto()
    SKIP_STAGED = auto()
    SKIP_REJECTED = auto()
    SKIP_OLDER = auto()
    SKIP_DURING_UPDATE = auto()


@dataclass(frozen=True)
class Slot:
    """A reference to a bundle in the data directory."""

    sha256: str
    release: int
    extractor_key: str = ""
    """The cache key of the bundle's embeddings, which are retained for as long as the slot is."""
    is_verified: bool = False
    """Whether the bundle was staged as an update, which verifies its signature."""


@dataclass(frozen=True)
class Releases:
    """A device's release slots, and the state of the active release."""

    active: Slot
    previous: Slot | None = None
    staged: Slot | None = None
    state: ReleaseState = ReleaseState.COMMITTED
    unfinished_start_count: int = 0
    """The number of consecutive starts of the active release that began and did not complete."""
    rolled_back_release: int = 0
    """The number of the release that was last rolled back; 0 once another is activated."""
    rollback_cause: str = ""
    """The cause of that rollback, if it was automatic."""
    rejected_digests: tuple[str, ...] = ()
    """The SHA-256 of each rejected bundle, oldest first."""
    rejected_numbers: tuple[int, ...] = ()
    """Rejected releases whose digest is unknown, as older data directories do not record it."""

    @property
    def on_trial(self) -> bool:
        """Whether the active release is uncommitted."""
        return self.state is not ReleaseState.COMMITTED

    @property
    def slots(self) -> list[Slot]:
        """The occupied slots."""
        return [slot for slot in (self.active, self.previous, self.staged) if slot]

    def is_rejected(self, slot: Slot) -> bool:
        """Return whether the digest or the release number of `slot` is rejected."""
        # Unsigned bundles all have the number 0, which therefore identifies no release.
        numbers = {self.rolled_back_release, *self.rejected_numbers} - {0}
        return slot.sha256 in self.rejected_digests or slot.release in numbers

    def reject(self, *digests: str) -> "Releases":
        """Record `digests` as rejected, except those of bundles in a slot."""
        in_use = {slot.sha256 for slot in self.slots}
        older = [digest for digest in self.rejected_digests if digest not in digests]
        rejected = [digest for digest in dict.fromkeys([*older, *digests]) if digest not in in_use]
        return replace(self, rejected_digests=tuple(rejected[-MAX_REJECTED_DIGESTS:]))

    def _reject_removed(self, original: "Releases") -> "Releases":
        """Reject the active and staged bundles of `original` that are no longer in a slot."""
        return self.reject(*(slot.sha256 for slot in (original.active, original.staged) if slot))

    def stage(self, slot: Slot) -> "Releases":
        """Put a verified bundle in the staged slot, and reject the one that it replaces."""
        if slot.sha256 in (self.active.sha256, self.staged and self.staged.sha256):
            return self
        if slot.release <= self.active.release:
            raise NotNewer(
                f"expected a release above the active release {self.active.release}, "
                f"got release {slot.release}"
            )
        return replace(self, staged=slot)._reject_removed(self)

    def activate(self, release: int = 0) -> "Releases":
        """Begin the trial of the staged release, which must be `release` unless that is 0."""
        if self.staged and release in (0, self.staged.release):
            return replace(
                self._replace_active(self.staged),
                previous=self.previous if self.on_trial else self.active,
                staged=None,
                state=ReleaseState.ON_TRIAL,
            )._reject_removed(self)
        if self.active.is_verified and release in (0, self.active.release):
            return self
        raise _create_not_staged_error(release)

    def get_staged(self, release: int = 0) -> Slot:
        """Return the staged slot, which must have `release` unless that is 0."""
        if self.staged and release in (0, self.staged.release):
            return self.staged
        raise _create_not_staged_error(release)

    def commit(self, release: int = 0) -> "Releases":
        """End the trial of the active release, which must be `release` unless that is 0."""
        if release not in (0, self.active.release):
            cause = (
                f": {self.rollback_cause}"
                if release == self.rolled_back_release and self.rollback_cause
                else ""
            )
            raise NoSuchRelease(f"release {release} is not active{cause}")
        if self.state is ReleaseState.FAILED:
            raise NoSuchRelease(
                f"cannot commit release {self.active.release}: its engine failed on trial"
            )
        return replace(self, state=ReleaseState.COMMITTED)

    def roll_back(self, release: int = 0) -> "Releases":
        """Discard `release` if it is staged; revert it if it is active or 0; otherwise no-op."""
        if self.staged and release == self.staged.release:
            return replace(self, staged=None)._reject_removed(self)
        if release not in (0, self.active.release):
            return self
        if self.previous is None:
            raise NoSuchRelease(
                f"cannot roll back release {self.active.release}: "
                "the device has no previous release"
            )
        reverted = replace(
            self._replace_active(self.previous), rolled_back_release=self.active.release
        )
        return reverted._reject_removed(self)

    def fall_back(self, cause: str) -> "Releases":
        """Roll back automatically, because the active release does not start."""
        summary = f"release {self.active.release} failed and was rolled back"
        return replace(self.roll_back(), rollback_cause=f"{summary}: {cause[:_MAX_CAUSE_LENGTH]}")

    def mark_active_failed(self) -> "Releases":
        """Record an engine failure, which counts against a release only during its trial."""
        return replace(self, state=ReleaseState.FAILED) if self.on_trial else self

    def should_fall_back(self) -> bool:
        """Return whether a start should try the previous release before the active one."""
        limit = MAX_UNFINISHED_STARTS_ON_TRIAL if self.on_trial else MAX_UNFINISHED_STARTS_COMMITTED
        has_failed = self.state is ReleaseState.FAILED or self.unfinished_start_count >= limit
        return has_failed and self.previous is not None

    def begin_start(self) -> "Releases":
        """Count a start of the active release, before it can crash."""
        return replace(self, unfinished_start_count=self.unfinished_start_count + 1)

    def finish_start(self) -> "Releases":
        """Record that the active release has started. A failed one resumes its trial."""
        state = ReleaseState.ON_TRIAL if self.on_trial else ReleaseState.COMMITTED
        return replace(self, state=state, unfinished_start_count=0)

    def decide_bundle(self, slot: Slot) -> BundleDecision:
        """Return what a start does with the bundle that `serve --bundle` names."""
        if slot.sha256 == self.active.sha256:
            return BundleDecision.ALREADY_ACTIVE
        if self.staged and slot.sha256 == self.staged.sha256:
            return BundleDecision.SKIP_STAGED
        if self.is_rejected(slot):
            return BundleDecision.SKIP_REJECTED
        if slot.release < self.active.release:
            return BundleDecision.SKIP_OLDER
        if self.staged or self.on_trial:
            return BundleDecision.SKIP_DURING_UPDATE
        return BundleDecision.ADOPT

    def adopt(self, slot: Slot) -> "Releases":
        """Make `slot` the committed release, with no previous one. A newer staged one stays."""
        adopted = self._replace_active(slot)
        if self.staged and self.staged.release <= slot.release:
            adopted = replace(adopted, staged=None).reject(self.staged.sha256)
        return adopted.reject(self.active.sha256) if self.on_trial else adopted

    def _replace_active(self, slot: Slot) -> "Releases":
        """Return `slot` as committed, with only the staged slot and the rejections carried over."""
        return Releases(
            slot,
            staged=self.staged,
            rejected_digests=self.rejected_digests,
            rejected_numbers=self.rejected_numbers,
        )


def _create_not_staged_error(release: int) -> NoSuchRelease:
    subject = f"no release {release}" if release else "nothing"
    return NoSuchRelease(f"{subject} is staged; see `plateful update stage`")
