-- Data format 4.

-- A customer's correction that no technician has reviewed. Earlier samples count as reviewed.
ALTER TABLE samples ADD COLUMN is_unreviewed INTEGER NOT NULL DEFAULT 0;
-- Of a correction: the identity of the corrected image, which a tray shares with its crops.
ALTER TABLE samples ADD COLUMN correction_key BLOB;
CREATE INDEX unreviewed_samples ON samples (id) WHERE is_unreviewed;
CREATE INDEX samples_by_correction ON samples (correction_key) WHERE correction_key NOT NULL;

-- The review queue. `review_queue.py` defines when an entry is pending.
CREATE TABLE review_entries (
    id        INTEGER PRIMARY KEY AUTOINCREMENT,
    time      INTEGER NOT NULL,               -- Unix seconds
    actor     TEXT NOT NULL,
    reason    TEXT NOT NULL,
    change    INTEGER REFERENCES changes,     -- the correction that queued it, if any
    cluster   INTEGER NOT NULL DEFAULT 0,
    image_key BLOB NOT NULL,                  -- as `samples.correction_key`
    size      INTEGER NOT NULL,               -- the bytes of its image and its content
    content   BLOB NOT NULL                   -- JSON: the prediction and the claim
);

CREATE TABLE review_images (
    entry INTEGER PRIMARY KEY REFERENCES review_entries ON DELETE CASCADE,
    data  BLOB NOT NULL                       -- a CRC-32 and the JPEG
);

-- The changes that accepted, rejected or replaced an entry, including undone ones.
CREATE TABLE review_resolutions (
    entry  INTEGER NOT NULL REFERENCES review_entries ON DELETE CASCADE,
    change INTEGER NOT NULL REFERENCES changes,
    PRIMARY KEY (entry, change)
) WITHOUT ROWID;
CREATE INDEX review_resolutions_by_change ON review_resolutions (change);

-- A cache, for clustering.
CREATE TABLE review_embeddings (
    entry     INTEGER PRIMARY KEY REFERENCES review_entries ON DELETE CASCADE,
    extractor TEXT NOT NULL,
    code      BLOB NOT NULL
);

-- The text embeddings of classes that are recognised by name. See `name_embeddings.py`.
CREATE TABLE name_embeddings (
    text      TEXT PRIMARY KEY,               -- the label and the description, normalised
    embedding BLOB NOT NULL                   -- a CRC-32, and then 768 float16 values
);

-- `studies` now caches sampled cells of the detector network, and `guide` the head that is fitted to
-- them. Earlier rows are of another network.
DELETE FROM studies;
DELETE FROM guide;

-- Journaled fields with no table of their own: the default menu, and what a sync manages.
-- `transaction.py` lists them.
CREATE TABLE properties (
    entity TEXT NOT NULL,                     -- 'device' or 'link'
    key    NOT NULL,
    field  TEXT NOT NULL,
    value  TEXT NOT NULL,                     -- JSON
    PRIMARY KEY (entity, key, field)
) WITHOUT ROWID;
