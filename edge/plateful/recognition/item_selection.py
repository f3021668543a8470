"""Selects the regions of an image that are its items.

Candidates are classified lazily, because each crop costs a forward pass. A region that is rejected
keeps its log-odds of being a further item, which lowers the bill's confidence.
"""

from dataclasses import dataclass, replace

import numpy as np

from plateful import limits
from plateful.detection.candidates import suppress_duplicates
from plateful.detection.geometry import compute_coverage, touches_frame
from plateful.detection.prior import find_surfaces
from plateful.domain.arrays import BoolArray, FloatArray
from plateful.imaging.boxes import compute_areas, compute_iou
from plateful.learning.gallery import dequantize_embeddings
from plateful.recognition.regions import Region, RegionClassifier
from plateful.recognition.snapshot import Snapshot

# Chosen by cross-validation on the `teach` images of the benchmarks' data sets.
_MAX_DUPLICATE_IOU = 0.5
_MIN_CANDIDATE_LOGIT = -5.0
_MIN_CROP_LOGIT = -2.0
"""A candidate under these log-odds is not classified, as no crop could make it an item."""
_MIN_OVERRULED_PRIOR_LOGIT = 1.0
"""Above this, a candidate that the head rejects is classified: its class may be a new one."""
_MIN_HOST_LOGIT = -1.0
"""Above this, a candidate is probably an item, and those that overlap it are parts or groups."""
_MAX_DOUBTFUL_CROPS = 8
_PRIOR_SHARE = 0.45
_MIN_NESTED_COVERAGE, _MIN_NESTED_IOU = 0.7, 0.33
_PRIOR_NESTING_PENALTY, _FITTED_NESTING_PENALTY = 4.5, 1.5
"""Subtracted from the log-odds of a part or a group of an item. A head learns most of it."""
_HALF_WEIGHT_TRAY_COUNT = 2
_AMBIGUOUS_PART_PENALTY = 2.0
"""Also subtracted, if the part is unknown or has the class of its item."""
_MIN_TRUSTED_TRAY_COUNT = 8
"""With fewer trays, one that lacks a box can make the head suppress its class. A heuristic."""
_MIN_SUPPRESSED_PRIOR_LOGIT = -1.0
_MIN_EXPLAINED_COVERAGE = 0.33
_MIN_CLOSE_UP_AREA = 0.25
_CLOSE_UP_LOGIT, _DOUBTFUL_LOGIT = 4.0, 0.1
_MAX_CLOSE_UP_DEFICIT = 0.25
"""In spreads: by how much a piece may be nearer to the class than its close-up is."""
_MIN_DOMINANT_AREA, _MAX_CLUTTER_RATIO = 0.3, 0.5
"""Beside a portion of this area, a cut-off unknown region of this relative area is clutter."""
_CLUTTER_LOGIT = -2.0
_MAX_COMPARED_SAMPLES = 64
_CLOSE_UP_SIMILARITY_SCALE = 8.0
"""The log-odds of a close-up for each spread by which it is nearer to its class than a part is."""


@dataclass(frozen=True)
class Selection:
    """The items of an image, and the log-odds of each other candidate."""

    items: list[Region]
    rejected_logits: list[float]
    has_background_conflict: bool = False
    """Whether a likely item of a known class was left out because of a few samples or trays."""


def select_items(classifier: RegionClassifier) -> Selection:
    """Return the items of the classifier's image, ordered by their top and then their left edge."""
    selection = _select_boxes(classifier)
    background = classifier.snapshot.background
    if not (selection.items and background and background.annotated_tray_count):
        selection = _merge_close_up(classifier, selection)
    return replace(selection, items=sorted(selection.items, key=lambda r: (r.box[1], r.box[0])))


