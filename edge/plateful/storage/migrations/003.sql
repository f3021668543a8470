-- Data format 3. `convert_format_2.py` fills the new tables from the `old_` ones, and drops those.

CREATE TABLE old_classes AS SELECT * FROM classes;
CREATE TABLE old_sequence AS SELECT seq FROM sqlite_sequence WHERE name = 'classes';
DROP TABLE classes;
ALTER TABLE menus RENAME TO old_menus;

-- A row is never deleted. At most one listed class has a given `key`.
CREATE TABLE classes (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    uuid        TEXT NOT NULL UNIQUE,         -- the immutable id in the API and in packs
    key         TEXT NOT NULL,                -- the label, without case or Unicode form
    label       TEXT NOT NULL,
    -- 'implicit': listed while it has a sample, an attribute or a menu entry
    -- 'declared': always listed; 'forgotten', 'merged', 'purged': removed
    state       TEXT NOT NULL DEFAULT 'implicit',
    merged_into INTEGER REFERENCES classes,
    origin      TEXT NOT NULL DEFAULT ''      -- where it was defined; empty for this device
);
CREATE INDEX classes_by_key ON classes (key);

CREATE TABLE attributes (
    class INTEGER NOT NULL REFERENCES classes,
    field TEXT NOT NULL,                      -- 'price', 'custom.shelf', ...
    value TEXT NOT NULL,                      -- JSON; for 'allergens', [] means none
    PRIMARY KEY (class, field)
);
CREATE INDEX attributes_by_value ON attributes (field, value);

CREATE TABLE menus (
    key  TEXT PRIMARY KEY,
    name TEXT NOT NULL
);

-- The entry of a forgotten class stays, so that undoing the forget puts it back on the menu.
CREATE TABLE menu_entries (
    menu     TEXT NOT NULL,
    class    INTEGER NOT NULL REFERENCES classes,
    position INTEGER NOT NULL,
    PRIMARY KEY (menu, class)
);
CREATE INDEX menu_entries_by_class ON menu_entries (class);

-- A sample is in use, with a NULL `removed_by`, unless it is deleted or its change is undone.
ALTER TABLE samples ADD COLUMN is_deleted INTEGER NOT NULL DEFAULT 0;
ALTER TABLE samples ADD COLUMN time INTEGER NOT NULL DEFAULT 0;      -- Unix seconds
ALTER TABLE samples ADD COLUMN actor TEXT NOT NULL DEFAULT '';
ALTER TABLE samples ADD COLUMN source TEXT NOT NULL DEFAULT 'taught'; -- or 'corrected'
CREATE INDEX samples_by_change ON samples (lesson);
UPDATE samples SET
    (time, actor, source) = (
        SELECT time, actor, iif(kind = 'correction', 'corrected', 'taught')
        FROM changes WHERE id = lesson
    ),
    is_deleted = EXISTS (
        SELECT 1 FROM changes WHERE id = removed_by AND kind IN ('forget', 'delete')
    );

-- Deleted samples that were then purged, so that importing an older pack does not restore them.
CREATE TABLE tombstones (
    sha256 BLOB NOT NULL,
    class  INTEGER NOT NULL REFERENCES classes,
    PRIMARY KEY (sha256, class)
);

-- The journal: each field that a change edited. See `transaction.py` for the entities' fields.
CREATE TABLE edits (
    id     INTEGER PRIMARY KEY,
    change INTEGER NOT NULL REFERENCES changes ON DELETE CASCADE,
    entity TEXT NOT NULL,                     -- 'class', 'sample' or 'menu'
    key    NOT NULL,                          -- its id; of a menu, its key
    field  TEXT NOT NULL,
    old    TEXT NOT NULL,                     -- JSON
    new    TEXT NOT NULL                      -- JSON
);
CREATE INDEX edits_by_change ON edits (change);
CREATE INDEX edits_by_field ON edits (entity, field, key);

ALTER TABLE changes ADD COLUMN target INTEGER;    -- of an undo: the original change that it toggles
ALTER TABLE changes ADD COLUMN undo_error TEXT NOT NULL DEFAULT ''; -- why it is irreversible

-- A tray is a sample with boxes. `convert_trays.py` moves them here from the JPEG's comment.
ALTER TABLE boxes RENAME TO old_boxes;
ALTER TABLE studies RENAME TO old_studies;
-- Identifies an image together with its boxes; NULL for a sample with no boxes.
ALTER TABLE samples ADD COLUMN tray_digest BLOB;

CREATE TABLE boxes (
    tray        INTEGER NOT NULL REFERENCES samples ON DELETE CASCADE,
    position    INTEGER NOT NULL,
    x0          REAL NOT NULL,                -- fractions of the image's width and height
    y0          REAL NOT NULL,
    x1          REAL NOT NULL,
    y1          REAL NOT NULL,
    crop_sha256 BLOB NOT NULL,                -- of the image that was cropped from the box
    crop        INTEGER REFERENCES samples ON DELETE SET NULL,
    PRIMARY KEY (tray, position)
);
CREATE INDEX boxes_by_crop ON boxes (crop);

-- A cache for the detection head: sampled cells of a tray's feature map.
CREATE TABLE studies (
    photo  INTEGER NOT NULL REFERENCES photos ON DELETE CASCADE,
    digest BLOB NOT NULL,                     -- `tray_digest`, or else the image's SHA-256
    data   BLOB NOT NULL,
    UNIQUE (photo, digest)
);
INSERT INTO studies SELECT photo, sha256, data FROM old_studies JOIN photos ON photo = id;
DROP TABLE old_studies;
