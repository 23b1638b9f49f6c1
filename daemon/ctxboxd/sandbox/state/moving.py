"""Points tools at folders in the project's cache, where the user's own can't be written. Call these from a thread."""

import errno
import glob
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from ctxboxd.sandbox.plan import Plan
from ctxboxd.sandbox.state.tool_folders import TOOLS, Tool
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import Stamp, expand_home, read_text_or_empty, real_path, stamp, within_any
from ctxboxd.support.safe_path import UNREACHABLE, SafePath
from ctxboxd.support.variables import expand_paths

Variables = tuple[tuple[str, str], ...]


class Moves(NamedTuple):
    variables: dict[str, str]
    # The project's own folder, by the user's folder on which it is mounted.
    mounts: dict[str, str]


def users_folders(env: dict[str, str], home: str) -> dict[str, str]:
    """The real path of each row's folder, whether it exists or not."""
    settings = _settings_files(tuple(env.items()), home)
    found = _chosen_folders(tuple(env.items()), home, tuple(map(stamp, settings)))
    real_tops: dict[str, str] = {}

    def real(path: str) -> str:
        # Most rows share a few folders at the top of HOME, and it is those that people make links of.
        if not path.startswith(f"{home}/."):
            return real_path(path)
        top, slash, rest = os.path.normpath(path)[len(home) + 1 :].partition("/")
        real_tops[top] = real_tops.get(top) or real_path(f"{home}/{top}")
        return real_tops[top] + slash + rest

    return {name: real(path) for name, path in found.items()}


@lru_cache(16)
def _settings_files(env: Variables, home: str) -> list[str]:
    return expand_paths((file for tool in TOOLS for file in tool.setting[0]), dict(env), home)


@lru_cache(16)
def _chosen_folders(env: Variables, home: str, _versions: tuple[Stamp, ...]) -> dict[str, str]:
    candidates = ((tool, _candidate_folders(tool, dict(env), home)) for tool in TOOLS)
    return {tool.name: found[0] for tool, found in candidates if found}


def _candidate_folders(tool: Tool, env: dict[str, str], home: str) -> list[str]:
    files, pattern = tool.setting
    texts = map(read_text_or_empty, expand_paths(files, env, home))
    chosen = [expand_home(path, home) for text in texts for path in re.findall(pattern, text)]
    return expand_paths([tool.places[0], *chosen, *tool.places[1:]], env, home)


def move_tools(
    folders: dict[str, str], plan: Plan, env: dict[str, str], root: str, cache: str, can_download: Callable[[str], bool]
) -> Moves:
    """`folders` comes from `users_folders`, and `can_download` takes a grant's name."""
    moves, hidden = Moves({}, {}), [item.path for item in plan.hidden]
    for tool in TOOLS:
        users = folders.get(tool.name)
        if not users or _can_write(plan, users, hidden) or not tool.suits(root):
            continue
        is_shared = not within_any(users, hidden) and os.path.isdir(users)
        if tool.grant and is_shared and not can_download(tool.grant):
            if not tool.offline:
                continue
            tool = tool.offline
        own = f"{cache}/{tool.name}"
        if tool.keeps_its_path and not within_any(users, hidden):
            moves.mounts[users] = own
        for name, template in tool.variables.items():
            # Java's start scripts split their options at spaces, and know no quoting.
            if not (name.endswith("_OPTS") and re.search(r"\s", own + users)):
                moves.variables[name] = template.format(own=own, users=users, before=env.get(name, ""))
        if is_shared:
            _share(users, own, tool.linked.split(), tool.copied.split(), hidden)
            for source, list_needed in tool.needed.items():
                path = source.format(root=root, users=users)
                _share_once(users, own, path, partial(list_needed, path, env["HOME"]))
    return moves


def _can_write(plan: Plan, path: str, hidden: list[str]) -> bool:
    is_kept = plan.state is not None and plan.state.zones.keeps(path, is_folder=True)
    return (is_kept or within_any(path, plan.writable)) and not within_any(path, hidden)


def _share(users: str, own: str, linked: list[str], copied: list[str], hidden: list[str]) -> None:
    """Links or copies the user's files into the project's folder `own`, and leaves what a script put there."""
    for pattern in linked:
        for name in glob.glob(pattern, root_dir=users):
            _link(f"{own}/{name.rstrip('/')}", f"{users}/{name.rstrip('/')}")
        for name in glob.glob(pattern.rstrip("/"), root_dir=own):
            with (
                logging_failure("checking a link to a cache", errnos=(*UNREACHABLE, errno.EINVAL)),
                SafePath(f"{own}/{name}") as link,
            ):
                is_ours = os.readlink(link.name, dir_fd=link.folder) == f"{users}/{name}"
                if is_ours and not os.path.exists(f"{users}/{name}"):
                    link.remove()
    for name in copied:
        theirs, ours = stamp(f"{users}/{name}"), stamp(f"{own}/{name}")
        if theirs and (not ours or ours[-1] < theirs[-1]) and not within_any(f"{users}/{name}", hidden):
            with logging_failure(f"copying {users}/{name}", errnos=UNREACHABLE):
                _copy(f"{users}/{name}", f"{own}/{name}")


def _share_once(users: str, own: str, source: str, list_needed: Callable[[], Iterable[str]]) -> None:
    """Links the downloads that the file `source` asks for, once for each version of it. Dangling links do no harm."""
    if version := stamp(source):
        with (
            logging_failure("sharing the user's downloads", (FileExistsError,), UNREACHABLE),
            SafePath(f"{own}/.lent-for-{os.path.basename(source)}", create_folders=True) as mark,
        ):
            with suppress(FileNotFoundError):
                if os.readlink(mark.name, dir_fd=mark.folder) == str(version):
                    return
                mark.remove()
            for name in list_needed():
                _link(f"{own}/{name}", f"{users}/{name}")
            os.symlink(str(version), mark.name, dir_fd=mark.folder)


def _link(path: str, target: str) -> None:
    if not os.path.lexists(path):
        with (
            logging_failure("linking to a cache", (FileExistsError,), UNREACHABLE),
            SafePath(path, create_folders=True) as link,
        ):
            os.symlink(target, link.name, dir_fd=link.folder)


def _copy(source: str, target: str) -> None:
    """Copies a file atomically, since a job may be running."""
    with (
        SafePath(source) as original,
        original.open() as content,
        SafePath(f"{target}.{os.urandom(4).hex()}", create_folders=True) as draft,
        SafePath(target) as entry,
    ):
        with draft.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as copy:
            shutil.copyfileobj(content, copy)
        draft.move_to(entry)
