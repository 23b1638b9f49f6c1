"""Choosing a sandbox backend by really trying it. Everything here blocks."""

import os
import platform
import socket
import sys
import threading
import time
from collections.abc import Iterable

from msgspec import Struct

from ctxboxd.config.schema import SandboxSettings
from ctxboxd.errors import Refusal
from ctxboxd.files import Stamp, stamp, trusted_program
from ctxboxd.jobs.staging import Stage
from ctxboxd.launcher.kernel import landlock_abi
from ctxboxd.launcher.scratch import remove_tree
from ctxboxd.sandbox import bubblewrap, rights, seatbelt
from ctxboxd.sandbox.landlock import Landlock
from ctxboxd.sandbox.plan import Backend, Plan
from ctxboxd.sandbox.unconfined import Unconfined

PREFERENCE = ("seatbelt",) if sys.platform == "darwin" else ("bubblewrap", "landlock")
_RETRY_SECONDS = 60
_SYSTEM_PERL = "/usr/bin/perl"

# Prints what it got past. A sandbox that works prints only that it wrote its own folder.
_TRIAL = """
import os, sys, _socket
outside, path, port = sys.argv[1:]
attempts = {
    "ok": lambda: open(os.environ["TMPDIR"] + "/a", "w"),
    "writes": lambda: open(outside, "w"),
    "host sockets": lambda: _socket.socket(_socket.AF_UNIX).connect(path),
    "the network": lambda: _socket.socket().connect(("127.0.0.1", int(port))),
}
for name, attempt in attempts.items():
    try:
        attempt()
        print(name)
    except OSError:
        pass
"""


class Trial(Struct, frozen=True):
    name: str
    backend: Backend | None
    problem: str = ""


class Backends:
    def __init__(self, stage: Stage, masks: str) -> None:
        self._stage = stage
        self._masks = masks
        self._trials: dict[tuple[str, str | None, Stamp], tuple[float, Trial]] = {}
        self._one_at_a_time = threading.Lock()

    def choose(self, settings: SandboxSettings, search_path: str, writable: Iterable[str]) -> Backend:
        if "none" in (settings.mode, settings.backend):
            return Unconfined()
        problems = []
        for name in PREFERENCE if settings.backend == "auto" else (settings.backend,):
            trial = self.trial(name, search_path, writable)
            if trial.backend:
                return trial.backend
            problems.append(f"{name}: {trial.problem}.")
        raise Refusal(
            "Nothing was run, because no sandbox works here. " + " ".join(problems) + " To run scripts "
            'unconfined instead, set sandbox.mode = "none" in your config.toml.'
        )

    def trial(self, name: str, search_path: str, writable: Iterable[str], afresh: bool = False) -> Trial:
        program = None
        if name == "bubblewrap" and (program := trusted_program(search_path, "bwrap", writable)):
            bubblewrap.make_masks(self._masks)
        key = (name, program, stamp(program) if program else None)
        with self._one_at_a_time:
            tried_at, trial = self._trials.get(key, (0.0, None))
            is_due = time.monotonic() - tried_at > _RETRY_SECONDS
            if afresh or trial is None or (not trial.backend and is_due):
                trial = self._try(name, program)
                self._trials[key] = time.monotonic(), trial
            return trial

    def _try(self, name: str, program: str | None) -> Trial:
        try:
            backend = self._build(name, program)
            code, passed, complaint = self._attempt_escapes(backend)
        except Refusal as refusal:
            return Trial(name, None, str(refusal).rstrip("."))
        if code == 0 and passed == ["ok"]:
            return Trial(name, backend)
        if leaks := [leak for leak in passed if leak in ("writes", "host sockets", "the network")]:
            return Trial(name, None, f"a trial run showed that it doesn't stop {' or '.join(leaks)}")
        problem = f"a trial run failed ({' '.join(complaint.split())[:300] or f'exit {code}, no message'})"
        return Trial(
            name, None, f"{problem}; {bubblewrap.diagnose(complaint, program)}" if program else problem
        )

    def _build(self, name: str, program: str | None) -> Backend:
        if name not in PREFERENCE:
            raise Refusal(
                f'it does not exist on this system; set sandbox.backend = "{PREFERENCE[0]}" or "auto"'
            )
        if name == "seatbelt":
            return seatbelt.Seatbelt()
        abi, machine = landlock_abi(), platform.machine()
        if name == "landlock":
            if abi < rights.OLDEST_USABLE:
                raise Refusal("it needs Linux 5.19 or later, with landlock in the kernel's lsm= list")
            return Landlock(abi, machine)
        if program is None:
            raise Refusal("bwrap is not on PATH (outside the workspace); install the bubblewrap package")
        perl = _SYSTEM_PERL if os.access(_SYSTEM_PERL, os.X_OK) else None
        return bubblewrap.Bubblewrap(program, abi, machine, self._masks, perl)

    def _attempt_escapes(self, backend: Backend) -> tuple[int, list[str], str]:
        with (
            self._stage.scratch() as host,
            socket.socket(socket.AF_UNIX) as local,
            socket.socket() as loopback,
        ):
            local.bind(f"{host.tmp}/s")
            loopback.bind(("127.0.0.1", 0))
            local.listen()
            loopback.listen()
            targets = [f"{host.tmp}/a", local.getsockname(), str(loopback.getsockname()[1])]
            argv = [sys.executable, "-I", "-S", "-c", _TRIAL, *targets]
            code, passed, complaint = self._stage.run(backend, Plan(), argv, {}, "/")
            remove_tree(host.root)
        return code, passed.splitlines(), complaint
