"""The release state machine, and its stored form."""

import json
import sqlite3
from contextlib import closing, suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plateful import errors
from plateful.domain.release_state import (
    MAX_REJECTED_DIGESTS,
    BundleDecision,
    Releases,
    ReleaseState,
    Slot,
)
from plateful.storage import state
from plateful.storage.database import MIGRATIONS, apply_migrations


def create_slot(release, variant=""):
    return Slot(f"digest-{release}{variant}", release, is_verified=True)


INITIAL = Releases(create_slot(1))
STAGED = INITIAL.stage(create_slot(2))
ON_TRIAL = STAGED.activate()
COMMITTED = ON_TRIAL.commit()

SLOTS = st.builds(create_slot, st.integers(1, 6), st.sampled_from(["", "b"]))
NUMBERS = st.integers(0, 6)
EVENTS = st.one_of(
    st.tuples(st.sampled_from(["stage", "adopt"]), SLOTS),
    st.tuples(st.sampled_from(["activate", "commit", "roll_back"]), st.just(0) | NUMBERS),
    st.tuples(st.just("fall_back"), st.just("cause")),
    st.tuples(st.sampled_from(["mark_active_failed", "begin_start", "finish_start"])),
)


def generate_transitions(events):
    """Yield (old, name, arguments, new) for each event that the current state accepts."""
    current = INITIAL
    for name, *arguments in events:
        if name == "adopt" and current.decide_bundle(*arguments) is not BundleDecision.ADOPT:
            continue
        with suppress(errors.NoSuchRelease, errors.NotNewer):
            old, current = current, getattr(current, name)(*arguments)
            yield old, name, arguments, current


@pytest.fixture
def db():
    with closing(sqlite3.connect(":memory:")) as connection:
        apply_migrations(connection, 0, len(MIGRATIONS))
        yield connection


@settings(max_examples=200)
@given(st.lists(EVENTS, min_size=10, max_size=40))
def test_every_event_sequence_preserves_invariants(events):
    committed, reverted = {INITIAL.active}, set()
    for old, name, arguments, new in generate_transitions(events):
        numbers = [slot.release for slot in (new.previous, new.active, new.staged) if slot]
        assert numbers == sorted(set(numbers))
        assert new.previous is None or new.previous in committed
        assert new.previous or not new.on_trial
        assert {slot.sha256 for slot in new.slots}.isdisjoint(new.rejected_digests)
        if not new.on_trial:
            committed.add(new.active)
        if name == "adopt":
            assert (old.on_trial, old.staged) == (False, None)
            assert new.active not in reverted
        else:
            reverted = (reverted | {old.active, old.staged}) - {*new.slots, None}
        for slot in reverted:
            assert new.decide_bundle(slot) is BundleDecision.SKIP_REJECTED
        if name in ("stage", "activate", "commit") or (name == "roll_back" and arguments != [0]):
            assert getattr(new, name)(*arguments) == new


def test_uncommitted_release_is_never_rollback_target():
    reverted = ON_TRIAL.stage(create_slot(3)).activate().roll_back()
    assert reverted.slots == [create_slot(1)]
    assert reverted.rejected_digests == ("digest-2", "digest-3")


@pytest.mark.parametrize("releases", [INITIAL, STAGED, COMMITTED.roll_back()])
def test_roll_back_without_previous_release_raises(releases):
    with pytest.raises(errors.NoSuchRelease, match="no previous release"):
        releases.roll_back()


@pytest.mark.parametrize(("releases", "limit"), [(ON_TRIAL, 2), (COMMITTED, 5)])
def test_unfinished_starts_cause_fallback_at_limit(releases, limit):
    for _ in range(limit):
        assert not releases.should_fall_back()
        releases = releases.begin_start()
    assert releases.should_fall_back()
    assert not releases.finish_start().should_fall_back()


