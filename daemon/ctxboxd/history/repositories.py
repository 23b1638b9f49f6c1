"""What undo must know of git: which of its files go together, and what they need. Call these from a thread."""

import glob
import mmap
import os
import re
from contextlib import suppress

from ctxboxd.git import index_file
from ctxboxd.history.change_log import GIT_STATE, Change
from ctxboxd.history.store import RunChanges
from ctxboxd.project.workspace import Workspace
from ctxboxd.support.files import is_within, open_regular, parents, read_text_or_empty
from ctxboxd.support.safe_path import SafePath, tree_of

# git writes these as it goes, and no ref or index depends on them.
_INCIDENTAL = re.compile(
    r".*/(FETCH_HEAD|ORIG_HEAD|AUTO_MERGE|\w+_EDITMSG|config|config\.worktree|hooks/.*|info/.*|gc\.\w+)"
)
_OBJECT_ID = re.compile(rb"(?m)(?:^\^?|(?<=[0-9a-f]{40}) )([0-9a-f]{64}|[0-9a-f]{40})\b")
_SUBMODULE_MODE = (0o160000).to_bytes(4)


def repository_of(path: str, workspace: Workspace) -> str | None:
    """The outermost git folder that holds the path. A worktree may itself lie inside its bare repository."""
    common_dir = workspace.git.common_dir if workspace.git else None
    if not is_within(path, workspace.root):
        return common_dir if common_dir and is_within(path, common_dir) else None
    above, found, _ = f"{path.removeprefix(workspace.root)}/".partition(".git/")
    if common_dir and is_within(path, common_dir) and is_within(common_dir, workspace.root):
        return common_dir
    return f"{workspace.root}{above}.git" if found else None


def is_object(path: str, repository: str) -> bool:
    inside = f"{path.removeprefix(repository)}/"
    return "/objects/" in inside and not re.search(r"/(refs|logs)/", inside.partition("/objects/")[0] + "/")


def is_incidental(path: str) -> bool:
    return "/refs/" not in path and bool(_INCIDENTAL.fullmatch(path))


def _read(path: str) -> bytes:
    with suppress(OSError), SafePath(path) as place, place.open() as file:
        return file.read()
    return b""


def _staged(index: str) -> list[tuple[bytes, bytes, tuple[int, int]]]:
    return [(entry.path, entry.staged, entry.marks) for entry in index_file.entries(_read(index))]


def stages_the_same(one: str, other: str) -> bool:
    """Whether two index files differ in nothing but what git remembers of the files' status."""
    return all(map(os.path.isfile, (one, other))) and _staged(one) == _staged(other)


def is_index(change: Change) -> bool:
    return (
        change.path.endswith("/index")
        and "/refs/" not in change.path
        and bool(GIT_STATE.fullmatch(change.path))
    )


def was_only_refreshed(run: RunChanges, change: Change) -> bool:
    return is_index(change) and stages_the_same(run.copy_of(change), f"{run.copy_of(change)}.after")


def new_repositories(run: RunChanges) -> list[str]:
    added = (change.path for change in run.changes if not change.before and ".git/" in change.path)
    made = [os.path.dirname(path) for path in added if path.endswith("/objects")]
    return [path for path in made if os.path.exists(f"{path}/HEAD")]


def moved_from(run: RunChanges, repository: str) -> str | None:
    """The repository that the run removed, if it had all of this one's objects and nothing has been added since."""
    present = [ending for ending, _ in tree_of(repository)]
    changed = {change.path: change for change in run.changes}
    if not all(repository + ending in changed for ending in present):
        return None
    objects = [ending for ending in present if is_object(repository + ending, repository)]
    removed = {path for path, change in changed.items() if not change.after}
    sources = (path.removesuffix("/HEAD") for path in sorted(removed) if path.endswith(".git/HEAD"))
    return next((source for source in sources if all(source + ending in removed for ending in objects)), None)


def checked_out(repository: str) -> dict[str, str]:
    """Each worktree's HEAD file, with the file of the branch that it names."""
    heads = [f"{repository}/HEAD", *glob.glob(f"{glob.escape(repository)}/worktrees/*/HEAD")]
    return {head: f"{repository}/{os.fsdecode(_read(head)).removeprefix('ref:').strip()}" for head in heads}


def lacks_objects(run: RunChanges, change: Change) -> bool:
    """Whether the file's earlier content names an object that git has thrown away since."""
    if is_index(change):
        old, new = ({staged for _, staged, _ in _staged(path)} for path in (run.copy_of(change), change.path))
        needed = {staged[4:-1] for staged in old - new if not staged.startswith(_SUBMODULE_MODE)}
    elif re.search(r"/(HEAD|packed-refs|refs/.+)$", change.path):
        earlier, present = (
            set(_OBJECT_ID.findall(_read(path))) for path in (run.copy_of(change), change.path)
        )
        needed = {bytes.fromhex(name.decode()) for name in earlier - present if name.strip(b"0")}
    else:
        return False
    folders = (
        f"{folder}/objects" for folder in parents(change.path) if not re.search("/(refs|logs)(/|$)", folder)
    )
    return bool(needed and _missing(needed, next(filter(os.path.isdir, folders), "")))


def _missing(needed: set[bytes], objects: str, depth: int = 0) -> set[bytes]:
    needed = {name for name in needed if not os.path.exists(f"{objects}/{name.hex()[:2]}/{name.hex()[2:]}")}
    for index in glob.glob(f"{glob.escape(objects)}/pack/*.idx") if needed else ():
        with suppress(OSError, ValueError), open_regular(index) as file:
            if os.path.exists(f"{index[:-4]}.pack"):
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as names:
                    needed = {name for name in needed if not _is_in_pack(name, names)}
    for borrowed in (
        read_text_or_empty(f"{objects}/info/alternates").splitlines() if needed and depth < 5 else ()
    ):
        needed = _missing(needed, os.path.join(objects, borrowed), depth + 1)
    return needed


def _is_in_pack(name: bytes, index: mmap.mmap) -> bool:
    """After its header, a pack's index counts the names up to each first byte, and then lists them in order."""
    before, through = (
        int.from_bytes(index[4 + 4 * at : 8 + 4 * at]) if at else 0 for at in (name[0], name[0] + 1)
    )
    start = 8 + 4 * 256
    return index.find(name, start + before * len(name), start + through * len(name)) >= 0
