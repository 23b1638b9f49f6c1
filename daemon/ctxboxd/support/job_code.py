"""The daemon's copy of the files that jobs load from ctxbox. An upgrade may change the originals at any moment."""

import glob
import os
import threading
from zlib import crc32

from ctxboxd.support.files import Stamp, stamp, write_atomically
from ctxboxd.support.installation import PACKAGE_PARENT, isolated_python
from ctxboxd.support.safe_path import remove_tree

# The modules that run inside a sandbox, and those that they import.
_MODULES = """__init__ git_relay/__init__ git_relay/job_side sandbox/__init__ sandbox/backends/__init__
sandbox/backends/bubblewrap_entry supervisor/__init__ supervisor/spawner support/__init__ support/errors
support/kernel""".split()


def _read_originals() -> dict[str, tuple[bytes, int]]:
    """Returns each file's content and date. Python uses a compiled module only if its source keeps its date."""
    patterns = ["languages/boot/**/*.*"]
    for folder, name in map(os.path.split, _MODULES):
        patterns += [os.path.join(folder, f"{name}.py"), os.path.join(folder, f"__pycache__/{name}.*.pyc")]
    files = {}
    for pattern in patterns:
        for name in sorted(glob.glob(f"ctxboxd/{pattern}", root_dir=PACKAGE_PARENT, recursive=True)):
            with open(f"{PACKAGE_PARENT}/{name}", "rb") as file:
                files[name] = file.read(), os.fstat(file.fileno()).st_mtime_ns
    return files


class _JobCode:
    def __init__(self) -> None:
        # The folder that holds `ctxboxd` for jobs. Outside the daemon it is the installation's own.
        self.folder = PACKAGE_PARENT
        self._files: dict[str, tuple[bytes, int]] = {}
        self._stamps: dict[str, Stamp] = {}
        self._lock = threading.Lock()

    @property
    def copies(self) -> tuple[str, ...]:
        """The folder, if it is a copy. That is among ctxbox's private data, so a sandbox must open it."""
        return (self.folder,) if self._files else ()

    def move_to(self, parent: str) -> None:
        """Reads the originals, and removes other versions' copies. Call this before `folder` is first used."""
        self._files = _read_originals()
        self.folder = f"{parent}/{crc32(b''.join(content for content, _ in self._files.values())):08x}"
        for other in set(glob.glob(f"{glob.escape(parent)}/*")) - {self.folder}:
            remove_tree(other)

    def write_missing(self) -> None:
        """Makes the copy whole, also after a cleaner of temporary files took some. Call this from a thread."""
        with self._lock:
            if self._stamps and all(stamp(folder) == old for folder, old in self._stamps.items()):
                return
            for name, (content, modified) in self._files.items():
                # A file that a power cut has emptied is written again too.
                if not os.path.isfile(path := f"{self.folder}/{name}") or os.path.getsize(path) != len(content):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    write_atomically(path, content)
                    os.utime(path, ns=(modified, modified))
            folders = {os.path.dirname(f"{self.folder}/{name}") for name in self._files}
            self._stamps = {folder: stamp(folder) for folder in folders}

    def python(self, module: str) -> list[str]:
        """Returns the command that runs `module.main()` in a sandbox. The module must be in _MODULES."""
        return isolated_python(module, self.folder)


JOB_CODE = _JobCode()
