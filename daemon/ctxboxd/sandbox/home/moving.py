"""Points tools at folders in the project's cache, where the user's own can't be written. Call these from a thread."""

import errno
import glob
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ctxboxd.sandbox.home.tool_folders import TOOLS, Tool
from ctxboxd.sandbox.home.toolchains import DOWNLOADED_PROGRAMS
from ctxboxd.sandbox.plan import Plan
from ctxboxd.support import disk, survey
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import real_path, stamp, within_any
from ctxboxd.support.safe_path import UNREACHABLE, SafePath

_UV_TOOL = ("uvx", "uv tool")
_SIGNS = (*(sign for tool in TOOLS for sign in tool.signs.split()), *_UV_TOOL)


class Moves(NamedTuple):
    variables: dict[str, str]
    # The project's own folder, by the user's folder on which it is mounted.
    mounts: dict[str, str]


class Borrower(NamedTuple):
    """The job that uses the user's caches."""

    root: str
    # The project's cache, which has a folder for each tool.
    cache: str
    # The result of `tools_named_in` for its script.
    named: frozenset[str]
    # It changes with what the user has opened, where a job can see a closed file but not read it.
    opened: str


def tools_named_in(script: str) -> frozenset[str]:
    """Returns the words of a script that decide what its tools are lent."""
    return frozenset(sign for sign in _SIGNS if sign in script and re.search(rf"\b{re.escape(sign)}\b", script))


def move_tools(
    folders: dict[str, str], plan: Plan, env: dict[str, str], job: Borrower, can_download: Callable[[str], bool]
) -> Moves:
    """`folders` comes from `users_folders`, and `can_download` takes a grant's name."""
    moves, hidden = Moves({}, {}), [item.path for item in plan.hidden]
    for tool in TOOLS:
        users = folders.get(tool.name)
        if not users or not tool.suits(job.root):
            continue
        is_hidden = within_any(users, hidden)
        if within_any(users, plan.writable) and not is_hidden:
            continue
        is_shared = not is_hidden and disk.is_dir(users)
        if tool.is_optional and not is_shared:
            continue
        if tool.grant and is_shared and not can_download(tool.grant):
            if not tool.offline:
                continue
            tool = tool.offline
        own = f"{job.cache}/{tool.name}"
        if tool.keeps_its_path and not is_hidden:
            moves.mounts[users] = own
        for name, template in tool.variables.items():
            if name.endswith("_OPTS") and re.search(r"\s", own + users):
                # Java's start scripts split their options at spaces, as in a Mac's "Application Support". The JVM's
                # own variable takes quotes, but every JVM announces it, so it is set only where it may be needed.
                if not (_may_be_used(tool, job) or can_download(tool.grant)) or '"' in own + users:
                    continue
                name, template = "JAVA_TOOL_OPTIONS", re.sub(r"\{(own|users)\}", r'"\g<0>"', template)
            moves.variables[name] = template.format(own=own, users=users, before=env.get(name, ""), opened=job.opened)
        if is_shared and _may_be_used(tool, job):
            _share(users, own, tool.linked.split(), tool.copied.split(), hidden)
            for source, list_needed in tool.needed.items():
                for path in _matching(source, job.root, users):
                    _share_once(users, own, path, partial(list_needed, path, users, env["HOME"]))
    return moves


def _may_be_used(tool: Tool, job: Borrower) -> bool:
    """To lend a large cache takes a moment, so some rows wait for a sign of their tool in the project or the script."""
    signs = tool.signs.split()
    return not signs or not job.named.isdisjoint(signs) or any(disk.exists(f"{job.root}/{sign}") for sign in signs)


def _matching(source: str, root: str, users: str) -> list[str]:
    if "*" in source:
        return disk.glob(source.format(root=glob.escape(root), users=glob.escape(users)))
    return [source.format(root=root, users=users)]


def variables_without_mounts(job: Borrower, env: dict[str, str]) -> dict[str, str]:
    """Returns what some tools need where a job shares /tmp with the user, and the project's mount with its cache."""
    variables = {}
    # pnpm keeps its locks in /tmp, unless it has this.
    if disk.exists(f"{job.root}/pnpm-lock.yaml") and "XDG_RUNTIME_DIR" not in env:
        variables["XDG_RUNTIME_DIR"] = job.cache
    # uv would put hard links to our symlinks in the environment. But a changed mode makes it install its tools anew.
    if disk.exists(f"{job.root}/uv.lock") and job.named.isdisjoint(_UV_TOOL):
        variables["UV_LINK_MODE"] = "copy"
    return variables


def cache_for_other_tools(plan: Plan, env: dict[str, str], cache: str) -> dict[str, str]:
    """Returns the variable that gives the tools without a row a cache, where the usual one is out of reach."""
    usual = real_path(env.get("XDG_CACHE_HOME") or f"{env['HOME']}/.cache")
    is_closed = plan.home.closes(usual) or within_any(usual, plan.closed())
    if private := plan.private_home:
        is_closed = usual not in private.own and not within_any(usual, plan.writable)
    if not is_closed:
        return {}
    for name in (name for name in DOWNLOADED_PROGRAMS if disk.is_dir(f"{usual}/{name}")):
        _link(f"{cache}/{name}", f"{usual}/{name}")
    return {"XDG_CACHE_HOME": cache}


def _share(users: str, own: str, linked: list[str], copied: list[str], hidden: list[str]) -> None:
    """Links or copies the user's files into the project's folder `own`, and leaves what a script put there."""
    for pattern in linked:
        for name in disk.glob(pattern, root_dir=users):
            _link(f"{own}/{name.rstrip('/')}", f"{users}/{name.rstrip('/')}")
        for name in disk.glob(pattern.rstrip("/"), root_dir=own):
            survey.note_path(f"{own}/{name}")
            with (
                logging_failure("checking a link to a cache", errnos=(*UNREACHABLE, errno.EINVAL)),
                SafePath(f"{own}/{name}") as link,
            ):
                is_ours = os.readlink(link.name, dir_fd=link.folder) == f"{users}/{name}"
                if is_ours and not disk.exists(f"{users}/{name}"):
                    link.remove()
    for name in copied:
        theirs, ours = stamp(f"{users}/{name}"), stamp(f"{own}/{name}")
        if theirs and (not ours or ours[-1] < theirs[-1]) and not within_any(f"{users}/{name}", hidden):
            with logging_failure(f"copying {users}/{name}", errnos=UNREACHABLE):
                _copy(f"{users}/{name}", f"{own}/{name}")


def _share_once(users: str, own: str, source: str, list_needed: Callable[[], Iterable[str]]) -> None:
    """Links the downloads that the file `source` asks for, once for each version of it. Dangling links do no harm."""
    if version := stamp(source):
        survey.note_path(path := f"{own}/.lent-for-{zlib.crc32(os.fsencode(source)):08x}")
        with (
            logging_failure("sharing the user's downloads", (FileExistsError,), UNREACHABLE),
            SafePath(path, create_folders=True) as mark,
        ):
            with suppress(FileNotFoundError):
                if os.readlink(mark.name, dir_fd=mark.folder) == str(version):
                    return
                mark.remove()
            for name in list_needed():
                _link(f"{own}/{name}", f"{users}/{name}")
            os.symlink(str(version), mark.name, dir_fd=mark.folder)


def _link(path: str, target: str) -> None:
    if not disk.lexists(path):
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
