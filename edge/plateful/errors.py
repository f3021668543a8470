"""The exception hierarchy. Leaf classes are named for the cause.

The intermediate classes tell a caller how to react, and determine the gRPC status code. The status
carries the `reason`, so the client raises the same class that the daemon did.
"""

import re


class PlatefulError(Exception):
    """The base class of all errors. Its message is written for the user."""

    @classmethod
    def reason(cls) -> str:
        """Return the machine-readable name: `NOT_AN_IMAGE` for `NotAnImage`."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).upper()


class BadInput(PlatefulError):
    """The input is invalid, so a retry fails too."""


class BadRequest(BadInput):
    """A field is missing or out of range."""


class BadName(BadInput):
    """A label or another name is empty or too long, or contains control characters."""


class BadTable(BadInput):
    """A spreadsheet cannot be read, or is ambiguous."""


class BadBundle(BadInput):
    """A bundle, or the weights to create one from, is invalid."""


class BadPack(BadInput):
    """A pack of samples cannot be read."""


class BadBackup(BadInput):
    """A backup is corrupt, incomplete or not a backup."""


class BadKey(BadInput):
    """A key, a certificate or a revocation list cannot be used."""


class BadSettings(BadInput):
    """The settings file cannot be read, or names a setting that does not exist."""


class Unsigned(BadInput):
    """An update has no trailing signature."""


class UntrustedKey(BadInput):
    """An update is not signed with a key that the device trusts."""


class BadSignature(BadInput):
    """An update was changed after it was signed."""


class BundleTooLarge(BadInput):
    """A bundle exceeds `limits.MAX_BUNDLE_BYTES`."""


class BadPhoto(BadInput):
    """One image is invalid; the call's other images may be valid."""


class NotAnImage(BadPhoto):
    """The bytes are in none of the supported formats."""


class DamagedImage(BadPhoto):
    """The image is truncated or corrupt, or raw pixels do not match their declared size."""


class ImageTooLarge(BadPhoto):
    """The image has more bytes or pixels than the limits allow."""


class UnreadableFile(BadPhoto):
    """The client could not read the image file."""


class NotFound(PlatefulError):
    """The request names something that the device does not have."""


class ClassNotFound(NotFound):
    """No class has the label."""


class SampleNotFound(NotFound):
    """No sample has the id."""


class ReviewEntryNotFound(NotFound):
    """No pending entry of the review queue has the id."""


class MenuNotFound(NotFound):
    """No menu has the name."""


class ChangeNotFound(NotFound):
    """No change has the id."""


class ImageNotRetained(NotFound):
    """The decision log has no such image."""


class Conflict(PlatefulError):
    """The request conflicts with existing state."""


class LabelTaken(Conflict):
    """Another class already has the label."""


class RequestIdReused(Conflict):
    """The request id belongs to an earlier request with other contents."""


class FileExists(Conflict):
    """A command would overwrite a key, a certificate or a database."""


class NotAllowed(PlatefulError):
    """The caller is not authorised to make the call."""


class WrongRole(NotAllowed):
    """The caller lacks the role that the method requires."""


class Revoked(NotAllowed):
    """The caller's certificate is revoked."""


class WrongState(PlatefulError):
    """The request is valid, but a precondition does not hold."""


class AttributeConflict(WrongState):
    """A merge or a rename would lose the value of an attribute."""


class CannotUndo(WrongState):
    """The change is irreversible, already undone or blocked by a later change."""


class NotNewer(WrongState):
    """A bundle's release number, or a catalog file's version, is not above the device's."""


class WorseRelease(WrongState):
    """A release fails the promotion gate: it is clearly worse than the active one."""


class NoSuchRelease(WrongState):
    """There is no release to activate, commit or roll back to."""


class BackupAborted(WrongState):
    """A purge ran during the backup, which can be started again."""


class FolderInUse(WrongState):
    """Another daemon has locked the data directory."""


class CannotListen(WrongState):
    """A listening address cannot be bound, or assigned to its group."""


class NewerFormat(WrongState):
    """Stored data was written by a later version of Plateful."""


class NoWeights(WrongState):
    """The default weights could not be downloaded."""


class DetectorUnavailable(WrongState):
    """The detector's weights are missing, or no engine can run it."""


class WrongModel(WrongState):
    """The device's model cannot recognise a class by name."""


class MassWithdrawal(WrongState):
    """A sync's source is empty, or would withdraw most of the device's classes."""


class StaleRevision(PlatefulError):
    """The device is not at the revision that the request expected; read it again."""


class Exhausted(PlatefulError):
    """A resource of the device is exhausted."""


class StorageFull(Exhausted):
    """The storage budget is exceeded, or the disk is full."""


class Overloaded(Exhausted):
    """Too many requests are in progress; retry after a delay."""


class Unavailable(PlatefulError):
    """No daemon is reachable."""


class TextEncoderDownloading(Unavailable):
    """A change needs the text encoder, which the device is downloading; repeat the call."""


class TimedOut(PlatefulError):
    """The deadline passed. A change may have been committed: retry with its request id."""


class StorageFailed(PlatefulError):
    """The disk cannot be read or written."""


class DamagedData(PlatefulError):
    """The database, or an image in it, is corrupt."""


class EngineFailed(PlatefulError):
    """An engine could not be built, or could not run."""
