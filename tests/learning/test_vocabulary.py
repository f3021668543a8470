"""The vocabulary that ships in the package."""

from pathlib import Path

import numpy as np

from plateful.domain.zero_shot import NAME_EMBEDDING_SIZE, build_name_text
from plateful.learning import vocabulary


def test_vocabulary_has_unit_embedding_for_each_entry():
    embeddings = vocabulary.load_vocabulary_embeddings()
    assert embeddings.shape == (len(vocabulary.load_entries()), NAME_EMBEDDING_SIZE)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    assert vocabulary.EMBEDDINGS_PATH.stat().st_size < 5e6


def test_vocabulary_entries_are_distinct_and_normalized():
    paths = Path(vocabulary.__file__).parent.glob("entries/*.txt")
    lines = [line for path in paths for line in path.read_text().splitlines()]
    assert sorted(lines) == sorted(vocabulary.load_entries())
    assert list(map(build_name_text, lines)) == lines


def test_food_mask_excludes_tableware():
    is_food = dict(zip(vocabulary.load_entries(), vocabulary.load_food_mask(), strict=True))
    assert is_food["pizza"]
    assert not is_food["an empty plate"]
