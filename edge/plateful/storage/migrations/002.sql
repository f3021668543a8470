-- An index of the annotations in each tray's JPEG comment, so that a scan of them reads no JPEG.
CREATE TABLE boxes (
    tray  INTEGER NOT NULL REFERENCES photos ON DELETE CASCADE,
    place INTEGER NOT NULL,                   -- the box's index in the JPEG's annotations
    crop  BLOB NOT NULL,                      -- the SHA-256 of the box's cropped image
    PRIMARY KEY (tray, place)
);

-- Caches, like `embeddings` and `learner`, for the detection head.

CREATE TABLE studies (
    photo INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE,
    data  BLOB NOT NULL                       -- sampled cells of a tray's feature map
);

CREATE TABLE guide (
    data BLOB NOT NULL                        -- the detection head's weights, as safetensors
);
