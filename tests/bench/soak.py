"""Eight agents use every feature in eight worktrees, through kills and an upgrade. It exits with 1 unless all is well.

python -m bench.soak SECONDS FOLDER

FOLDER has the files of a real Python project, which are copied. Jobs and clients are killed all the time. The daemon is
upgraded and killed only in the middle fifth of the time, so that a leak has two long stretches in which to show.
"""

import json
import os
import random
import re
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count, cycle

from bench.common import is_alive, median_and_p95, print_table, status_mb, throwaway_box
from ctxboxd.supervisor.process_tree import LISTING
from faults.test_upgrade import copy_installation, upgrade
from harness import http_server, processes_with, unique_seconds, wait_until

# The hook's client gives up after this long.
HOOK_SECONDS = 8
# A call that takes this long is stuck.
STUCK_SECONDS = 180
RUN_MB = 32
# Each measure may grow by a tenth and this much. The logs take 16 MB before they rotate, and copies for undo RUN_MB.
SLACK = {
    "Daemon, MB": 5,
    "Helpers and jobs, MB": 150,
    "Descriptors": 30,
    "Watches": 0,
    "Threads": 10,
    "Processes": 15,
    "Other data, MB": 16 + RUN_MB,
}
# Runs that changed files have limits.runBytes to themselves, and pruning comes a moment after the growth.
MAX_RUNS_MB = 2.5 * RUN_MB


def run_id(reply):
    found = re.search(r"run:\d+", reply)
    assert found, reply
    return found[0]


def expect(part, reply):
    assert part in reply, f"no {part!r} in {reply[:1000]!r}"
    return reply


