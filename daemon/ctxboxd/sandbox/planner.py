"""Turns a workspace and what the user allows into a plan, looking at the disk as it is now."""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from ctxboxd.git.ignore import IgnoredPaths
from ctxboxd.git.repository import find_checkout
from ctxboxd.project import Caller, Workspace
from ctxboxd.sandbox.plan import Hidden, Plan
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import all_but, expand_home, is_within, outermost, real_path, within_any

_TMP_ENTRY = re.compile(r"""(?<![\w.])/tmp/[^/\s"'`;:,|&<>()\\\0]{1,255}""")


def writable_roots(workspace: Workspace, write: Iterable[str], home: str) -> list[str]:
    """Returns the real folders that a job may write: the workspace, its git folder, and those of sandbox.write."""
    roots = workspace.writable_folders
    if workspace.writable and workspace.git and not is_within(workspace.git.common_dir, workspace.root):
        roots.append(workspace.git.common_dir)
    named = [os.path.normpath(os.path.join(workspace.root, expand_home(path, home))) for path in write]
    for path in named:
        real = real_path(path)
        writable_parents = [root for root in (*roots, *named) if root != path and is_within(path, root)]
        if writable_parents and not within_any(real, map(real_path, writable_parents)):
            raise Refusal(
                f"sandbox.write names {path}, which is a link to {real} that a script could repoint. "
                "List the real path instead."
            )
        if os.path.exists(real):
            roots.append(real)
    return roots


def tmp_entries(paths: Iterable[str], texts: Iterable[str] = ()) -> tuple[str, ...]:
    """Returns the entries of /tmp that hold one of `paths`, or that one of `texts` names."""
    entries = {"/".join(path.split("/")[:3]) for path in paths if path.startswith("/tmp/")}
    entries.update(entry for text in texts if "/tmp/" in text for entry in _TMP_ENTRY.findall(text)[:200])
    present = {entry for entry in entries if os.path.exists(entry) and os.path.basename(entry).strip(".")}
    # Mounting a link would show its target under a name that isn't hidden.
    return tuple(sorted(entry for entry in present if not os.path.islink(entry)))


def showing(plan: Plan, paths: Iterable[str], texts: Iterable[str] = ()) -> Plan:
    """Returns the plan with those entries of the host's /tmp in view that hold the paths, or that the texts name."""
    return replace(plan, shared_tmp=tuple(sorted({*plan.shared_tmp, *tmp_entries(paths, texts)})))


def make_plan(
    workspace: Workspace,
    find_protected: Callable[[list[str]], tuple[str, ...]],
    *,
    roots: list[str],
    hidden: list[str],
    stand_ins: dict[str, str],
    uneditable: list[str],
    absent_uneditable: list[str],
    private: tuple[str, ...],
    own_writable: list[str],
) -> Plan:
    """Returns a plan's rules for files. `roots` come from `writable_roots`, and the other paths are real.

    An Edit rule names `absent_uneditable`, but they aren't there, so no mount can lock them.
    `private` is ctxbox's own folders, and `own_writable` this project's share of them.
    """
    for root in (workspace.root, *roots):
        if within_any(root, private):
            raise Refusal(f"{root} is inside ctxbox's own data, which scripts may not touch. Use another folder.")
    for path in hidden:
        if is_within(workspace.root, path):
            raise Refusal(f"A Read rule or sandbox.hide covers {path}, and no script can run without it. Narrow it.")
    hidden = all_but(outermost(hidden), private)
    roots = [root for root in roots if not within_any(root, (*hidden, *uneditable))]
    uneditable = [path for path in uneditable if within_any(path, roots)]
    protected = find_protected(roots)
    absent = [path for path in absent_uneditable if within_any(path, roots)]
    present = [path for path in protected if os.access(path, os.F_OK) and real_path(path) == path]
    locked = [path for path in outermost([*present, *uneditable]) if not within_any(path, hidden)]
    return Plan(
        writable=(*outermost(roots), *own_writable),
        protected=(*protected, *absent),
        read_only=tuple((path, status.st_ino) for path, status in _statuses(locked)),
        hidden=tuple(
            Hidden(
                path,
                stat.S_ISDIR(status.st_mode),
                status.st_ino if _can_be_uncovered(path, roots) else 0,
                stand_ins.get(path),
            )
            for path, status in _statuses(hidden)
        ),
        private=private,
        denies_edits=bool(uneditable),
        uneditable=(*uneditable, *absent),
    )


def with_empty_folders(plan: Plan, workspace: Workspace, caller: Caller, intercepts_writes: bool) -> Plan:
    """Shows the workspace's hidden folders as empty, unless git would then take files in them for deleted.

    Where writes are intercepted, the workspace's own repository is shown an index that skips those files.
    """

    def may_look_empty(folder: str) -> bool:
        if (checkout := find_checkout(os.path.dirname(folder))) is None:
            return True
        if not workspace.git or checkout != find_checkout(workspace.root):
            return False
        if intercepts_writes:
            return True
        tracked = IgnoredPaths(workspace.root, workspace.git, caller.home, caller.env).tracked
        return not any(path.startswith(f"{folder}/") for path in tracked)

    hidden = (
        replace(item, looks_empty=may_look_empty(item.path))
        if item.is_dir and item.inode and is_within(item.path, workspace.root)
        else item
        for item in plan.hidden
    )
    return replace(plan, hidden=tuple(hidden))


def _can_be_uncovered(hidden: str, roots: list[str]) -> bool:
    """Whether only a mount on the path itself can hide it. Such a mount comes off if the file is replaced."""
    return within_any(hidden, roots) or os.path.dirname(hidden) == "/"


def _statuses(paths: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    for path in paths:
        with suppress(FileNotFoundError):
            yield path, os.stat(path)


_TOOLCHAINS = """.gitconfig .config/git .tool-versions .asdf .config/mise .local/bin .local/lib .local/pipx
    .pyenv .conda miniconda3 miniforge3 anaconda3 micromamba .cache/pypoetry .nvm .volta .nodenv .fnm .bun .npm
    .npm-global .deno .rustup .cargo go .rbenv .rvm .gem .sdkman .m2/repository .dotnet .nuget/packages .mix .hex
    R perl5 .nix-profile .local/share/mise .local/share/uv .local/share/pipx .local/share/pnpm .local/share/fnm
    .local/share/virtualenvs""".split()


def rest_of_home(home: str, needed: list[str], workspace: Workspace, env: dict[str, str]) -> list[str]:
    """Returns what sandbox.hideHome hides: all of HOME but the workspace, toolchains, `needed` and what `env` names."""
    home = os.path.realpath(home)
    located = (path for value in env.values() for path in value.split(":") if path.startswith("/"))
    # A program in `bin` needs what is installed beside that folder.
    prefixes = (os.path.dirname(path) for path in env["PATH"].split(":") if path.endswith("/bin"))
    spared = [workspace.root, sys.prefix, sys.base_prefix, *needed, *(f"{home}/{name}" for name in _TOOLCHAINS)]
    shared = (home, *(f"{home}/{name}" for name in (".local", ".config", ".local/share", ".cache")))
    spared += [path for path in map(os.path.realpath, (*located, *prefixes)) if path not in shared]
    real = {os.path.realpath(path) for path in spared if os.path.exists(path)}
    entries = [entry.path for entry in os.scandir(home) if not entry.is_symlink()]
    return all_but(entries, [path for path in real if path.startswith(f"{home}/")])
