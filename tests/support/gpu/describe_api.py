"""Prints a module's names, docstrings and enum values as JSON.

Usage: `describe_api.py MODULE [DIRECTORY]`. It runs in its own process, because one process cannot
load two releases of TensorRT.
"""

import importlib
import json
import sys


def walk_members(owner, prefix="", depth=3):
    """Yield (dotted name, member) for every public member and constructor below `owner`."""
    for name in dir(owner):
        if name.startswith("_") and name not in ("__init__", "__int__"):
            continue
        member = getattr(owner, name, None)
        yield prefix + name, member
        if isinstance(member, type) and depth > 1:
            yield from walk_members(member, f"{prefix}{name}.", depth - 1)


def describe_member(member):
    """Return an enum member's value, or any other member's docstring."""
    is_enum = hasattr(type(member), "__members__") or isinstance(member, int)
    return int(member) if is_enum else str(member.__doc__)


if __name__ == "__main__":
    sys.path[:0] = sys.argv[2:]
    module = importlib.import_module(sys.argv[1])
    print(json.dumps({name: describe_member(member) for name, member in walk_members(module)}))
