"""Finds the samples that a bundle was trained on."""

from collections.abc import Set
from sqlite3 import Connection


def find_trained_sample_ids(db: Connection, image_digests: Set[bytes]) -> set[int]:
    """Return the ids of the samples whose image has a SHA-256 in `image_digests`.

    A tray and its crops show the same items, so a match of any one of them selects all.
    """
    if not image_digests:
        return set()
    trays: dict[bytes, set[bytes]] = {}
    for tray_digest, crop_digest in db.execute(
        "SELECT sha256, crop_sha256 FROM boxes JOIN samples ON tray = samples.id "
        "JOIN photos ON photo = photos.id"
    ):
        trays.setdefault(tray_digest, {tray_digest}).add(crop_digest)
    digests = set(image_digests).union(
        *(tray for tray in trays.values() if not tray.isdisjoint(image_digests))
    )
    rows = db.execute("SELECT samples.id, sha256 FROM samples JOIN photos ON photo = photos.id")
    return {sample_id for sample_id, digest in rows if digest in digests}
