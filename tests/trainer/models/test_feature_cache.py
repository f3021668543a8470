"""The on-disk cache of extracted features."""

import numpy as np

from plateful.inference.extractor import open_extractor
from plateful_trainer.models.features import extract_features
from support.helpers import DISH_LABELS, create_jpeg, write_files


def test_cache_recovers_from_truncation_and_bypasses_the_engine(bundle, tmp_path):
    paths = sorted(
        write_files(
            tmp_path / "images", {f"{d}.jpg": create_jpeg(d) for d in DISH_LABELS}
        ).iterdir()
    )
    extractor, cache_directory = open_extractor(bundle, tmp_path, "cpu"), tmp_path / "cache"

    def extract_cached(paths):
        return extract_features(extractor, paths, cache_directory=cache_directory)[0]

    expected = extract_cached(paths)
    (cache_path,) = cache_directory.iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-5])
    assert np.array_equal(extract_cached(paths), expected)
    extractor.engine.close()
    assert np.array_equal(extract_cached(paths[::-1]), expected[::-1])
