"""Scratch folders, and ctxbox's own short commands in a sandbox. Everything here blocks."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio
from msgspec.structs import replace

from ctxbox.paths import Paths, make_private_dir
from ctxboxd.jobs.process import Launcher
from ctxboxd.launcher.command import PACKAGE_PARENT
from ctxboxd.launcher.scratch import remove_tree
from ctxboxd.sandbox.plan import Backend, Command, Plan, Scratch
from ctxboxd.sandbox.planner import tmp_entries

# What every sandbox must be able to read, to run ctxbox's own boot code.
OWN_CODE = (PACKAGE_PARENT, sys.executable, os.path.realpath(sys.executable))


class Stage:
    def __init__(self, paths: Paths, launcher: Launcher) -> None:
        self.launcher = launcher
        self._scratch_root = paths.scratch_root
        uses_short_dir = paths.short_dir in paths.socket + paths.scratch_root
        # ctxbox's own folders, which no job may read.
        self.private = tuple(
            sorted({paths.config_dir, paths.data, *([paths.short_dir] if uses_short_dir else [])})
        )

    def clear_leftovers(self) -> None:
        with suppress(OSError):
            make_private_dir(os.path.dirname(self._scratch_root))
            for name in os.listdir(self._scratch_root):
                # The supervisors of a daemon that just died may be clearing their own.
                with suppress(OSError):
                    remove_tree(f"{self._scratch_root}/{name}")

    @contextmanager
    def scratch(self) -> Iterator[Scratch]:
        """Removed here on an error. Otherwise it is the caller's, until a supervisor takes it over."""
        for folder in self.private:
            make_private_dir(folder)
        scratch = Scratch(f"{self._scratch_root}/{os.urandom(4).hex()}")
        os.makedirs(scratch.root, mode=0o700)
        try:
            for folder in (scratch.inputs, scratch.tmp, scratch.own_tmp):
                os.mkdir(folder)
            yield scratch
        except BaseException:
            remove_tree(scratch.root)
            raise

    def run(
        self,
        backend: Backend,
        plan: Plan,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        seconds: float = 20,
    ) -> tuple[int, str, str]:
        plan = replace(
            plan, network="deny", shared_tmp=tuple({*plan.shared_tmp, *tmp_entries([*argv, *OWN_CODE])})
        )
        with self.scratch() as scratch:
            command = Command(argv=argv, env={**env, "TMPDIR": scratch.tmp}, cwd=cwd, scratch=scratch)
            return trio.from_thread.run(self.launcher.capture, backend.render(plan, command), seconds)
