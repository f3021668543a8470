"""The tray state machine, on synthetic frames."""

import cv2
import numpy as np
import pytest

from benchmarks.synthetic_video import draw_arm, draw_shadow
from plateful.camera.events import Alarm, Bill, Departure, MissedSale
from plateful.camera.frames import Frame, aggregate_frames
from plateful.camera.trays import TrayTracker
from plateful.v1.kiosk_pb2 import REVIEW_REASON_OCCLUDED_IMAGE
from support.camera_scenes import (
    HEIGHT,
    WIDTH,
    classify_by_colour,
    create_video,
    draw_tray,
    generate_frames,
)

LUNCH, SNACK = draw_tray("pizza", "salad"), draw_tray("rice", "salad", seed=1)
LUNCH_LABELS, SNACK_LABELS = ["pizza", "salad"], ["rice", "salad"]


def track_video(video, classify=classify_by_colour, **options):
    return list(TrayTracker(classify, **options).process_frames(generate_frames(video)))


def get_bills(events):
    return [event for event in events if isinstance(event, Bill)]


def summarize_bills(events):
    """Return each bill's tray number, revision and labels."""
    bills = get_bills(events)
    tray_ids = list(dict.fromkeys(bill.tray_id for bill in bills))
    return [
        (tray_ids.index(b.tray_id), b.revision, sorted(item.label for item in b.response.items))
        for b in bills
    ]


def get_alarms(events):
    return [(event.reason, event.is_active) for event in events if isinstance(event, Alarm)]


def create_billed_video(**options):
    """Return a video that ends with `LUNCH` at rest and billed."""
    video = create_video(**options)
    video.add_rest(0.6)
    video.add_slide(0.5, (LUNCH, -1, 0))
    video.add_rest(0.6, LUNCH)
    return video


@pytest.mark.parametrize(
    ("counter", "options"),
    [
        ("plain", {"has_customer": True}),
        ("textured", {"frame_rate": 5}),
        ("dim", {"noise": 3, "flicker": 0.12}),
    ],
)
def test_tracker_bills_each_tray_once_within_half_a_second(counter, options):
    video, rest_times = create_video(counter, **options), []
    video.add_rest(0.6)
    for tray, slide_seconds in (LUNCH, 1), (LUNCH, 0.4), (SNACK, 0.6):
        rest_times.append(video.add_visit(tray, 1, slide_seconds))
    events = track_video(video)
    expected = [(0, 1, LUNCH_LABELS), (1, 1, LUNCH_LABELS), (2, 1, SNACK_LABELS)]
    assert summarize_bills(events) == expected
    assert [type(event) for event in events] == [Bill, Departure] * 3
    for bill, rest_time in zip(get_bills(events), rest_times, strict=True):
        assert 0 < bill.time - rest_time <= 0.5


@pytest.mark.parametrize(("counter", "expected_call_count"), [("plain", 0), ("textured", 1)])
def test_tracker_classifies_empty_counter_at_most_once(counter, expected_call_count):
    video, calls = create_video(counter, has_customer=True), []
    video.add_rest(2)
    video.add_rest(2, overlay=draw_shadow)
    video.add_rest(2, overlay=lambda image, _: cv2.convertScaleAbs(image, alpha=0.75))
    assert track_video(video, lambda *a: calls.append(a) or classify_by_colour(*a)) == []
    assert len(calls) == expected_call_count


def test_tracker_separates_trays_with_no_empty_frame_between_them():
    video = create_video("textured")
    video.add_rest(0.6, LUNCH)
    for tray in LUNCH, SNACK:
        video.add_slide(0.7, (LUNCH, 0, 0.7), (tray, -0.7, 0))
        video.add_rest(0.6, tray)
    expected = [(0, 1, LUNCH_LABELS), (1, 1, LUNCH_LABELS), (2, 1, SNACK_LABELS)]
    assert summarize_bills(track_video(video)) == expected


def test_tracker_accepts_plain_counter_that_first_tray_reveals():
    video = create_video()
    video.add_rest(0.6, LUNCH)
    video.add_slide(0.6, (LUNCH, 0, 1))
    video.add_rest(3.5)
    assert [type(event) for event in track_video(video)] == [Bill, Departure]


