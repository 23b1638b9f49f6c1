"""`ctxboxd`: takes the lock and the socket, sets up the process, and runs the daemon."""

import argparse
import gc
import logging
import os
import resource
import signal
import socket
import sys
from logging.handlers import RotatingFileHandler

from ctxbox import __version__
from ctxbox.paths import Paths, make_private_dir
from ctxboxd.rpc.listener import DaemonLock, from_launchd, from_systemd
from ctxboxd.support.job_code import JOB_CODE


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="ctxboxd", description="Run the ctxbox daemon in the foreground. `ctxbox` starts it on demand."
    )
    parser.add_argument("--version", action="version", version=f"ctxboxd {__version__}")
    parser.add_argument("--launchd", action="store_true", help="take the socket from launchd")
    options = parser.parse_args()
    paths = Paths(os.environ)
    lock = DaemonLock(paths)
    try:
        passed = from_launchd() if options.launchd else from_systemd()
        # A client that checks the lock holds it for an instant. A service may have to wait for a draining daemon.
        if not lock.acquire(timeout=30 if passed else 0.2):
            print("ctxboxd: another daemon is running", file=sys.stderr)
            return
        listener = passed or lock.bind()
        _set_up_process(paths)
        make_private_dir(folder := os.path.dirname(paths.scratch_root))
        JOB_CODE.move_to(f"{folder}/code")
    except OSError as error:
        sys.exit(f"ctxboxd: can't use {paths.data}: {error}. Make it writable, or set CTXBOX_HOME.")
    _run(paths, lock, listener)


def _set_up_process(paths: Paths) -> None:
    os.chdir("/")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(8192, hard)), hard))
    logging.raiseExceptions = False
    handler = RotatingFileHandler(paths.log, maxBytes=1 << 20, backupCount=1, errors="backslashreplace")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])


def _run(paths: Paths, lock: DaemonLock, listener: socket.socket) -> None:
    # Imports make no garbage, so collecting would only slow the start.
    gc.disable()
    # These are imported only now, so that a daemon which didn't get the lock exits quickly.
    import trio

    from ctxboxd.assembly import Daemon
    from ctxboxd.rpc.lifetime import AwakeClock
    from ctxboxd.supervisor import cgroup

    gc.freeze()
    gc.enable()
    cgroups = cgroup.claim()

    async def run() -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            await Daemon(paths, lock, cgroups).run(listener, signals)

    # Threads release the GIL sooner, so that a small call isn't held up by a large one.
    sys.setswitchinterval(0.001)
    trio.run(run, clock=AwakeClock())
    # Everything is stored by now. A normal exit isn't safe, as a file watcher's thread may be in native code.
    os._exit(0)
