"""Works out which of people's own folders are closed, and what stays in view there. Call these from a thread."""

import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ctxboxd.git.repository import find_checkout, read_layout, worktrees_of
from ctxboxd.grants.credentials import is_env_file
from ctxboxd.grants.settings import without_secrets
from ctxboxd.policy.built_in_rules import SYSTEM_FOLDERS
from ctxboxd.policy.home_view import SHARED_FOLDERS, XDG_FOLDERS, HomeView
from ctxboxd.project import Workspace
from ctxboxd.sandbox.home.links import Links, entries_in, links_in
from ctxboxd.sandbox.home.programs import needed_by_programs
from ctxboxd.sandbox.home.toolchains import toolchain_paths
from ctxboxd.support import disk
from ctxboxd.support.files import is_within, outermost, parents, read_text_or_empty, real_path, within_any
from ctxboxd.support.survey import Kept
from ctxboxd.support.variables import expand_paths

_PERSONAL = "/home /Users /root /var/root /var/home /Volumes /media /run/media /run/user /mnt/?/Users".split()
# A link in HOME to one of these, or an account whose home is there, doesn't make it anyone's own.
_PUBLIC = (*SYSTEM_FOLDERS, "/nix", "/gnu", "/opt", "/run", "/snap", "/private/var/folders")
_TEMPORARY = ("/tmp", "/var/tmp", "/private/tmp", "/private/var/tmp")
# The names, for confstr(3), of the folders in which a Mac keeps the user's temporary files and caches.
CS_DARWIN_USER_TEMP_DIR, CS_DARWIN_USER_CACHE_DIR = 65537, 65538
# A line of /etc/passwd for a person's account. It captures the home folder.
_PERSONS_ACCOUNT = re.compile(r"(?m)^[^:]*:[^:]*:\d{4,}:[^:]*:[^:]*:(/[^:/]+/[^:]+):(?!.*(?:nologin|false)$)")
# Tools look for these in each folder above a project, and would pick another version or style without them.
_READ_FROM_ABOVE = """.tool-versions .python-version .node-version .nvmrc .ruby-version .go-version .java-version
    .sdkmanrc rust-toolchain rust-toolchain.toml global.json go.work go.work.sum .editorconfig .clang-format
    .clang-tidy rustfmt.toml .rustfmt.toml ruff.toml .ruff.toml .prettierrc .prettierrc.json .rubocop.yml
    mise.toml .mise.toml .cargo/config.toml .cargo/config""".split()
# People keep secrets in these files of an installation, which may be a few folders below the one that is shown.
_MAY_HOLD_SECRETS = """vars pip.conf .condarc conda-meta/state etc/conda/activate.d/env_vars.sh etc/npmrc
    bin/postactivate pipx_metadata.json uv-receipt.toml""".split()
_HOLD_INSTALLATIONS = ("envs", "venvs", "virtualenvs", "tools", "versions", "node", "installs", "nodejs")


class Needs(NamedTuple):
    """All that a view depends on, apart from the disk. Nothing in it comes from a file that a script can edit."""

    home: str
    workspace: Workspace
    # The variables that locate programs and tools' folders.
    env: tuple[tuple[str, str], ...]
    # Files and folders that jobs need, as the user's settings spell them.
    named: tuple[str, ...]
    # The real paths that the user has opened for reading, and those that jobs can write.
    readable: tuple[str, ...]
    writable: tuple[str, ...]


_views = Kept[HomeView](32)


def home_view(needs: Needs) -> HomeView:
    """Returns the view, which is worked out again only if what it was found from has changed."""
    return _views.get(needs, lambda: _find_view(needs))


