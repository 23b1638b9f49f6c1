"""ctxbox beside context-mode and srt, over MCP, taking turns, with 0.4 s between calls.

python -m bench.speed [CHART.svg]
It installs the peers from npm, and needs Node 22.5 or later, socat and ripgrep.
"""

import json
import shlex
import sys
import time
from pathlib import Path

from bench import peers
from bench.common import cpu_seconds, median_and_p95, print_table, status_mb, throwaway_box, timed
from ctxboxd.editors.registration import InstallTarget
from ctxboxd.supervisor.process_tree import LISTING
from harness import CTXBOX
from scripts import PRINT_42

ROUNDS = 15
BARE = {"shell": ("bash", "-c"), "python": ("python", "-c"), "javascript": ("node", "-e")}


def take_turns(contenders, pause=0.4, rounds=ROUNDS):
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, action in contenders.items():
            time.sleep(pause)
            times[name].append(timed(action)[0])
    return {name: median_and_p95(values[1:]) for name, values in times.items()}


def script(wire, language):
    def call():
        assert "42" in wire.tool("ctx_execute", language=language, code=PRINT_42[language])

    return call


def cell(figures):
    return "{:.1f} ({:.1f})".format(*figures)


def calls(box, cold_box, modules):
    ours, cold, theirs = box.bridge(), cold_box.bridge(), peers.context_mode(box, modules)
    rows, medians = [], {}
    for language, (program, flag) in BARE.items():
        contenders = {"warm": script(ours, language), "peer": script(theirs, language), "cold": script(cold, language)}
        contenders["bare"] = lambda argv=(program, flag, PRINT_42[language]): box.command(*argv).check_returncode()
        took = take_turns(contenders)
        took |= take_turns({"burst": contenders["warm"]}, pause=0, rounds=40)
        medians[language] = took["warm"][0], took["peer"][0]
        over = (f"{took[name][0] - took['bare'][0]:+.1f}" for name in ("cold", "burst"))
        rows.append(
            [
                language,
                cell(took["warm"]),
                cell(took["peer"]),
                took["peer"][0] / took["warm"][0],
                cell(took["bare"]),
                *over,
            ]
        )
    print_table(
        [
            "ms: median (p95)",
            "ctxbox",
            "context-mode",
            "times faster",
            "bare",
            "no standby, over bare",
            "back to back, over bare",
        ],
        rows,
    )
    theirs.peer.kill()

    def against(name, mine, other_name, other, **options):
        took = take_turns({"ours": mine, "theirs": other}, **options)
        return [
            name,
            cell(took["ours"]),
            other_name,
            cell(took["theirs"]),
            f"{took['theirs'][0] / took['ours'][0]:.2f}",
        ]

    def srt():
        assert "42" in box.command(modules / ".bin/srt", "echo", "42").stdout

    rows = [against("shell", script(ours, "shell"), "srt", srt, rounds=7)]
    for language in ("go", "rust"):
        fresh = (PRINT_42[language] + f"// {n}" for n in range(99))

        def first(language=language, fresh=fresh):
            assert "42" in ours.tool("ctx_execute", language=language, code=next(fresh))

        rows.append(against(f"{language} again", script(ours, language), "its first run", first, rounds=5))

    def start():
        peers.shake_hands(box.bridge(handshake=False)).peer.kill()

    rows.append(
        against(
            "MCP start to tool list",
            start,
            "context-mode",
            lambda: peers.context_mode(box, modules).peer.kill(),
            rounds=5,
        )
    )
    event = json.dumps(
        {"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": "Bash", "tool_input": {"command": "pwd"}}
    )
    quick = shlex.split(InstallTarget("claude-code", None, {}, str(box.home), []).handler["command"])[:-2]
    for name, program in (("hook, as installed in editors", quick), ("`ctxbox hook`", (CTXBOX,))):
        hook = lambda program=program: box.command(*program, "hook", "claude-code", input=event)  # noqa: E731
        rows.append(
            against(
                name, hook, "`python -c pass`", lambda: box.command(sys.executable, "-c", "pass"), pause=0, rounds=200
            )
        )
    print_table(["ms: median (p95)", "ctxbox", "against", "theirs", "times faster"], rows)
    return medians


def idle_windows(box, modules):
    ours, theirs = [box.bridge() for _ in range(5)], [peers.context_mode(box, modules) for _ in range(5)]
    for wire in (*ours, *theirs):
        for language in BARE:
            script(wire, language)()
    daemon = box.pid
    time.sleep(6)
    rows = []
    for name, pids in (
        ("ctxbox", [daemon, *LISTING.descendants(daemon), *(w.peer.pid for w in ours)]),
        ("context-mode", [w.peer.pid for w in theirs]),
    ):
        before = sum(map(cpu_seconds, pids))
        time.sleep(5)
        sizes = (sum(status_mb(pid, field) for pid in pids) for field in ("VmRSS", "Pss"))
        rows.append([name, *sizes, (sum(map(cpu_seconds, pids)) - before) * 20])
    print_table(["five idle windows", "RSS MB", "PSS MB", "CPU %"], rows)


def chart(medians):
    scale, parts = 420 / max(max(pair) for pair in medians.values()), []
    for row, (language, pair) in enumerate(medians.items()):
        parts.append(f'<text x="10" y="{62 + row * 56}">{language}</text>')
        for index, (name, colour) in enumerate((("ctxbox", "#1f6feb"), ("context-mode", "#999"))):
            y, width = 38 + row * 56 + index * 21, pair[index] * scale
            parts.append(f'<rect x="90" y="{y}" width="{width:.0f}" height="18" fill="{colour}"/>')
            parts.append(f'<text x="{96 + width:.0f}" y="{y + 14}">{name}, {pair[index]:.1f} ms</text>')
    frame = '<svg xmlns="http://www.w3.org/2000/svg" width="690" height="210" font-family="sans-serif" font-size="13">'
    title = '<rect width="690" height="210" fill="#fff"/><text x="10" y="22" font-weight="bold">A one-line script over MCP, median</text>'
    return "\n".join([frame, title, *parts, "</svg>\n"])


def main():
    with throwaway_box() as box, throwaway_box() as cold_box:
        modules = peers.install(box)
        for each in (box, cold_box):
            each.hide_programs("bun")
        cold_box.configure({"limits.standbys": 0})
        medians = calls(box, cold_box, modules)
        box.cli("daemon", "stop")
        idle_windows(box, modules)
    for path in sys.argv[1:]:
        Path(path).write_text(chart(medians))


if __name__ == "__main__":
    main()