class Agent:
    """Each action has a token that no other has, and checks its replies.

    It may return a check that what was acknowledged is still there. That is made in the next round, after any kill.
    """

    def __init__(self, team, number):
        self.team, self.box, self.name = team, team.box, f"agent{number}"
        self.folder = self.box.root / self.name
        self.box.sh(f"git worktree add -q {self.folder}")
        self.chance, self.serial = random.Random(number), count()
        sources = sorted(path for path in self.folder.rglob("*.py") if not path.is_symlink())
        self.sources = cycle(self.chance.sample(sources, min(len(sources), 100)))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.wire = None
        self.reconnect("")

    # Its ways in

    def tool(self, name, **arguments):
        """Calls an MCP tool, and says yes to each question."""
        self.wire.ask_tool(name, {**arguments, "cwd": str(self.folder)}, request_id := next(self.serial))
        while (message := self.wire.receive()).get("id") != request_id:
            if message.get("method") == "elicitation/create":
                self.questions += 1
                result = {"action": "accept", "content": {"decision": "allow for this conversation"}}
                self.wire.send({"jsonrpc": "2.0", "id": message["id"], "result": result})
        assert "result" in message, message
        return message["result"]["content"][0]["text"]

    def sh(self, code, **arguments):
        return self.tool("ctx_execute", language="sh", code=code, **arguments)

    def hook(self, event, **fields):
        payload = json.dumps({"hook_event_name": event, "session_id": self.session, "cwd": str(self.folder), **fields})
        started = time.monotonic()
        answer = self.box.cli("hook", "claude-code", input=payload, cwd=self.folder).stdout
        self.team.hook_seconds.append(time.monotonic() - started)
        return answer

    def own_shell(self, token, command):
        """Runs a command as the editor's own tool does, and returns the last hook's answer."""
        call = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": token}
        self.hook("PreToolUse", **call)
        printed = self.box.command("sh", "-c", command, cwd=self.folder).stdout
        return self.hook("PostToolUse", **call, tool_response={"stdout": printed, "stderr": ""})

    def kill(self, client):
        client.kill()
        with suppress(BrokenPipeError):
            client.communicate()
        self.box.forget(client)

    # Its actions

    def reconnect(self, token):
        """The editor is killed during a call, and a new conversation begins."""
        marker = unique_seconds()
        try:
            if self.wire:
                self.wire.ask_tool(
                    "ctx_execute", {"language": "sh", "code": f"exec sleep {marker}", "cwd": str(self.folder)}, "killed"
                )
                self.wait_for_sleeper(marker)
                self.hook("SessionEnd")
        finally:
            if self.wire:
                self.kill(self.wire.peer)
            self.wire, self.questions = self.box.bridge(handshake=False, cwd=self.folder), 0
            self.wire.request("initialize", {"protocolVersion": "2025-06-18", "capabilities": {"elicitation": {}}})
        self.session = self.name + token
        self.hook("SessionStart", source="startup")
        wait_until(lambda: not processes_with(marker), STUCK_SECONDS, 0.2)

    def wait_for_sleeper(self, marker):
        def find():
            assert not self.team.was_disturbed(), "the daemon was killed"
            assert not self.team.problems, "another agent met a problem"
            return subprocess.run(["pgrep", "-fx", f"sleep {marker}"], capture_output=True).stdout

        return int(wait_until(find, STUCK_SECONDS, 0.2))

    def killed_job(self, token):
        marker = unique_seconds()
        client = self.box.start("run", "shell", f"echo {token}; exec sleep {marker}", cwd=self.folder)
        try:
            os.kill(self.wait_for_sleeper(marker), signal.SIGKILL)
            expect("exit 137", expect(token, client.stdout.read().decode()))
        finally:
            self.kill(client)

    def scripts(self, token):
        assert (reply := self.sh(f"echo {token}; pwd")) == f"{token}\n{self.folder}\n", reply
        assert (reply := self.tool("ctx_execute", language="py", code=f"print({token!r})")) == f"{token}\n", reply
        reply = self.tool("ctx_batch_execute", commands=[f"echo {token}a", f"echo {token}b"], concurrency=2)
        assert re.findall(r"agent\w+", reply) == [f"{token}a", f"{token}b"], reply

    def failure(self, token):
        name = run_id(expect(token, self.sh(f"seq 30000; echo FATAL {token}; exit 1")))
        return lambda: expect(f"FATAL {token}", self.tool("ctx_read", id=name, grep="FATAL"))

    def sessions(self, token):
        for language, code in (("py", f"kept = {token!r}"), ("sh", f"kept={token}")):
            reply = self.tool("ctx_execute", language=language, session="work", code=code)
            # Only the daemon's end may take a session's state.
            assert "had ended" not in reply or "the daemon stopped" in reply, reply
        expect(token, self.tool("ctx_execute", language="py", session="work", code="print(kept)"))
        expect(token, self.sh("echo $kept", session="work"))

    def server(self, token):
        code = f"socat -d -d TCP-LISTEN:{self.port},bind=127.0.0.1,fork,reuseaddr 'SYSTEM:echo {token}'"
        name = run_id(self.sh(code, background=True, ports=[self.port], until="listening"))
        try:
            expect(token, self.sh(f"cat </dev/tcp/127.0.0.1/{self.port}"))
        finally:
            self.tool("ctx_read", id=name, stop=True)

    def leftover(self, token):
        marker = unique_seconds()
        pid = self.box.shell_ok(f"sleep {marker} >/dev/null 2>&1 & echo $!", cwd=self.folder)
        self.box.shell_ok(f"kill {pid}", cwd=self.folder)
        wait_until(lambda: not processes_with(marker), STUCK_SECONDS, 0.2)

    def edit(self, token, run):
        """Changes a source file and makes a folder. The check finds the step in the log, and undoes it."""
        file, made = next(self.sources), self.folder / token
        before = file.read_bytes()
        run(f"mkdir {token}; echo {token} > {token}/a.md; echo '# {token}' >> '{file.relative_to(self.folder)}'")
        expect(token, file.read_text())

        def undo():
            log = self.tool("ctx_read", id="log", grep=f"mkdir {token}")
            # If a kill took the end of a call, what may be the user's is a second step.
            steps = re.findall(rf"(run:\d+) +(?:[\w-]+: )?mkdir {token}", log)
            replies = [self.tool("ctx_undo", id=step) for step in reversed(steps)]
            assert file.read_bytes() == before and not made.exists(), (log, replies)

        return undo

    def edit_in_a_run(self, token):
        return self.edit(token, lambda command: expect("changed:", self.sh(command)))

    def edit_in_ctxbox_shell(self, token):
        def run(command):
            assert (done := self.box.shell(command, cwd=self.folder)).returncode == 0, done.stderr

        return self.edit(token, run)

    def edit_in_own_shell(self, token):
        self.hook("UserPromptSubmit", prompt="go on")
        return self.edit(token, lambda command: self.own_shell(token, command))

    def hooks(self, token):
        """A hook that gives up says nothing, so these two must each have something to say."""
        expect("deny", self.hook("PreToolUse", tool_name="Bash", tool_input={"command": f"shipit {token}"}))
        expect(token, self.own_shell(token, f"seq 12000; echo FATAL {token}; seq 12000"))

    def question(self, token):
        asked = self.questions
        assert (reply := self.sh(f"echo asked {token}")) == f"asked {token}\n" and self.questions == asked + 1, reply

    def search(self, token):
        (self.folder / "notes.md").write_text(f"# Notes\n{token} is in this worktree\n")
        reply = self.tool("ctx_search", queries=[token, "how is a request parsed"])
        if f"{token} is in" not in reply:
            expect("indexed", reply)
            self.team.done["searches that said that the index was behind"] += 1
        assert set(re.findall(r"(agent\d)\w+ is in this worktree", reply)) <= {self.name}, reply

    def documents(self, token):
        self.tool("ctx_index", content=f"{token} note", source=f"{self.name}-note")
        url, page = f"{self.team.url}/{token}", f"{self.name}-page"
        expect(f"{token} page", self.tool("ctx_fetch_and_index", url=url, source=page, queries=token))
        return lambda: expect(f"{token} note", self.tool("ctx_read", id=f"{self.name}-note"))

    def work(self):
        while not self.team.is_over:
            self.do_a_round()

    def do_a_round(self):
        actions = [self.killed_job, self.scripts, self.failure, self.sessions, self.server, self.leftover, self.hooks]
        actions += [self.edit_in_a_run, self.edit_in_ctxbox_shell, self.edit_in_own_shell]
        actions += [self.question, self.search, self.documents, self.reconnect]
        checks = []
        for action in self.chance.sample(actions, len(actions)):
            with self.team.attempt(action.__name__):
                check = action(f"{self.name}n{next(self.serial)}x")
                # A hook doesn't say whether it reached the daemon, so no step counts if a kill came during it.
                if check and (action != self.edit_in_own_shell or not self.team.was_disturbed()):
                    checks.append(check)
        while checks:
            with self.team.attempt("acknowledged, and found again later") as retry:
                checks[-1]()
            if not retry:
                checks.pop()


