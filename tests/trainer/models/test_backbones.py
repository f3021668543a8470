"""Loading of backbones by name."""

import pytest

from plateful.errors import BadRequest
from plateful_trainer.models.backbones import load_network


def test_unknown_backbone_error_lists_the_supported_names():
    with pytest.raises(BadRequest, match="siglip2"):
        load_network("densenet7")
