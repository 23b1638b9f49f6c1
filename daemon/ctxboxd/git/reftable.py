"""Reads and edits refs that are stored as reftables, by having git work on a copy of them. Call from a thread."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ctxboxd.git.command import ask_git

# This file names the tables in its folder that are in force, oldest first.
LIST = "tables.list"
_CONFIG = "[core]\nrepositoryformatversion = 1\nlogAllRefUpdates = true\n[extensions]\nrefStorage = reftable\n"
_IDENTITY = ("-c", "user.name=ctxbox", "-c", "user.email=ctxbox")


class Refs(NamedTuple):
    # Each ref's object id or, for HEAD on a branch, "ref: " and the branch.
    values: dict[str, str]
    stashes: set[str]


def tables_named_in(listing: bytes | None) -> list[str]:
    return [name for name in os.fsdecode(listing or b"").split() if "/" not in name and name.endswith((".ref", ".log"))]


class Reftables(NamedTuple):
    """One folder of reftables, at one moment."""

    # The content of the list and of each table, by name.
    files: Mapping[str, bytes]
    # The repository's folder of objects, and what `ask_git` needs to find git.
    objects: str
    search_path: str
    writable: Sequence[str]

    def refs(self) -> Refs | None:
        """Returns None if git can't read them, as one before version 2.45 can't."""
        with self._repository() as (_, git):
            if (listing := git("for-each-ref", "--include-root-refs", "--format=%(refname) %(objectname)")) is None:
                return None
            values = {name: value for name, _, value in (line.partition(" ") for line in listing.splitlines())}
            if branch := git("symbolic-ref", "-q", "HEAD"):
                values["HEAD"] = f"ref: {branch.strip()}"
            stashes = git("rev-list", "--walk-reflogs", "refs/stash") if "refs/stash" in values else ""
            return Refs(values, set((stashes or "").split()))

    def with_refs(self, wanted: Mapping[str, str], stashes: Sequence[str]) -> dict[str, bytes] | None:
        """Returns the files once those refs have those values, where "" is none, and those stashes have been added.

        Returns None if git refuses, as it does when an object has gone.
        """
        with self._repository() as (folder, git):
            commands = [["update-ref", "--create-reflog", "refs/stash", stash] for stash in stashes]
            for name, value in sorted(wanted.items(), key=lambda item: bool(item[1])):
                if value.startswith("ref: "):
                    commands.append(["symbolic-ref", name, value.removeprefix("ref: ")])
                else:
                    commands.append(["update-ref", "--no-deref", *([name, value] if value else ["-d", name])])
            for command, *arguments in commands:
                if git(*_IDENTITY, command, "-m", "ctxbox undo", *arguments) is None:
                    return None
            names = [LIST, *tables_named_in((folder / LIST).read_bytes())]
            return {name: (folder / name).read_bytes() for name in names}

    @contextmanager
    def _repository(self) -> Iterator[tuple[Path, Callable[..., str | None]]]:
        with tempfile.TemporaryDirectory(prefix="ctxbox-refs-") as git_dir:
            top = Path(git_dir)
            for name in ("refs", "reftable"):
                (top / name).mkdir()
            for name, content in self.files.items():
                (top / "reftable" / name).write_bytes(content)
            # A table's header names its hash from version 2 on.
            is_sha256 = any(content[4:5] == b"\2" and content[24:28] == b"s256" for content in self.files.values())
            (top / "config").write_text(f"{_CONFIG}objectFormat = {'sha256' if is_sha256 else 'sha1'}\n")
            (top / "HEAD").write_text("ref: refs/heads/.invalid\n")
            (top / "objects").symlink_to(self.objects)

            def git(*arguments: str) -> str | None:
                output = ask_git(git_dir, arguments, self.search_path, self.writable)
                return None if output is None else os.fsdecode(output)

            yield top / "reftable", git
