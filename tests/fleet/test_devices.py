"""Addresses from arguments, lists and Ansible inventories. No test connects to them."""

import shutil
from pathlib import Path

import pytest

from plateful.errors import BadRequest
from plateful.fleet.devices import Device, collect_devices


def test_collect_devices_lists_each_address_once(tmp_path):
    (path := tmp_path / "devices").write_text("# Sites\n\nunix:/b  # The second\nunix:/a\n")
    assert collect_devices(["unix:/a"], path) == [Device("unix:/a"), Device("unix:/b")]


@pytest.mark.parametrize("arguments", [{}, {"addresses": [""]}, {"limit": "north"}])
def test_collect_devices_rejects_empty_selection(arguments):
    with pytest.raises(BadRequest):
        collect_devices(**arguments)


@pytest.mark.skipif(not shutil.which("ansible-inventory"), reason="requires Ansible")
def test_collect_devices_resolves_inventory(tmp_path):
    (path := tmp_path / "inventory.ini").write_text(
        "[web]\nwww\n[plateful:children]\nnorth\n[north]\nkiosk-[1:2]\n"
        "till ansible_host=till.example.com\n"
        "fridge plateful_server=unix:/fridge plateful_identity=/fridge.pem\n"
    )
    identity = Path("/fleet.pem")
    assert collect_devices(inventory_path=path, limit="!kiosk-1", identity=identity) == [
        Device("kiosk-2:50051", identity, "kiosk-2"),
        Device("till.example.com:50051", identity, "till"),
        Device("unix:/fridge", Path("/fridge.pem"), "fridge"),
    ]
