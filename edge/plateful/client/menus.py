"""The client methods that list and edit menus."""

from collections.abc import Iterator, Sequence

from plateful.client.connection import Connection
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import Change


class MenuCalls(Connection):
    """Menus, and the choice of the default one."""

    def menus(self) -> Iterator[pb.Menu]:
        """Yield every menu."""
        return self._iterate_pages(self._technician.ListMenus, pb.ListRequest(), "menus")

    def set_menu(
        self,
        name: str,
        labels: Sequence[str],
        *,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Create or replace the menu `name`."""
        request = pb.SetMenuRequest(menu=pb.Menu(name=name, labels=labels), request_id=request_id)
        return self._submit_change(
            self._technician.SetMenu, request, expected_revision, dry_run
        ).change

    def update_menu(
        self,
        name: str,
        *,
        add: Sequence[str] = (),
        remove: Sequence[str] = (),
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Add classes to the existing menu `name` and remove others; the rest of it is kept."""
        request = pb.UpdateMenuRequest(
            name=name, add=_to_label_list(add), remove=_to_label_list(remove), request_id=request_id
        )
        return self._submit_change(
            self._technician.UpdateMenu, request, expected_revision, dry_run
        ).change

    def set_default_menu(
        self,
        name: str,
        *,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Make `name` the menu for calls that name none. An empty `name` clears the choice."""
        request = pb.SetDefaultMenuRequest(name=name, request_id=request_id)
        return self._submit_change(
            self._technician.SetDefaultMenu, request, expected_revision, dry_run
        ).change

    def delete_menu(
        self,
        name: str,
        *,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Delete the menu `name`; its classes are unchanged."""
        request = pb.DeleteMenuRequest(name=name, request_id=request_id)
        return self._submit_change(
            self._technician.DeleteMenu, request, expected_revision, dry_run
        ).change


def _to_label_list(labels: Sequence[str]) -> Sequence[str]:
    """Return `labels`, with a single string as one label instead of one for each character."""
    return [labels] if isinstance(labels, str) else labels
