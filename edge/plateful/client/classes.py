"""The client methods that list and edit classes."""

from collections.abc import Iterable, Iterator

from plateful.client.connection import Connection
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import Attributes, Change


class ClassCalls(Connection):
    """Classes and their attributes."""

    def classes(self, *, include_empty: bool = False) -> Iterator[pb.Class]:
        """Yield the classes with samples or `by_name` and, with `include_empty`, the others too."""
        request = pb.ListRequest(include_empty=include_empty)
        return self._iterate_pages(self._technician.ListClasses, request, "classes")

    def create_class(
        self,
        label: str,
        attributes: Attributes | None = None,
        *,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Create a class with no samples. Its id is the change's `class_ids[0]`."""
        request = pb.CreateClassRequest(label=label, attributes=attributes, request_id=request_id)
        return self._submit_change(
            self._technician.CreateClass, request, expected_revision, dry_run
        ).change

    def rename(
        self,
        label: str,
        new_label: str,
        *,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Change the label of class `label` to `new_label`."""
        request = pb.RenameClassRequest(label=label, new_label=new_label, request_id=request_id)
        return self._submit_change(
            self._technician.RenameClass, request, expected_revision, dry_run
        ).change

    def merge(
        self,
        label: str,
        into: str,
        *,
        force: bool = False,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Move the samples, menu entries, allergens and barcodes of class `label` to `into`.

        Raise `AttributeConflict` if another attribute differs; `force` keeps the value of `into`.
        """
        request = pb.MergeClassRequest(label=label, into=into, force=force, request_id=request_id)
        return self._submit_change(
            self._technician.MergeClass, request, expected_revision, dry_run
        ).change

    def forget(
        self,
        label: str,
        *,
        purge: bool = False,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Remove class `label`. With `purge`, also erase its images irreversibly."""
        request = pb.ForgetClassRequest(label=label, purge=purge, request_id=request_id)
        return self._submit_change(
            self._technician.ForgetClass, request, expected_revision, dry_run
        ).change

    def update_attributes(
        self,
        updates: Iterable[pb.AttributesUpdate],
        *,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> pb.UpdateAttributesResponse:
        """Apply `updates` as one change. The response lists the labels that are not taught."""
        request = pb.UpdateAttributesRequest(updates=updates, request_id=request_id)
        return self._submit_change(
            self._technician.UpdateAttributes, request, expected_revision, dry_run
        )
