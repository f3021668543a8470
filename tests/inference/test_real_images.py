"""The fast model on real images, through a real daemon. `benchmarks/` runs the full sets."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from plateful.inference.default_bundle import create_default_bundle
from plateful.testing.daemon_process import launch_daemon


def test_fast_model_is_accurate_with_five_samples_per_class(
    dataset_directory, pretrained_weights, tmp_path
):
    class_directories = sorted(dataset_directory.glob("grocery/train/*"))[::3]
    samples = [
        (directory.name, path)
        for directory in class_directories
        for path in sorted(directory.iterdir())[:5]
    ]
    test_paths = [
        path
        for directory in class_directories
        for path in sorted(dataset_directory.glob(f"grocery/test/{directory.name}/*"))[::12]
    ]
    ood_paths = sorted(dataset_directory.glob("not_food/*"))[::4]
    bundle = create_default_bundle(tmp_path / "fast.plateful", model="fast")
    with (
        launch_daemon(tmp_path / "data", "--bundle", bundle.path) as daemon,
        ThreadPoolExecutor(4) as pool,
    ):
        daemon.client.learn(samples)
        assert not daemon.client.status().warnings
        responses = list(pool.map(daemon.client.classify, test_paths))
        is_rejected = [
            not response.label for response in pool.map(daemon.client.classify, ood_paths)
        ]
        daemon.kill()
    is_correct = np.array(
        [
            response.candidates[0].label == path.parent.name
            for response, path in zip(responses, test_paths, strict=True)
        ]
    )
    # Measured in float32: 0.79 and 0.91. The margins allow for other precisions on 86 images.
    assert is_correct.mean() > 0.73
    assert is_correct[[bool(response.label) for response in responses]].mean() > 0.86
    assert np.mean(is_rejected) >= 0.99
    with launch_daemon(tmp_path / "data") as daemon:
        for path, expected in zip(test_paths[:6], responses, strict=False):
            actual = daemon.client.classify(path)
            assert (actual.label, actual.candidates) == (expected.label, expected.candidates)
