"""This installation of ctxbox: where it is, how to start its programs, and whether it has been upgraded."""

import os
import sys
from importlib.util import find_spec

import ctxbox
from ctxboxd.support.files import stamp

_AT_START = stamp(ctxbox.__file__)
PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
# The daemon runs what is in these folders, so no job may write them, even in its own project.
OWN_INSTALLATION = (PACKAGE_PARENT, os.path.realpath(sys.prefix))

UPGRADED = (
    "ctxbox was upgraded while jobs were running, and this call needs the new daemon. That starts when they "
    "end: try again then, or stop them (see `ctxbox jobs`)."
)


def was_upgraded() -> bool:
    return stamp(ctxbox.__file__) != _AT_START


def folder_of(package: str) -> str:
    found = find_spec(package)
    return os.path.dirname(os.path.dirname(found.origin)) if found and found.origin else PACKAGE_PARENT


def isolated_python(module: str, *search_path: str) -> list[str]:
    """Returns a command that runs `module.main()`, ignoring the environment and sparing site-packages' start-up cost.

    `search_path` has the folders from which it may import, beside the standard library.
    """
    folders = [*dict.fromkeys(search_path)]
    own = f"sys.argv[1:{len(folders) + 1}]"
    boot = f"import sys; sys.path += {own}; del {own}; from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", boot, *folders]
