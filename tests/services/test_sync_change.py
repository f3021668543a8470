"""What a sync costs a device, and what of it survives a restore."""

from dataclasses import replace

from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.retained_state import read_retained_state
from plateful.device.startup import open_device
from plateful.domain.attributes import Attributes
from plateful.domain.catalog_manifest import IndexedManifest
from plateful.services.changes.learn import LearnSamples
from plateful.services.sync.change import SyncChange
from plateful.storage.manifests import CatalogReader
from support.helpers import create_samples


def sync_price(services, price, version=0):
    """Sync the device to its own catalog, with `price` for every class."""
    with services.database.read_transaction() as db:
        reader = CatalogReader(db)
        manifest, synced = reader.build_full_manifest(), reader.build_synced_manifest()
    classes = tuple(replace(c, attributes=Attributes(price=price)) for c in manifest.classes)
    source = IndexedManifest(replace(manifest, classes=classes))
    delta = source.compute_delta(*IndexedManifest(synced).encode_index())
    services.change_runner.apply_change(SyncChange(delta, [], version=version))


def teach_classes(services):
    pairs = create_samples("rice", "pizza", seeds=range(2))
    samples = [services.preparer.prepare_sample(label, "", jpeg) for label, jpeg in pairs]
    services.change_runner.apply_change(LearnSamples(samples))


def test_price_sync_reuses_embeddings_and_model(tmp_path, bundle):
    with open_device(DeviceOptions(tmp_path, bundle.path)) as updater:
        teach_classes(services := updater.services)
        before = services.recognizer.snapshot
        for price in "1", "2":
            sync_price(services, price)
        after = services.recognizer.snapshot
    assert [record.attributes.price for record in after.classes] == ["2", "2"]
    assert after.base_model is before.base_model
    assert list(map(id, after.gallery)) == list(map(id, before.gallery))
    assert not after.is_refit_pending


def test_restore_retains_catalog_version(tmp_path, bundle):
    directory, backup_path = DataDirectory(tmp_path / "data"), tmp_path / "backup"
    with (
        directory.acquire_lock(),
        open_device(DeviceOptions(directory.path, bundle.path)) as updater,
    ):
        teach_classes(services := updater.services)
        backup_path.write_bytes(b"".join(backups.stream_backup(directory, services.database)))
        sync_price(services, "1", version=7)
    backups.restore_backup(backup_path, directory, replace=True)
    assert read_retained_state(directory).catalog_version.number == 7
