"""The methods that each role may call. A method that is not listed is denied to every role."""

from typing import Literal, get_args

Role = Literal["kiosk", "corrector", "technician", "operator"]
ROLES: tuple[Role, ...] = get_args(Role)

ROLE_HEADER = "plateful-role"
"""The metadata key with which a caller, such as the console, drops all roles but one."""

_KIOSK_METHODS = {
    "Operator/GetStatus",
    "Kiosk/Classify",
    "Kiosk/ClassifyStream",
    "Kiosk/ClassifyItems",
    "Kiosk/DiffShelves",
    "Kiosk/ListMenuItems",
}
_TECHNICIAN_METHODS = """
    Learn TeachNames ListClasses CreateClass RenameClass MergeClass ForgetClass UpdateAttributes
    ListSamples GetSamplePhoto MoveSamples DeleteSamples ExportSamples
    ListMenus SetMenu UpdateMenu DeleteMenu SetDefaultMenu ListChanges Undo Purge
    GetRequestOutcome
"""
_REVIEW_METHODS = "ListReviewEntries GetReviewImage AcceptReviewEntries RejectReviewEntries"
_OPERATOR_METHODS = "GetStatus Stage RunGate ClassifyStaged Activate Commit RollBack BackUp Revoke"
_DECISION_METHODS = {
    "DecisionService/ListDecisions",
    "DecisionService/GetDecisionImage",
    "DecisionService/ListClassStatistics",
}
_SYNC_METHODS = {
    f"CatalogService/{name}"
    for name in (
        "GetManifest",
        "GetManifestImage",
        "GetCatalogIndex",
        "SyncCatalog",
        "RollBackCatalog",
    )
}

METHODS_BY_ROLE: dict[str, set[str]] = {
    "kiosk": _KIOSK_METHODS,
    "corrector": {*_KIOSK_METHODS, "Kiosk/Correct"},
    "technician": {
        *_SYNC_METHODS,
        *_DECISION_METHODS,
        *_KIOSK_METHODS,
        "Kiosk/Correct",
        *(f"Technician/{name}" for name in _TECHNICIAN_METHODS.split()),
        *(f"ReviewService/{name}" for name in _REVIEW_METHODS.split()),
    },
    "operator": {
        *_SYNC_METHODS,
        "CatalogService/ApplyCatalogFile",
        *_DECISION_METHODS,
        "Technician/ListChanges",
        *(f"Operator/{name}" for name in _OPERATOR_METHODS.split()),
    },
}