def test_tracker_revises_bill_when_items_are_added_and_removed():
    video, current_tray = create_billed_video(has_customer=True), LUNCH
    for dishes in ("pizza", "salad", "rice"), ("salad", "rice"), ("rice",), ():
        video.add_rest(0.3, current_tray, lambda image, progress: draw_arm(image, 0.5, progress))
        video.add_rest(0.6, current_tray := draw_tray(*dishes))
    assert summarize_bills(track_video(video)) == [
        (0, 1, LUNCH_LABELS),
        (0, 2, ["pizza", "rice", "salad"]),
        (0, 3, ["rice", "salad"]),
        (0, 4, ["rice"]),
        (0, 5, []),
    ]


def turn_image(image, degrees):
    matrix = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), degrees, 1)
    return cv2.warpAffine(image, matrix, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REPLICATE)


@pytest.mark.parametrize(
    "overlay",
    [
        pytest.param(draw_shadow, id="passing shadow"),
        pytest.param(lambda image, _: draw_shadow(image, 0.5, 0.01), id="resting shadow"),
        pytest.param(lambda image, _: cv2.convertScaleAbs(image, alpha=0.6), id="exposure"),
        pytest.param(lambda image, progress: draw_arm(image, progress, 0.5), id="passing arm"),
        pytest.param(lambda image, _: draw_arm(image, 0.36, 0.4), id="resting arm"),
        pytest.param(lambda image, _: np.roll(image, 9, axis=1), id="nudge"),
        pytest.param(lambda image, _: turn_image(image, 10), id="turn"),
    ],
)
def test_tracker_emits_nothing_for_disturbance_of_billed_tray(overlay):
    video = create_billed_video()
    video.add_rest(1.2, LUNCH, overlay)
    video.add_rest(0.6, LUNCH)
    assert [type(event) for event in track_video(video)] == [Bill]


def test_tracker_ignores_other_response_for_unchanged_item():
    calls = []

    def classify_inconsistently(pixels, tray_id):
        calls.append(response := classify_by_colour(pixels, tray_id))
        response.items[0].label = f"dish {len(calls)}"
        return response

    video, tray_with_coin = create_billed_video(), LUNCH.copy()
    cv2.circle(tray_with_coin, (44, 52), 5, (20, 20, 20), -1)
    video.add_rest(0.6, tray_with_coin)
    assert len(get_bills(track_video(video, classify_inconsistently))) == 1
    assert len(calls) == 2


def test_tracker_flags_revision_under_arm_that_stays():
    video = create_billed_video()
    video.add_rest(4.6, LUNCH, lambda image, _: draw_arm(image, 0.36, 0.4))
    video.add_rest(0.6, LUNCH)
    bills = get_bills(track_video(video))
    assert [len(bill.response.items) for bill in bills] == [2, 1, 2]
    assert REVIEW_REASON_OCCLUDED_IMAGE in bills[1].response.totals.review_reasons
    assert [bill.response.totals.needs_review for bill in bills] == [False, True, False]


def test_tracker_bills_tray_although_customer_sways_into_centre():
    def draw_customer(image, progress):
        image, left = image.copy(), round(90 * progress)
        image[:31, left : left + 50] = _CLOTH[:31, :50, None] // 2
        return image

    video = create_video()
    video.add_rest(0.6)
    video.add_rest(0.6, draw_tray("rice"), draw_customer)
    assert summarize_bills(track_video(video)) == [(0, 1, ["rice"])]


def test_tracker_waits_while_arm_moves_over_tray():
    video = create_video()
    video.add_rest(0.6)
    video.add_slide(0.5, (LUNCH, -1, 0))
    video.add_rest(2.5, LUNCH, lambda image, p: draw_arm(image, 0.5 + 0.2 * np.sin(12 * p), 0.4))
    calm_time = video.seconds
    video.add_rest(0.6, LUNCH)
    (bill,) = track_video(video)
    assert bill.time > calm_time


def test_tracker_does_not_bill_tray_again_that_pauses_on_its_way_out():
    video = create_billed_video()
    for seconds, start, end in (0.5, 0, 0.45), (1.2, 0.45, 0.45), (0.5, 0.45, 1), (0.5, 1, 1):
        video.add_slide(seconds, (LUNCH, start, end))
    assert [type(event) for event in track_video(video)] == [Bill, Departure]