def _select_boxes(classifier: RegionClassifier) -> Selection:
    candidates, background = classifier.candidates, classifier.snapshot.background
    tray_count = background.annotated_tray_count if background else 0
    nesting_penalty = _FITTED_NESTING_PENALTY + (
        _PRIOR_NESTING_PENALTY - _FITTED_NESTING_PENALTY
    ) * _HALF_WEIGHT_TRAY_COUNT / (_HALF_WEIGHT_TRAY_COUNT + tray_count)

    cells = suppress_duplicates(candidates.boxes, candidates.logits, _MAX_DUPLICATE_IOU)
    boxes, logits = candidates.boxes[cells], candidates.logits[cells]
    prior_logits = candidates.prior_logits[cells]
    is_nested = np.tril(_find_nested_pairs(boxes, boxes) & (logits > _MIN_HOST_LOGIT), -1).any(1)
    # The head underrates food that is unlike its trays, so the prior can raise a separate box.
    bonuses = np.where(is_nested, 0, np.maximum(_PRIOR_SHARE * (prior_logits - logits), 0))
    logits = logits + bonuses - nesting_penalty * is_nested
    is_overruled = ~is_nested & (prior_logits > _MIN_OVERRULED_PRIOR_LOGIT)
    needs_crop = (logits > _MIN_CROP_LOGIT) | is_overruled
    is_doubtful = needs_crop & (logits < _MIN_HOST_LOGIT)
    needs_crop &= ~is_doubtful | (is_doubtful.cumsum() <= _MAX_DOUBTFUL_CROPS)
    needs_crop &= needs_crop.cumsum() <= limits.MAX_DETECTIONS
    # A likely item beyond the limit is left out, so its odds must flag the bill.
    rejected_logits = logits[~needs_crop & (logits > _MIN_CANDIDATE_LOGIT)].clip(max=0).tolist()

    items: list[Region] = []
    disputed_boxes = []
    pairs = zip(classifier.classify_cells(cells[needs_crop]), bonuses[needs_crop], strict=True)
    for region, bonus in sorted(pairs, key=lambda pair: -pair[0].logit):
        if region.is_background:
            if region.is_disputed and region.logit + bonus > 0:
                disputed_boxes.append(region.box)
            continue
        item_boxes = np.reshape([item.box for item in items], (-1, 4))
        hosts = [items[i] for i in np.flatnonzero(_find_nested_pairs(region.box[None], item_boxes))]
        host_classes = [host.class_index for host in hosts]
        logit = region.logit + (-nesting_penalty if hosts else float(bonus))
        if hosts and _has_unexplained_area(region, hosts):
            logit = min(logit, 0) if region.class_index in (None, *host_classes) else logit
        elif hosts and region.class_index is None:
            logit -= _AMBIGUOUS_PART_PENALTY
        elif region.class_index in host_classes:
            logit = min(logit - _AMBIGUOUS_PART_PENALTY, 0)
        if logit > 0:
            items.append(replace(region, logit=logit))
        else:
            rejected_logits.append(logit)
    item_boxes = np.reshape([item.box for item in items], (-1, 4))
    is_part_or_group = _find_nested_pairs(np.reshape(disputed_boxes, (-1, 4)), item_boxes).any(1)
    has_conflict = not is_part_or_group.all() or (
        0 < tray_count < _MIN_TRUSTED_TRAY_COUNT and _has_suppressed_item(classifier, item_boxes)
    )
    return Selection(items, rejected_logits, has_conflict)


def _has_suppressed_item(classifier: RegionClassifier, item_boxes: FloatArray) -> bool:
    """Return whether the prior alone finds an item of a known class apart from `item_boxes`."""
    boxes, prior_logits = classifier.candidates.boxes, classifier.candidates.prior_logits
    cells = np.flatnonzero(prior_logits > _MIN_SUPPRESSED_PRIOR_LOGIT)
    cells = cells[~_find_nested_pairs(boxes[cells], item_boxes).any(axis=1)]
    cells = cells[suppress_duplicates(boxes[cells], prior_logits[cells])[:_MAX_DOUBTFUL_CROPS]]
    return any(
        region.is_disputed if region.is_background else region.class_index is not None
        for region in classifier.classify_cells(cells)
    )


