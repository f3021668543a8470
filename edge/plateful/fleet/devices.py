"""The devices that a fleet command addresses: from arguments, a list or an Ansible inventory."""

import json
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plateful.errors import BadRequest, UnreadableFile

_INVENTORY_GROUP = "plateful"
"""The group that the rollout playbook updates."""
_DEFAULT_PORT = 50051


@dataclass(frozen=True)
class Device:
    """A daemon's address, and the caller's identity file for it."""

    address: str
    identity: Path | None = None
    host: str = ""
    """Its name in an inventory."""

    @property
    def name(self) -> str:
        """The name that reports use."""
        return self.host or self.address


def collect_devices(
    addresses: Sequence[str] = (),
    list_path: Path | None = None,
    inventory_path: Path | None = None,
    limit: str = "",
    identity: Path | None = None,
) -> list[Device]:
    """Return the devices of all three sources in order, each address once. Raise if there is none.

    `limit` is an Ansible host pattern. `identity` applies unless the inventory names another.
    """
    if limit and not inventory_path:
        raise BadRequest(f"limit={limit!r} selects hosts of an inventory, but none is given")
    listed = [*addresses, *(read_address_list(list_path) if list_path else ())]
    if "" in listed:  # A client would connect to the default socket.
        raise BadRequest("expected HOST:PORT or unix:PATH, got an empty address")
    devices = [Device(address, identity) for address in listed]
    if inventory_path:
        devices += read_inventory(inventory_path, limit, identity)
    if not devices:
        raise BadRequest("expected at least one device: an address, --devices or --inventory")
    return list({device.address: device for device in devices}.values())


def read_address_list(path: Path) -> list[str]:
    """Return the addresses in a text file: one per line, with `#` before a comment."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UnreadableFile(f"cannot read the address list {path}: {error}") from None
    return [address for line in lines if (address := line.partition("#")[0].strip())]


def read_inventory(path: Path, limit: str = "", identity: Path | None = None) -> list[Device]:
    """Return the hosts of the group `plateful`, or else all hosts, as Ansible resolves them."""
    command = ["ansible-inventory", f"--inventory={path.absolute()}", "--list"]
    try:
        process = subprocess.run(
            [*command, f"--limit={limit or 'all'}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
    except OSError as error:
        raise BadRequest(
            f"an inventory needs ansible-inventory, from ansible-core: {error.strerror}"
        ) from None
    groups = json.loads(process.stdout) if process.returncode == 0 else {}
    root = _INVENTORY_GROUP if _INVENTORY_GROUP in groups else "all"
    if not (hosts := dict.fromkeys(_iterate_hosts(groups, [root]))):
        raise BadRequest(f"the inventory {path} has no matching host. {process.stderr}".strip())
    return [
        _build_device(host, groups["_meta"]["hostvars"].get(host, {}), identity) for host in hosts
    ]


def _iterate_hosts(groups: dict[str, Any], group_names: Iterable[str]) -> Iterator[str]:
    for name in group_names:
        yield from groups.get(name, {}).get("hosts", ())
        yield from _iterate_hosts(groups, groups.get(name, {}).get("children", ()))


def _build_device(host: str, variables: dict[str, Any], identity: Path | None) -> Device:
    default_address = f"{variables.get('ansible_host', host)}:{_DEFAULT_PORT}"
    if path := variables.get("plateful_identity"):
        identity = Path(str(path)).expanduser()
    return Device(str(variables.get("plateful_server") or default_address), identity, host)
