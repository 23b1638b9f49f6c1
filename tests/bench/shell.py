"""What `ctxbox shell` adds to `bash -c`, beside srt, and its memory while it streams 1 GB.

python -m bench.shell
It installs srt from npm, and needs Node, socat and ripgrep.
"""

import json
import subprocess
import time

from bench import peers
from bench.common import print_table, status_mb, throwaway_box
from bench.speed import cell, take_turns
from harness import CTXBOX

GIGABYTE = 10**9
LINE = "a line of a log, as a build might print it"


def true_in(box, *program):
    options = box.as_user(env={"CTXBOX_CONVERSATION": str(program[0])})
    return lambda: subprocess.run([*program, "-c", "true"], stdin=subprocess.DEVNULL, check=True, **options)


def latency(box):
    srt = peers.install(box, peers.SRT) / ".bin/srt"
    rules = {"network": {"allowedDomains": [], "deniedDomains": []}}
    rules["filesystem"] = {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
    settings = box.write(box.home / "srt.json", json.dumps(rules))
    assert box.cli("install", "opencode", "--shell").returncode == 0
    contenders = {
        "bash": true_in(box, "bash"),
        "ctxbox shell": true_in(box, CTXBOX, "shell"),
        "An editor's stand-in": true_in(box, box.home / ".config/opencode/ctxbox/bash"),
    }
    paused = take_turns(contenders | {"srt": true_in(box, srt, "--settings", settings)}, rounds=25)
    burst = take_turns(contenders, pause=0, rounds=100)
    rows = [
        [
            name,
            cell(took),
            f"{took[0] - paused['bash'][0]:+.1f}",
            f"{burst[name][0] - burst['bash'][0]:+.1f}" if name in burst else "",
        ]
        for name, took in paused.items()
    ]
    print_table(["`-c true`", "Median (p95), ms", "Added", "Added, with no pause"], rows)


def stream(box, *program, size):
    """Returns the seconds, and the most memory that the client had, in MB."""
    script = f"yes '{LINE}' | head -c {size}"
    began, received, client_peak = time.monotonic(), 0, 0
    with subprocess.Popen([*program, "-c", script], stdout=subprocess.PIPE, bufsize=0, **box.as_user()) as process:
        while data := process.stdout.read(1 << 20):
            if received < size * 0.9 <= received + len(data):
                client_peak = status_mb(process.pid, "VmHWM")
            received += len(data)
    assert (process.returncode, received) == (0, size)
    return time.monotonic() - began, client_peak


def streaming(box):
    rows = []
    for size in (GIGABYTE // 100, GIGABYTE):
        seconds, client = stream(box, CTXBOX, "shell", size=size)
        rows.append(
            [f"{size // 10**6} MB", seconds, stream(box, "bash", size=size)[0], client, status_mb(box.pid, "VmHWM")]
        )
    print_table(["Output", "Seconds", "With bash", "Client's peak, MB", "Daemon's peak, MB"], rows)


def main():
    with throwaway_box() as box:
        box.git_repository()
        latency(box)
        streaming(box)


if __name__ == "__main__":
    main()
