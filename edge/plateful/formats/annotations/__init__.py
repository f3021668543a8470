"""The one reader of box annotations: Pascal VOC, YOLO, COCO, CVAT and LabelMe."""

from plateful.formats.annotations.reader import (
    AnnotatedDirectory,
    Annotation,
    read_annotations,
)

__all__ = ["AnnotatedDirectory", "Annotation", "read_annotations"]
