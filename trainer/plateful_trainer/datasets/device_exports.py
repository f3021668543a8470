"""Readers for what devices export, packs and export trees, and the merging of their samples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from plateful import limits
from plateful.errors import BadRequest
from plateful.formats import export_trees, image_directories
from plateful.formats.annotations.layout import SPLIT_ALIASES
from plateful.formats.export_trees import ExportedImage, ExportManifest
from plateful.formats.packs import PACK_FORMAT, PackSource
from plateful_trainer.datasets.archives import is_archive
from plateful_trainer.datasets.formats import list_records
from plateful_trainer.datasets.records import ImageRecord, Origin, compute_class_key
from plateful_trainer.datasets.scanning import write_copy


def list_records_with_origins(
    source: Path, copy_directory: Path, errors: list[str]
) -> list[ImageRecord]:
    """Return the records of any dataset. An exported image has one for each of its devices.

    A pack's images are extracted to `copy_directory`.
    """
    if _is_pack(source):
        return _list_pack(source, copy_directory)
    if source.is_dir() and (children := _list_child_exports(source)):
        return [r for c in children for r in list_records_with_origins(c, copy_directory, errors)]
    records = list_records(source, errors)
    exported: dict[Path, list[ImageRecord]] = defaultdict(list)
    for root in sorted({record.path.parent.parent for record in records}):
        for path, manifest in export_trees.read_manifests(root).items():
            if manifest.stale_files:
                raise BadRequest(f"the export of {path} was interrupted; repeat it")
            paths = [export_trees.get_image_path(root, image.file) for image in manifest.images]
            for record in _create_records(manifest, paths):
                exported[record.path].append(record)
    return [
        replace(result, split=record.split)
        for record in records
        for result in (not record.box and exported.get(record.path)) or [record]
    ]


def _is_pack(path: Path) -> bool:
    return is_archive(path, ".pack")


def _list_child_exports(directory: Path) -> list[Path]:
    """Return the entries of `directory` if, apart from documents, all are packs or export trees."""

    def is_export(path: Path) -> bool:
        is_split = path.name.casefold() in SPLIT_ALIASES
        return _is_pack(path) or (not is_split and bool(export_trees.read_manifests(path)))

    documents = image_directories.find_images([directory]).documents
    children = sorted(set(directory.glob("[!.]*")).difference(documents))
    return children if all(map(is_export, children)) else []


def _list_pack(path: Path, copy_directory: Path) -> list[ImageRecord]:
    images, paths = [], []
    with PACK_FORMAT.open_reader(path) as pack:
        for packed in pack.manifest.classes:
            for entry in packed.photos:
                jpeg = pack.read_member(entry.part, limits.MAX_IMAGE_BYTES)
                paths.append(write_copy(jpeg, copy_directory))
                images.append(ExportedImage.from_packed(entry, "", jpeg, packed.label, packed.id))
        manifest = ExportManifest(pack.manifest.source or PackSource(), images)
    return list(_create_records(manifest, paths))


def _create_records(manifest: ExportManifest, paths: Sequence[Path]) -> Iterator[ImageRecord]:
    source = manifest.source
    tray_by_crop = {box.crop_sha256: i.sha256 for i in manifest.images for box in i.boxes}
    for image, path in zip(manifest.images, paths, strict=True):
        origin = Origin(
            source.device_name,
            source.device_id,
            (source.time, source.revision),
            image.sha256,
            image.class_id,
            image.time,
            image.source,
            image.unreviewed,
        )
        tray_digest = bytes.fromhex(tray_by_crop.get(image.sha256, ""))
        yield ImageRecord(path, image.label, tray_digest=tray_digest, origin=origin)


def merge_exported_records(records: Sequence[ImageRecord], errors: list[str]) -> list[ImageRecord]:
    """Return `records` with each exported image once per split, and one label per class id.

    The latest export names a class. Of one device's exports, the latest labels an image; if devices
    disagree, the image is reported in `errors`.
    """
    exported = sorted(
        ((record, record.origin) for record in records if record.origin),
        key=lambda pair: pair[1].export_order,
    )
    label_by_class_id = {origin.class_id: r.label for r, origin in exported if origin.class_id}
    latest_orders = {(o.sha256, o.device_name, o.device_id): o.export_order for _, o in exported}
    copies_by_digest = defaultdict(list)
    for record, origin in exported:
        if (
            origin.export_order
            == latest_orders[origin.sha256, origin.device_name, origin.device_id]
        ):
            label = label_by_class_id.get(origin.class_id, record.label)
            copies_by_digest[origin.sha256].append(replace(record, label=label))
    merged = [record for record in records if not record.origin]
    for _, copies in sorted(copies_by_digest.items()):
        labels = {compute_class_key(record.label): record.label for record in copies}
        if len(labels) > 1:
            errors.append(f"{copies[0].path}: it has several labels, {sorted(labels.values())}")
        else:
            # Each split keeps a copy, so that the check for duplicates reports the overlap.
            merged += {record.split: record for record in copies}.values()
    return merged
