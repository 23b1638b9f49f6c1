import json
import os
import signal

import pytest

from harness import processes_with, unique_seconds, wait_until
from history.trees import needs_the_record

SET = {"python": "kept = 41", "javascript": "const kept = 41", "shell": "kept=41"}
SHOW = {
    "python": "print(globals().get('kept', 'gone'))",
    "javascript": "console.log(globalThis.kept ?? 'gone')",
    "shell": "echo ${kept-gone}",
}
LASTING = "stderr: ctxbox: something is still open or not awaited, and goes on only during later calls"
each_language = pytest.mark.parametrize("language", SET)


class Session:
    def __init__(self, box, language, name="s"):
        self.box, self.language, self.name = box, language, name

    def __call__(self, code, **more):
        return self.box.call("ctx_execute", {"language": self.language, "code": code, "session": self.name, **more})

    def ok(self, code, **more):
        result = self(code, **more)
        assert not result["failed"] and not result["notes"], result["text"]
        return result["text"].strip()

    def remember(self):
        self.ok(SET[self.language])
        return self

    def assert_kept(self):
        assert self.ok(SHOW[self.language]) == "41"

    def assert_gone(self, reason):
        text = self(SHOW[self.language])["text"]
        assert text.startswith("gone\n") and "state is gone" in text and reason in text, text
        assert self.ok(SHOW[self.language]) == "gone"


@pytest.mark.slow
def test_state_is_kept_by_name_and_only_then(each_backend):
    box = each_backend
    box.write("sub/file", "inside")
    for language, move, read in [
        ("python", "import os, math; os.chdir('sub')", "print(open('file').read(), math.floor(1.5))"),
        (
            "javascript",
            "import { sep } from 'path'; process.chdir('sub')",
            "console.log(`${fs.readFileSync('file')}`, sep.length)",
        ),
        ("shell", "cd sub; one() { echo 1; }", "echo $(cat file) $(one)"),
    ]:
        session = Session(box, language).remember()
        session.ok(move)
        assert session.ok(read) == "inside 1"
        session.assert_kept()
        assert Session(box, language, "other").ok(SHOW[language]) == "gone"
        assert box.ok(language, SHOW[language]) == "gone"
    assert Session(box, "shell").ok("pwd", cwd=".") == str(box.project)
    listed = box.call("jobs")
    assert len(listed["sessions"]) == 6 and "session:other" in listed["text"]
    elsewhere = box.write(box.root / "elsewhere/file").parent
    assert box.ok("shell", SHOW["shell"], "--session", "s", cwd=elsewhere) == "gone"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "mishaps"),
    [
        (
            "python",
            {
                "1 / 0": 1,
                "def broken(": 1,
                "import sys; sys.exit(3)": 3,
                "exit('why')": 1,
                "import sys; sys.stdout.close(); sys.stdin.close()": 0,
                "import os; os.closerange(0, 100)": 0,
                "import io, sys; sys.stdout = sys.stderr = io.StringIO(); 1 / 0": 1,
                "import os; child = os.fork(); child and os.waitpid(child, 0)": 0,
            },
        ),
        (
            "javascript",
            {
                "null.x": 1,
                "function broken(": 1,
                "process.exit(3)": 3,
                "process.exitCode = 4": 4,
                "await Promise.reject(new Error('no'))": 1,
                "setTimeout(() => { throw new Error('late') }, 20)": 1,
                "(async () => { await 0; throw 'dropped' })()": 1,
                "import 'no-such-package'": 1,
                "import { nothing } from 'fs'": 1,
                "if (true) { (async () => { await new Promise((go) => setImmediate(go)); throw 1 })() }": 1,
            },
        ),
        (
            "shell",
            {
                "false": 1,
                "if then": 2,
                "exit 3": 3,
                "set -euo pipefail; (exit 4); echo on": 4,
                "echo ${unset?}": 1,
                "leave() { exit 5; }; leave >/dev/null": 5,
                "exec >&- 2>&- <&-": 0,
                "break": 0,
                "exec 200>lock; trap 'exit 6' EXIT; set -e; false": 6,
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_an_exit_or_closed_streams_end_only_the_call(box, language, mishaps):
    session = Session(box, language).remember()
    for code, exit_code in mishaps.items():
        result = session(code)
        if code == "if then" and session.ok("echo $BASH_VERSINFO") == "3":
            exit_code = 1  # That is what `source` returns in a Mac's bash.
        assert (result["exitCode"], result["notes"]) == (exit_code, []), code
        assert "session.cjs" not in result["text"] and "python_session" not in result["text"]
        session.assert_kept()


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; print('last', flush=True); os._exit(7)"),
        ("javascript", "console.log('last'); fs.closeSync(1); process.exitCode = 7"),
        ("shell", "echo last; exec sh -c 'exit 7'"),
    ],
)
def test_an_interpreter_that_really_exits_ends_the_session(box, language, code):
    session = Session(box, language).remember()
    result = session(code)
    assert result["exitCode"] == 7 and "last" in result["text"] and "has ended" in result["text"]
    session.assert_gone("exited with 7")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "endless"),
    [
        ("python", ["while True: pass", "import subprocess; subprocess.run(['sleep', '99'])"]),
        ("javascript", ["await 0; for (;;);", "await new Promise((go) => setTimeout(go, 700)); console.log('late')"]),
        ("shell", ["while :; do :; done", "sleep 99 | cat; echo late"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_timeout_interrupts_the_script_and_keeps_the_state(box, language, endless):
    box.hide_programs("bun")
    session = Session(box, language).remember()
    for code in endless:
        result = session(code, timeout=300)
        assert result["timedOut"] and "keeps its state" in result["text"], result["text"]
        session.assert_kept()
    if language == "javascript":
        assert session.ok("await new Promise((go) => setTimeout(go, 600))") == ""


@pytest.mark.slow
def test_a_script_that_ignores_the_interrupt_costs_the_session(box):
    session, marker = Session(box, "shell").remember(), unique_seconds()
    result = session(f"trap '' INT; sleep {marker}", timeout=200)
    assert result["timedOut"] and "state is gone" in result["text"] and not processes_with(marker)
    session.assert_gone("didn't stop")


def test_two_calls_at_once_take_turns_and_a_cancelled_one_leaves_no_trace(box):
    wire = box.bridge()

    def ask(number, code):
        wire.ask_tool("ctx_execute", {"language": "python", "code": code, "session": "s"}, number)

    for number in range(1, 7):
        ask(number, f"import time; mine = {number}; print(mine); time.sleep(0.05); print(mine)")
    replies = {reply["id"]: reply["result"]["content"][0]["text"] for reply in (wire.receive() for _ in range(6))}
    assert [*replies.items()] == [(number, f"{number}\n{number}\n") for number in range(1, 7)]

    ask(7, "mine = 7; open('began', 'w'); print('early'); time.sleep(99)")
    wait_until((box.project / "began").exists)
    ask(8, "print(mine)")
    wire.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}})
    reply = wire.receive()
    assert (reply["id"], reply["result"]["content"][0]["text"]) == (8, "7\n")
    cancelled = box.call("ctx_read", {"id": "run:7"})
    assert cancelled["state"] == "cancelled" and "early" in cancelled["text"] and "began" in cancelled["text"]


