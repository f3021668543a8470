"""The names of the default models."""

from typing import Literal, get_args

ModelName = Literal["accurate", "fast"]
MODEL_NAMES: tuple[ModelName, ...] = get_args(ModelName)
