"""The handlers that list and edit classes and their samples."""

from typing import Annotated

from msgspec import Meta

from plateful.client import Client
from plateful.console.handlers.base import ConditionalWriteHandler, Handler, PositiveUint32
from plateful.formats import attribute_tables
from plateful.v1.common_pb2 import Change
from plateful.v1.technician_pb2 import Class, Sample


class ListClasses(Handler):
    """A request for the classes that have samples and, with `include_empty`, the others too."""

    include_empty: bool = False

    def call_daemon(self, client: Client) -> list[Class]:
        return list(client.classes(include_empty=self.include_empty))


class ListSamples(Handler):
    """A request for the samples of the class `label`."""

    label: str

    def call_daemon(self, client: Client) -> list[Sample]:
        return list(client.samples(self.label))


class GetSampleImage(Handler):
    """A request for the stored JPEG of one sample."""

    sample_id: PositiveUint32

    def call_daemon(self, client: Client) -> bytes:
        return client.sample_photo(self.sample_id)


class RenameClass(ConditionalWriteHandler):
    """A request to rename the class `label` to `new_label`."""

    label: str
    new_label: str

    def call_daemon(self, client: Client) -> Change:
        return client.rename(self.label, self.new_label, **self.get_change_options())


class MergeClass(ConditionalWriteHandler):
    """A request to merge the class `label` into the class `target_label`."""

    label: str
    target_label: str
    force: bool = False

    def call_daemon(self, client: Client) -> Change:
        return client.merge(
            self.label, self.target_label, force=self.force, **self.get_change_options()
        )


class ForgetClass(ConditionalWriteHandler):
    """A request to remove all samples of the class `label`."""

    label: str

    def call_daemon(self, client: Client) -> Change:
        return client.forget(self.label, **self.get_change_options())


class UpdateAttributes(ConditionalWriteHandler):
    """A request to set or clear attributes of the class `label`."""

    label: str
    fields: Annotated[dict[str, str], Meta(min_length=1)]
    """The unparsed text of only the modified fields, such as "price" or "custom.shelf"."""

    def call_daemon(self, client: Client) -> Change:
        currency = client.status().currency
        update = attribute_tables.parse_attributes_update(self.label, self.fields, currency)
        return client.update_attributes([update], **self.get_change_options()).change


class MoveSamples(ConditionalWriteHandler):
    """A request to move samples to the class `label`, which may be new."""

    sample_ids: list[PositiveUint32]
    label: str

    def call_daemon(self, client: Client) -> Change:
        return client.move_samples(self.sample_ids, self.label, **self.get_change_options())


class DeleteSamples(ConditionalWriteHandler):
    """A request to delete samples."""

    sample_ids: list[PositiveUint32]

    def call_daemon(self, client: Client) -> Change:
        return client.delete_samples(self.sample_ids, **self.get_change_options())
