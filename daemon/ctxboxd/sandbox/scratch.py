"""Each sandbox's scratch folder, and ctxbox's own short commands in a sandbox. Call these from a thread."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import trio
from msgspec.structs import replace

from ctxbox.paths import Paths, make_private_dir
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.plan import Invocation, Plan, Scratch
from ctxboxd.sandbox.planner import showing
from ctxboxd.supervisor.client import Captured
from ctxboxd.supervisor.handler import Interception
from ctxboxd.supervisor.messages import LaunchSpec
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.installation import PACKAGE_PARENT
from ctxboxd.support.job_code import JOB_CODE
from ctxboxd.support.safe_path import remove_tree

# What every sandbox must be able to read, to run ctxbox's own boot code.
OWN_CODE = (PACKAGE_PARENT, sys.prefix, sys.base_prefix, sys.executable, os.path.realpath(sys.executable))
_COMMAND_SECONDS = 20


class ScratchFolders:
    """Makes the folder that one sandbox has to itself."""

    def __init__(self, paths: Paths, capture: Callable[[LaunchSpec, float], Awaitable[Captured]]) -> None:
        """`capture` starts a sandbox and waits up to so many seconds for its end."""
        self._root, self._private = paths.scratch_root, paths.private_folders
        self._capture = capture

    def clear_leftovers(self) -> None:
        """Removes the scratch folders of an earlier daemon."""
        with logging_failure(f"clearing {self._root}", (FileNotFoundError,)):
            make_private_dir(os.path.dirname(self._root))
            for name in os.listdir(self._root):
                # The supervisors of a daemon that just died may be clearing their own.
                with logging_failure("removing an old scratch folder", (FileNotFoundError,)):
                    remove_tree(f"{self._root}/{name}")

    def make_parents(self) -> None:
        """Makes ctxbox's own folders, which a cleaner of temporary files may have removed."""
        for folder in self._private:
            make_private_dir(folder)
        JOB_CODE.write_missing()

    @contextmanager
    def new(self) -> Iterator[Scratch]:
        """Makes a scratch folder, and removes it on an error. Otherwise the caller or a supervisor must remove it."""
        self.make_parents()
        scratch = Scratch(f"{self._root}/{os.urandom(4).hex()}")
        os.makedirs(scratch.root, mode=0o700)
        try:
            for folder in (scratch.inputs, scratch.tmp, scratch.own_tmp):
                os.mkdir(folder)
            yield scratch
        except BaseException:
            remove_tree(scratch.root)
            raise

    def run_in_new(
        self,
        backend: Backend,
        plan: Plan,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        interception: Callable[[Scratch], Interception] | None = None,
    ) -> Captured:
        """Runs one of ctxbox's own commands in a new sandbox, with no network."""
        plan = replace(showing(plan, [*argv, *OWN_CODE]), network="deny")
        with self.new() as scratch:
            handlers = interception(scratch) if interception else backend.interception(plan)
            invocation = Invocation(argv, {**env, "TMPDIR": scratch.tmp}, cwd, scratch, interception=handlers)
            return trio.from_thread.run(self._capture, backend.render(plan, invocation), _COMMAND_SECONDS)
