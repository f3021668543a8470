"""The measured operations. Each generator is run once for each interface."""

import base64
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

from benchmarks import common
from benchmarks.features.device import CLASS_COUNT, LOGGED_DAYS, generate_crops
from benchmarks.release_factory import ReleaseFactory
from benchmarks.shelves import create_pairs, load_annotations
from plateful.client import Client
from plateful.fleet.sources import open_device_source
from plateful.fleet.sync import sync_device
from plateful.formats.attribute_export import export_attributes
from plateful.formats.import_plan import plan_import
from plateful.learning import vocabulary

POLL_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class Operation:
    """One operation, in each interface that has it."""

    name: str
    call_client: Callable[[], object] | None
    cli_arguments: Sequence[str | Path] = ()
    console_request: tuple[str, dict[str, object]] | None = None
    """The handler's name and the JSON body."""
    is_undone: bool = False
    """Whether its change is undone after the measurement."""


@dataclass(frozen=True)
class Context:
    """The daemons and inputs of one scale."""

    scale: int
    client: Client
    replica: Client
    """A daemon that is synced from that of `client`."""
    bundle_path: Path
    releases: ReleaseFactory


def list_catalog_operations(context: Context, run_index: int) -> Iterator[Operation]:
    """Yield the operations on classes, by photo and by name."""
    client, scale = context.client, context.scale
    yield Operation("Status", client.status, ["status"], ("GetStatus", {}))
    yield Operation(
        "List classes", lambda: list(client.classes()), ["classes"], ("ListClasses", {})
    )
    jpegs = list(generate_crops(common.load_food10().train[run_index], 5))
    yield Operation(
        "Teach five photos",
        partial(client.learn, [("new", jpeg) for jpeg in jpegs]),
        ["teach", "--label=new", *_write_files(jpegs)],
        ("Learn", {"label": "new", "images": [{"data": _encode_base64(j)} for j in jpegs]}),
        is_undone=True,
    )
    request: dict[str, object] = {"label": "dish 1"}
    yield Operation(
        "Forget a class",
        partial(client.forget, "dish 1"),
        ["forget", "dish 1"],
        ("ForgetClass", request),
        is_undone=True,
    )
    foods = [name for name, category in vocabulary.load_entries().items() if category != "non_food"]
    names = random.Random(run_index).sample(foods, 20 * scale)
    arguments = ["teach", "--by-name"]
    yield Operation(
        "Teach 20 and 200 names in the vocabulary",
        partial(client.teach_by_name, names),
        [*arguments, *names],
        is_undone=True,
    )
    other_names = [f"{name} of the house" for name in names[: 2 * scale]]
    yield Operation("Teach 2 and 20 other names", None, [*arguments, *other_names], is_undone=True)
    yield Operation(
        "Teach one name in the vocabulary",
        partial(client.teach_by_name, names[:1]),
        [*arguments, names[0]],
        ("TeachByName", {"label": names[0]}),
        is_undone=True,
    )


def list_review_operations(context: Context, _: int) -> Iterator[Operation]:
    """Yield the operations on the review queue."""
    client = context.client
    yield Operation(
        "Review: list",
        lambda: list(client.list_review_entries()),
        ["review", "list"],
        ("ListReviewEntries", {}),
    )

    def queue_items() -> None:
        expected_count = client.status().review_queue_entries
        for path in common.load_food10().test[::100]:
            expected_count += not client.classify(path, caution="high").label
        while client.status().review_queue_entries < expected_count:
            time.sleep(POLL_INTERVAL_SECONDS)

    yield Operation("Review: queue and cluster 10 items", queue_items)
    cluster_id = next(client.list_review_entries()).cluster_id
    entry_ids = [entry.id for entry in client.list_review_entries(cluster_id)]
    yield Operation(
        "Review: accept a cluster of 10 and 100",
        partial(client.accept_review_entries, entry_ids, "new"),
        ["review", "accept", f"--cluster={cluster_id}", "--label=new"],
        ("AcceptReviewEntries", {"entry_ids": entry_ids, "label": "new"}),
        is_undone=True,
    )
    yield Operation(
        "Review: reject it",
        partial(client.reject_review_entries, entry_ids),
        ["review", "reject", f"--cluster={cluster_id}"],
        ("RejectReviewEntries", {"entry_ids": entry_ids}),
        is_undone=True,
    )


def list_decision_operations(context: Context, _: int) -> Iterator[Operation]:
    """Yield the operations on the decision log."""
    client, csv_path = context.client, common.create_temporary_directory() / "export.csv"
    yield Operation(
        "Decisions: find a transaction",
        lambda: list(client.list_decisions(transaction_id="sale-7")),
        ["decisions", "sale-7"],
        ("ListDecisions", {"id": "sale-7", "limit": 50}),
    )
    yield Operation(
        "Decisions: find a price",
        lambda: list(client.list_decisions(price="12.34")),
        ["decisions", "--price=12.34"],
        ("ListDecisions", {"price": "12.34", "limit": 50}),
    )
    yield Operation(
        "Decisions: export all",
        lambda: sum(1 for _ in client.list_decisions()),
        ["decisions", "--csv", csv_path],
    )
    yield Operation(
        "Statistics",
        lambda: list(client.list_class_statistics(LOGGED_DAYS)),
        ["stats", f"--days={LOGGED_DAYS}"],
        ("ListClassStatistics", {"days": LOGGED_DAYS}),
    )
    yield Operation(
        "Statistics: export by day",
        lambda: list(client.list_class_statistics(LOGGED_DAYS, daily=True)),
        ["stats", f"--days={LOGGED_DAYS}", "--daily", "--csv", csv_path],
    )