def _has_unexplained_area(region: Region, hosts: list[Region]) -> bool:
    """Return whether `region` is a group, whose items `hosts` leave room for another."""
    coverage = compute_coverage(region.box[None], np.array([host.box for host in hosts]))
    return bool(coverage.sum() < _MIN_EXPLAINED_COVERAGE)


def _find_nested_pairs(boxes_a: FloatArray, boxes_b: FloatArray) -> BoolArray:
    """Return, for each pair, whether they overlap so much that they may show one item."""
    coverage = np.maximum(compute_coverage(boxes_a, boxes_b), compute_coverage(boxes_b, boxes_a).T)
    ious = compute_iou(boxes_a, boxes_b)
    return np.asarray((coverage > _MIN_NESTED_COVERAGE) | (ious > _MIN_NESTED_IOU))


def _merge_close_up(classifier: RegionClassifier, selection: Selection) -> Selection:
    """Return `selection` with the pieces of one portion merged, if the image is its close-up.

    It is one if the whole image is nearer to its class's samples than any piece is. The samples
    thus define a portion: three dumplings are one item if each sample shows several.
    """
    items = selection.items
    if items and compute_areas(_compute_hull(items)) < _MIN_CLOSE_UP_AREA:
        return selection
    whole = classifier.full_image
    if whole.is_disputed and not len(find_surfaces(classifier.outputs)):
        return replace(selection, has_background_conflict=True)
    if whole.class_index is None or whole.is_background:
        return selection
    if not items:  # Either the food fills the frame, or the classifier is misled by the scene.
        is_doubtful = classifier.snapshot.background or len(find_surfaces(classifier.outputs))
        logit = _DOUBTFUL_LOGIT if is_doubtful else _CLOSE_UP_LOGIT
        return replace(selection, items=[replace(whole, logit=logit)])

    pieces = [item for item in items if item.class_index == whole.class_index]
    largest = max(items, key=lambda item: float(compute_areas(item.box)))
    if largest.class_index is None and compute_areas(largest.box) > _MIN_CLOSE_UP_AREA:
        pieces.append(largest)
    if not pieces:
        return selection
    margin = _compute_similarity_margin(classifier.snapshot, whole, pieces)
    if margin < -_MAX_CLOSE_UP_DEFICIT:
        return selection
    logit = _CLOSE_UP_LOGIT if len(pieces) == 1 else _CLOSE_UP_SIMILARITY_SCALE * margin
    if logit <= 0:
        return replace(selection, rejected_logits=[*selection.rejected_logits, logit])
    portion = replace(whole, box=_compute_hull(pieces), logit=logit)
    # Another food in a close-up may be a garnish, or part of the next plate.
    others = [replace(item, logit=_DOUBTFUL_LOGIT) for item in items if item not in pieces]
    kept = [item for item in others if not _is_clutter(item, portion)]
    rejected_logits = [value + _CLUTTER_LOGIT / 2 for value in selection.rejected_logits]
    rejected_logits += [_CLUTTER_LOGIT] * (len(others) - len(kept))
    return replace(selection, items=[portion, *kept], rejected_logits=rejected_logits)


def _is_clutter(region: Region, portion: Region) -> bool:
    """Return whether `region` is a scrap of something else, at the edge of a close-up."""
    area, portion_area = compute_areas(np.array([region.box, portion.box]))
    is_small = portion_area > _MIN_DOMINANT_AREA and area < _MAX_CLUTTER_RATIO * portion_area
    return bool(is_small and region.class_index is None and touches_frame(region.box))


def _compute_hull(regions: list[Region]) -> FloatArray:
    boxes = np.array([region.box for region in regions])
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _compute_similarity_margin(snapshot: Snapshot, whole: Region, pieces: list[Region]) -> float:
    """Return by how many spreads `whole` is nearer to its class than the nearest piece is."""
    samples = snapshot.gallery[whole.prediction.ranking[0]].quantized_embeddings
    if not len(samples):
        return 0.0
    mean = dequantize_embeddings(samples[:_MAX_COMPARED_SAMPLES]).mean(axis=0)
    margin = mean @ whole.embedding - max(mean @ piece.embedding for piece in pieces)
    return float(margin / snapshot.settings.spread)
