"""The Ansible playbook against five daemons on loopback, with mutual TLS."""

import hashlib
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from plateful.bundles.bundle import read_bundle
from plateful.fleet.sources import open_source
from plateful.rpc.authority import CertificateAuthority
from plateful.testing.daemon_process import launch_daemon
from plateful.v1.technician_pb2 import AttributesUpdate
from support.gate_bundles import write_underconfident_bundle
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    get_sample_counts,
    run_cli,
    wait_until,
)

HOSTS = ["one", "two", "three", "four", "five"]
HOST_WITHOUT_TRUSTED_KEY = "three"


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A directory with a certificate authority, a device identity and two client identities."""
    directory = tmp_path_factory.mktemp("site")
    authority = CertificateAuthority(directory / "authority", create=True)
    authority.issue_certificate("device", (), ["127.0.0.1"], 30, directory / "device.pem")
    for name in ("fleet", "lost"):
        authority.issue_certificate(
            name, ["operator", "technician"], (), 30, directory / f"{name}.pem"
        )
    return directory


@pytest.fixture(scope="module")
def clients(site_directory, bundle, release_factory):
    """A client of each host's daemon, by host. Also writes their inventory.ini."""
    with ExitStack() as stack:

        def start_device(host):
            options = ["--bundle", bundle.path, "--listen", "127.0.0.1:0"]
            options += ["--identity", site_directory / "device.pem"]
            if host != HOST_WITHOUT_TRUSTED_KEY:
                options += release_factory.trust_arguments
            log = stack.enter_context((site_directory / f"{host}.log").open("wb"))
            daemon = stack.enter_context(launch_daemon(site_directory / host, *options, log=log))
            return daemon.client

        with ThreadPoolExecutor(2) as pool:
            clients = dict(zip(HOSTS, pool.map(start_device, HOSTS), strict=True))
        inventory_lines = [
            "[plateful:vars]",
            "ansible_connection=local",
            f"plateful_identity={site_directory / 'fleet.pem'}",
            "ansible_python_interpreter={{ ansible_playbook_python }}",
            "[plateful]",
        ]
        for host, client in clients.items():
            client.learn(create_samples("rice"))
            log_text = (site_directory / f"{host}.log").read_text()
            address = re.search(r"127\.0\.0\.1:\d+", log_text)[0]
            inventory_lines.append(f"{host} plateful_server={address}")
        (site_directory / "inventory.ini").write_text("\n".join(inventory_lines))
        yield clients


