"""The client's catalog methods and change options, against a real daemon."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import grpc
import pytest

from plateful.client import Client
from plateful.client.aio import AsyncClient
from plateful.errors import AttributeConflict, BadRequest, StaleRevision, WrongState
from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import AttributesUpdate
from support.helpers import create_jpeg, create_samples, get_sample_counts


@pytest.fixture(autouse=True)
def purge_empty_classes(client):
    yield
    for entry in list(client.classes(include_empty=True)):
        client.forget(entry.id, purge=True)


def set_attributes(client, label, **values):
    client.update_attributes([AttributesUpdate(label=label, attributes=Attributes(**values))])


def get_state(client):
    lists = client.classes(include_empty=True), client.samples(), client.menus()
    return client.status().revision, *map(list, lists)


def test_change_methods_honour_dry_run_and_expected_revision(client, tmp_path):
    client.set_menu("lunch", ["rice"])
    client.export_pack(pack := tmp_path / "all.pack")
    deleted_id, sample_id = [sample.id for sample in client.samples("rice")][:2]
    client.delete_samples([deleted_id])
    update = AttributesUpdate(label="rice", attributes=Attributes(sku="7"))
    calls = [
        (client.learn, [list(create_samples("rice"))], {}),
        (client.import_pack, [pack], {"restore_deleted": True}),
        (client.correct, [create_jpeg("rice", 50), "rice"], {}),
        (client.create_class, ["pie"], {}),
        (client.rename, ["rice", "pilaf"], {}),
        (client.merge, ["rice", "salad"], {}),
        (client.forget, ["rice"], {}),
        (client.forget, ["rice"], {"purge": True}),
        (client.move_samples, [[sample_id], "salad"], {}),
        (client.delete_samples, [[sample_id]], {}),
        (client.update_attributes, [[update]], {}),
        (client.set_menu, ["dinner", ["rice"]], {}),
        (client.update_menu, ["lunch"], {"add": ["salad"]}),
        (client.delete_menu, ["lunch"], {}),
        (client.undo, [], {}),
        (client.purge, [], {}),
    ]
    state = get_state(client)
    for method, arguments, options in calls:
        response = method(*arguments, **options, dry_run=True, expected_revision=state[0])
        change = getattr(response, "change", response)
        assert (change.id, bool(change.summary)) == (0, True), method
        with pytest.raises(StaleRevision):
            method(*arguments, **options, expected_revision=0)
        assert get_state(client) == state, method


def test_dry_run_is_not_sent_to_daemon_without_change_options(tmp_path):
    requests = []
    handler = grpc.unary_unary_rpc_method_handler(lambda body, _: requests.append(body) or b"")
    service = grpc.method_handlers_generic_handler("plateful.v1.Technician", {"Purge": handler})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    server.add_insecure_port(target := f"unix:{tmp_path}/socket")
    server.start()
    try:
        with Client(target) as old_client:
            for options in {"dry_run": True}, {"expected_revision": 0}:
                with pytest.raises(WrongState, match="upgrade"):
                    old_client.purge(**options)
            assert not requests
            old_client.purge()
            assert len(requests) == 1
    finally:
        server.stop(None).wait()


def test_correct_does_not_disclose_history_in_stale_revision(client):
    revision = client.status().revision
    client.rename("salad", "slaw")
    with pytest.raises(StaleRevision, match="slaw"):
        client.forget("rice", expected_revision=revision)
    with pytest.raises(StaleRevision, match=rf"is at {revision + 1}\.$"):
        client.correct(create_jpeg("rice", 50), "rice", expected_revision=revision)


def test_create_class_is_listed_only_with_include_empty(client):
    change = client.create_class("pie", Attributes(sku="1001"))
    assert "pie" not in get_sample_counts(client)
    (pie,) = (entry for entry in client.classes(include_empty=True) if not entry.samples)
    assert (pie.id, pie.label, pie.attributes.sku) == (change.class_ids[0], "pie", "1001")


def test_merge_requires_force_for_conflicting_attributes(client):
    set_attributes(client, "rice", price="1.00", allergens=["peanut"])
    set_attributes(client, "salad", price="2.00", allergens=["milk"])
    with pytest.raises(AttributeConflict, match="price"):
        client.merge("rice", "salad")
    client.merge("rice", "salad", force=True)
    attributes = {entry.label: entry.attributes for entry in client.classes()}
    assert attributes["salad"] == Attributes(price="2.00", allergens=["milk", "peanut"])


def test_menu_items_gives_kiosk_role_the_updated_menu(client):
    set_attributes(client, "salad", sku="12", price="2.00", pinned_price="2.50")
    client.set_menu("lunch", ["rice"])
    client.update_menu("lunch", add=["12"], remove="rice")

    async def list_items():
        async with AsyncClient(client.target, role="kiosk") as kiosk:
            return [item async for item in kiosk.menu_items("lunch")]

    (item,) = asyncio.run(list_items())
    assert (item.label, item.attributes) == ("salad", Attributes(sku="12", price="2.50"))


def test_samples_and_delete_samples_share_one_filter(client):
    change = client.correct(create_jpeg("rice", 50), "rice")
    (sample,) = client.samples(source="corrected")
    time = sample.time.ToDatetime(timezone(timedelta(hours=9)))
    assert list(client.samples("rice", since=time, actor=change.actor))[-1] == sample
    assert sample not in client.samples(before=time)
    assert not list(client.samples(actor="nobody"))
    assert not list(client.samples(before=datetime.fromtimestamp(0, timezone.utc)))
    with pytest.raises(BadRequest):
        client.delete_samples()
    with pytest.raises(BadRequest):
        client.delete_samples([sample.id], source="taught")
    client.delete_samples(label="rice", source="taught")
    assert list(client.samples("rice")) == [sample]


def test_async_client_has_every_client_method():
    assert {name for name in dir(Client) if not name.startswith("_")} <= set(dir(AsyncClient))
