"""Real servers on loopback for the tests of `plateful watch`: HTTP, Mosquitto and MediaMTX."""

import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import pytest

from support.helpers import wait_until


def require_program(name):
    """Return the path of a program that `.ci/run` installs, or skip the test."""
    if not (path := shutil.which(name) or shutil.which(name, path="/usr/sbin")):
        pytest.skip(f"requires {name}")
    return path


@contextmanager
def serve_http(handler_type):
    """Yield the HOST:PORT of a server with `handler_type`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_type) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def _run_server(command, port, directory):
    def is_listening():
        assert process.poll() is None, f"{command[0]} exited"
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=directory) as process:
        try:
            wait_until(is_listening)
            yield
        finally:
            process.terminate()


def run_mosquitto(directory, port):
    """Return a context in which a broker runs. Its sessions persist in `directory`."""
    (config_path := directory / "mosquitto.conf").write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\n"
        f"persistence true\npersistence_location {directory}/\n"
        + "user root\n"
        * (not os.geteuid())
    )
    return _run_server([require_program("mosquitto"), "-c", config_path], port, directory)


def run_rtsp_server(directory, port, password):
    """Return a context in which an RTSP server runs, for the user `camera` with `password`."""
    permissions = [{"action": action} for action in ("publish", "read")]
    config = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "authInternalUsers": [{"user": "camera", "pass": password, "permissions": permissions}],
        "paths": {"counter": {}},
    }
    (config_path := directory / "mediamtx.yml").write_text(json.dumps(config))
    return _run_server([require_program("mediamtx"), config_path], port, directory)
