"""Geometric and photometric alignment of two images from a camera that has moved slightly.

A homography from SIFT matches removes most of the motion. A polynomial that is fitted to the
remaining optical flow removes what lens distortion and parallax add. Both fits are robust, so
objects that moved do not affect them. Images are RGB, and the constants are heuristics.
"""

import cv2
import numpy as np
from scipy.spatial.distance import cdist

from plateful.domain.arrays import BoolArray, FloatArray, PixelArray

_MAX_KEYPOINTS = 1500
_MAX_DISTANCE_RATIO = 0.8
"""The ratio test of Lowe, IJCV 2004."""
_RANSAC_THRESHOLD_PIXELS = 4
_MIN_MATCH_COUNT = 6
_MAX_SHIFT = 0.15
"""Keypoints that are further apart than this fraction of the longer side do not match."""
_MOTION_COUNT = 2
"""The largest group of keypoints with one motion may be on items that were pushed together."""
_TEXTURE_WINDOW, _TEXTURE_VARIANCE = (15, 15), 8
_FLOW_DEGREE, _SHADING_DEGREE = 4, 2
_SAMPLE_STRIDE_PIXELS = 6
_FIT_ITERATIONS, _REFINEMENT_COUNT = 8, 2
_COLOUR_FEATURE_SCALE = 0.4
_BLACK_OFFSET = 20
"""Added to levels before their logarithm, so that noise in dark regions does not dominate."""
_SATURATED_LEVEL = 245


def create_pixel_grid(shape: tuple[int, ...]) -> FloatArray:
    """Return each pixel's (x, y) for an image of `shape`."""
    return np.dstack(list(np.indices(shape[:2], np.float32)[::-1]))


def sample_image(image: FloatArray | PixelArray, points: FloatArray) -> FloatArray:
    """Return `image` at the (x, y) of `points`, with its edge pixels replicated."""
    x, y = cv2.split(points.astype(np.float32))
    pixels = image.astype(np.float32)
    return np.asarray(cv2.remap(pixels, x, y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE))


def _convert_to_grey(image: FloatArray | PixelArray) -> PixelArray:
    return np.asarray(cv2.cvtColor(image.clip(0, 255).astype(np.uint8), cv2.COLOR_RGB2GRAY))


def compute_optical_flow(reference: FloatArray, image: FloatArray) -> FloatArray:
    """Return the offset from each pixel of `reference` to its position in `image`.

    The method is dense inverse search (Kroeger et al., ECCV 2016).
    """
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow = np.zeros(0, np.float32)
    return np.asarray(search.calc(_convert_to_grey(reference), _convert_to_grey(image), flow))


def _match_keypoints(reference: PixelArray, image: PixelArray) -> FloatArray:
    """Return the positions of nearby SIFT keypoints that match, with the shape (2, count, 2)."""
    sift = cv2.SIFT.create(_MAX_KEYPOINTS)
    (keypoints, descriptors), (other_keypoints, other_descriptors) = (
        sift.detectAndCompute(grey, None) for grey in (reference, image)
    )
    if min(len(keypoints), len(other_keypoints)) < _MIN_MATCH_COUNT:
        return np.zeros((2, 0, 2))
    points, other_points = (np.array([k.pt for k in ks]) for ks in (keypoints, other_keypoints))
    is_near = cdist(points, other_points) < _MAX_SHIFT * max(reference.shape)
    matches = cv2.BFMatcher().knnMatch(descriptors, other_descriptors, 2, is_near.view(np.uint8))
    best = [
        pair[0]
        for pair in matches
        if len(pair) == 2 and pair[0].distance < _MAX_DISTANCE_RATIO * pair[1].distance
    ]
    return np.array([points[[m.queryIdx for m in best]], other_points[[m.trainIdx for m in best]]])


def _compute_agreement(reference: FloatArray, image: FloatArray) -> FloatArray:
    """Return, from 0 to 1, whether two grey images have the same texture around each pixel."""
    a, b = (
        cv2.GaussianBlur(grey, (0, 0), 1.5) - cv2.blur(grey, _TEXTURE_WINDOW)
        for grey in (reference, image)
    )
    covariance, variance = (cv2.blur(values, _TEXTURE_WINDOW) for values in (a * b, a * a + b * b))
    return np.asarray((2 * covariance / (variance + _TEXTURE_VARIANCE)).clip(0) ** 2)


def _transform_points(points: FloatArray, homography: FloatArray) -> FloatArray:
    return np.asarray(cv2.perspectiveTransform(points, homography), np.float32)


def estimate_homography(reference: PixelArray, image: PixelArray) -> FloatArray:
    """Return the homography from `reference` to `image`.

    A fit to clustered keypoints extrapolates badly, and one to a row that slid is wrong. So the
    identity and a similarity transform compete with it, for the largest area that agrees.
    """
    equalizer = cv2.createCLAHE(2, (4, 4))
    greys = [np.asarray(equalizer.apply(_convert_to_grey(p)), np.uint8) for p in (reference, image)]
    candidates: list[FloatArray] = [np.eye(3)]
    points, other_points = _match_keypoints(*greys)
    for _ in range(_MOTION_COUNT):
        if len(points) < _MIN_MATCH_COUNT:
            break
        arguments = points, other_points, cv2.RANSAC, _RANSAC_THRESHOLD_PIXELS
        homography, _ = cv2.findHomography(*arguments)
        similarity, inliers = cv2.estimateAffinePartial2D(*arguments[:2], None, *arguments[2:])
        if homography is not None:
            candidates.append(np.asarray(homography))
        if similarity is None:
            break
        candidates.append(np.vstack([similarity, (0, 0, 1)]))
        points, other_points = (array[inliers.ravel() == 0] for array in (points, other_points))
    grid, reference_grey = create_pixel_grid(reference.shape), greys[0].astype(np.float32)

    def measure_agreement(matrix: FloatArray) -> float:
        aligned = sample_image(greys[1], _transform_points(grid, matrix))
        return float(_compute_agreement(reference_grey, aligned).mean())

    return max(candidates, key=measure_agreement)


