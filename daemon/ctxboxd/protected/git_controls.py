"""Finds the files that tell git what to run: hooks, settings, and all that those name. Call this from a thread."""

import os
from collections.abc import Mapping

from ctxboxd.git.config import expand_path, possible_settings, shared_settings
from ctxboxd.git.named_paths import files_run_by, local_remotes
from ctxboxd.git.repository import GitLayout, configured_worktree, find_checkout, worktrees_of
from ctxboxd.support import disk
from ctxboxd.support.caches import is_rebuildable
from ctxboxd.support.files import is_within, link_chain, real_path
from ctxboxd.support.safe_path import UNREACHABLE

# The entries of a git folder that can make git run a program.
GIT_CONTROLS = ("hooks", "config", "config.worktree", "commondir")
_HOOKS = """applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg
    post-commit pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive post-update
    reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate post-index-change""".split()


class GitControls:
    """What git obeys in a folder: for its checkout, submodules and local remotes, and repositories one level down.

    The paths may not exist, and may lie anywhere.
    """

    def __init__(self, root: str, git: GitLayout | None, home: str, env: Mapping[str, str]) -> None:
        self.root, self._home = root, home
        self.paths: set[str] = set()
        # Those of the paths that git reads as settings, and those that it runs, whatever their names are.
        self.configs: set[str] = set()
        self.programs: set[str] = set()
        self._seen: set[str] = set()
        shared = shared_settings(home, env)
        self._shared_entries = shared.entries
        self._add_configs(shared.files)
        # These hold for a repository that is yet to be made, too.
        self._add_named(shared.entries, [root], f"{root}/.git")
        nested = [folder for folder in _subfolders(root) if disk.lexists(f"{folder}/.git")]
        for checkout in (root, *nested):
            self._add_checkout(checkout)
        if git:
            self._add_repository(git.common_dir, find_checkout(root) or root)

    def _add_checkout(self, checkout: str) -> None:
        if disk.is_dir(f"{checkout}/.git") and not disk.is_link(f"{checkout}/.git"):
            self._add_repository(f"{checkout}/.git", checkout)
        else:
            self.paths.add(f"{checkout}/.git")

    def _add_repository(self, git_dir: str, checkout: str) -> None:
        if git_dir in self._seen:
            return
        self._seen.add(git_dir)
        self.paths.update(f"{git_dir}/{name}" for name in GIT_CONTROLS)
        self._add_linked_hooks(f"{git_dir}/hooks")
        worktrees = _subfolders(f"{git_dir}/worktrees")
        self.paths.update(f"{each}/{name}" for each in worktrees for name in ("commondir", "gitdir"))
        files = [f"{git_dir}/config", *(f"{each}/config.worktree" for each in (git_dir, *worktrees))]
        own = possible_settings(files, self._home)
        self._add_configs(own.files)
        inner = [each for each in (worktrees_of(git_dir) if worktrees else ()) if is_within(each, self.root)]
        self._add_named([*self._shared_entries, *own.entries], [checkout, *inner], git_dir)
        modules = _subfolders(f"{git_dir}/modules")
        while modules:
            module = modules.pop()
            if not disk.exists(f"{module}/HEAD"):
                modules += _subfolders(module)  # A submodule's name can have slashes.
            elif module_checkout := configured_worktree(module):
                self._add_repository(module, module_checkout)
                self.paths.add(f"{module_checkout}/.git")
            else:
                self._add_repository(module, module)

    def _add_named(self, entries: list[tuple[str, str]], checkouts: list[str], git_dir: str) -> None:
        """Adds what the settings name. A relative path starts at a checkout's top or, in a push, at the git folder."""
        for name, value in entries:
            if value and name in ("core.hookspath", "init.templatedir"):
                for folder in {self._absolute(value, base) for base in (*checkouts, git_dir)}:
                    self._add_hooks(folder, [*checkouts, git_dir])
            for file in files_run_by(name, value):
                for path in {self._absolute(file, base) for base in checkouts}:
                    # To protect one program of an environment would only stop it from being made anew.
                    if not is_rebuildable(path.removeprefix(self.root)) and not disk.is_dir(path):
                        self.programs |= self._add(path)
        for _, address in local_remotes(entries):
            if is_within(remote := real_path(self._absolute(address, checkouts[0])), self.root):
                self._add_remote(remote)

    def _add_hooks(self, folder: str, tops: list[str]) -> None:
        if any(is_within(top, real_path(folder)) for top in (self.root, *tops)):
            # The folder holds much else, which must stay free.
            for name in _HOOKS:
                self.programs |= self._add(f"{folder}/{name}")
        else:
            self._add(folder.rstrip("/").removesuffix("/_"))  # husky's hooks in .husky/_ run the scripts one level up.
            self._add_linked_hooks(folder)

    def _add_linked_hooks(self, folder: str) -> None:
        """A hook is often a symlink to a tracked script, which is then protected with it."""
        for entry in _entries(folder):
            if entry.is_symlink():
                self.programs |= self._add(entry.path)

    def _add_remote(self, folder: str) -> None:
        if disk.lexists(f"{folder}/.git"):
            self._add_checkout(folder)
            return
        self._add_repository(folder, folder)
        if disk.is_dir(f"{folder}.git"):
            self._add_repository(f"{folder}.git", f"{folder}.git")

    def _add_configs(self, files: list[str]) -> None:
        for file in files:
            self.configs |= self._add(file)

    def _add(self, path: str) -> set[str]:
        """Adds a path with each symlink on the way to its file, and returns them."""
        folder, name = os.path.split(path)
        spellings = {os.path.normpath(each) for each in (path, *link_chain(os.path.join(real_path(folder), name)))}
        self.paths |= spellings
        return spellings

    def _absolute(self, value: str, base: str) -> str:
        return os.path.join(base, expand_path(value, self._home))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return disk.entries(folder)
    except OSError as error:
        if error.errno not in UNREACHABLE:
            raise  # To go on would leave the folder's files unprotected.
        return []


def _subfolders(folder: str) -> list[str]:
    return sorted(entry.path for entry in _entries(folder) if entry.is_dir(follow_symlinks=False))
