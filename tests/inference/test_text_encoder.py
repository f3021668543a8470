"""The text encoder's checks of its files. test_teach_names.py runs the pretrained one."""

import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models

from plateful.inference.text_encoder import EncoderRequest, handle_request
from support.random_transformer import RandomWeights


@pytest.fixture
def request_message(tmp_path):
    weights = RandomWeights(768)
    weights.add_tensor("text_model.embeddings.token_embedding.weight", 2, 768)
    weights.add_tensor("text_model.embeddings.position_embedding.weight", 64, 768)
    weights.add_layer_norm("text_model.final_layer_norm")
    weights.add_linear("text_model.head")
    safetensors.numpy.save_file(dict(weights), weights_path := tmp_path / "weights")
    Tokenizer(models.WordLevel({"<pad>": 0, "?": 1}, "?")).save(str(tmp_path / "tokenizer"))
    return EncoderRequest(str(weights_path), str(tmp_path / "tokenizer"), 1, ["pizza"])


def test_handle_request_rejects_other_weights(request_message):
    response = handle_request(request_message)
    assert "reference check failed" in response.error
    assert not response.embeddings


@pytest.mark.parametrize("name", ["weights", "tokenizer"])
def test_handle_request_names_corrupt_file(request_message, tmp_path, name):
    (tmp_path / name).write_bytes(b"corrupt")
    assert str(tmp_path / name) in handle_request(request_message).error
