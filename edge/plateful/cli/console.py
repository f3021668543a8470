"""The `plateful console` command."""

import sys
from importlib.util import find_spec
from pathlib import Path

import click

from plateful.cli.output import EXISTING_FILE, identity_option, print_line, server_option
from plateful.client import Client
from plateful.errors import TimedOut, Unavailable


@click.command("console")
@click.option(
    "--listen",
    "listen_address",
    metavar="HOST:PORT",
    default="127.0.0.1:8750",
    show_default=True,
    help="0.0.0.0:8750 accepts connections from a phone. Any address but loopback uses TLS.",
)
@click.option(
    "--host",
    "extra_hostnames",
    metavar="NAME",
    multiple=True,
    help="Another host name or address by which browsers reach this machine. May be repeated.",
)
@click.option(
    "--certificate",
    "certificate_path",
    type=EXISTING_FILE,
    help="A PEM file with a private key and its certificate, instead of a self-signed one.",
)
@server_option
@identity_option
def serve_console(
    listen_address: str,
    extra_hostnames: tuple[str, ...],
    certificate_path: Path | None,
    server: str | None,
    identity: Path | None,
) -> None:
    """Serve the technician's web page."""
    if not all(map(find_spec, ("segno", "starlette", "uvicorn"))):
        raise click.ClickException(
            "the console's packages are not installed. In Plateful's source directory, run: "
            "pip install '.[console]'"
        )
    import segno

    from plateful.console.server import ConsoleServer

    with Client(server, identity=identity, role="technician", retry_for=2) as client:
        http_server = ConsoleServer(client, listen_address, extra_hostnames, certificate_path)
        try:
            client.status()
        except (Unavailable, TimedOut) as error:
            print_line(f"The page will work once the daemon is available: {error}", to_stderr=True)
        login_url, *alternative_urls = map(http_server.format_login_url, http_server.hostnames)
        print_line(f"Open {login_url}")
        if http_server.is_loopback:
            print_line(f"For a phone, start the console with --listen 0.0.0.0:{http_server.port}")
        else:
            for url in alternative_urls:
                print_line(f"  or {url}")
            segno.make(login_url).terminal(compact="utf" in sys.stdout.encoding.lower())
        if http_server.certificate_fingerprint:
            print_line(
                "The browser will warn of a self-signed certificate. Continue if its SHA-256 is"
            )
            print_line(f"  {http_server.certificate_fingerprint}")
        print_line(
            "Anyone with the link can teach this device, until you stop the console with Ctrl+C."
        )
        http_server.serve_forever()


COMMANDS = [serve_console]