def _create_polynomial_basis(shape: tuple[int, ...], degree: int) -> FloatArray:
    """Return the Legendre polynomials of each pixel's position, up to a total `degree`."""
    rows, columns = (
        np.polynomial.legendre.legvander(np.linspace(-1, 1, side), degree).astype(np.float32)
        for side in shape[:2]
    )
    i, j = np.nonzero(np.add.outer(range(degree + 1), range(degree + 1)) <= degree)
    return np.ascontiguousarray(rows[:, None, i] * columns[None, :, j])


def _fit_robustly(
    features: FloatArray, targets: FloatArray, weights: FloatArray, scales: tuple[float, float]
) -> FloatArray:
    """Return the linear fit of the image `targets` to `features`, at every pixel.

    It minimises the Geman-McClure loss by iteratively reweighted ridge regression on a subset of
    the pixels, while the loss's scale shrinks from the first of `scales` to the second.
    """
    x, y, priors = (
        np.atleast_3d(array)[::_SAMPLE_STRIDE_PIXELS, ::_SAMPLE_STRIDE_PIXELS]
        for array in (features, targets, weights)
    )
    x, y, priors = (array.reshape(-1, array.shape[2]).astype(float) for array in (x, y, priors))
    coefficients = np.zeros((x.shape[1], y.shape[1]))
    for scale in np.geomspace(*scales, _FIT_ITERATIONS):
        errors = (y - x @ coefficients) ** 2 @ np.ones((y.shape[1], 1)) / scale**2
        weighted = x * (priors / (1 + errors) ** 2)
        coefficients = np.linalg.solve(weighted.T @ x + np.eye(x.shape[1]), weighted.T @ y)
    fit = features.reshape(-1, x.shape[1]) @ coefficients.astype(np.float32)
    return fit.reshape(*features.shape[:2], -1)


def find_visible_pixels(points: FloatArray) -> BoolArray:
    """Return which of `points` are inside an image of the same size as their array."""
    x, y, (height, width) = points[..., 0], points[..., 1], points.shape[:2]
    return np.asarray((x > -0.5) & (x < width - 0.5) & (y > -0.5) & (y < height - 0.5))


def refine_alignment(reference: FloatArray, image: FloatArray, matrix: FloatArray) -> FloatArray:
    """Return the position in `image` of each pixel of `reference`, from the homography `matrix`."""
    grid = create_pixel_grid(reference.shape)
    basis = _create_polynomial_basis(reference.shape, _FLOW_DEGREE)
    reference_grey = _convert_to_grey(reference).astype(np.float32)
    # A straight edge constrains only the flow across it.
    energies = [cv2.blur(g * g, _TEXTURE_WINDOW) for g in np.gradient(reference_grey)[::-1]]
    constraints = [energy / (sum(energies) + _TEXTURE_VARIANCE) for energy in energies]
    points, smooth_flow = _transform_points(grid, matrix), np.zeros_like(grid)
    for _ in range(_REFINEMENT_COUNT):
        is_visible = find_visible_pixels(points)
        aligned = match_colours(reference, sample_image(image, points), is_visible)
        flow = compute_optical_flow(reference, aligned)
        warped_grey = sample_image(_convert_to_grey(aligned), grid + flow)
        weights = _compute_agreement(reference_grey, warped_grey) * is_visible
        for axis, constraint in enumerate(constraints):
            smooth_flow[..., [axis]] += _fit_robustly(
                basis, flow[..., axis], weights * constraint, (8, 1)
            )
        points = _transform_points(grid + smooth_flow, matrix)
    return points


def match_colours(reference: FloatArray, image: FloatArray, is_visible: BoolArray) -> FloatArray:
    """Return the aligned `image` with the white balance, exposure and shading of `reference`."""
    target, levels = (np.log(pixels + _BLACK_OFFSET) for pixels in (reference, image))
    smooth_target, smooth_levels = (cv2.blur(logs, (5, 5)) for logs in (target, levels))
    max_levels = np.maximum.reduce(cv2.split(np.maximum(reference, image)))
    weights = 1.0 * is_visible * (max_levels < _SATURATED_LEVEL)
    basis = _create_polynomial_basis(image.shape, _SHADING_DEGREE)
    differences = smooth_target - smooth_levels
    log_gains = _fit_robustly(basis, differences, weights, (0.8, 0.1))
    # The tone curve and the saturation are fitted last and penalised, or else they could map a
    # new object to the colour of the background.
    colours = (
        smooth_levels - np.array(cv2.mean(smooth_levels)[:3], np.float32)
    ) * _COLOUR_FEATURE_SCALE
    features = np.dstack([basis, colours])
    log_gains = log_gains + _fit_robustly(features, differences - log_gains, weights, (0.2, 0.1))
    matched = np.exp(levels + log_gains) - _BLACK_OFFSET
    # A saturated level is only a lower bound.
    matched = np.where(image >= _SATURATED_LEVEL, np.maximum(matched, reference), matched)
    return np.asarray(matched.clip(0, 255), np.float32)