@pytest.mark.slow
def test_a_killed_daemon_takes_its_sessions_along_and_the_next_says_so(each_backend):
    box, marker = each_backend, unique_seconds()
    session = Session(box, "shell").remember()
    assert "paused between calls" in session(f"sleep {marker} & sleep 0.1")["text"]
    assert processes_with(marker)
    os.kill(box.pid, signal.SIGKILL)
    wait_until(lambda: not processes_with(marker) and not os.listdir(box.data / "tmp"))
    session.assert_gone("the daemon stopped")


def test_each_call_is_judged_where_the_session_stands(box):
    box.git_repository()
    box.write("sub/file")
    box.stub("shipit", "echo shipped")
    box.configure({"policy.deny": ["Bash(shipit *)"]})
    box.ok("shell", "cd sub; declare tool=shipit; kept=41 # later", "--session", "s")
    # From the workspace's root this would name a folder beside it.
    assert "built-in rules" in box.refused("shell", "false && rm -rf ../.git", "--session", "s")
    assert "shipit" in box.refused("shell", "$tool now", "--session", "s")
    Session(box, "shell").assert_kept()
    box.ok("python", "from os import system", "--session", "s")
    assert "shipit" in box.refused("python", "system('shipit now')", "--session", "s")


@pytest.mark.slow
def test_a_changed_rule_or_plan_ends_the_session(bubblewrapped):
    box = bubblewrapped
    box.write("secret.txt", "hunter2")
    box.write(box.home / ".claude/settings.json", "{}")
    session = Session(box, "python").remember()
    box.ok("shell", "mkdir -p ~/.cache/tool; touch ~/.cache/tool/new")
    box.write(box.home / ".claude/settings.json", json.dumps({"permissions": {"allow": ["Bash(ls *)"]}}))
    box.configure({"sandbox.publishPorts": [4000], "replyBudget": 4000})
    session.assert_kept()

    box.configure({"policy.deny": ["Read(./secret.txt)"]})
    session.assert_gone("the rules changed")
    assert "hunter2" not in session("print(open('secret.txt').read())")["text"]
    session.remember()
    box.write("new.txt", "hunter3").rename(box.project / "secret.txt")
    session.assert_gone("plan changed")
    session.remember()
    box.configure({"sandbox.network": "allow"})
    session.assert_gone("settings changed")


