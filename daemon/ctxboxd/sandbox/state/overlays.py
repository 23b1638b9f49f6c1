"""Gives jobs a private, writable view of tools' folders, and keeps what they write there. Call these from a thread.

One overlay covers HOME. The kernel takes no lower folder that lies inside another, and the project's layer is
usually inside HOME, so each folder of the layer is an overlay of its own.
"""

import glob
import os
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.denied_writes import StateZones
from ctxboxd.sandbox.plan import Overlay, Plan, PrivateState, Scratch
from ctxboxd.sandbox.planner import showing
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.sandbox.state.layer import Layer
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.files import is_within, outermost, parents, real_path, within_any
from ctxboxd.support.installation import PACKAGE_PARENT
from ctxboxd.support.mounts import LOCAL_FILE_SYSTEMS, file_system_at, mount_table
from ctxboxd.support.safe_path import remove_tree

_SETTINGS = """.ssh .gnupg .password-store .config/git .config/systemd .config/autostart .config/environment.d
    .config/fish .local/share/Trash""".split()
# An editor keeps its settings beside its logins.
_LOGINS = (path[2:] for editor in EDITORS.values() for path in editor.credentials if path.startswith("~/."))
_SETTINGS += set(map(os.path.dirname, _LOGINS)) - {"", ".config"}
# The first program in a sandbox may be ctxbox's own, and it starts before Landlock applies.
_OWN_CODE = tuple(map(real_path, (PACKAGE_PARENT, sys.base_prefix, sys.executable)))
_MAX_OVERLAYS, _RETRY_SECONDS = 64, 300


def _objection(folder: str) -> str:
    """Why the kernel or our masks rule out an overlay on this folder, or ""."""
    mounts = mount_table()
    if below := [path for path in mounts if path != folder and is_within(path, folder)]:
        return f"{below[0]} is a mount inside {folder}"
    # On others, such as NFS, a mount that hides a file comes off when the file is replaced.
    kind = file_system_at(folder, mounts)
    return "" if kind in LOCAL_FILE_SYSTEMS else f"{folder} is on {kind or 'an unknown file system'}"


def _users_settings(home: str) -> Iterator[str]:
    """People keep these in a folder such as ~/.dotfiles and link them, so the links are followed."""
    yield from (named := [f"{home}/{name}" for name in _SETTINGS])
    with logging_failure(f"listing {home}", UNREADABLE), os.scandir(home) as entries:
        linked = [entry for entry in entries if entry.is_symlink()]
        yield from (real_path(entry.path) for entry in linked if os.path.isfile(entry.path))
        tops = [entry.path for entry in linked]
        yield from (real_path(path) for path in named if within_any(path, tops) or os.path.islink(path))


def _remove_logins(upper: str, root: str, logins: Iterable[str]) -> None:
    """A tool that rewrites a login often leaves a backup beside it, under a longer name."""
    for path in (upper + login[len(root) :] for login in logins if login.startswith(f"{root}/")):
        if real_path(folder := os.path.dirname(path)) == real_path(upper) + folder[len(upper) :]:
            for found in filter(os.path.lexists, (path, *glob.glob(f"{glob.escape(path)}[.~]*"))):
                (remove_tree if stat.S_ISDIR(os.lstat(found).st_mode) else os.unlink)(found)