def test_tracker_erases_moving_customer_who_is_detected_as_item():
    def classify_with_customer(pixels, tray_id):
        response = classify_by_colour(pixels, tray_id)
        if len(columns := np.flatnonzero(pixels[4, :, 0] > pixels[4, :, 2] + 50.0)):
            response.items.add(box={"left": columns[0], "right": columns[-1] + 1, "bottom": 16})
        return response

    video = create_billed_video(has_customer=True)
    video.add_rest(1.5, LUNCH, lambda image, _: draw_shadow(image, 0.5, 0.01))
    events = track_video(video, classify_with_customer)
    assert summarize_bills(events) == [(0, 1, LUNCH_LABELS)]


def test_tracker_takes_one_unknown_item_at_start_for_part_of_counter():
    def classify_with_fixture(pixels, tray_id):
        response = classify_by_colour(pixels, tray_id)
        if not response.items:
            response.items.add(box={"left": 30, "top": 30, "right": 90, "bottom": 90})
        return response

    video = create_billed_video(counter="textured")
    video.add_slide(0.5, (LUNCH, 0, 1))
    video.add_rest(1.5)
    assert summarize_bills(track_video(video, classify_with_fixture)) == [(0, 1, LUNCH_LABELS)]


_CLOTH = cv2.resize(
    np.random.default_rng(1).integers(70, 150, (20, 20, 1), np.uint8), (WIDTH, HEIGHT)
)


@pytest.mark.parametrize(
    ("reason", "overlay"),
    [
        ("dark", lambda image, _: image // 12),
        ("occluded", lambda image, _: np.full_like(image, (120, 90, 130))),
        ("occluded", lambda *_: np.dstack([_CLOTH, _CLOTH, _CLOTH + 100])),
    ],
)
def test_tracker_raises_alarm_for_defect_and_keeps_tray(reason, overlay):
    video = create_billed_video()
    video.add_rest(1.8, LUNCH, overlay)
    video.add_rest(0.6, LUNCH)
    events = track_video(video)
    assert get_alarms(events) == [(reason, True), (reason, False)]
    assert [type(event) for event in events] == [Bill, Alarm, Alarm]


def test_tracker_raises_alarm_for_frozen_image():
    video = create_video(noise=0, flicker=0)
    video.add_rest(1.5)
    video.add_visit(LUNCH, 0.6, 0.4)
    assert get_alarms(track_video(video, frozen_seconds=1)) == [("frozen", True), ("frozen", False)]
    assert get_alarms(track_video(video, frozen_seconds=0)) == []


def test_tracker_bills_present_tray_and_reports_missed_one_after_daemon_outage():
    video, frames = create_video(), []
    video.add_rest(0.6)
    video.add_visit(LUNCH, 0.6, 0.4)
    video.add_rest(0.6)
    video.add_rest(0.8, SNACK)
    outage_frame_count = round(video.seconds * video.frame_rate)
    video.add_rest(0.3, SNACK)
    tracker = TrayTracker(
        lambda *arguments: (
            classify_by_colour(*arguments) if len(frames) > outage_frame_count else None
        )
    )
    events = list(tracker.process_frames(frames.append(f) or f for f in generate_frames(video)))
    assert [type(event) for event in events] == [MissedSale, Bill]
    assert summarize_bills(events) == [(0, 1, SNACK_LABELS)]


def test_tracker_continues_tray_that_was_billed_before_restart():
    (bill,) = track_video(create_billed_video())
    video = create_video()
    video.add_rest(0.6, LUNCH)
    video.add_rest(0.6, draw_tray("pizza", "salad", "rice"))
    (revised_bill,) = track_video(video, previous_bill=(1, bill.response))
    assert (revised_bill.tray_id, revised_bill.revision) == (bill.tray_id, 2)
    (next_bill,) = track_video(create_billed_video(), previous_bill=(1, bill.response))
    assert next_bill.tray_id != bill.tray_id


def test_aggregate_frames_returns_median_of_frames_with_pixels():
    frames = [Frame(0, None, np.full((2, 2, 3), level, np.uint8).copy) for level in (0, 9, 200, 10)]
    assert (aggregate_frames([*frames, Frame(0, None, None)]) == 10).all()
    assert aggregate_frames([Frame(0, None, None)]) is None
