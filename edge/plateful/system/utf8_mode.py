"""Python's UTF-8 mode (PEP 540) for commands that start in the C locale."""

import os
import sys


def restart_in_utf8_mode() -> None:
    """Replace this process by one in UTF-8 mode, if its file system encoding is ASCII.

    With ASCII, non-ASCII arguments and paths contain surrogates, which gRPC, protobuf and the
    inference libraries reject. Only a starting interpreter can change the encoding.
    """
    if sys.getfilesystemencoding() == "ascii":
        arguments = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"PYTHONUTF8": "1"})
