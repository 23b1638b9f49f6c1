"""`ctxbox daemon start|stop|status`."""

import os
import signal
import time
from typing import Any

from ctxbox.connection import Connection, call
from ctxbox.paths import Paths
from ctxbox.startup import ClientError, dial, lock_is_held

_ANSWER_SECONDS = 5


def start(_paths: Paths) -> dict[str, Any]:
    return dict(call("daemon.status", {}))


def status(paths: Paths) -> dict[str, Any]:
    if answer := _ask(paths, "daemon.status"):
        return answer
    pid = _lock_holder(paths)
    text = f"pid {pid} is not answering; run `ctxbox daemon stop`" if pid else "not running"
    return {"running": False, "pid": pid, "socket": paths.socket, "text": text, "failed": True}


def stop(paths: Paths) -> dict[str, Any]:
    pid = _lock_holder(paths)
    asked = _ask(paths, "daemon.stop") if pid else None
    if pid and not (asked and _has_left(paths, pid)):
        if _lock_holder(paths) == pid:
            os.kill(pid, signal.SIGKILL)
        if not _has_left(paths, pid):
            raise ClientError(f"The daemon (pid {pid}) did not stop. See {paths.log}.")
    return {"running": False, "pid": pid, "text": "stopped" if pid else "not running", "failed": False}


def _ask(paths: Paths, method: str) -> dict[str, Any] | None:
    try:
        link = dial(paths, _ANSWER_SECONDS)
        return dict(Connection(link).request(method, {})) if link else None
    except (ConnectionError, TimeoutError):
        return None


def _lock_holder(paths: Paths) -> int | None:
    if not lock_is_held(paths):
        return None
    with open(paths.lock) as lock:
        return int(lock.read() or 0) or None


def _has_left(paths: Paths, pid: int) -> bool:
    deadline = time.monotonic() + 2 * _ANSWER_SECONDS
    while _lock_holder(paths) == pid:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
