"""Check that the daemon imports, and that it can read a bundle and public keys.

Usage: check_environment.py BUNDLE_OR_EMPTY_STRING [KEY]...
This is the installer's only use of internal modules.
"""

import sys
from pathlib import Path

import plateful.engines.cpu
import plateful.server.daemon  # noqa: F401
from plateful.bundles.bundle import read_bundle
from plateful.bundles.signing import load_trusted_keys
from plateful.errors import PlatefulError

if __name__ == "__main__":
    bundle_path, *key_paths = sys.argv[1:]
    try:
        load_trusted_keys(map(Path, key_paths))
        if bundle_path:
            read_bundle(Path(bundle_path))
    except PlatefulError as error:
        sys.exit(str(error))
