"""Tests of GetRequestOutcome, and of the corrections that the console submits."""

import pytest

from plateful import errors
from support.helpers import create_jpeg, create_samples, get_sample_counts
from support.trays import draw_tray


def test_get_request_outcome_returns_learn_response_and_its_current_effect(client):
    assert not client.get_request_outcome("soup-1").HasField("change")
    response = client.learn(create_samples("tomato soup"), request_id="soup-1")
    outcome = client.get_request_outcome("soup-1")
    assert (outcome.change, outcome.learn) == (response.change, response)
    assert (outcome.added_sample_count, outcome.active_sample_count) == (4, 4)

    client.delete_samples([next(client.samples("tomato soup")).id])
    assert client.get_request_outcome("soup-1").active_sample_count == 3
    undo = client.undo(response.change.id, request_id="undo-1")
    outcome = client.get_request_outcome("soup-1")
    assert (outcome.change.undone_by, outcome.active_sample_count) == (undo.id, 0)
    outcome = client.get_request_outcome("undo-1")
    assert (outcome.change.id, outcome.HasField("learn")) == (undo.id, False)
    with pytest.raises(errors.BadName, match="request id is empty"):
        client.get_request_outcome("")


def test_correct_with_create_classes_is_replaced_like_any_correction(client):
    initial_counts, jpeg = get_sample_counts(client), create_jpeg("blueberries")
    with pytest.raises(errors.BadRequest, match="requires reviewed=true"):
        client.correct(jpeg, "Plums", create_classes=True)
    for label in "Plums", "Plums", "background", "Berries":
        client.correct(jpeg, label, reviewed=True, create_classes=True)
        assert get_sample_counts(client) == initial_counts | {label: 1}

    image, [(_, box)] = draw_tray("blueberries")
    for label in "Plums", "Grapes":
        change = client.correct(image, [(label, box)], reviewed=True, create_classes=True)
    assert get_sample_counts(client) == initial_counts | {
        "Berries": 1,
        "Grapes": 1,
        "background": 1,
    }
    client.undo(change.id)
    assert get_sample_counts(client) == initial_counts | {"Berries": 1, "Plums": 1, "background": 1}


def test_learn_error_for_invalid_label_has_no_image_index(client):
    with pytest.raises(errors.BadName, match=r"^the label is empty"):
        client.learn([(" ", create_jpeg("rice"))])
