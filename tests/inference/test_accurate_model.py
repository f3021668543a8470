"""The choice of a default model, and the move of an existing device to the accurate one."""

import json
from dataclasses import replace

import pytest
import safetensors.numpy
from click.testing import CliRunner

from plateful.bundles.bundle import read_bundle
from plateful.cli import main
from plateful.engines.tensorrt.builder import build_plan
from plateful.errors import BadBundle
from plateful.inference import weights
from plateful.inference.default_bundle import add_siglip_encoder, create_default_bundle
from plateful.inference.extractor import open_extractor
from plateful.testing.daemon_process import launch_daemon
from support.gpu.gpu_double import fake_gpu
from support.helpers import DISH_LABELS, create_jpeg, create_samples, get_sample_counts
from support.random_transformer import create_random_siglip_weights

_TINY_ACCURATE_MODEL = "densenet21 + siglip2"


@pytest.fixture(scope="module")
def accurate_bundle(tmp_path_factory, tiny_accurate_weights):
    path = tmp_path_factory.mktemp("bundle") / "accurate.plateful"
    return create_default_bundle(path, tiny_accurate_weights)


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_new_device_starts_on_accurate_model_and_keeps_it(
    tmp_path, tiny_accurate_weights, monkeypatch
):
    monkeypatch.delenv("PLATEFUL_SERVE_MODEL")
    for options in ["--weights", tiny_accurate_weights], ["--model", "fast"]:
        with launch_daemon(tmp_path, *options) as daemon:
            assert daemon.client.status().model == _TINY_ACCURATE_MODEL


def test_fast_model_is_used_on_request_or_for_densenet_weights_alone(
    tmp_path, bundle, tiny_accurate_weights
):
    fast_bundle = create_default_bundle(tmp_path / "fast", tiny_accurate_weights, "fast")
    assert fast_bundle.manifest == bundle.manifest
    assert len(bundle.encoders) == 1


def test_existing_device_moves_to_accurate_model_with_its_samples(
    tmp_path, bundle, start_daemon, release_factory, tiny_accurate_weights
):
    client = start_daemon(*release_factory.trust_arguments).client
    client.learn(create_samples(*DISH_LABELS))
    path = tmp_path / "accurate.plateful"
    command = "bundle", path, "--from", bundle.path, "--weights", tiny_accurate_weights, "--json"
    assert json.loads(invoke_cli(*command).stdout)["model"] == _TINY_ACCURATE_MODEL
    assert "was not overwritten" in invoke_cli(*command).stderr
    assert read_bundle(path).encoders[0].embedding_key == bundle.encoders[0].embedding_key
    release_factory.sign_release(path, 1)
    assert invoke_cli("update", "install", path, "--server", client.target).exit_code == 0
    assert client.status().model == _TINY_ACCURATE_MODEL
    assert get_sample_counts(client) == dict.fromkeys(DISH_LABELS, 4)
    assert [client.classify(create_jpeg(dish)).label for dish in DISH_LABELS] == list(DISH_LABELS)
    assert "one image encoder" in invoke_cli("bundle", tmp_path / "twice", "--from", path).stderr


def test_add_siglip_encoder_locates_pooled_block_and_balances_variances(tmp_path, bundle):
    wide_weights = create_random_siglip_weights(768)
    safetensors.numpy.save_file(wide_weights, tmp_path / weights.SIGLIP_IMAGE.name)
    (encoder,), variance_ratios = bundle.encoders, []
    for spread in 0.005, 0.2:
        learner = replace(bundle.manifest.learner, spread=spread)
        manifest, (first, second) = add_siglip_encoder(
            replace(bundle.manifest, learner=learner), encoder, tmp_path
        )
        start = encoder.embedding_size
        assert manifest.learner.text_aligned_columns == (start, start + 768)
        variance_ratios.append(spread * (first.settings.weight / second.settings.weight) ** 2)
    assert variance_ratios[0] == pytest.approx(variance_ratios[1], rel=1e-3)


def test_other_network_is_rejected_as_siglip_weights(tmp_path, bundle, tiny_weights):
    (tmp_path / weights.SIGLIP_IMAGE.name).symlink_to(tiny_weights / weights.DENSENET.name)
    with pytest.raises(BadBundle, match="SigLIP"):
        add_siglip_encoder(bundle.manifest, bundle.encoders[0], tmp_path)


def test_weights_download_never_overwrites_other_weights(tiny_weights):
    result = invoke_cli("weights", "download", tiny_weights)
    assert "model.safetensors is not the default weights" in result.stderr


@pytest.mark.parametrize("version", ["10.3.0", "11.4.0"])
def test_accurate_bundle_passes_reference_check_on_tensorrt(
    accurate_bundle, tmp_path, monkeypatch, version
):
    monkeypatch.setattr("plateful.engines.tensorrt.is_gpu_present", lambda: True)
    with fake_gpu(version):
        (engine := open_extractor(accurate_bundle, tmp_path, "tensorrt").engine).close()
    assert (engine.backend, engine.precision) == ("tensorrt", "float16")


def test_rtx_builds_siglip_with_float32_layer_norms(tensorrt_rtx, accurate_bundle):
    graph, logger = accurate_bundle.encoders[1].graph, tensorrt_rtx.Logger()
    assert build_plan(tensorrt_rtx, graph)[0].precision == "float16"
    builder = tensorrt_rtx.Builder(logger)
    parser = tensorrt_rtx.OnnxParser(network := builder.create_network(), logger)
    assert parser.parse(graph.read_model())
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    norms = [layer for layer in layers if layer.type == tensorrt_rtx.LayerType.NORMALIZATION]
    assert {norm.get_input(0).dtype for norm in norms} == {tensorrt_rtx.float32}
