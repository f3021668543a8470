"""The compared methods, in four groups: networks, fusions, learners and classical."""

import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path

import numpy as np

from plateful.bundles.bundle import Bundle
from plateful.domain import names
from plateful.domain.arrays import BoolArray, FloatArray
from plateful.imaging.preprocess import Preprocessing
from plateful.inference.extractor import open_extractor
from plateful.learning.concatenation import fuse_embeddings
from plateful.learning.fusion import SIMILARITY_MEASURES, FusedCover
from plateful.learning.settings import Fusion, LearnerSettings
from plateful_trainer.comparison.classifiers import CLASSIFIERS, GridSearchLearner
from plateful_trainer.comparison.descriptors import DESCRIPTORS, Descriptor
from plateful_trainer.comparison.experiment import (
    Experiment,
    FeatureSet,
    MethodResult,
    combine_feature_sets,
    measure_median_seconds,
)
from plateful_trainer.comparison.learners import ABACOC_VARIANTS, BASELINES, DeviceLearner, Learner
from plateful_trainer.datasets.records import ImageSet
from plateful_trainer.export.bundle_cache import NetworkSource, load_or_build_bundle
from plateful_trainer.export.bundle_fusion import (
    DEFAULT_TEMPLATE_MEASURE,
    compute_member_weights,
    fuse_settings,
)
from plateful_trainer.export.feature_mask import compute_importances, select_top_features
from plateful_trainer.models.features import extract_features
from plateful_trainer.reporting.failures import capture_error, unwrap_result
from plateful_trainer.reporting.progress import log_message, map_in_parallel

_FUSION_RULE_NAMES: dict[Fusion, str] = {
    "concatenate": "concatenated",
    "average": "averaged",
    DEFAULT_TEMPLATE_MEASURE: f"by decision templates ({DEFAULT_TEMPLATE_MEASURE.upper()})",
}


@dataclass(frozen=True)
class NetworkFeatures:
    """A network's bundle, its unmasked features and the engine that extracted them."""

    bundle: Bundle
    features: FeatureSet
    engine: str

    def compute_embeddings(self, mask: BoolArray | None = None) -> FeatureSet:
        """Return the embeddings under `mask`, by default the bundle's."""
        embed = (self.bundle if mask is None else self.bundle.with_mask(mask)).compute_embeddings
        features = self.features
        return replace(features, train=embed(features.train), test=embed(features.test))


def _run_method(
    result: MethodResult, evaluate: Callable[[MethodResult], MethodResult]
) -> MethodResult:
    """Return `evaluate(result)`, or a result with the error message if that fails."""
    outcome = capture_error(evaluate, result)
    if isinstance(outcome, str):
        outcome = MethodResult(result.group, result.name, why_not=names.format_path(outcome))
    log_message(f"{outcome.name}: {outcome.why_not or format(outcome.top1, '.1%')}")
    return outcome


