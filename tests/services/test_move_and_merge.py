"""Moving samples and merging classes, on a real daemon."""

import pytest

from plateful import errors
from support.helpers import (
    get_predictions,
    get_sample_counts,
)


def test_undo_reverts_move_and_merge(client):
    expected_predictions = get_predictions(client)
    client.set_menu("today", ["pizza"])
    client.move_samples([sample.id for sample in client.samples("rice")][:2], "Risotto")
    client.merge("pizza", "SALAD")
    assert get_sample_counts(client) == {"rice": 2, "Risotto": 2, "salad": 8}
    assert next(client.menus()).labels == ["salad"]
    with pytest.raises(errors.BadRequest, match="itself"):
        client.merge("rice", "Rice")
    client.undo()
    client.undo()
    assert (get_predictions(client), next(client.menus()).labels) == (
        expected_predictions,
        ["pizza"],
    )
