"""The conventional names of a dataset's directories, which are never the labels of classes."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

Split = Literal["train", "validation", "test"]

SPLIT_ALIASES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "teach"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_NAME = re.compile(
    rf"(?:(?:obj|instances|annotations|images|labels|coco)[-_])?({'|'.join(SPLIT_ALIASES)})"
    r"[-_]?(?:\d{4}|data|set|images|labels|annotations)?"
)
"""For example `valid`, `train2017`, `obj_train_data` and `instances_val2017`."""
_CONTENT_NAME = re.compile(
    r"(jpeg)?images?|imgs?|labels?|annotations?|anns?|data|dataset|default|obj|export|unlabell?ed"
)
_DERIVED_IMAGES_NAME = re.compile(r"segmentation|visuali[sz]ation|^masks?$")


def find_split(path_components: Iterable[str]) -> Split | None:
    """Return the split that the first of `path_components` with a split's name denotes."""
    matches = [match for name in path_components if (match := _SPLIT_NAME.fullmatch(name.lower()))]
    return SPLIT_ALIASES[matches[0][1]] if matches else None


def is_layout_name(name: str) -> bool:
    """Return whether a directory called `name` holds a split, or a dataset's images or labels."""
    key = name.lower()
    return bool(
        find_split([key]) or _CONTENT_NAME.fullmatch(key) or _DERIVED_IMAGES_NAME.search(key)
    )


def is_derived_image(image_path: Path) -> bool:
    """Return whether `image_path` is in a directory of masks or of drawn annotations."""
    return bool(_DERIVED_IMAGES_NAME.search(image_path.parent.name.lower()))
