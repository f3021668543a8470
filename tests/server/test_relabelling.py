"""Teaching a stored image under another label offers to move it."""

import pytest
from click.testing import CliRunner

from plateful.cli import main, teach
from plateful.errors import PlatefulError
from support.helpers import create_jpeg, get_sample_counts, write_files

RICE_IMAGE = create_jpeg("rice", 0)
INITIAL_COUNTS = {"pizza": 4, "rice": 4, "salad": 4}
MOVED_COUNTS = {"pizza": 5, "rice": 3, "salad": 4}


def test_learn_flags_image_of_another_class_and_moves_it_on_request(client):
    client.learn([("pizza", RICE_IMAGE)])
    response = client.learn([("rice", RICE_IMAGE), ("salad", create_jpeg("salad", 0))])
    conflicts = [flag.other_label for flag in response.flags if flag.is_conflict]
    assert conflicts == ["pizza"]
    assert client.learn([("pizza", RICE_IMAGE)], move=True).moved_count == 2
    assert get_sample_counts(client) == MOVED_COUNTS | {"salad": 5}
    assert not client.learn([("pizza", RICE_IMAGE)], move=True).HasField("change")


def test_move_is_one_idempotent_change_that_undo_reverts(client):
    samples = [("pizza", RICE_IMAGE)]
    assert client.learn(samples, move=True, dry_run=True).moved_count == 1
    assert get_sample_counts(client) == INITIAL_COUNTS
    response = client.learn(samples, move=True, request_id="move")
    assert client.learn(samples, move=True, request_id="move") == response
    assert not any(flag.is_conflict for flag in response.flags)
    with pytest.raises(PlatefulError, match="request id"):
        client.learn(samples, request_id="move")
    assert get_sample_counts(client) == MOVED_COUNTS
    undo = client.undo()
    assert get_sample_counts(client) == INITIAL_COUNTS
    client.undo(undo.id)
    assert get_sample_counts(client) == MOVED_COUNTS


def test_move_keeps_every_label_that_the_request_gives_an_image(client):
    client.learn([("pizza", RICE_IMAGE), ("salad", RICE_IMAGE)], move=True)
    assert get_sample_counts(client) == MOVED_COUNTS | {"salad": 5}


@pytest.mark.parametrize(
    ("options", "answer", "expected"),
    [
        (["--move"], None, MOVED_COUNTS),
        ([], "y", MOVED_COUNTS),
        ([], "n", MOVED_COUNTS | {"rice": 4}),
        ([], None, MOVED_COUNTS | {"rice": 4}),
    ],
)
def test_teach_offers_to_move(client, tmp_path, monkeypatch, options, answer, expected):
    monkeypatch.setattr(teach, "_is_interactive", lambda: answer is not None)
    path = write_files(tmp_path, {"1.jpg": RICE_IMAGE}) / "1.jpg"
    command = ["teach", str(path), "--label", "pizza", "--server", client.target, *options]
    result = CliRunner().invoke(main, command, input=answer)
    assert result.exit_code == 0
    assert get_sample_counts(client) == expected
    assert ("with --move" in result.output) == (expected != MOVED_COUNTS)
