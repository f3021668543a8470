"""The checks of a staged release that need no statistics."""

from plateful.errors import DetectorUnavailable, StorageFailed, StorageFull
from plateful.inference.detector_loader import DetectorState
from plateful.inference.encoder_runner import EncoderRunner
from plateful.inference.extractor import Extractor
from plateful.recognition.snapshot import Snapshot

_MAX_WARNING_LENGTH = 200
"""The characters of an engine's warning that an error message quotes. A heuristic."""


def find_defect(active: Snapshot, staged: Extractor) -> str:
    """Return what `staged` cannot do that `active` does, or "". This loads its detector."""
    if runner := _find_new_cpu_runner(active.extractor, staged):
        warning = "; ".join(staged.get_runner_warnings(runner))
        return f"it would run on the CPU ({warning[:_MAX_WARNING_LENGTH]})"
    if detector_failure := _check_new_detector(active.extractor, staged):
        return detector_failure
    has_named_classes = any(not record.sample_count for record in active.classes)
    if has_named_classes and not staged.bundle.manifest.learner.text_aligned_columns:
        return "it cannot recognise a class by name, and some classes have no samples"
    return ""


def _find_new_cpu_runner(active: Extractor, staged: Extractor) -> EncoderRunner | None:
    """Return a runner of `staged` that adds a network to the CPU of a device that uses its GPU."""
    if all(runner.engine.backend != "tensorrt" for runner in active.runners):
        return None
    active_keys = {runner.cache_key for runner in active.runners}
    cpu_runners = (runner for runner in staged.runners if runner.engine.backend != "tensorrt")
    return next((runner for runner in cpu_runners if runner.cache_key not in active_keys), None)


def _check_new_detector(active: Extractor, staged: Extractor) -> str:
    """Load the detector of `staged`, and return its failure unless both lack the default one."""
    if staged.bundle.detector or active.detector.state is DetectorState.READY:
        try:
            staged.detector.get_network()
        except DetectorUnavailable as error:
            error_type = staged.detector.failure_type
            if error_type and issubclass(error_type, StorageFull | StorageFailed):
                raise error_type(str(error)) from None  # The release is not the cause.
            return str(error)
    return ""
