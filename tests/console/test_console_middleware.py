"""Tests of the console's token, Host and Origin validation."""

from urllib.parse import urlsplit

from console_helpers import send_request

from plateful.console.handlers import HANDLERS
from support.helpers import get_sample_counts


def test_only_static_files_are_served_without_token(console):
    for route in (*HANDLERS, "NormalizeImage"):
        for credentials in "", "Bearer ", "Bearer wrong", "Bearer é":
            assert send_request(console, f"/api/{route}", Authorization=credentials).status == 401
    assert send_request(console, "/api/GetStatus").status == 200
    response = send_request(console, "/", method="GET", Authorization="")
    assert b"<title>Plateful" in response.body
    assert "default-src 'self'" in response.headers["Content-Security-Policy"]
    assert send_request(console, "/../middleware.py", method="GET").status == 404


def test_unknown_host_and_cross_origin_requests_are_rejected(client, console):
    port, path, body = urlsplit(console.login_url).port, "/api/ForgetClass", {"label": "rice"}
    for host in "shop.example", f"localhost.example:{port}", f"127.0.0.1.example:{port}", "":
        assert send_request(console, path, body, Host=host).status == 403
        assert send_request(console, "/", method="GET", Host=host).status == 403
    for origin in "https://shop.example", "null", "http://127.0.0.1:1":
        assert send_request(console, path, body, Origin=origin).status == 403
    assert "rice" in get_sample_counts(client)
    tunnel_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert send_request(console, path, body, **tunnel_headers).status == 200
    assert next(client.history()).actor == "local as technician"
