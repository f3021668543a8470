"""The learner's settings. The field names are keys of a bundle's manifest."""

from dataclasses import dataclass
from typing import Literal, get_args

Variant = Literal["metric", "base", "base-adj", "auto", "auto-adj"]
VARIANTS: tuple[Variant, ...] = get_args(Variant)
Fusion = Literal["concatenate", "average", "s1", "s2", "s3", "i1", "i2", "i3", "i4", "i5", "c", "n"]
"""Early fusion (`concatenate`), or late fusion by averaging or by a decision template measure."""
FUSIONS: tuple[Fusion, ...] = get_args(Fusion)


@dataclass(frozen=True)
class FusionMember:
    """One network of a fusion."""

    width: int
    """The number of features that its mask selects."""
    spread: float
    """This network's `LearnerSettings.spread`."""

    def __post_init__(self) -> None:
        if self.width < 1 or not 0 < self.spread < 1:
            raise ValueError(
                "expected width >= 1 and 0 < spread < 1, "
                f"got width={self.width}, spread={self.spread}"
            )


@dataclass(frozen=True)
class LearnerSettings:
    """The choice of learner, and the priors that depend on the network."""

    variant: Variant = "metric"
    budget: int = 0
    """The maximum ball count of `auto` and `auto-adj`; 0 for no limit."""
    spread: float = 0.037
    """The typical cosine distance of an embedding from its class mean, with this network.

    It is the prior when the samples are few or all of one scene. The default bundle uses the
    default value, and the trainer measures it for other networks.
    """
    sharpness: float | None = None
    """The upper bound on the softmax's inverse temperature, for a fine-tuned network.

    Images that the network was trained on give overconfident scores even in cross-validation.
    """
    members: tuple[FusionMember, ...] = ()
    """The networks whose embeddings are concatenated, if there are several."""
    fusion: Fusion = "concatenate"
    text_aligned_columns: tuple[int, int] | None = None
    """The start and stop index, in an embedding, of SigLIP2-B's pooled output, if it is there.

    It shares a space with text embeddings, which the vocabulary and zero-shot classes need.
    """

    def __post_init__(self) -> None:
        if self.budget and (self.budget < 2 or not self.variant.startswith("auto")):
            raise ValueError(
                "a ball budget must be at least 2, and is only for auto and auto-adj, "
                f"got budget={self.budget}, variant={self.variant!r}"
            )
        if self.sharpness is not None and not self.sharpness > 0:
            raise ValueError(f"expected sharpness > 0, got sharpness={self.sharpness}")
        if not 0 < self.spread < 1:
            raise ValueError(f"expected 0 < spread < 1, got spread={self.spread}")
        if (columns := self.text_aligned_columns) and not 0 <= columns[0] < columns[1]:
            raise ValueError(f"expected 0 <= start < stop, got text_aligned_columns={columns}")
