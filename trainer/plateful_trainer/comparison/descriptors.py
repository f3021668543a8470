"""Handcrafted image descriptors: the baselines that predate deep features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from skimage.feature import hog
from sklearn.cluster import MiniBatchKMeans

from plateful.domain.arrays import FloatArray, PixelArray, l2_normalize
from plateful.errors import BadRequest

_CODEBOOK_SIZE = 256
_MAX_KEYPOINTS_PER_IMAGE, _MAX_CLUSTERED_KEYPOINTS = 300, 30_000


def _to_grayscale(pixels: PixelArray, side: int | None = None) -> PixelArray:
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return np.asarray(
        cv2.resize(gray, (side, side), interpolation=cv2.INTER_AREA) if side else gray
    )


def _pool_grid(channel: FloatArray | PixelArray, grid_size: int) -> FloatArray:
    """Return the mean of `channel` in each cell of a square grid."""
    means = cv2.resize(channel.astype(np.float32), (grid_size,) * 2, interpolation=cv2.INTER_AREA)
    return np.asarray(means, np.float32).ravel()


def compute_color_histogram(pixels: PixelArray) -> FloatArray:
    """Return the Hellinger-normalized 18 x 4 x 4 HSV histogram (Swain and Ballard, 1991)."""
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
    counts = cv2.calcHist([hsv], [0, 1, 2], None, [18, 4, 4], [0, 180, 0, 256, 0, 256])
    return l2_normalize(np.sqrt(counts.ravel(), dtype=np.float32))


def count_edges_and_corners(pixels: PixelArray) -> FloatArray:
    """Return edge (Canny, 1986) and corner (Harris and Stephens, 1988) density in 4 x 4 cells."""
    gray = _to_grayscale(pixels)
    masks = (cv2.Canny(gray, 100, 200) > 0, cv2.cornerHarris(gray, 2, 3, 0.04) > 1e-5)
    return np.concatenate([_pool_grid(mask.astype(np.uint8), 4) ** 0.5 for mask in masks])


def compute_hog(pixels: PixelArray) -> FloatArray:
    """Return the histogram of oriented gradients (Dalal and Triggs, CVPR 2005)."""
    return np.asarray(hog(_to_grayscale(pixels, 120), 9, (20, 20), (2, 2)), np.float32)


@cache
def _create_gabor_bank() -> list[FloatArray]:
    # A sigma of 0.56 wavelengths gives a bandwidth of one octave.
    kernels = [
        cv2.getGaborKernel(
            (2 * wavelength + 1,) * 2, 0.56 * wavelength, angle, wavelength, 0.5, 0, cv2.CV_32F
        )
        for wavelength in (3, 5, 8, 13)
        for angle in np.arange(6) * np.pi / 6
    ]
    return [np.asarray((k - k.mean()) / np.abs(k).sum(), np.float32) for k in kernels]


def compute_gabor_responses(pixels: PixelArray) -> FloatArray:
    """Return the responses of 4 x 6 Gabor filters (Manjunath and Ma, 1996) in 2 x 2 cells."""
    gray = _to_grayscale(pixels, 112).astype(np.float32) / 255
    responses = (np.abs(cv2.filter2D(gray, -1, kernel)) for kernel in _create_gabor_bank())
    return np.concatenate([_pool_grid(response, 2) ** 0.5 for response in responses])


def compute_orb_descriptors(pixels: PixelArray) -> FloatArray:
    """Return ORB descriptors (Rublee et al., ICCV 2011) as bits, so squared L2 equals Hamming."""
    detector = cv2.ORB.create(_MAX_KEYPOINTS_PER_IMAGE, edgeThreshold=16)
    descriptors = detector.detectAndCompute(_to_grayscale(pixels), None)[1]
    packed = np.zeros((0, 32), np.uint8) if descriptors is None else descriptors.astype(np.uint8)
    return np.unpackbits(packed, axis=1).astype(np.float16)


def compute_sift_descriptors(pixels: PixelArray) -> FloatArray:
    """Return SIFT descriptors (Lowe, 2004), one row per keypoint."""
    detector = cv2.SIFT.create(_MAX_KEYPOINTS_PER_IMAGE)
    descriptors = detector.detectAndCompute(_to_grayscale(pixels), None)[1]
    return np.zeros((0, 128), np.float16) if descriptors is None else descriptors.astype(np.float16)


@dataclass
class Descriptor:
    """A feature extractor with an optional bag of visual words (Csurka et al., 2004)."""

    extract_features: Callable[[PixelArray], FloatArray]
    is_local: bool = False
    """Whether the features are one row per keypoint, rather than one vector per image."""
    codebook: MiniBatchKMeans | None = None

    def fit_codebook(self, features_by_image: Sequence[FloatArray]) -> None:
        """Cluster local features into visual words; do nothing for a global descriptor."""
        if not self.is_local:
            return
        keypoints = np.random.default_rng(0).permutation(np.concatenate(features_by_image))
        if len(keypoints) < _CODEBOOK_SIZE:
            raise BadRequest(f"too few keypoints: expected {_CODEBOOK_SIZE}, got {len(keypoints)}")
        kmeans = MiniBatchKMeans(
            _CODEBOOK_SIZE, batch_size=2048, max_iter=10, n_init=1, random_state=0
        )
        self.codebook = kmeans.fit(keypoints[:_MAX_CLUSTERED_KEYPOINTS].astype(np.float32))

    def encode_features(self, features: FloatArray) -> FloatArray:
        """Return one image's vector: its word histogram if local, and otherwise `features`."""
        if self.codebook is None:
            return features
        words = np.zeros(0, int)
        if len(features):
            words = self.codebook.predict(features.astype(np.float32))
        return l2_normalize(np.sqrt(np.bincount(words, minlength=_CODEBOOK_SIZE), dtype=np.float32))


DESCRIPTORS = {
    "Colour histogram": Descriptor(compute_color_histogram),
    "Edge and corner counts": Descriptor(count_edges_and_corners),
    "HOG": Descriptor(compute_hog),
    "Gabor": Descriptor(compute_gabor_responses),
    "ORB words": Descriptor(compute_orb_descriptors, is_local=True),
    "SIFT words": Descriptor(compute_sift_descriptors, is_local=True),
}
