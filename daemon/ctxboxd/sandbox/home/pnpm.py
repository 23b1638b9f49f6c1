"""Keeps pnpm on the store that it uses outside. Call these from a thread.

pnpm passes over a store that it can't hard link from, as in any sandbox, and then empties node_modules to fill it
from a new one. It makes no such test of a store that it is told to use.
"""

import glob
import os
import re
from itertools import islice
from typing import NamedTuple

from ctxboxd.support import disk, survey
from ctxboxd.support.files import read_text_or_empty, real_path

# The name of its row in the table of tools.
ROW = "pnpm-store"
_OLD_LAYOUTS = ("v3", "v10")
_MOST_FOLDERS = 300


class Store(NamedTuple):
    path: str
    variables: dict[str, str]


def _nested_projects(root: str) -> list[str]:
    # A folder can hold any number of files, so a kept setup finds a project two levels down only when it expires.
    survey.note_listing(root)
    folders = (name for pattern in ("*/", "*/*/") for name in glob.iglob(pattern, root_dir=root))  # noqa: TID251
    own = (f"{root}/{name}" for name in islice(folders, _MOST_FOLDERS) if "node_modules" not in name)
    return [folder for folder in own if disk.exists(f"{folder}pnpm-lock.yaml")]


def _installed_from(project: str) -> str:
    text = read_text_or_empty(f"{project}/node_modules/.modules.yaml")
    found = re.search(r"""(?m)^\s*"?storeDir"?: ["']?(/.*?)/v\d+["']?,?$""", text)
    return found[1] if found and disk.is_dir(found[1]) else ""


def _has_own_setting(project: str) -> bool:
    texts = (read_text_or_empty(f"{project}/{name}") for name in (".npmrc", "pnpm-workspace.yaml"))
    return any(re.search(r"(?m)^\s*(?:store-dir|storeDir)\b", text) for text in texts)


def store_for(root: str, usual: str, has_mounts: bool) -> Store:
    """Returns the store that the project was installed from. `usual` is the one that the user's own settings name."""
    has_store_before_11 = any(disk.is_dir(f"{usual}/{layout}") for layout in _OLD_LAYOUTS)
    is_at_root = disk.exists(f"{root}/pnpm-lock.yaml")
    projects = [root] if is_at_root or not has_store_before_11 else _nested_projects(root) or [root]
    if any(map(_has_own_setting, projects)):
        return Store(usual, {})
    store = next(filter(None, map(_installed_from, projects)), usual)
    variables = {"pnpm_config_store_dir": store}
    # Up to version 10, pnpm reads only npm's variable, about which npm warns. So it is set only where it is needed:
    # at the top of a workspace that is a mount, those versions fall back to the default store by themselves.
    if projects != [root] or (is_at_root and not (has_mounts and store.endswith("/pnpm/store"))):
        variables["npm_config_store_dir"] = store
    # A script can edit .modules.yaml, so the path there is trusted only if it is named .pnpm-store.
    real = real_path(store)
    return Store(real if os.path.basename(real) == ".pnpm-store" else usual, variables)
