-- The source of truth: the history, the catalog and the samples.

CREATE TABLE changes (
    id          INTEGER PRIMARY KEY,
    kind        TEXT NOT NULL,
    summary     TEXT NOT NULL DEFAULT '',
    time        INTEGER NOT NULL,             -- Unix seconds
    actor       TEXT NOT NULL,                -- the identity of the caller
    request_id  TEXT UNIQUE,
    fingerprint BLOB NOT NULL,                -- the request's SHA-256; differs if its id is reused
    outcome     BLOB,                         -- JSON: the response to a retry
    before      BLOB,                         -- JSON: an edit's UndoRecord
    undone_by   INTEGER REFERENCES changes
);

-- A row holds the class's attributes, so it can exist before and after its samples.
CREATE TABLE classes (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    key        TEXT NOT NULL UNIQUE,          -- the label, case-folded and Unicode-normalised
    label      TEXT NOT NULL,
    attributes TEXT NOT NULL DEFAULT '{}'     -- JSON
);

CREATE TABLE photos (
    id     INTEGER PRIMARY KEY,
    sha256 BLOB NOT NULL UNIQUE,
    size   INTEGER NOT NULL
);

-- Separate from `photos`, so that a scan of that table reads no JPEG.
CREATE TABLE jpegs (
    photo INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE,
    data  BLOB NOT NULL
);

CREATE TABLE samples (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    class      INTEGER NOT NULL REFERENCES classes,
    photo      INTEGER NOT NULL REFERENCES photos,
    name       TEXT NOT NULL,
    lesson     INTEGER NOT NULL REFERENCES changes,
    removed_by INTEGER REFERENCES changes     -- NULL while the sample is in use
);
CREATE INDEX samples_by_class ON samples (class, removed_by);
CREATE INDEX samples_by_photo ON samples (photo);

CREATE TABLE menus (
    key     TEXT PRIMARY KEY,
    name    TEXT NOT NULL,
    classes TEXT NOT NULL                     -- JSON: class ids
);

-- Releases, rejections and revocation lists. storage/state.py defines the keys.
CREATE TABLE state (
    key   TEXT PRIMARY KEY,
    value BLOB NOT NULL
);

-- Caches, rebuilt from the tables above when they are missing, corrupt or stale. Each blob starts
-- with a CRC-32 of its image's digest (or its key) and its content.

CREATE TABLE embeddings (
    photo     INTEGER NOT NULL REFERENCES photos ON DELETE CASCADE,
    extractor TEXT NOT NULL,
    code      BLOB NOT NULL,                  -- the quantized embedding: one int8 per feature
    UNIQUE (photo, extractor)
);

CREATE TABLE learner (
    key   TEXT PRIMARY KEY,                   -- a digest of all inputs of the classifier
    model BLOB NOT NULL                       -- safetensors
);
