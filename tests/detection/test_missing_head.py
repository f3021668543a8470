"""A device whose trays cannot be fitted yet, because the detector network is not loaded."""

from contextlib import closing

from plateful.domain.detections import Detections
from plateful.errors import DetectorUnavailable
from plateful.inference.extractor import open_extractor
from plateful.recognition.bill import ReviewReason
from plateful.recognition.classification import ClassifyOptions
from plateful.services.changes.learn import LearnSamples
from plateful.services.container import Services
from plateful.storage.database import Database
from support.trays import create_trays


def test_head_waits_for_detector_and_flags_bills_meanwhile(bundle, tmp_path, monkeypatch):
    def fail_loading():
        raise DetectorUnavailable("no weights")

    items, jpeg = create_trays()[0]
    with closing(Database(tmp_path / "samples.sqlite")) as database:
        services = Services(database, extractor := open_extractor(bundle, tmp_path))
        with monkeypatch.context() as patch:
            patch.setattr(extractor.detector, "get_network", fail_loading)
            samples = services.preparer.prepare_tray(
                Detections.from_labelled_boxes(items), "", jpeg
            )
            services.change_runner.apply_change(LearnSamples(samples))
            services.refitter.refit_models()
            assert services.recognizer.snapshot.is_head_missing

        services = Services(database, extractor)  # A restart does not wait for the detector.
        assert extractor.detector.network is None
        bill = services.recognizer.compute_bill(jpeg, ClassifyOptions())
        assert ReviewReason.UNCERTAIN_COUNT in bill.detection_reasons
        services.refitter.refit_models()
        assert not services.recognizer.snapshot.is_refit_pending
        assert services.recognizer.snapshot.head_weights is not None
