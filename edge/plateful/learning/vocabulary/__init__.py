"""The vocabulary: names of foods and of other objects, with their SigLIP2 text embeddings.

`entries/` has one file for each category and one entry on each line. A language model wrote them
from general knowledge, and they must not be fitted to an evaluation dataset. After an edit,
`python -m plateful.inference.text_vocabulary` regenerates `embeddings.safetensors`.
"""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from plateful.domain.arrays import BoolArray, FloatArray, NamedArrays, l2_normalize

_DIRECTORY = Path(__file__).parent
EMBEDDINGS_PATH = _DIRECTORY / "embeddings.safetensors"
_NON_FOOD_CATEGORY = "non_food"


@cache
def load_entries() -> dict[str, str]:
    """Return the category of each entry, in the order of the embeddings' rows."""
    return {
        entry: path.stem
        for path in sorted((_DIRECTORY / "entries").glob("*.txt"))
        for entry in path.read_text("utf-8").splitlines()
    }


@cache
def load_food_mask() -> BoolArray:
    """Return which entries are food, drink or packaged goods."""
    return np.array([category != _NON_FOOD_CATEGORY for category in load_entries().values()])


@cache
def load_vocabulary_embeddings() -> FloatArray:
    """Return a read-only float32 matrix with the unit embedding of each entry."""
    tensors = safetensors.numpy.load_file(EMBEDDINGS_PATH)
    if tensors["entries_sha256"].tobytes() != _compute_entries_digest():
        raise ValueError(f"{EMBEDDINGS_PATH} is of other entries; regenerate it")
    embeddings = l2_normalize(tensors["quantized"] * tensors["scale"] + tensors["offset"])
    embeddings.setflags(write=False)
    return embeddings


def find_embedding(text: str) -> FloatArray | None:
    """Return the embedding of `text` if that is an entry."""
    if text not in (entries := load_entries()):
        return None
    embedding: FloatArray = load_vocabulary_embeddings()[list(entries).index(text)]
    return embedding


def save_vocabulary_embeddings(embeddings: FloatArray) -> None:
    """Write the entries' `embeddings` as int8, with an offset and a scale for each column.

    A few columns have a large mean, so one scale for all would lose most of the resolution.
    """
    minimum, maximum = embeddings.min(axis=0), embeddings.max(axis=0)
    offset, scale = (minimum + maximum) / 2, (maximum - minimum) / (2 * np.iinfo(np.int8).max)
    tensors: NamedArrays = {
        "quantized": np.rint((embeddings - offset) / scale).astype(np.int8),
        "offset": offset.astype(np.float32),
        "scale": scale.astype(np.float32),
        "entries_sha256": np.frombuffer(_compute_entries_digest(), np.uint8),
    }
    EMBEDDINGS_PATH.write_bytes(safetensors.numpy.save(tensors))


def _compute_entries_digest() -> bytes:
    return hashlib.sha256("\n".join(load_entries()).encode()).digest()