@pytest.mark.slow
def test_each_call_has_its_own_changes_even_through_a_file_held_open(each_backend):
    box = each_backend
    box.git_repository()
    log, mapped = box.write("log.txt", "0\n"), box.write("mapped", "old")
    session = Session(box, "python").remember()
    opening = "import mmap; log = open('log.txt', 'a', 1); view = mmap.mmap(open('mapped', 'r+b').fileno(), 0)"
    assert session(opening.replace("open('mapped', 'r+b')", "(file := open('mapped', 'r+b'))"))["changes"] == []
    assert session("print(1, file=log)")["changes"] == [{"path": "log.txt", "kind": "modified"}]
    assert session("view[:] = b'new'")["changes"] == [{"path": "mapped", "kind": "modified"}]
    with log.open("a") as by_the_user:
        by_the_user.write("mine\n")
    assert session("pass")["changes"] == []
    last = session("print(2, file=log)")

    assert "ended the python session s" in box.call("ctx_undo")["text"]
    assert (log.read_text(), mapped.read_text()) == ("0\n1\nmine\n", "new")
    session.assert_gone(f"{last['id']} was undone")


@needs_the_record
def test_a_protected_file_held_open_is_judged_in_every_call(box):
    box.git_repository()
    session, config = Session(box, "python"), box.project / ".git/config"
    session("config = open('.git/config', 'a', 1)")
    assert not session("config.write('[user]\\nname = Other\\n')")["failed"]
    assert "Other" in config.read_text()
    assert "held back" in session("config.write('[core]\\npager = evil\\n')")["text"]
    assert "evil" not in config.read_text()


def test_nothing_runs_between_calls(each_backend):
    box = each_backend
    session = Session(box, "shell")
    session("while :; do echo >>ticks; sleep 0.01; done & sleep 0.1")
    size = (box.project / "ticks").stat().st_size
    box.ok("shell", "sleep 0.2")
    assert (box.project / "ticks").stat().st_size == size
    assert session("sleep 0.1")["changes"] == [{"path": "ticks", "kind": "modified"}]


@pytest.mark.slow
def test_sessions_are_bounded_in_number_time_and_memory(box):
    box.configure({"limits.sessions": 2, "limits.jobMemoryBytes": 150 << 20})
    first, second, _ = (Session(box, "python", name).remember() for name in "abc")
    assert [each["name"] for each in box.call("jobs")["sessions"]] == ["b", "c"]
    second.ok("held = [b'x' * (90 << 20)]")
    assert box.call("jobs")["sessions"][0]["memoryBytes"] > 90 << 20
    result = second("held.append(b'y' * (90 << 20))")
    assert result["failed"] and "limits.jobMemoryBytes" in result["text"]
    second.assert_gone("limits.jobMemoryBytes")
    first.assert_gone("limits.sessions")

    box.configure({"limits.sessionIdle": 300})
    first.ok("import time; kept = 41; time.sleep(0.5)")
    wait_until(lambda: "session:a" not in box.call("jobs")["text"])
    box.configure({"limits.sessionIdle": 60_000})
    first.assert_gone("idle")


@pytest.mark.slow
def test_a_session_is_ended_on_request(box):
    session = Session(box, "shell")
    for stop in (["jobs", "--stop", "session:s"], ["read", "s", "--stop"], ["read", "LAST", "--stop"]):
        last = session("kept=41")["id"]
        assert "ended the shell session s" in box.cli(*(last if word == "LAST" else word for word in stop)).stdout
        session.assert_gone("on request")
    busy = box.start("run", "shell", "touch began; sleep 99", "--session", "s")
    wait_until((box.project / "began").exists)
    box.cli("jobs", "--stop", "session:s")
    assert busy.communicate()[0].startswith(b"stopped")
    assert "no open session:s" in box.cli("jobs", "--stop", "session:s").stderr
    done = box.run("shell", "echo out", "--session", "s")
    assert done.stdout == "out\n" and "state is gone" in done.stderr