class Team:
    """Runs the agents, and does to the daemon what happens to a real one."""

    def __init__(self, box, files, url, agents=8):
        self.box, self.url, self.site = box, url, copy_installation(box)
        self.is_over, self.problems, self.hook_seconds = False, [], []
        self.done, self.interrupted = Counter(), Counter()
        # This goes up as a kill begins and as it ends, so it is odd during one.
        self.kills = 0
        self._may_work, self._at_work, self._own = threading.Event(), {}, threading.local()
        box.configure({"policy.deny": ["Bash(shipit *)"], "limits.runBytes": RUN_MB * 10**6})
        box.write(box.home / ".claude/settings.json", json.dumps({"permissions": {"ask": ["Bash(echo asked *)"]}}))
        shutil.copytree(files, box.project, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git", "__pycache__"))
        box.git_repository()
        self.agents = [Agent(self, number) for number in range(agents)]
        assert box.cli("index", ".", cwd=self.agents[0].folder).returncode == 0
        self._may_work.set()

    def was_disturbed(self):
        return self._own.kills % 2 or self._own.kills != self.kills

    @contextmanager
    def attempt(self, name):
        """A failure is a problem, unless the daemon was killed meanwhile. The list that this yields then has it."""
        self._may_work.wait()
        self._at_work[threading.get_ident()] = name, time.monotonic()
        self._own.kills, interruptions = self.kills, []
        try:
            yield interruptions
            self.done[name] += 1
        except Exception as error:
            if self.was_disturbed():
                interruptions.append(error)
                self.interrupted[name] += 1
            else:
                self.problems.append(f"{name}: {traceback.format_exc(-2)}")
        finally:
            del self._at_work[threading.get_ident()]

    @contextmanager
    def paused(self):
        self._may_work.clear()
        time.sleep(0.2)
        wait_until(lambda: not self._at_work, STUCK_SECONDS)
        yield
        self._may_work.set()

    def watch(self, seconds):
        """Lets the agents work that long, and returns the samples."""
        samples, pid, end = [], self.daemon, time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(min(max(seconds / 100, 1), seconds))
            assert not self.problems, "an agent met a problem"
            assert is_alive(pid), "the daemon has gone"
            samples.append(self.sample(pid))
            for name, began in list(self._at_work.values()):
                assert time.monotonic() - began < STUCK_SECONDS, f"{name} is stuck"
        return samples

    @property
    def daemon(self):
        return int((self.box.data / "daemon.lock").read_text())

    def sample(self, pid):
        descriptors, watches, below = os.listdir(f"/proc/{pid}/fd"), 0, LISTING.descendants(pid)
        for number in descriptors:
            with suppress(OSError), open(f"/proc/{pid}/fdinfo/{number}") as info:
                watches += info.read().count("inotify wd:")
        # du counts a file only once, so the last figure leaves out the runs.
        sizes = subprocess.run(
            ["du", "-sk", *self.box.data.glob("projects/*/runs"), self.box.data], capture_output=True
        )
        *runs, other = (int(line.split()[0]) * 1024 / 1e6 for line in sizes.stdout.splitlines())
        helpers = sum(status_mb(child, "Pss") for child in below)
        threads = len(os.listdir(f"/proc/{pid}/task"))
        figures = status_mb(pid, "VmRSS"), helpers, len(descriptors), watches, threads, len(below), other
        return dict(zip(SLACK, figures, strict=True)) | {"Runs, MB": sum(runs)}

    def upgrade(self, seconds):
        """The old daemon serves on for as long as a background job runs, and the new one must then take over."""
        first, old = self.agents[0], self.daemon
        with self.paused():
            holder = run_id(first.sh("echo up; sleep 9999", background=True, until="up"))
            upgrade(self.site)
        self.watch(seconds)
        with self.paused():
            first.tool("ctx_read", id=holder, stop=True)
            wait_until(lambda: not is_alive(old), 60)
            assert self.box.call("daemon.status")["version"] == "99.0.0"

    def kill_daemon(self):
        pid = self.daemon
        self.kills += 1
        below = LISTING.descendants(pid)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, [pid, *below])), 60)
        self.box.cli("daemon", "start")
        self.kills += 1

    def run(self, seconds):
        """Returns the samples of the stretches before and after the daemon's troubles."""
        threads = [threading.Thread(target=agent.work, daemon=True) for agent in self.agents]
        for thread in threads:
            thread.start()
        try:
            before = self.watch(0.4 * seconds)
            self.upgrade(0.05 * seconds)
            end = time.monotonic() + 0.15 * seconds
            while time.monotonic() < end:
                self.watch(random.uniform(0.2, 1) * min(0.1 * seconds, 20))
                self.kill_daemon()
            return before, self.watch(0.4 * seconds)
        finally:
            self.is_over = True
            self._may_work.set()
            deadline = time.monotonic() + STUCK_SECONDS
            for thread in threads:
                thread.join(deadline - time.monotonic())
            self.problems += (f"{name} is stuck" for name, _ in list(self._at_work.values()))
            if (slowest := max(self.hook_seconds)) >= HOOK_SECONDS:
                self.problems.append(f"a hook took {slowest:.1f} s")
            # After a kill, several clients start a daemon at once.
            if log := self.box.log.replace("ctxboxd: another daemon is running\n", ""):
                self.problems.append(f"daemon.log has:\n{log[:3000]}")


