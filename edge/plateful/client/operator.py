"""The client methods of the Operator service."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from plateful import limits
from plateful.client.connection import Connection, RequestStream
from plateful.errors import BackupAborted, BadBackup, DamagedData, Unavailable, UnreadableFile
from plateful.system.files import (
    create_temporary_path,
    replace_file_durably,
    translate_write_errors,
)
from plateful.v1 import operator_pb2 as pb
from plateful.v1.catalog_pb2 import ApplyCatalogFileRequest
from plateful.v1.gate_pb2 import GateReport

M = TypeVar("M", pb.StageRequest, ApplyCatalogFileRequest)
FilePath = str | os.PathLike[str]
ProgressCallback = Callable[[pb.StageProgress], object]

_MAX_BACKUP_ATTEMPTS = 3
"""A concurrent purge aborts a backup, which is then restarted. The count is a heuristic."""


def generate_upload_requests(path: FilePath, header: M) -> Iterator[M]:
    """Yield `header` with the file's size, and then a message for each chunk of the file."""
    try:
        with Path(path).open("rb") as file:
            header.size = os.fstat(file.fileno()).st_size
            yield header
            while data := file.read(limits.CHUNK_BYTES):
                yield type(header)(data=data)
    except OSError as error:
        raise UnreadableFile(f"cannot read {path}: {error.strerror}") from None


class OperatorCalls(Connection):
    """Status, updates, backups and certificate revocation."""

    def wait_until_ready(self, timeout: float = 60) -> pb.Status:
        """Return the status once a starting daemon is ready; raise TimedOut after `timeout` s."""
        method, request = self._operator.GetStatus, pb.GetStatusRequest()
        deadline = time.monotonic() + timeout
        while True:
            with suppress(Unavailable):  # The connection was to a daemon that has just exited.
                return self._call_once(
                    method, request, deadline - time.monotonic(), wait_for_ready=True
                )

    def status(self) -> pb.Status:
        """Return the daemon's model, engine, counts and warnings."""
        return self._call_read_rpc(self._operator.GetStatus, pb.GetStatusRequest())

    def install(
        self, bundle: FilePath, *, force: bool = False, progress: ProgressCallback = lambda _: None
    ) -> pb.Status:
        """Stage, activate and commit `bundle`. After an error, call it again or `roll_back`."""
        release = self.stage(bundle, force=force, progress=progress).release
        self.activate(release, force=force)
        return self.commit(release)

    def stage(
        self,
        bundle: FilePath,
        *,
        force: bool = False,
        shadow_share: float | None = None,
        progress: ProgressCallback = lambda _: None,
    ) -> pb.StageProgress:
        """Upload and prepare `bundle`, and return the last message passed to `progress`.

        Raise WorseRelease if it fails the gate, unless `force` is set. It then also classifies
        `shadow_share` of the live traffic, by default 0.2.
        """

        def attempt_stage() -> pb.StageProgress:
            request_stream = RequestStream(
                generate_upload_requests(
                    bundle, pb.StageRequest(force=force, shadow_share=shadow_share)
                )
            )
            with request_stream.reraise_source_error():
                for response in self._call_streaming_rpc(self._operator.Stage, request_stream):
                    progress(response)
            return response

        return self._call_with_retries(attempt_stage)

    def run_gate(self) -> GateReport:
        """Return the staged release's report, with any new samples; or else the latest report."""
        return self._call_write_rpc(self._operator.RunGate, pb.RunGateRequest()).gate

    def activate(self, release: int = 0, *, force: bool = False) -> pb.Status:
        """Serve the staged release on trial. A non-zero `release` must be that release.

        Raise WorseRelease if it fails the gate, unless this call or `stage` had `force`.
        """
        request = pb.ReleaseRequest(release=release, force=force)
        return self._call_write_rpc(self._operator.Activate, request)

    def commit(self, release: int = 0) -> pb.Status:
        """End the trial of the active release. A non-zero `release` must be that release."""
        return self._call_write_rpc(self._operator.Commit, pb.ReleaseRequest(release=release))

    def roll_back(self, release: int = 0) -> pb.Status:
        """Roll back `release`, by default the active one, and return the status."""
        return self._call_write_rpc(self._operator.RollBack, pb.ReleaseRequest(release=release))

    def back_up(self, file: FilePath) -> None:
        """Download a backup, and replace `file` only if all of it can be restored.

        If the device's bundle or images are corrupt, save the backup as `FILE.damaged`, from which
        the intact samples can be restored, and raise DamagedData.
        """
        from plateful.device.backup_format import verify_backup

        path = Path(file)
        with (
            translate_write_errors(path),
            create_temporary_path(path.parent, 0o700) as temporary_path,
        ):
            temporary_path.touch(0o600, exist_ok=False)
            device_error = None
            try:
                self._download_backup(temporary_path)
            except DamagedData as error:  # It follows the last chunk if the tables are readable.
                device_error = error
            try:
                problems = verify_backup(temporary_path).list_messages()
            except BadBackup as error:
                message = f"{path} was not written, as verification failed: {error}"
                raise device_error or BadBackup(message) from None
            if device_error and not problems:  # Its data format is too new to be inspected here.
                problems = [str(device_error)]
            output_path = path.with_name(f"{path.name}.damaged") if problems else path
            replace_file_durably(temporary_path, output_path)
        if problems:
            raise DamagedData(
                f"{path} was not written, as the device has corrupt data: {'; '.join(problems)}. "
                f"All intact samples are in {output_path}, which `plateful restore` accepts"
            )

    def _download_backup(self, path: Path) -> None:
        for attempt in range(1, _MAX_BACKUP_ATTEMPTS + 1):
            try:
                with path.open("wb") as file:
                    for chunk in self._call_streaming_rpc(
                        self._operator.BackUp, pb.BackUpRequest()
                    ):
                        file.write(chunk.data)
                return
            except BackupAborted:
                if attempt == _MAX_BACKUP_ATTEMPTS:
                    raise

    def revoke(self, revocation_list: bytes) -> pb.Status:
        """Install a PEM certificate revocation list on the device, and return the status."""
        return self._call_write_rpc(self._operator.Revoke, pb.RevokeRequest(list=revocation_list))
