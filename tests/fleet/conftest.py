"""Two shared daemons with different networks, as the source and the target of syncs."""

import pytest

from plateful.testing.daemon_process import launch_daemon
from support.helpers import DISH_LABELS, create_samples


@pytest.fixture(scope="module")
def shared_target(tmp_path_factory, release_factory):
    bundle_path = release_factory.create_unsigned_bundle(1)
    options = "--bundle", bundle_path, *release_factory.trust_arguments
    with launch_daemon(tmp_path_factory.mktemp("target"), *options) as daemon:
        yield daemon.client


@pytest.fixture
def target(shared_target):
    """A client of the target daemon, which has no classes or menus."""
    for menu in list(shared_target.menus()):
        shared_target.delete_menu(menu.name)
    for class_info in list(shared_target.classes(include_empty=True)):
        shared_target.forget(class_info.id)
    return shared_target


@pytest.fixture
def source(empty_client):
    """A client of the source daemon, which has three classes of two samples each."""
    empty_client.learn(create_samples(*DISH_LABELS, seeds=range(2)))
    return empty_client