class Comparison:
    """The methods on one dataset. Each network extracts its features once, on first use."""

    def __init__(
        self,
        train: ImageSet,
        test: ImageSet,
        networks: Sequence[NetworkSource],
        dataset_paths: Sequence[Path],
        cache_directory: Path,
    ) -> None:
        self.networks, self.dataset_paths = networks, dataset_paths
        self.cache_directory = cache_directory
        decode_seconds = measure_median_seconds(
            lambda path: Preprocessing()(path.read_bytes()), test.paths
        )
        self.experiment = Experiment(train, test, decode_seconds)
        self._features_by_network: dict[NetworkSource, NetworkFeatures | str] = {}

    def get_features(self, network: NetworkSource) -> NetworkFeatures | str:
        """Return the cached features of `network`, or the error message of their extraction."""
        if network not in self._features_by_network:
            log_message(f"Extracting features with {names.format_path(network)}")
            self._features_by_network[network] = capture_error(self._extract_features, network)
        return self._features_by_network[network]

    def _extract_features(self, network: NetworkSource) -> NetworkFeatures:
        bundle = load_or_build_bundle(network, self.cache_directory)
        with tempfile.TemporaryDirectory() as engine_directory:
            extractor = open_extractor(bundle, Path(engine_directory))
        extract = partial(extract_features, extractor, cache_directory=self.cache_directory)
        with closing(extractor.engine) as engine:
            train = extract(self.experiment.train.paths, as_samples=True)[0]
            test = extract(self.experiment.test.paths)[0]
            seconds = self._time_extraction(
                bundle.preprocess_source,
                lambda batches: bundle.compute_embeddings(extractor.compute_features(batches)),
            )
        return NetworkFeatures(
            bundle,
            FeatureSet(train, test, seconds, bundle.path.stat().st_size),
            f"{engine.device}: {engine.backend}, {engine.precision}",
        )

    def _time_extraction[InputT](
        self, preprocess: Callable[[bytes], InputT], extract: Callable[[InputT], FloatArray]
    ) -> float:
        images = (preprocess(path.read_bytes()) for path in self.experiment.test.paths)
        return measure_median_seconds(extract, images)

    def _iterate_usable_networks(self) -> Iterator[NetworkSource]:
        return (n for n in self.networks if not isinstance(self.get_features(n), str))

    def _format_command(self, networks: Sequence[NetworkSource], *options: str) -> str:
        """Return the shell command that builds, or for one bundle serves, `networks`."""
        sources = [str(n.absolute()) if isinstance(n, Path) else n for n in networks]
        if len(networks) == 1 and isinstance(networks[0], Path):
            return shlex.join(["plateful", "serve", "--bundle", *sources, *options])
        arguments = ["fuse", *sources] if len(networks) > 1 else ["bundle", "--backbone", *sources]
        if any(isinstance(network, str) for network in networks):
            for path in self.dataset_paths:
                arguments += ["--photos", str(path.absolute())]
        return shlex.join(["plateful-train", *arguments, *options, "--out", "chosen.plateful"])

    def evaluate_networks(self) -> Iterator[MethodResult]:
        """Yield a result for each network, with its bundle's learner."""
        for network in self.networks:
            command = self._format_command([network])
            result = MethodResult("networks", names.format_path(network), command)
            yield _run_method(result, partial(self._evaluate_network, network))

    def _evaluate_network(self, network: NetworkSource, result: MethodResult) -> MethodResult:
        features = unwrap_result(self.get_features(network))
        manifest = features.bundle.manifest
        result = replace(result, details={"model": manifest.model, "engine": features.engine})
        learner = DeviceLearner(manifest.learner)
        return self.experiment.evaluate_learner(result, learner, features.compute_embeddings())

    def evaluate_fusions(self) -> Iterator[MethodResult]:
        """Yield a result for each rule, on each pair of networks and on all usable networks."""
        groups: list[Sequence[NetworkSource]] = list(combinations(self.networks, 2))
        if len(usable_networks := list(self._iterate_usable_networks())) > 2:
            groups.append(usable_networks)
        for group in groups:
            for rule, rule_name in _FUSION_RULE_NAMES.items():
                name = f"{' + '.join(map(names.format_path, group))}, {rule_name}"
                result = MethodResult("fusions", name, self._format_command(group, "--rule", rule))
                yield _run_method(result, partial(self._evaluate_fusion, group, rule))

    def _evaluate_fusion(
        self, networks: Sequence[NetworkSource], rule: Fusion, result: MethodResult
    ) -> MethodResult:
        members = [unwrap_result(self.get_features(network)) for network in networks]
        bundles = [member.bundle for member in members]
        learner = DeviceLearner(fuse_settings(bundles, rule))
        embeddings = combine_feature_sets(
            [member.compute_embeddings() for member in members],
            partial(fuse_embeddings, weights=compute_member_weights(bundles)),
        )
        result = self.experiment.evaluate_learner(result, learner, embeddings)
        if rule in SIMILARITY_MEASURES and isinstance(fused := learner.model.cover, FusedCover):
            top1_by_measure = {
                measure: self.experiment.compute_top1(
                    replace(fused, rule=measure).compute_scores(embeddings.test)
                )
                for measure in SIMILARITY_MEASURES
            }
            network_names = list(map(names.format_path, networks))
            return replace(result, details={"networks": network_names, "measures": top1_by_measure})
        return result

    @cached_property
    def base_network(self) -> NetworkSource:
        """The network whose features the learners share: the first usable one."""
        return next(self._iterate_usable_networks(), self.networks[0])

    def evaluate_learners(self) -> Iterator[MethodResult]:
        """Yield a result for each device learner with and without a mask, and each baseline."""
        base = self.get_features(self.base_network)
        masked = capture_error(lambda: self._embed_with_fitted_mask(unwrap_result(base)))
        unmasked = capture_error(lambda: self._embed_without_mask(unwrap_result(base)))
        for name, settings in ({"Plateful": LearnerSettings()} | ABACOC_VARIANTS).items():
            for suffix, embeddings, options in (
                ("with the mask", masked, []),
                ("without the mask", unmasked, ["--no-mask"]),
            ):
                command = ""
                if isinstance(self.base_network, str) and not settings.budget:
                    command = self._format_command(
                        [self.base_network], "--learner", settings.variant, *options
                    )
                create_learner = partial(self._create_device_learner, settings)
                yield _run_method(
                    MethodResult("learners", f"{name}, {suffix}", command),
                    partial(self._evaluate_learner, create_learner, embeddings),
                )
        embeddings = capture_error(lambda: unwrap_result(base).compute_embeddings())
        for name, create_baseline in BASELINES.items():
            evaluate = partial(self._evaluate_learner, create_baseline, embeddings)
            yield _run_method(MethodResult("learners", name), evaluate)

    def _embed_with_fitted_mask(self, network: NetworkFeatures) -> FeatureSet:
        labels = self.experiment.train.labels
        importances = compute_importances(network.bundle, network.features.train, labels)
        return network.compute_embeddings(network.bundle.mask & select_top_features(importances))

    def _embed_without_mask(self, network: NetworkFeatures) -> FeatureSet:
        return network.compute_embeddings(np.ones_like(network.bundle.mask))

    def _create_device_learner(self, settings: LearnerSettings) -> Learner:
        manifest = unwrap_result(self.get_features(self.base_network)).bundle.manifest
        return DeviceLearner(replace(settings, spread=manifest.learner.spread))

    def _evaluate_learner(
        self,
        create_learner: Callable[[], Learner],
        embeddings_or_error: FeatureSet | str,
        result: MethodResult,
    ) -> MethodResult:
        embeddings = unwrap_result(embeddings_or_error)
        network_name, feature_count = names.format_path(self.base_network), embeddings.test.shape[1]
        result = replace(result, details={"network": network_name, "features": feature_count})
        return self.experiment.evaluate_learner(result, create_learner(), embeddings)

    def evaluate_classical(
        self, descriptor_names: Sequence[str] = tuple(DESCRIPTORS)
    ) -> Iterator[MethodResult]:
        """Yield a result for each descriptor and classifier, and for a multiple-kernel SVM."""
        features_by_name = {
            name: capture_error(self._extract_descriptor, DESCRIPTORS[name])
            for name in descriptor_names
        }
        for name, features in features_by_name.items():
            for classifier_name in CLASSIFIERS:
                yield _run_method(
                    MethodResult("classical", f"{name}, {classifier_name}"),
                    partial(self._evaluate_classifier, classifier_name, {name: features}),
                )
        usable = {name: f for name, f in features_by_name.items() if not isinstance(f, str)}
        yield _run_method(
            MethodResult("classical", "All descriptors, SVM on weighted kernels"),
            partial(self._evaluate_classifier, "SVM", usable or features_by_name),
        )

    def _extract_descriptor(self, prototype: Descriptor) -> FeatureSet:
        descriptor, preprocessing = replace(prototype), Preprocessing()

        def extract_image(path: Path) -> FloatArray:
            return descriptor.extract_features(preprocessing(path.read_bytes()))

        train, test = (
            list(map_in_parallel(extract_image, images.paths, "Extracting descriptors"))
            for images in (self.experiment.train, self.experiment.test)
        )
        descriptor.fit_codebook(train)
        return FeatureSet(
            np.stack(list(map(descriptor.encode_features, train))),
            np.stack(list(map(descriptor.encode_features, test))),
            self._time_extraction(
                preprocessing,
                lambda pixels: descriptor.encode_features(descriptor.extract_features(pixels)),
            ),
            descriptor.codebook.cluster_centers_.nbytes if descriptor.codebook else 0,
        )

    def _evaluate_classifier(
        self,
        classifier_name: str,
        features_by_name: Mapping[str, FeatureSet | str],
        result: MethodResult,
    ) -> MethodResult:
        feature_sets = [unwrap_result(features) for features in features_by_name.values()]
        blocks, labels = [features.train for features in feature_sets], self.experiment.train.labels
        learner = GridSearchLearner(CLASSIFIERS[classifier_name], blocks, labels)
        features = combine_feature_sets(feature_sets)
        result = self.experiment.evaluate_learner(result, learner, features)
        details = dict(learner.best_params)
        if len(feature_sets) > 1:
            weights = learner.estimator[0].weights_
            details["kernel_weights"] = dict(zip(features_by_name, weights, strict=True))
        return replace(result, details=details)
