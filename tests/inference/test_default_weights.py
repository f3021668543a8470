"""The download of pinned weights, from a local server that stands in for the model hub."""

import hashlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from plateful.errors import BadBundle, NoWeights
from plateful.inference import weights
from plateful.inference.tensor_files import TensorFile, select_tensors
from plateful.inference.weights import WeightsFile, fetch_weights, find_weights, save_weights

_TENSOR_BYTES = 200_000
_TENSORS = {
    name: np.random.default_rng(seed).random(_TENSOR_BYTES // 4, np.float32)
    for seed, name in enumerate(["head.weight", "text.weight", "vision.bias", "vision.weight"])
}
_HUB_FILE = safetensors.numpy.save(_TENSORS)
_REVISION = "1" * 40


def describe_file(prefixes):
    content = _HUB_FILE
    if prefixes:
        header, ranges = select_tensors(lambda start, stop: [_HUB_FILE[start:stop]], prefixes)
        content = header + b"".join(_HUB_FILE[start:stop] for start, stop in ranges)
    digest = hashlib.sha256(content).hexdigest()
    return WeightsFile("net.safetensors", "owner/net", _REVISION, len(content), digest, prefixes)


SUBSET, WHOLE_FILE = describe_file(("head.", "vision.")), describe_file(())


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if self.path != f"/owner/net/resolve/{_REVISION}/model.safetensors":
            return self.send_error(404)
        if hub.sent_bytes >= hub.total_limit:
            return self.send_error(503)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = hub.content if hub.ignores_ranges else hub.content[first : last + 1]
        self.send_response(200 if hub.ignores_ranges else 206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        hub.sent_bytes += len(body[: hub.response_limit])
        self.wfile.write(body[: hub.response_limit])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local hub with one file, and empty caches. Its attributes inject faults."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.content, server.sent_bytes, server.ignores_ranges = _HUB_FILE, 0, False
        server.total_limit = server.response_limit = 10**9
        template = "/{repo_id}/resolve/{revision}/{filename}"
        url_template = f"http://127.0.0.1:{server.server_port}{template}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def assert_has_subset(path):
    for tensors in TensorFile(path), safetensors.numpy.load_file(path):
        assert set(tensors) == set(_TENSORS) - {"text.weight"}
        assert all(np.array_equal(values, _TENSORS[name]) for name, values in tensors.items())


def test_first_start_downloads_at_most_1_gb():
    assert sum(f.size for f in (weights.DENSENET, weights.SIGLIP_IMAGE, weights.OWLVIT)) <= 10**9


def test_fetch_weights_downloads_selected_tensors_once_with_progress(hub, caplog):
    caplog.set_level(logging.INFO)
    assert find_weights(SUBSET) is None
    with ThreadPoolExecutor(3) as executor:
        (path,) = set(executor.map(fetch_weights, [SUBSET] * 3))
    assert_has_subset(path)
    assert fetch_weights(SUBSET) == path
    assert hub.sent_bytes == len(_HUB_FILE) - _TENSOR_BYTES
    assert "downloading net.safetensors: 1 of 1 MB" in caplog.text


@pytest.mark.parametrize("file", [SUBSET, WHOLE_FILE])
def test_fetch_weights_resumes_after_dropped_connections_and_outage(hub, file):
    hub.response_limit, hub.total_limit = 70_000, 300_000
    with pytest.raises(NoWeights, match=r"503.*plateful weights download"):
        fetch_weights(file)
    assert find_weights(file) is None
    hub.total_limit = 10**9
    assert hashlib.sha256(fetch_weights(file).read_bytes()).hexdigest() == file.sha256
    assert hub.sent_bytes < file.size + 2000


def test_fetch_weights_tolerates_server_that_ignores_ranges(hub):
    hub.ignores_ranges = True
    assert_has_subset(fetch_weights(SUBSET))


@pytest.mark.parametrize("content", [_HUB_FILE[:-1] + b"x", b"<html>Sign in</html>"], ids=len)
def test_fetch_weights_rejects_other_content_and_recovers(hub, content):
    hub.content = content
    with pytest.raises(NoWeights, match="expected"):
        fetch_weights(SUBSET)
    hub.content = _HUB_FILE
    assert_has_subset(fetch_weights(SUBSET))


def test_fetch_weights_reports_missing_revision(hub):
    with pytest.raises(NoWeights, match="404"):
        fetch_weights(replace(SUBSET, revision="2" * 40))


def test_fetch_weights_replaces_corrupt_cached_file(hub):
    path = fetch_weights(SUBSET)
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    assert_has_subset(fetch_weights(SUBSET))


def test_complete_file_in_hub_cache_needs_no_download(hub, tmp_path):
    path = tmp_path / f"hub/models--owner--net/snapshots/{_REVISION}/model.safetensors"
    path.parent.mkdir(parents=True)
    path.write_bytes(_HUB_FILE)
    assert fetch_weights(SUBSET) == fetch_weights(WHOLE_FILE) == path
    assert_has_subset(saved_path := save_weights(SUBSET, tmp_path / "offline"))
    path.unlink()
    assert fetch_weights(SUBSET, tmp_path / "offline") == saved_path
    assert hub.sent_bytes == 0


@pytest.mark.parametrize("content", [b"", b"text" * 9, _HUB_FILE[:-1]], ids=len)
def test_tensor_file_rejects_incomplete_file(tmp_path, content):
    (path := tmp_path / "net.safetensors").write_bytes(content)
    with pytest.raises(BadBundle, match="cannot read the weights"):
        TensorFile(path)
