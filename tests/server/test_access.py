"""Mutual TLS, roles and revocation."""

import json
import ssl
import urllib.request
from types import SimpleNamespace

import grpc
import pytest
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc

from plateful import errors
from plateful.cli import main
from plateful.client import Client
from plateful.rpc import roles
from plateful.rpc.authority import CertificateAuthority
from plateful.rpc.certificates import Identity
from plateful.testing.daemon_process import launch_daemon
from plateful.v1 import (
    catalog_pb2,
    decisions_pb2,
    kiosk_pb2,
    operator_pb2,
    review_pb2,
    technician_pb2,
)
from support.helpers import DISH_LABELS, create_jpeg, create_samples, find_free_port, run_cli

METHODS = [
    f"{service.name}/{method.name}"
    for module in (catalog_pb2, decisions_pb2, kiosk_pb2, technician_pb2, operator_pb2, review_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


def is_allowed(role, method):
    """Return whether `role` may call `method`, independently of roles.py."""
    service, name = method.split("/")
    return (
        name == "GetStatus"
        or (
            {
                "kiosk": service == "Kiosk" and name != "Correct",
                "corrector": service == "Kiosk",
                "technician": service != "Operator" and name != "ApplyCatalogFile",
                "operator": service in ("Operator", "DecisionService", "CatalogService")
                or name == "ListChanges",
            }[role]
        )
    )


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, bundle):
    directory = tmp_path_factory.mktemp("deployment")

    def issue_identity(name, *options):
        path_options = [
            "--authority",
            str(directory / "ca"),
            "--out",
            str(directory / f"{name}.pem"),
        ]
        assert (
            CliRunner().invoke(main, ["certs", "issue", name, *path_options, *options]).exit_code
            == 0
        )
        return directory / f"{name}.pem"

    address, metrics = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
    serve_options = [
        "--bundle",
        bundle.path,
        "--identity",
        issue_identity("device", "--host", "127.0.0.1"),
    ]
    for role in roles.ROLES:
        issue_identity(role, "--role", role)
    with launch_daemon(
        directory / "data", *serve_options, "--listen", address, "--metrics", metrics
    ) as daemon:
        daemon.client.learn(create_samples(*DISH_LABELS))

        def create_client(name, **options):
            return Client(address, identity=directory / f"{name}.pem", **options)

        yield SimpleNamespace(**locals())


def get_status_code(client, method):
    call = client._channel.stream_stream(f"/plateful.v1.{method}")
    # An empty request, or a nonexistent id in field 1, so that no call changes any state.
    request = b"\x08\x7f" if method.endswith(("Undo", "RollBack")) else b""
    try:
        list(call(iter([request]), 30, client._metadata))
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


@pytest.mark.parametrize("role", roles.ROLES)
def test_role_permits_exactly_its_methods(deployment, role):
    with (
        deployment.create_client(role) as remote,
        Client(deployment.daemon.client.target, role=role) as restricted,
    ):
        for client in remote, restricted:
            codes = {method: get_status_code(client, method) for method in METHODS}
            denied = {
                method
                for method, code in codes.items()
                if code == grpc.StatusCode.PERMISSION_DENIED
            }
            assert denied == {method for method in METHODS if not is_allowed(role, method)}
            assert grpc.StatusCode.UNAVAILABLE not in codes.values()
            health_pb2_grpc.HealthStub(client._channel).Check(health_pb2.HealthCheckRequest())


def test_fleet_sync_connects_with_identity(deployment):
    def run_sync(role):
        identity = str(deployment.directory / f"{role}.pem")
        options = "--json", "--identity", identity, "--from", deployment.daemon.client.target
        result = CliRunner().invoke(main, ["fleet", "sync", *options, deployment.address])
        return result.exit_code, json.loads(result.stdout)["state"]

    assert (run_sync("operator"), run_sync("kiosk")) == ((0, "source"), (1, "failed"))


def test_undo_without_id_reverts_callers_own_change(deployment):
    deployment.issue_identity("colleague", "--role", "technician")
    with (
        deployment.create_client("technician") as client,
        deployment.create_client("colleague") as colleague,
    ):
        with pytest.raises(errors.CannotUndo, match="specify its id"):
            colleague.undo()
        client.set_menu("own", ["rice"])
        colleague.set_menu("other", ["rice"])
        client.undo()
        assert [menu.name for menu in client.menus()] == ["other"]
        colleague.undo()
        assert list(client.menus()) == []


def test_every_method_is_assigned_to_a_role():
    assert set().union(*roles.METHODS_BY_ROLE.values()) == set(METHODS)


def test_role_header_grants_no_additional_role(deployment):
    with (
        deployment.create_client("kiosk", role="technician") as client,
        pytest.raises(errors.WrongRole),
    ):
        client.forget("rice")


def test_tls_rejects_missing_foreign_and_device_certificates(deployment, tmp_path):
    CertificateAuthority(tmp_path / "ca", create=True).issue_certificate(
        "x", ["operator"], [], 1, tmp_path / "x.pem"
    )
    foreign_identity, device = (
        Identity.read(tmp_path / "x.pem"),
        deployment.directory / "device.pem",
    )
    device_identity = Identity.read(device, device=True)
    for key_pair in (
        (),
        (foreign_identity.key, foreign_identity.certificate),
        (device_identity.key, device_identity.certificate),
    ):
        credentials = grpc.ssl_channel_credentials(device_identity.authority, *key_pair)
        with grpc.secure_channel(deployment.address, credentials) as channel:
            client = SimpleNamespace(_channel=channel, _metadata=None)
            assert get_status_code(client, "Operator/GetStatus") == grpc.StatusCode.UNAVAILABLE
    for identity, remedy in (None, "--identity"), (tmp_path / "x.pem", "one authority"):
        raises_unavailable = pytest.raises(errors.Unavailable, match=remedy)
        with Client(deployment.address, identity=identity) as client, raises_unavailable:
            client.status()
    with pytest.raises(errors.BadKey, match="no role"):
        Client(deployment.address, identity=device)


def test_metrics_require_client_certificate(deployment):
    context = ssl.create_default_context(cafile=deployment.directory / "ca/authority.crt")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with pytest.raises(OSError):  # noqa: PT011
        opener.open(f"https://{deployment.metrics}/metrics")
    context.load_cert_chain(deployment.directory / "operator.pem")
    assert b"plateful_release 0.0" in opener.open(f"https://{deployment.metrics}/metrics").read()


def test_revocation_applies_immediately_and_is_recorded_in_history(deployment, tmp_path):
    deployment.issue_identity("Ana", "--role", "technician", "--role", "operator")
    authority = CertificateAuthority(deployment.directory / "ca")
    authority.revoke_certificates("device")
    older_crl = authority.crl_path.read_bytes()
    with deployment.create_client("Ana") as ana, deployment.create_client("operator") as operator:
        assert ana.learn(create_samples("blueberries")).change.actor == "Ana"

        def generate_samples_then_revoke():
            yield from create_samples("tomato soup")
            assert (
                run_cli("certs", "revoke", "ana", "--authority", authority.directory).returncode
                == 0
            )
            operator_options = (
                "--server",
                deployment.address,
                "--identity",
                deployment.directory / "operator.pem",
            )
            assert run_cli("certs", "send", authority.crl_path, *operator_options).returncode == 0

        with pytest.raises(errors.Revoked):
            ana.learn(generate_samples_then_revoke())
        assert operator.revoke(older_crl).revoked_certificates == 2
        with pytest.raises(errors.Revoked):
            ana.classify(create_jpeg("rice"))
        latest = next(operator.history())
        assert (latest.kind, latest.actor) == ("revocation", "operator")

        (other_authority := CertificateAuthority(tmp_path, create=True)).issue_certificate(
            "x", ["kiosk"], [], 1, tmp_path / "x.pem"
        )
        other_authority.revoke_certificates("x")
        with pytest.raises(errors.BadKey):
            operator.revoke(other_authority.crl_path.read_bytes())
        operator.back_up(tmp_path / "backup")
    list_output = run_cli("certs", "list", "--json", "--authority", authority.directory).stdout
    (row,) = (row for row in map(json.loads, list_output.splitlines()) if row["name"] == "Ana")
    assert (row["roles"], row["revoked"]) == (["operator", "technician"], True)
    run_cli("restore", tmp_path / "backup", "--data", tmp_path / "data")
    with launch_daemon(tmp_path / "data", *deployment.serve_options) as restored:
        assert restored.client.status().revoked_certificates == 2
