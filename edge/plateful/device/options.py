"""`DeviceOptions`: a device's configuration, and the extractors that it determines."""

from dataclasses import dataclass, replace
from pathlib import Path

from plateful import limits
from plateful.device.data_directory import DataDirectory
from plateful.domain.models import ModelName
from plateful.domain.release_state import Slot
from plateful.domain.review import ReviewScope
from plateful.errors import BadRequest
from plateful.inference.detector_loader import DefaultDetector, DetectorLoader
from plateful.inference.extractor import Extractor, open_extractor
from plateful.inference.network_runner import Backend, Precision
from plateful.learning.settings import Variant


@dataclass(frozen=True)
class DeviceOptions:
    """The options of `plateful serve` that configure the device."""

    data: Path
    bundle: Path | None = None
    weights: Path | None = None
    backend: Backend = "auto"
    precision: Precision = "auto"
    learner: Variant | None = None
    ball_budget: int = 0
    storage_budget: int = limits.DEFAULT_STORAGE_BUDGET_BYTES
    trust: tuple[Path, ...] = ()
    review_queue: ReviewScope = "corrections"
    review_days: int = limits.DEFAULT_REVIEW_DAYS
    model: ModelName | None = None

    @property
    def default_detector(self) -> DefaultDetector:
        """The detector for a bundle that has none."""
        directory = self.weights if self.weights and self.weights.is_dir() else None
        return DefaultDetector(DataDirectory(self.data).detector_path, directory)

    def open_extractor(self, slot: Slot, detector: DetectorLoader | None = None) -> Extractor:
        """Return an extractor for the bundle in `slot`. This may build an engine.

        It shares `detector` if that suits the bundle; a new detector is not started.
        """
        data_directory = DataDirectory(self.data)
        bundle = data_directory.load_bundle(slot)
        if self.learner or self.ball_budget:
            defaults = bundle.manifest.learner
            try:
                settings = replace(
                    defaults, variant=self.learner or defaults.variant, budget=self.ball_budget
                )
            except ValueError as error:
                raise BadRequest(str(error)) from None
            bundle = replace(bundle, manifest=replace(bundle.manifest, learner=settings))
        engine_options = data_directory.engine_directory, self.backend, self.precision
        if not (detector and detector.can_serve(bundle)):
            detector = DetectorLoader(bundle, self.default_detector, *engine_options)
        return open_extractor(bundle, *engine_options, detector)