def medians_by_third(samples):
    """The first third of a stretch is for warming up, and the last is compared with the second."""
    thirds = (samples[len(samples) * part // 3 : len(samples) * (part + 1) // 3] for part in range(3))
    return [{name: statistics.median_low(each[name] for each in third) for name in samples[0]} for third in thirds]


def growth_in(samples):
    _, middle, last = medians_by_third(samples)
    for name, slack in SLACK.items():
        if last[name] > 1.1 * middle[name] + slack:
            yield f"{name} grew from {middle[name]:,.0f} to {last[name]:,.0f}"
    if (most := max(sample["Runs, MB"] for sample in samples)) > MAX_RUNS_MB:
        yield f"the runs took {most:.0f} MB"


def main(seconds, files):
    with throwaway_box() as box, http_server(lambda request: f"{request.path} page") as server:
        team, rows = Team(box, files, server.url), []
        try:
            for name, samples in zip(("Before", "After"), team.run(seconds), strict=True):
                if len(samples) >= 3:
                    team.problems += growth_in(samples)
                    rows += ([f"{name}, {n}/3", *row.values()] for n, row in enumerate(medians_by_third(samples), 1))
                else:
                    team.problems.append("the time was too short to show growth")
        except AssertionError:
            team.problems.append(traceback.format_exc())
    print_table(["Stretch", *SLACK, "Runs, MB"], rows)
    print_table(["Action", "Done", "Interrupted"], ([name, n, team.interrupted[name]] for name, n in team.done.items()))
    median, p95 = median_and_p95(team.hook_seconds)
    print(
        f"{len(team.hook_seconds):,} hooks: median {median:.2f} s, p95 {p95:.2f} s, most {max(team.hook_seconds):.2f} s"
    )
    print(
        f"{team.kills // 2} kills of the daemon", *team.problems[:5], "FAILED" if team.problems else "passed", sep="\n"
    )
    return bool(team.problems)


if __name__ == "__main__":
    if len(sys.argv) != 3 or not sys.argv[1].isdecimal() or not os.path.isdir(sys.argv[2]):
        sys.exit(__doc__)
    sys.exit(main(int(sys.argv[1]), sys.argv[2]))