def list_spreadsheet_operations(context: Context, run_index: int) -> Iterator[Operation]:
    """Yield the imports and exports of a row for each class."""
    client, directory = context.client, common.create_temporary_directory()
    rows = (
        f"dish {index};A-{index};{run_index + 1},{index % 100:02} €;{index + 50};milk, egg\n"
        for index in range(CLASS_COUNT * context.scale)
    )
    table = "".join(["Name;SKU;Price;kcal;Allergens\n", *rows]).encode()
    (path := directory / "prices.csv").write_bytes(table)

    def import_table(dry_run: bool) -> None:
        plan = plan_import(table, list(client.classes(include_empty=True)))
        client.update_attributes(plan.updates, dry_run=dry_run)

    arguments: list[str | Path] = ["attributes", "import", path]
    yield Operation("Spreadsheet: dry run", partial(import_table, True), [*arguments, "--dry-run"])
    yield Operation("Spreadsheet: import", partial(import_table, False), arguments)
    yield Operation(
        "Spreadsheet: export xlsx",
        lambda: export_attributes(client.classes(), "xlsx"),
        ["attributes", "export", directory / "prices.xlsx"],
    )


def list_fleet_operations(context: Context, run_index: int) -> Iterator[Operation]:
    """Yield the syncs of one device, and the status of two."""
    client, replica = context.client, context.replica

    def sync_replica() -> None:
        with open_device_source(client) as source:
            sync_device(replica, source)

    arguments = ["fleet", "sync", "--from", client.target, replica.target]
    if not replica.status().classes:
        yield Operation("Fleet: first sync", sync_replica)
    else:
        sync_replica()
    client.rename("dish 2", f"renamed {run_index}")
    yield Operation("Fleet: sync one change", sync_replica, arguments)
    yield Operation("Fleet: sync no change", sync_replica, arguments)
    arguments = ["fleet", "status", "--from", client.target, client.target, replica.target]
    yield Operation("Fleet: status", None, arguments)
    client.undo()


def list_transfer_operations(context: Context, run_index: int) -> Iterator[Operation]:
    """Yield the operations on packs, exports, backups and releases."""
    client, directory = context.client, common.create_temporary_directory()
    pack, tree, backup = directory / "pack", directory / "tree", directory / "backup"
    yield Operation("Pack: export", partial(client.export_pack, pack), ["export", "pack", pack])
    yield Operation(
        "Pack: import, nothing new", partial(client.import_pack, pack), ["import", pack]
    )
    for name in "Directories: export", "Directories: export again":
        yield Operation(name, partial(client.export_directories, tree), ["export", "folders", tree])
    yield Operation("Back up", partial(client.back_up, backup), ["backup", backup])
    yield Operation("Restore", None, ["restore", backup, "--data", directory / "restored"])
    release = context.releases.derive_release(context.bundle_path, run_index + 1)
    yield Operation("Update: install", None, ["update", "install", release])
    yield Operation("Update: roll back", None, ["update", "rollback"])


def list_shelf_operations(client: Client, shelf_count: int) -> Iterator[Operation]:
    """Yield a comparison of shelves, once the networks' outputs for it are cached."""
    pairs = islice(create_pairs(load_annotations("test")), shelf_count)
    shelves = [(pair.before, pair.after) for _, pair in pairs]
    client.diff_shelves(shelves)
    body = dict(zip(("before", "after"), map(_encode_base64, shelves[0]), strict=True))
    yield Operation(
        "Shelves: compare 1 and 8",
        partial(client.diff_shelves, shelves),
        ["shelf", "diff", *_write_files(list(chain(*shelves)))],
        ("DiffShelves", dict(body)) if shelf_count == 1 else None,
    )


def _write_files(jpegs: Sequence[bytes]) -> list[Path]:
    directory = common.create_temporary_directory()
    paths = [directory / f"{index}.jpg" for index in range(len(jpegs))]
    for path, jpeg in zip(paths, jpegs, strict=True):
        path.write_bytes(jpeg)
    return paths


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


OPERATION_GROUPS: dict[str, Callable[[Context, int], Iterator[Operation]]] = {
    "catalog": list_catalog_operations,
    "review": list_review_operations,
    "decisions": list_decision_operations,
    "spreadsheets": list_spreadsheet_operations,
    "fleet": list_fleet_operations,
    "transfer": list_transfer_operations,
}
