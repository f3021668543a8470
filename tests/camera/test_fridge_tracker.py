"""The fridge state machine, on synthetic frames."""

from benchmarks.synthetic_video import draw_arm
from plateful.camera.events import MissedSale
from plateful.camera.fridge import FridgeTracker
from support.camera_scenes import classify_by_colour, create_video, draw_tray, generate_frames

FULL, ONE_TAKEN, TWO_TAKEN = (
    draw_tray("pizza", "salad", "rice"),
    draw_tray("pizza", "salad"),
    draw_tray("pizza"),
)


def track_video(video, door_events):
    """Return the item counts of each pair, and other events. `door_events` is by frame index."""
    tracker, results = FridgeTracker(), []
    for index, frame in enumerate(generate_frames(video)):
        if index in door_events:
            tracker.process_door_event(door_events[index], frame.time)
        for event in tracker.process_frame(frame):
            images = [getattr(event, name) for name in ("before", "after") if hasattr(event, name)]
            results.append([len(classify_by_colour(i, "").items) for i in images] or type(event))
    return results


def create_two_sales(pause_seconds):
    video = create_video("textured")
    video.add_rest(1.5, FULL)
    video.add_rest(1, FULL, lambda image, progress: draw_arm(image, 0.5, progress))
    video.add_rest(pause_seconds, ONE_TAKEN)
    video.add_rest(2, TWO_TAKEN)
    return video


def test_fridge_tracker_selects_pair_for_each_opening_despite_late_and_repeated_events():
    door_events = {2: False, 18: True, 20: True, 25: False, 26: False, 41: True, 45: False}
    assert track_video(create_two_sales(1.5), door_events) == [[3, 2], [2, 1]]


def test_fridge_tracker_merges_openings_with_no_still_image_between_them():
    door_events = {15: True, 25: False, 27: True, 32: False}
    assert track_video(create_two_sales(0.3), door_events) == [[3, 1]]


def test_fridge_tracker_reports_opening_with_no_before_image():
    assert track_video(create_two_sales(1.5), {0: True, 25: False}) == [MissedSale]


def test_fridge_tracker_waits_for_frozen_camera_and_then_marks_pair():
    video, tracker = create_video("textured", frame_rate=2, noise=0, flicker=0), FridgeTracker()
    video.add_rest(19, FULL)
    events = []
    for frame in generate_frames(video):
        tracker.process_door_event(6 <= frame.time < 7, frame.time)
        events += tracker.process_frame(frame)
    alarm, pair = events
    assert (alarm.reason, pair.is_frozen, pair.time) == ("frozen", True, 17.5)
