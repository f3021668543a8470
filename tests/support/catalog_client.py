"""Shorthands for reading and editing a daemon's catalog."""

from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import AttributesUpdate


def get_class(client, label):
    """Return the listed class with `label`, even one with no samples."""
    return next(c for c in client.classes(include_empty=True) if c.label == label)


def get_attributes(client, label):
    """Return the attributes of the class `label`."""
    return get_class(client, label).attributes


def get_menus(client):
    """Return each menu's labels, by name."""
    return {menu.name: list(menu.labels) for menu in client.menus()}


def update_attributes(client, label, *fields, **values):
    """Update one class, with `fields` as the field mask, and return the response."""
    update = AttributesUpdate(label=label, attributes=Attributes(**values), fields=fields)
    return client.update_attributes([update])