@pytest.fixture
def run_playbook(require_programs, jetson, site_directory, clients):
    """A function that runs rollout.yml on the given hosts, or on all, with extra variables.

    It returns the exit status, the final listing by host, and the complete output.
    """
    require_programs("ansible-playbook", "plateful")
    environment = os.environ | {
        "ANSIBLE_HOME": str(site_directory),
        "ANSIBLE_PIPELINING": "1",
        "ANSIBLE_NOCOLOR": "1",
        "LC_ALL": "C.UTF-8",
        "PWD": str(site_directory),
    }

    def run_on_hosts(*hosts, **variables):
        extra_variables = json.dumps({"trial_seconds": 0, **variables}, default=str)
        command = ["ansible-playbook", "-i", "inventory.ini", jetson / "ansible/rollout.yml"]
        result = subprocess.run(
            [*command, "-e", extra_variables, "--limit", ",".join(hosts or HOSTS)],
            cwd=site_directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        listing = dict(re.findall(r'^ +"(\w+): (.*)",?$', result.stdout, re.MULTILINE))
        return result.returncode, listing, result.stdout

    return run_on_hosts


def get_release_states(clients):
    """Return each daemon's (release, on_trial)."""
    statuses = [client.status() for client in clients.values()]
    return [(status.release, status.on_trial) for status in statuses]


def test_rollout_halts_after_rejected_bundle_and_lists_every_release(
    run_playbook, clients, release_factory
):
    exit_status, listing, output = run_playbook(bundle=release_factory.create_release(1), batch=2)
    assert exit_status == 2, output
    assert "has no --trust key" in output
    assert get_release_states(clients) == [(1, False)] * 2 + [(0, False)] * 3
    assert [listing[host][:9] for host in HOSTS] == ["release 1"] * 2 + ["release 0"] * 3
    outcomes = [listing[host].partition(" - ")[2] for host in HOSTS]
    assert outcomes == ["done", "done", "FAILED", "", ""]


def test_rollout_rolls_back_canary_that_fails_check_and_skips_other_hosts(
    run_playbook, clients, release_factory
):
    initial_states = get_release_states(clients)
    exit_status, listing, output = run_playbook(
        "one", "two", bundle=release_factory.create_release(2), check="exit 1"
    )
    assert exit_status == 2, output
    assert get_release_states(clients) == initial_states
    assert listing["one"].endswith("FAILED")
    assert clients["two"].status().gate.release != 2
    assert any(c.summary.startswith("activated release 2") for c in clients["one"].history())


def test_rollout_halts_when_canary_fails_gate_in_shadow_mode(
    run_playbook, clients, release_factory, site_directory
):
    canary, initial_states = clients["four"], get_release_states(clients)
    digests = [hashlib.sha256(canary.sample_photo(s.id)).digest() for s in canary.samples()]
    source = read_bundle(release_factory.create_unsigned_bundle(0))
    path = write_underconfident_bundle(source, site_directory / "bad.plateful", digests)
    canary.stage(release_factory.sign_release(path, 3), shadow_share=1)
    assert {canary.classify(create_jpeg("rice", 0)).label for _ in range(8)} == {"rice"}
    wait_until(lambda: canary.status().gate.shadow.compared_count == 8)
    exit_status, listing, output = run_playbook(
        "four", "five", bundle=path, shadow_seconds=1, shadow_share=1
    )
    assert exit_status == 2, output
    assert "8 images in shadow mode" in output
    assert re.search("gate of release 3: worse.* - FAILED", listing["four"])
    assert get_release_states(clients) == initial_states
    assert not canary.status().HasField("staged_release")
    assert not clients["five"].status().HasField("gate")


def test_rollout_of_pack_changes_only_devices_without_its_samples(
    run_playbook, clients, site_directory
):
    clients["four"].learn(create_samples("pizza", "salad"))
    clients["four"].export_pack(site_directory / "new dishes.pack", ["pizza", "salad"])
    exit_status, _, output = run_playbook("four", "five", pack="new dishes.pack")
    assert exit_status == 0, output
    assert get_sample_counts(clients["five"]) == dict.fromkeys(DISH_LABELS, 4)
    assert re.findall(r"(\w+) +: ok=\d+ +changed=(\d)", output) == [("five", "1"), ("four", "0")]
    assert "deleted_count" not in output

    clients["five"].delete_samples([next(clients["five"].samples("pizza")).id])
    exit_status, _, output = run_playbook("five", pack="new dishes.pack")
    assert exit_status == 0, output
    assert re.search(r"""deleted_count"?: ["']?1""", output)
    assert re.findall(r"(\w+) +: ok=\d+ +changed=(\d)", output) == [("five", "0")]
    clients["five"].undo()


def test_rollout_installs_revocation_list(run_playbook, clients, site_directory):
    authority = CertificateAuthority(site_directory / "authority")
    authority.revoke_certificates("lost")
    exit_status, _, output = run_playbook("three", revocations=authority.crl_path)
    assert exit_status == 0, output
    assert clients["three"].status().revoked_certificates == 1


def test_rollout_of_catalog_rejects_older_file_and_rolls_back_after_failed_check(
    run_playbook, clients, site_directory, release_factory
):
    source_client = clients[HOST_WITHOUT_TRUSTED_KEY]
    for version in (1, 2):
        attributes = {"price": f"{version}.00"}
        source_client.update_attributes([AttributesUpdate(label="rice", attributes=attributes)])
        with open_source(source_client.target) as source:
            path = site_directory / f"{version}.catalog"
            source.write_file(path, release_factory.private_key_path, version)
    clients["two"].apply_catalog_file(path)
    exit_status, listing, output = run_playbook(
        *("one", "two", "four"),
        catalog="1.catalog",
        check="test {{ inventory_hostname }} != four",
        halt=False,
        force=True,
    )
    assert exit_status == 2, output
    assert "has accepted another with version 2" in output
    prices = {
        host: next(c.attributes.price for c in clients[host].classes() if c.label == "rice")
        for host in listing
    }
    assert prices == {"one": "1.00", "two": "2.00", "four": ""}, output
    assert [line.partition(" - ")[2] for line in listing.values()] == ["done", "FAILED", "FAILED"]
    assert f"catalog {source.digest[:12]}" in listing["two"]
    assert clients["four"].status().catalog_version == 1

    result = run_cli(
        *("fleet", "status", "--json", "--timeout=100", "--from", path),
        *("--inventory", site_directory / "inventory.ini", "--limit", "one,two,three,four"),
    )
    records = map(json.loads, result.stdout.splitlines())
    assert {record["device"]: record["catalog"] for record in records} == {
        "one": "differs",
        "two": "matches",
        "three": "matches",
        "four": "unsynced",
    }, result.stderr
    assert result.returncode == 1