@each_language
def test_each_call_has_its_own_input(box, language):
    session = Session(box, language)
    echo = {
        "python": "import sys; print(sys.stdin.read())",
        "javascript": "for await (const piece of process.stdin) console.log(`${piece}`)",
        "shell": "cat",
    }[language]
    assert [session.ok(echo, stdin=text) for text in ("one", "två", None)] == ["one", "två", ""]


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["node", "bun"])
def test_javascript_as_agents_write_it(box, runtime):
    box.configure({"javascript.interpreter": box.which(runtime)})
    box.write("node_modules/pkg/package.json", '{"type": "module", "exports": "./main.js"}')
    box.write("node_modules/pkg/main.js", "export default 1; export const two = 2, kind = () => typeof URL")
    box.write("large", bytes(800_000))
    box.write("own.cjs", "exports.three = 3")
    session = Session(box, "javascript")
    for code, printed in [
        ("import one, { two as second, kind } from 'pkg'\nimport * as all from 'pkg'", ""),
        ("const { three } = require('./own.cjs'), [four = 4, ...rest] = [, 5]\nlet none", ""),
        ("console.log(one, second, all.two, three, four, rest[0], none)", "1 2 2 3 4 5 undefined"),
        ("const three = 'again'\nawait 0\nconsole.log(three)", "again"),
        ("console.log(outer())\nfunction outer() { return inner() }\nfunction inner() { return 1 }", "1"),
        ("function inner() { return 2 }\nconsole.log(outer(), outer.name)", "2 outer"),
        ("export class Box { static async of() { return await 7 } }", ""),
        ("const URL = 'mine', crypto = require('crypto')", ""),
        ("console.log(await Box.of(), URL, kind(), typeof crypto.createHash)", "7 mine function function"),
        ("const main = async () => console.log((await import('pkg')).two)\nmain()", "2"),
        ("setTimeout(() => console.log('fired'), 50)", "fired"),
        ("if (require.main === module) { [1].forEach(async () => console.log(await Box.of())) }", "7"),
        ("require('zlib').gzip(Buffer.alloc(9e6), (_, packed) => console.log(packed.length > 0))", "true"),
        ("fs.createReadStream('large').pipe(fs.createWriteStream('/tmp/b'))", ""),
        ("console.log(fs.statSync('/tmp/b').size)", "800000"),
        ("try { process.exit(0) } catch { console.log('caught') }", ""),
        ("(async () => { await 0; process.exit(0) })().catch(() => console.log('caught'))", ""),
        ("'use strict'\ntry { undeclared = 1 } catch (error) { console.log(error.name) }", "ReferenceError"),
        ("child_process.exec('echo child', (_, out) => console.log(out))", "child"),
        ("const server = require('http').createServer((_, reply) => reply.end('up')).listen(0)", LASTING),
        ("console.log(await (await fetch(`http://localhost:${server.address().port}`)).text())", "up"),
    ]:
        assert session.ok(code) == printed, code
    assert ".js:4" in session("import {\n  two\n} from 'pkg'\nnull.x")["text"]


def test_what_a_session_cannot_be(box):
    for more, cause in [({"language": "ruby"}, "no sessions for ruby"), ({"background": True}, "paused")]:
        assert cause in box.call_error("ctx_execute", {"language": "sh", "code": "", "session": "s", **more})


def test_a_call_ends_as_a_script_would(box):
    shell, python = Session(box, "shell"), Session(box, "python")
    assert shell("trap 'echo cleaned $?' EXIT INT; trap 'echo failed' ERR; false")["text"].endswith(
        "failed\ncleaned 1\n"
    )
    assert (
        shell.ok('trap - ERR; (trap "echo own" EXIT); cd "$(dirname "${BASH_SOURCE[0]}")"; pwd')
        == f"own\n{box.project}"
    )
    python("import pathlib; left = open(pathlib.Path(__file__).parent / 'left', 'w'); left.write('open')")
    assert (box.project / "left").read_text() == "open"


@pytest.mark.slow
def test_an_interrupt_ends_the_calls_own_processes_and_no_others(box):
    shell, python, marker = Session(box, "shell"), Session(box, "python"), unique_seconds()
    shell("kept=41; exit 1")
    assert shell(f"(sleep {marker}; touch late) & wait", timeout=300)["timedOut"]
    wait_until(lambda: not processes_with(marker))
    shell.assert_kept()
    python.ok("import multiprocessing, time; pool = multiprocessing.get_context('fork').Pool(1)")
    assert python("time.sleep(99)", timeout=300)["timedOut"]
    assert python.ok("print(pool.map(abs, [-1]))") == "[1]"
