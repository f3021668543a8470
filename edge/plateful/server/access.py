"""Identifies the caller of an RPC, and authorises the call."""

import logging
import os
import pwd
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache
from typing import Any

from plateful.errors import BadKey, Revoked, WrongRole
from plateful.rpc import roles
from plateful.rpc.certificates import Principal, describe_expiry
from plateful.server import peers
from plateful.server.identity import DeviceIdentity
from plateful.server.revocations import RevocationStore

log = logging.getLogger(__name__)

_STANDARD_METHOD_PREFIXES = ("/grpc.health.", "/grpc.reflection.")
_LOCAL_PRINCIPAL = Principal("local", frozenset(roles.ROLES))
_CALLER_RETENTION_SECONDS = timedelta(days=7).total_seconds()
"""How long after its last call an expiring certificate stays in the status; a heuristic."""
_GROUP_CACHE_SECONDS = 5
"""How long a user's group membership is cached; a heuristic."""
_parse_principal = lru_cache(1024)(Principal.from_certificate)

current_authorizer = ContextVar[Callable[[str], object]]("authorizer")
"""Raises `NotAllowed` unless the caller of the current call may also call the given method."""


class AccessPolicy:
    """The policy of a Unix socket, whose file mode decides who connects.

    Each caller has `only_role`, or every role if that is None.
    """

    def __init__(self, only_role: roles.Role | None = None) -> None:
        self._only_role = only_role
        self.warnings: list[str] = []

    @property
    def revoked_serials(self) -> frozenset[int]:
        """The serial numbers of the revoked certificates."""
        return frozenset()

    def authorize_call(self, method: str, context: Any) -> str:
        """Return the caller's name, or raise `NotAllowed` if it may not call `method`."""
        short_method = method.removeprefix("/plateful.v1.")
        caller = self._identify_caller(context)
        name, granted_roles = caller.name, caller.roles
        metadata = context.invocation_metadata() or ()
        for key, value in ((roles.ROLE_HEADER, self._only_role), *metadata):
            if key == roles.ROLE_HEADER and value is not None:
                granted_roles &= {value}
                name = " as ".join([caller.name, *granted_roles])
        allowed_roles = [
            role for role, methods in roles.METHODS_BY_ROLE.items() if short_method in methods
        ]
        if granted_roles.isdisjoint(allowed_roles) and not method.startswith(
            _STANDARD_METHOD_PREFIXES
        ):
            required = " or ".join(allowed_roles)
            raise WrongRole(f"{short_method} requires the role {required}, which {name!r} lacks")
        return name

    def check_certificate(self, certificate: bytes) -> Principal:
        """Return the principal of a verified PEM `certificate`, or raise `Revoked`."""
        caller = _parse_principal(certificate)
        if caller.serial in self.revoked_serials:
            raise Revoked(
                f"the certificate of {caller.name!r} is revoked; get a new one from "
                "`plateful certs issue`"
            )
        return caller

    def get_warnings(self) -> list[str]:
        """Return the access-related warnings for the status."""
        return list(self.warnings)

    def revoke(self, crl: bytes) -> None:
        """Enforce and store the certificate revocation list `crl`."""
        raise BadKey("this daemon has no --identity, so it accepts no revocation list")

    def _identify_caller(self, context: Any) -> Principal:
        return _LOCAL_PRINCIPAL


class LoopbackAccessPolicy(AccessPolicy):
    """The policy of one plaintext listener, which every local user can connect to.

    Root, the daemon's user and the members of `group_id` have every role, and others the kiosk's.
    """

    def __init__(self, group_id: int | None) -> None:
        super().__init__()
        self._group_id = group_id
        self.endpoints: frozenset[peers.Endpoint] = frozenset()
        """The listener's endpoints, which are known once it is bound."""

    def authorize_call(self, method: str, context: Any) -> str:
        name = super().authorize_call(method, context)
        short_method = method.removeprefix("/plateful.v1.")
        if short_method in roles.METHODS_BY_ROLE["kiosk"] or method.startswith(
            _STANDARD_METHOD_PREFIXES
        ):
            return name  # Classify never waits for the kernel or the user database.
        try:
            uid = peers.get_peer_uid(context.peer(), self.endpoints)
        except OSError as error:
            log.error("cannot identify the user of %s: %s", context.peer(), error)
            uid = None
        if uid is None or not self._is_privileged(uid):
            user = "an unidentified user" if uid is None else f"uid {uid}"
            raise WrongRole(
                f"{short_method} is not allowed for {user}, which has only the role kiosk on a "
                "plaintext listener; run as root, as the daemon's user or as a member of its "
                "--group"
            )
        return name

    def _is_privileged(self, uid: int) -> bool:
        if uid in (0, os.geteuid()):
            return True
        cache_epoch = int(time.monotonic() // _GROUP_CACHE_SECONDS)
        return self._group_id is not None and self._group_id in _get_group_ids(uid, cache_epoch)


@lru_cache(64)
def _get_group_ids(uid: int, cache_epoch: int) -> list[int]:
    """Return the groups of `uid` in the user database; a new `cache_epoch` reads it again."""
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return []
    return os.getgrouplist(user.pw_name, user.pw_gid)


class CertificateAccessPolicy(AccessPolicy):
    """The policy of a daemon with an identity: a TCP caller has the roles of its certificate."""

    def __init__(self, identity: DeviceIdentity, revocations: RevocationStore) -> None:
        super().__init__()
        self._identity, self._revocations = identity, revocations
        self._last_calls: dict[str, tuple[Principal, float]] = {}

    @property
    def revoked_serials(self) -> frozenset[int]:
        return self._revocations.serials

    def check_certificate(self, certificate: bytes) -> Principal:
        caller = super().check_certificate(certificate)
        self._last_calls[caller.name] = caller, time.monotonic()
        return caller

    def get_warnings(self) -> list[str]:
        warnings = [*self._identity.get_warnings(), self._revocations.warning]
        cutoff = time.monotonic() - _CALLER_RETENTION_SECONDS
        for caller, last_call in self._last_calls.copy().values():
            if last_call > cutoff and caller.serial not in self.revoked_serials:
                warnings.append(describe_expiry(caller))
        return [warning for warning in warnings if warning]

    def revoke(self, crl: bytes) -> None:
        self._revocations.update(crl)

    def _identify_caller(self, context: Any) -> Principal:
        if context.peer().startswith("unix:"):
            return _LOCAL_PRINCIPAL
        return self.check_certificate(context.auth_context()["x509_pem_cert"][0])