def _find_view(needs: Needs) -> HomeView:
    home, env = real_path(needs.home), dict(needs.env)
    checkouts = [path for path in _checkouts(needs.workspace) if not is_within(home, path)]
    opened = [*needs.readable, *needs.writable, *checkouts]
    closed = outermost(path for path in _personal_places(home) if not within_any(path, opened))
    links = Links((*needs.writable, *checkouts), tuple(f"{home}/{name}" for name in SHARED_FOLDERS))

    above = [folder for folder in parents(needs.workspace.root) if within_any(folder, closed)]
    named = [
        *needs.named,
        *toolchain_paths(env, needs.home, needs.workspace),
        *needed_by_programs(env.get("PATH", os.defpath), closed, home, links),
        *(f"{folder}/{name}" for folder in (home, *above) for name in _READ_FROM_ABOVE),
    ]
    xdg = map(real_path, expand_paths(XDG_FOLDERS, env, home))
    too_wide = {*closed, home, *parents(home), *above, *links.shared, *map(real_path, links.shared), *xdg}
    needed = [real for real in map(links.follow, named) if real and real not in too_wide]
    shown = outermost(path for path in (*opened, *needed) if within_any(path, closed))
    view = HomeView(closed, shown)

    # The user allows a real path, and scripts come to it by whichever link they know.
    links.follow(needs.home)
    for link in (link for folder in (home, *above) for link in links_in(folder)):
        if not view.closes(target := real_path(link)) or any(is_within(path, target) for path in shown):
            links.follow(link)
    passed = tuple(sorted(pair for pair in links.passed.items() if view.closes(pair[0])))
    shared = tuple(filter(view.closes, filter(disk.exists, links.shared)))
    others = (path for path in outermost(needed) if within_any(path, closed) and not within_any(path, links.untrusted))
    secrets = {file for path in others for file in _secrets_in(path)}
    return HomeView(closed, shown, passed, shared, tuple(sorted(secrets)))


def _secrets_in(path: str) -> Iterator[str]:
    """Yields the files that hold a secret, of those where one is usual, at or below a path that is shown."""
    entries = entries_in(path)
    yield from (each.path for each in entries if is_env_file(each.name) and each.is_file(follow_symlinks=False))
    candidates = [path] if path.endswith(tuple(f"/{name}" for name in _READ_FROM_ABOVE)) else []
    for file in (*candidates, *(f"{path}/{name}" for name in _MAY_HOLD_SECRETS)):
        text = read_text_or_empty(file) if disk.is_file(file) and real_path(file) == file else ""
        if text and without_secrets(text) != text:
            yield file
    holds_installations = os.path.basename(path) in _HOLD_INSTALLATIONS
    for entry in entries:
        if (holds_installations or entry.name in _HOLD_INSTALLATIONS) and entry.is_dir(follow_symlinks=False):
            yield from _secrets_in(entry.path)


def _personal_places(home: str) -> set[str]:
    """Returns the real paths of people's homes and disks, and of what HOME links to on other disks."""
    usual = [path for pattern in _PERSONAL for path in disk.glob(pattern)]
    if sys.platform == "darwin":
        usual += filter(None, [os.confstr(CS_DARWIN_USER_TEMP_DIR)])
    accounts = map(real_path, _PERSONS_ACCOUNT.findall(read_text_or_empty("/etc/passwd")))
    linked = (path for path in map(real_path, links_in(home)) if _is_the_users(path))
    others = (path for path in (*accounts, *linked) if not within_any(path, _PUBLIC) and not is_within(home, path))
    return {path for path in (home, *map(real_path, usual), *others) if disk.exists(path)} - {"/", *_TEMPORARY}


def _is_the_users(path: str) -> bool:
    return disk.exists(path) and disk.status(path).st_uid == os.getuid()


def _checkouts(workspace: Workspace) -> Iterator[str]:
    """Yields the workspace, the whole of its checkout, and the repository's other checkouts."""
    yield workspace.root
    if git := workspace.git:
        yield git.common_dir
        yield from filter(None, [find_checkout(workspace.root)])
        # A script can edit the repository's list, so only a folder that points back at the repository counts.
        for root in map(real_path, (os.path.dirname(git.common_dir), *worktrees_of(git.common_dir))):
            if (layout := read_layout(root)) and layout.common_dir == git.common_dir:
                yield root
