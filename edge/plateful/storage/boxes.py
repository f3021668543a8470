"""The boxes of a tray, each linked to the sample that was cropped from it.

While that sample is not in use, the newest sample in use with the same image takes its place. So a
box finds a crop that is imported after its tray, or deleted and then taught again.
"""

from collections.abc import Mapping, Sequence
from sqlite3 import Connection

from plateful.domain.catalog import BACKGROUND_LABEL, TrayBox

_CROP_CANDIDATES = (
    "samples AS candidate JOIN photos AS cropped ON candidate.photo = cropped.id "
    "WHERE candidate.removed_by IS NULL AND cropped.sha256"
)
LINKED_SAMPLE_SQL = (
    "coalesce((SELECT id FROM samples WHERE id = boxes.crop AND removed_by IS NULL), "
    f"(SELECT max(candidate.id) FROM {_CROP_CANDIDATES} = boxes.crop_sha256 "
    f"AND +candidate.class NOT IN (SELECT id FROM classes WHERE key = '{BACKGROUND_LABEL}')))"
)
"""The id of the sample in use that a row of `boxes` is linked to, or NULL."""


def insert_boxes(
    db: Connection,
    tray_id: int,
    tray_boxes: Sequence[TrayBox],
    class_ids: Mapping[str, int | None] | None = None,
) -> None:
    """Store the boxes of the sample `tray_id`, and link each to the newest sample of its crop.

    `class_ids` maps a box's class id, or else its label, to the class whose sample is preferred.
    """
    for position, box in enumerate(tray_boxes):
        class_id = (class_ids or {}).get(box.class_uuid or box.label)
        db.execute(
            "INSERT INTO boxes VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, "
            f"(SELECT candidate.id FROM {_CROP_CANDIDATES} = ?7 "
            "ORDER BY candidate.class IS ?8 DESC, candidate.class IN "
            "(SELECT id FROM classes WHERE key = ?9), candidate.id DESC))",
            (tray_id, position, *box.box, box.crop_digest, class_id, BACKGROUND_LABEL),
        )


def list_boxes(db: Connection, tray_id: int) -> tuple[TrayBox, ...]:
    """Return the boxes of the sample `tray_id`, each with its linked sample's current class."""
    rows = db.execute(
        "SELECT x0, y0, x1, y1, crop_sha256, "
        "  coalesce(linked.id, 0), coalesce(label, ''), coalesce(uuid, '') "
        f"FROM boxes LEFT JOIN samples AS linked ON linked.id = {LINKED_SAMPLE_SQL} "
        "LEFT JOIN classes ON linked.class = classes.id WHERE tray = ? ORDER BY position",
        (tray_id,),
    )
    return tuple(TrayBox(row[:4], *row[4:]) for row in rows)
