"""Looks for a language's program as the caller's own shell would, through version managers too."""

import json
import os
import re
from collections.abc import Callable

from msgspec import Struct

from ctxboxd.support.errors import UNREADABLE, Refusal, logging_failure
from ctxboxd.support.files import is_within, parents, real_path

_VERSION_MANAGER = re.compile(rb"pyenv|rbenv|nodenv|asdf|mise|volta|rustup")
# Any shell script changes these, so they don't count as set by a version manager.
_INCIDENTAL_VARIABLES = {"_", "PWD", "OLDPWD", "SHLVL", "TMPDIR", "LC_CTYPE"}


class Runtime(Struct, frozen=True):
    """The program that will run a script."""

    # The usual name of the program, such as "node", for a language that has several.
    kind: str
    program: str
    # The variables that a version manager or a virtual environment adds.
    env: dict[str, str] = {}
    # A package that the program loads to run the script.
    loader: str = ""
    version: tuple[int, ...] = ()
    # False for a script that wraps the real program.
    is_binary: bool = True


class RuntimeSearch(Struct):
    """One search for a runtime: where to look, and why the candidates so far were rejected."""

    root: str
    cwd: str
    env: dict[str, str]
    pins: tuple[str, ...]
    # run_python and run_javascript take the usual program from PATH, whatever the project has.
    is_plain: bool
    # Runs a command in the sandbox, and returns its exit code, stdout and stderr.
    ask: Callable[[list[str]], tuple[int, str, str]]
    rejected: list[str] = []

    def upwards(self, *names: str) -> list[str]:
        """Returns paths with these names in the working directory, and in each folder above it up to the workspace."""
        folders = [folder for folder in (self.cwd, *parents(self.cwd)) if is_within(folder, self.root)]
        return [f"{folder}/{name}" for folder in folders or [self.root] for name in names]

    def anywhere_above(self, *names: str) -> list[str]:
        """Returns paths with these names in the working directory, and in every folder above it."""
        return [f"{folder}/{name}" for folder in (self.cwd, *parents(self.cwd)) for name in names]

    def identify(
        self, kind: str, program: str, probe: list[str], at_least: tuple[int, ...] = (), needs_version: bool = False
    ) -> Runtime | None:
        """Returns the runtime for a program, or None if it fails or is older than `at_least`.

        A version manager's shim is asked for the real program, so that later runs can skip the shim. The arguments
        in `probe` make it print [executable, version, environment] as JSON. With `needs_version`, a program that
        isn't a shim is asked too.
        """
        is_shim = _is_shim(program)
        if not is_shim and not needs_version:
            return Runtime(kind, program)
        code, answer, stderr = self.ask([program, *probe])
        if code:
            self.reject(program, stderr)
            return None
        *extra_output, last = answer.strip().split("\n")
        try:
            real, version_text, env = json.loads(last)
            version = tuple(map(int, re.findall(r"\d+", version_text)[:2]))
        except (ValueError, TypeError):
            return Runtime(kind, program)
        if version < at_least:
            self.rejected.append(f"{program} is version {'.'.join(map(str, version))}, which is too old")
            return None
        # A shim that does more than pick a version has to run every time.
        if not is_shim or extra_output or stderr or not os.access(real, os.X_OK):
            return Runtime(kind, program, version=version)
        changed = {name for name in env if self.env.get(name) != env[name]} - _INCIDENTAL_VARIABLES
        return Runtime(kind, real, {name: env[name] for name in sorted(changed)}, version=version)

    def reject(self, program: str, stderr: str) -> None:
        """Records that a program failed, or raises Refusal if the project's pinned version is missing."""
        reason = f"{program} failed: {' '.join(stderr.split())[:300]}"
        pins = list(filter(os.path.exists, self.anywhere_above(*self.pins)))
        if pins and "not installed" in stderr:
            # Running some other version would give a believable, wrong answer.
            raise Refusal(f"{reason}. Install the version that {pins[0]} asks for.")
        self.rejected.append(reason)


def first_bytes(program: str) -> bytes:
    """Returns the start of a program's file, which is empty if it can't be read."""
    with logging_failure(f"reading {program}", expected=UNREADABLE), open(program, "rb") as file:
        return file.read(2048)
    return b""


def _is_shim(program: str) -> bool:
    """Returns whether a program is a version manager's shim, which picks the real program on each run."""
    if _VERSION_MANAGER.search(os.fsencode(os.path.basename(real_path(program)))):
        return True
    folder, start = os.path.dirname(program), first_bytes(program)
    is_script_in_shims = folder.endswith("/shims") and start.startswith(b"#!")
    return is_script_in_shims and bool(_VERSION_MANAGER.search(start + os.fsencode(folder)))
