"""SigLIP2's text encoder, which runs on the CPU in float32.

The daemon runs this module as a child process, so that the memory of the network and the tokenizer
is returned after each use. It reads an `EncoderRequest` and writes an `EncoderResponse`, as JSON.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from plateful.domain.arrays import FloatArray
from plateful.errors import BadBundle, EngineFailed, PlatefulError
from plateful.inference.tensor_files import TensorFile
from plateful.learning import vocabulary
from plateful.system import memory

_TOKEN_COUNT, _PADDING_TOKEN_ID = 64, 0
"""The network was trained on padded sequences with no attention mask, and pools the last token."""
_LAYER_NORM_EPSILON = 1e-6
_REFERENCE_ROWS = (0, -1)
"""The vocabulary entries of the reference check."""
_MIN_REFERENCE_SIMILARITY = 0.999
"""Measured: the quantization of the vocabulary leaves at least 0.9999."""


class EncoderRequest(msgspec.Struct):
    """The input of the child process."""

    weights_path: str
    tokenizer_path: str
    thread_count: int
    texts: list[str]


class EncoderResponse(msgspec.Struct):
    """The output of the child process: an embedding for each text, or else an error message."""

    embeddings: list[list[float]] = []
    error: str = ""


class TextEncoder:
    """The compiled network with its tokenizer. A `thread_count` of 0 uses every core."""

    def __init__(self, weights_path: Path, tokenizer_path: Path, thread_count: int = 0) -> None:
        from tokenizers import Tokenizer

        weights = TensorFile(weights_path)
        try:
            # The token table is 70% of the weights. It stays a memory map, of which few rows load.
            self._token_table = weights["text_model.embeddings.token_embedding.weight"]
            self._model = _compile_graph(_write_graph(weights), thread_count)
        except KeyError as error:
            raise BadBundle(f"{weights_path} lacks the tensor {error}") from None
        memory.trim_heap()  # The graph's copies would otherwise add to the tokenizer's peak.
        try:
            self._tokenizer = Tokenizer.from_file(str(tokenizer_path))
        except Exception as error:  # The library raises no narrower class.
            raise BadBundle(f"cannot read the tokenizer {tokenizer_path}: {error}") from None
        self._tokenizer.enable_truncation(_TOKEN_COUNT)
        self._tokenizer.enable_padding(length=_TOKEN_COUNT, pad_id=_PADDING_TOKEN_ID)

    def compute_embeddings(self, texts: Sequence[str]) -> FloatArray:
        """Return the unit embedding of each of `texts`, which is independent of the others."""
        prompts = (f"a photo of {text.lower()}." for text in texts)
        token_ids = (self._tokenizer.encode(prompt).ids for prompt in prompts)
        return np.concatenate([self._model(self._token_table[ids][None])[0] for ids in token_ids])

    def check_reference(self) -> None:
        """Raise `EngineFailed` unless it reproduces embeddings of the vocabulary."""
        entries, rows = list(vocabulary.load_entries()), list(_REFERENCE_ROWS)
        actual = self.compute_embeddings([entries[row] for row in rows])
        expected = vocabulary.load_vocabulary_embeddings()[rows]
        similarity = (actual * expected).sum(1).min() if actual.shape == expected.shape else 0
        if not similarity >= _MIN_REFERENCE_SIMILARITY:
            raise EngineFailed(
                f"reference check failed: cosine similarity {similarity:.5f} is below "
                f"min_similarity={_MIN_REFERENCE_SIMILARITY:.5f}"
            )


def _write_graph(weights: TensorFile) -> bytes:
    """Return the ONNX graph from token embeddings to the unit text embedding."""
    from plateful.inference.transformer import TransformerWriter

    writer = TransformerWriter(
        weights, "float16", epsilon=_LAYER_NORM_EPSILON, activation="gelu_tanh"
    )
    positions = weights["text_model.embeddings.position_embedding.weight"]
    x = writer.add_input("tokens", np.float32, *positions.shape)
    x = writer.add_node("Add", x, writer.add_float32(positions[None]))
    x = writer.add_slice(writer.add_encoder(x, "text_model.encoder"), -1, _TOKEN_COUNT)
    x = writer.add_layer_norm(x, "text_model.final_layer_norm")
    x = writer.add_reshape(writer.add_linear(x, "text_model.head"), 0, -1)
    writer.add_output("embedding", writer.add_l2_normalization(x), positions.shape[1])
    return writer.serialize("siglip2_text")


def _compile_graph(graph: bytes, thread_count: int) -> Any:
    import plateful.engines.cpu  # noqa: F401, I001 (it imports OpenVINO without its telemetry)
    import openvino

    properties = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": thread_count,
        "ENABLE_CPU_PINNING": False,
    }
    core = openvino.Core()
    model = core.read_model(graph)
    del graph
    model.reshape([1, *list(model.input().partial_shape)[1:]])
    return core.compile_model(model, "CPU", properties)


def handle_request(request: EncoderRequest) -> EncoderResponse:
    """Load and check the encoder, and return the embeddings of the request's texts."""
    try:
        paths = Path(request.weights_path), Path(request.tokenizer_path)
        encoder = TextEncoder(*paths, request.thread_count)
        encoder.check_reference()
        return EncoderResponse(encoder.compute_embeddings(request.texts).tolist())
    except PlatefulError as error:
        return EncoderResponse(error=str(error))


if __name__ == "__main__":
    _request = msgspec.json.decode(sys.stdin.buffer.read(), type=EncoderRequest)
    sys.stdout.buffer.write(msgspec.json.encode(handle_request(_request)))
