"""The `plateful certs` commands."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from plateful.cli.output import (
    EXISTING_FILE,
    Output,
    client_command,
    json_option,
    message_to_dict,
    print_line,
)
from plateful.client import Client
from plateful.domain import names
from plateful.rpc.roles import ROLES

if TYPE_CHECKING:
    from plateful.rpc.authority import CertificateAuthority
    from plateful.rpc.certificates import Principal

_authority_option = click.option(
    "--authority",
    "authority_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="authority",
    show_default=True,
    help="The certificate authority's directory. Its key can issue any role, so do not store it "
    "on a device.",
)
_output_option = click.option(
    "--out",
    "output_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="By default NAME.pem.",
)
_VALIDITY_DAYS = click.IntRange(1, 9000)


@click.group("certs")
def manage_certificates() -> None:
    """Issue, renew and revoke the certificates for mutual TLS."""


@manage_certificates.command("issue")
@click.argument("name")
@click.option("--role", "roles", type=click.Choice(ROLES), multiple=True, help="For a client.")
@click.option(
    "--host", "hosts", multiple=True, help="For a device: a host name or IP that clients use."
)
@click.option("--days", type=_VALIDITY_DAYS, default=3650, show_default=True)
@_output_option
@_authority_option
def issue_certificate(
    name: str,
    roles: tuple[str, ...],
    hosts: tuple[str, ...],
    days: int,
    output_path: Path | None,
    authority_directory: Path,
) -> None:
    """Write NAME.pem, for --identity. The first call creates the certificate authority.

    A kiosk classifies, a corrector also corrects, a technician also teaches, and an operator
    updates. --role and --host may be repeated. A name can be issued again once its certificate
    is revoked or has expired.
    """
    from plateful.rpc.authority import CertificateAuthority

    if bool(roles) == bool(hosts):
        raise click.UsageError("pass either --role, for a client, or --host, for a device")
    is_new = not authority_directory.exists()
    authority = CertificateAuthority(authority_directory, create=True)
    if is_new:
        print_line(f"Created a certificate authority in {authority_directory}.")
    output_path = output_path or Path(f"{name}.pem")
    holder = authority.issue_certificate(name, roles, hosts, days, output_path)
    _print_issued_identity(authority, holder, output_path)


@manage_certificates.command("renew")
@click.argument("name")
@click.option("--days", type=_VALIDITY_DAYS, help="By default the previous certificate's validity.")
@_output_option
@_authority_option
def renew_certificate(
    name: str, days: int | None, output_path: Path | None, authority_directory: Path
) -> None:
    """Write NAME.pem with a new key and expiry, and the same roles or hosts.

    Copy it over the holder's file: a running daemon reloads it. The previous certificate
    stays valid until it expires, so revoke and issue instead if its key has leaked.
    """
    from plateful.rpc.authority import CertificateAuthority

    authority, output_path = (
        CertificateAuthority(authority_directory),
        output_path or Path(f"{name}.pem"),
    )
    holder = authority.renew_certificate(name, days, output_path)
    _print_issued_identity(authority, holder, output_path)


def _print_issued_identity(
    authority: "CertificateAuthority", holder: "Principal", path: Path
) -> None:
    print_line(f"Wrote {path}, valid until {holder.expiry:%Y-%m-%d}. It contains a private key.")
    _print_expiry_warnings(authority, holder.serial)


def _print_expiry_warnings(authority: "CertificateAuthority", excluded_serial: int = 0) -> None:
    from plateful.rpc.certificates import describe_expiry

    excluded = authority.list_revoked() | {excluded_serial}
    for holder in authority.list_issued():
        if holder.serial not in excluded and (warning := describe_expiry(holder)):
            print_line(f"Warning: {warning}", to_stderr=True)


@manage_certificates.command("list")
@_authority_option
@json_option
def list_certificates(authority_directory: Path, as_json: bool) -> None:
    """List the issued certificates."""
    from plateful.rpc.authority import CertificateAuthority

    authority = CertificateAuthority(authority_directory)
    revoked = authority.list_revoked()
    Output(as_json).print_table(
        authority.list_issued(),
        lambda holder: {
            "name": holder.name,
            "roles": sorted(holder.roles),
            "revoked": holder.serial in revoked,
            "expires": f"{holder.expiry:%Y-%m-%dT%H:%M:%SZ}",
        },
        {
            "Name": lambda holder: holder.name,
            "Roles": lambda holder: ", ".join(sorted(holder.roles)) or "(a device)",
            "Revoked": lambda holder: "yes" if holder.serial in revoked else "",
            "Expires": lambda holder: f"{holder.expiry:%Y-%m-%d}",
        },
    )
    _print_expiry_warnings(authority)


@manage_certificates.command("revoke")
@click.argument("name")
@_authority_option
def revoke_certificates(name: str, authority_directory: Path) -> None:
    """Add NAME's certificates to the revocation list. Then send the list to each device."""
    from plateful.rpc.authority import CertificateAuthority

    authority = CertificateAuthority(authority_directory)
    authority.revoke_certificates(name)
    print_line(f"To apply it, run `plateful certs send {authority.crl_path}` for each device.")


@manage_certificates.command("send")
@click.argument("file", type=EXISTING_FILE)
@client_command
def send_revocation_list(client: Client, output: Output, file: Path) -> None:
    """Send the revocation list to a device."""
    status = client.revoke(file.read_bytes())
    certificate_count = names.format_count(status.revoked_certificates, "certificate")
    output.print_record(message_to_dict(status), f"The device now rejects {certificate_count}.")


COMMANDS = [manage_certificates]