class Overlays:
    """Holds each project's layer, and what trials have shown of this machine."""

    def __init__(self, scratch: ScratchFolders, data: str) -> None:
        self._scratch, self._data = scratch, data
        self._layers: dict[str, Layer] = {}
        self._trials: dict[str, tuple[Backend, float, str]] = {}
        self._lock = threading.Lock()

    def objection(self, backend: Backend, home: str) -> str:
        """Why HOME can't be overlaid, or ""."""
        if not backend.has_namespaces:
            return f"{backend.name} has no overlays"
        if problem := _objection(home):
            return problem
        with self._lock:
            tried, when, problem = self._trials.get(home, (None, 0.0, ""))
            if tried is not backend or (problem and time.monotonic() - when > _RETRY_SECONDS):
                problem = self._try(backend, home)
                self._trials[home] = backend, time.monotonic(), problem
        return problem

    def _try(self, backend: Backend, home: str) -> str:
        pending, name = f"{self._data}/trial-{os.urandom(4).hex()}", f".ctxbox-{os.urandom(4).hex()}"
        state = PrivateState(StateZones(home, (), (home,), ()), (Overlay(home, (home,)),), pending)
        argv = ["/bin/sh", "-c", 'mkdir "$0" && rmdir "$0"', f"{home}/{name}"]
        try:
            plan = showing(Plan(state=state), [home])
            code, _, complaint = self._scratch.run_in_new(backend, plan, argv, {"PATH": os.defpath}, "/")
        finally:
            remove_tree(pending)
        if "Unknown option" in complaint:
            return "this bubblewrap is older than 0.11"
        return f"a trial run failed ({' '.join(complaint.split())[:200]})" if code else ""

    def layer(self, folder: str) -> Layer:
        with self._lock:
            if folder not in self._layers:
                self._layers[folder] = Layer(folder)
            return self._layers[folder]

    def add_to(self, plan: Plan, folder: str, home: str, tools: Iterable[str], uneditable: list[str]) -> Plan:
        """`folder` holds the project's layer, and `tools` are the real paths of the table's folders."""
        own_code = [path for path in _OWN_CODE if not within_any(path, plan.writable)]
        settled = [*plan.writable, *plan.closed(), *own_code]
        others = [
            path
            for path in outermost(path for path in tools if not is_within(home, path))
            if not path.startswith(f"{home}/.") and not within_any(path, settled)
            if is_within(path, home) or (os.access(path, os.W_OK) and not _objection(path))
        ]
        roots = [home, *(path for path in others if not is_within(path, home))]
        on_the_way = [path for path in parents(self._data) if within_any(path, roots)]
        closed = (*_users_settings(home), *uneditable, *own_code)
        zones = StateZones(home, tuple(others), tuple(sorted({home, *on_the_way})), tuple(sorted(set(closed))))
        with (layer := self.layer(folder)).lock:
            layer.refresh()
            layer.uncover([*settled, *dict(plan.read_only), *uneditable])
            overlays = [each for root in roots for each in _overlays_of(layer, zones, root)]
            state = PrivateState(
                zones,
                tuple(each for each in overlays if not within_any(each.path, settled)),
                layer.pending,
                outermost(path for path in own_code if zones.covers(path)),
                layer.version,
            )
        return showing(replace(plan, state=state), roots)

    def keep(self, state: PrivateState, scratch: Scratch, logins: Sequence[str], removed: Iterable[str]) -> list[str]:
        """Keeps the job's writes, except to `logins`, and returns their paths. Its processes must be gone."""
        layer, zones, kept = self.layer(os.path.dirname(state.pending)), state.zones, list[str]()
        zones, started = zones._replace(closed=(*zones.closed, *logins)), state.made_at(scratch)
        with layer.lock:
            for overlay, upper, _ in state.folders_for(scratch):
                if logins and os.listdir(upper):
                    _remove_logins(upper, overlay.path, logins)
                kept += layer.merge(upper, overlay.path, zones.keeps, started)
            for folder in removed:
                layer.note_removed(folder)
        return kept


def _overlays_of(layer: Layer, zones: StateZones, root: str) -> Iterator[Overlay]:
    if root not in zones.only_folders_in:
        is_kept = root in layer.folders_in(os.path.dirname(root))
        yield Overlay(root, (root, layer.files + root) if is_kept else (root,))
        return
    yield Overlay(root, (root,))
    kept = [
        path
        for folder in zones.only_folders_in
        if is_within(folder, root)
        for path in layer.folders_in(folder)
        if path not in zones.only_folders_in and zones.keeps(path, is_folder=True)
        if not layer.is_removed(path) or os.path.lexists(path)
    ]
    newest = sorted(kept, key=lambda path: -os.stat(layer.files + path).st_mtime_ns)[:_MAX_OVERLAYS]
    for path in sorted(newest):
        if not os.path.lexists(path):
            yield Overlay(path, (layer.files + path,))
        elif os.path.isdir(path) and not os.path.islink(path):
            yield Overlay(path, (path, layer.files + path))


def discard_writes(state: PrivateState | None, scratch: Scratch) -> None:
    """Removes the upper folders of one sandbox."""
    if state:
        with logging_failure("removing a job's writes to HOME", (FileNotFoundError,)):
            remove_tree(state.folder_for(scratch))