def test_engine_failure_counts_only_on_trial():
    assert COMMITTED.mark_active_failed() == COMMITTED
    failed = ON_TRIAL.mark_active_failed()
    assert failed.should_fall_back()
    with pytest.raises(errors.NoSuchRelease, match="engine failed"):
        failed.commit()
    assert failed.finish_start() == ON_TRIAL


@pytest.mark.parametrize(
    ("releases", "slot", "expected"),
    [
        (INITIAL, create_slot(2), BundleDecision.ADOPT),
        (Releases(create_slot(0)), create_slot(0, "b"), BundleDecision.ADOPT),
        (STAGED, create_slot(2), BundleDecision.SKIP_STAGED),
        (STAGED, create_slot(3), BundleDecision.SKIP_DURING_UPDATE),
        (ON_TRIAL, create_slot(2), BundleDecision.ALREADY_ACTIVE),
        (ON_TRIAL, create_slot(3), BundleDecision.SKIP_DURING_UPDATE),
        (COMMITTED, create_slot(1), BundleDecision.SKIP_OLDER),
        (COMMITTED.roll_back(), create_slot(2, "b"), BundleDecision.SKIP_REJECTED),
    ],
)
def test_decide_bundle_returns_expected_decision(releases, slot, expected):
    assert releases.decide_bundle(slot) is expected


def test_rejected_digests_are_bounded_and_retain_newest():
    digests = [str(index) for index in range(MAX_REJECTED_DIGESTS + 1)]
    assert INITIAL.reject(*digests).reject("5").rejected_digests == (
        *digests[1:5],
        *digests[6:],
        "5",
    )


STORED_FAILED_TRIAL = (
    b'{"active":{"sha256":"bb","release":2,"extractor":"key b","signed":true},'
    b'"previous":{"sha256":"aa","release":0,"extractor":"key a","signed":false},'
    b'"staged":{"sha256":"cc","release":3,"extractor":"key c","signed":true},'
    b'"on_trial":true,"unfinished_starts":99,"left":0,"fault":""}'
)
STORED_AFTER_ROLLBACK = (
    b'{"active":{"sha256":"aa","release":1,"extractor":"key a","signed":false},"previous":null,'
    b'"staged":null,"on_trial":false,"unfinished_starts":1,"left":2,"fault":"cause"}'
)


@pytest.mark.parametrize(
    ("encoded", "expected"),
    [
        (
            STORED_FAILED_TRIAL,
            Releases(
                Slot("bb", 2, "key b", True),
                previous=Slot("aa", 0, "key a"),
                staged=Slot("cc", 3, "key c", True),
                state=ReleaseState.FAILED,
            ),
        ),
        (
            STORED_AFTER_ROLLBACK,
            Releases(
                Slot("aa", 1, "key a"),
                unfinished_start_count=1,
                rolled_back_release=2,
                rollback_cause="cause",
                rejected_numbers=(2,),
            ),
        ),
    ],
)
def test_data_format_2_json_round_trips(db, encoded, expected):
    state.put_value(db, "releases", encoded)
    assert state.get_releases(db) == expected
    state.put_releases(db, expected)
    assert state.get_value(db, "releases") == encoded


def test_rollback_stored_without_digest_survives_later_releases(db):
    state.put_value(db, "releases", STORED_AFTER_ROLLBACK)
    later = state.get_releases(db).stage(create_slot(3)).activate().roll_back()
    state.put_releases(db, later)
    state.put_rejections(db, later.rejected_digests, later.rejected_numbers)
    assert json.loads(state.get_value(db, "rejected releases")) == ["digest-3"]
    assert state.get_releases(db).decide_bundle(create_slot(2)) is BundleDecision.SKIP_REJECTED


def test_resetting_slots_retains_rejections(db):
    """A restore resets the slots in this way."""
    state.put_value(db, "releases", STORED_AFTER_ROLLBACK)
    state.put_releases(db, INITIAL)
    assert state.get_releases(db) == replace(INITIAL, rejected_numbers=(2,))
