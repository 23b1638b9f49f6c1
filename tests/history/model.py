"""Random steps, saves, undos, renames, kills and full disks, checked against an account of every version written.

python -m history.model [ROUNDS] [--seed N] [--without RULE]

A round is one action and all the checks. Every write adds a line or a row that is unique, so the account knows whose
each one is. `--without` takes one of the six rules of docs/changes.md out of a copy of ctxbox, and must then fail.
The full disks need Linux, as they are mounts in a namespace of the command's own.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import ctxboxd
from bench.common import is_alive
from ctxboxd.editors.registration import QUICK_PROGRAM
from harness import Box, wait_until

ROUNDS_PER_PROJECT = 50
TEXTS = ["a", "b", "src/c", "notes", ".env", "results/data"]
DATABASE = "dev.db"
WAYS = ["bubblewrap", "landlock", "own", "own", "compared"] if sys.platform == "linux" else ["own", "compared"]
# For each rule, the file of ctxbox and the replacement that takes the rule out.
WITHOUT = {
    1: ("history/report.py", "    if ignored:\n", "    if False:\n"),
    2: ("history/undo_request.py", "if is_hashed and content.is_intact(now):", "if is_hashed:"),
    3: ("history/undo_report.py", "UndoReport(lines, files, bool(plan.left)", "UndoReport(lines, files, False"),
    4: ("history/writers.py", "    if is_being_written(path):", "    if False:"),
    5: ("history/concurrent_writes.py", "self.shared.add(account.path)", "pass"),
    6: ("history/file_kinds.py", "else IRREPLACEABLE\n        if kind", "else REBUILDABLE\n        if kind"),
}
SQL = """import os, sqlite3, sys
db = sqlite3.connect('dev.db', isolation_level=None)
db.execute('pragma journal_mode=wal'); db.execute('create table if not exists t(x)')
for line in sys.argv[1:] or sys.stdin:
    os._exit(0) if line.strip() == 'crash' else print(db.execute(line).fetchall() and '', flush=True)
db.close()"""


class World(NamedTuple):
    """What the project holds at one moment: its lines and rows, each with its file, and its branches and stashes."""

    versions: frozenset
    refs: dict


class Effect(NamedTuple):
    gained: frozenset = frozenset()
    lost: frozenset = frozenset()
    # Each ref that it changed, with its earlier value.
    refs: dict = {}

    @staticmethod
    def between(old, new):
        refs = {name: old.refs.get(name) for name in {*old.refs, *new.refs} if old.refs.get(name) != new.refs.get(name)}
        return Effect(new.versions - old.versions, old.versions - new.versions, refs)

    def then(self, later):
        gained = (self.gained - later.lost) | (later.gained - self.lost)
        return Effect(gained, (self.lost - later.gained) | (later.lost - self.gained), later.refs | self.refs)


def files_of(versions):
    return {name for name, _ in versions}


class Project:
    def __init__(self, box, seed, has_small_disk):
        self.box, self.chance, self.has_small_disk = box, random.Random(seed), has_small_disk
        self.numbers, self.story, self.done = count(), [], Counter()
        # What each step did, by its id.
        self.effects = {}
        # The steps that were never undone, the checkpointed ones with a save in them, and those that met a full disk.
        self.fresh, self.mixed, self.starved = set(), set(), set()
        self.server = None
        (box.root / "other").mkdir()
        box.write(box.home / "sql.py", SQL)
        box.configure({"limits.undoBytes": 600_000, "limits.standbys": 0})
        box.write(".gitignore", ".env\ndev.db*\nresults/\nnode_modules/\nsync-*\n")
        for name in TEXTS:
            box.write(name, self.text("user", name))
        box.sh("git init -q -b main; git add .gitignore a b src; git commit -qm first")
        self.install_packages()
        self.now = self.look()

    # Looking

    def token(self, who):
        return f"{who}{next(self.numbers)}"

    def text(self, who, name):
        padding = "x" * 100_000 if name == "results/data" else ""
        return f"{self.token(who)}\n{padding}\n{self.token(who)}\n"

    def look(self):
        """Returns the world, after checking that the repository and the database are sound."""
        top, versions = self.box.project, set()
        for name in TEXTS:
            with suppress(FileNotFoundError):
                versions |= {(name, line) for line in (top / name).read_text().split() if line[0] != "x"}
        with tempfile.TemporaryDirectory() as copy:
            # Opening the database itself would change its files.
            for file in top.glob(f"{DATABASE}*"):
                shutil.copy(file, copy)
            with closing(sqlite3.connect(f"{copy}/{DATABASE}")) as db:
                assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
                if db.execute("select * from sqlite_schema").fetchall():
                    versions |= {(DATABASE, row) for (row,) in db.execute("select x from t")}
        refs = self.box.sh("git fsck --no-dangling >&2; git for-each-ref --format='%(refname:short) %(objectname)'")
        assert not list(top.rglob(".ctxbox-undo*"))
        return World(frozenset(versions), dict(line.split() for line in refs.splitlines()))

    def advance(self):
        """Returns what has happened since the last look."""
        old, self.now = self.now, self.look()
        return Effect.between(old, self.now)

    # Talking to ctxbox

    @contextmanager
    def asking(self, method, cwd=None, **params):
        """Sends a request, and yields a function that waits for its result."""
        if not self.is_listening():
            self.box.cli("daemon", "start")
        with self.box.wire(self.box.data / "run/daemon.sock") as wire:
            wire.ask(
                method,
                {"caller": self.box.caller | {"reader": "command", "cwd": str(cwd or self.box.project)}, **params},
            )

            def result():
                answer = wire.receive()
                self.story.append(
                    f"  {answer.get('error') or answer['result']['text']} {answer.get('result', {}).get('notes', '')}"
                )
                assert "unexpectedly" not in str(answer.get("error"))
                return answer.get("result") or {"refusal": answer["error"]["message"]}

            yield result

    def is_listening(self):
        with suppress(OSError), self.box.wire(self.box.data / "run/daemon.sock"):
            return True
        return False

    def ask(self, method, **params):
        with self.asking(method, **params) as result:
            return result()

    def hook(self, name, **fields):
        event = json.dumps({"hook_event_name": name, "session_id": "s", "cwd": str(self.box.project), **fields})
        return self.box.command(*QUICK_PROGRAM, "hook", "claude-code", input=event).stdout

    def kill_daemon(self):
        self.story.append("kill")
        if self.is_listening():
            os.kill(pid := int((self.box.data / "daemon.lock").read_text()), signal.SIGKILL)
            wait_until(lambda: not is_alive(pid) and not self.is_listening())

    @contextmanager
    def full_disk(self, is_wanted=True):
        filler = self.box.root / "filler"
        if is_wanted:
            self.story.append("the disk is full")
            with suppress(OSError), open(filler, "wb", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 20))
        try:
            yield
        finally:
            filler.unlink(missing_ok=True)

    # The user

    def save(self, name=None):
        name, choose = name or self.chance.choice(TEXTS), self.chance.choice
        file = self.box.project / name
        file.parent.mkdir(exist_ok=True)
        old = file.read_text() if file.exists() else ""
        new = choose([f"{old}{self.token('user')}\n", f"{self.token('user')}\n{old}", self.text("user", name)])
        by_rename = choose([True, False])
        self.story.append(f"save {name} by rename" if by_rename else f"save {name}")
        if by_rename:
            self.box.write(self.box.root / "draft", new).rename(file)
        else:
            file.write_text(new)

    def use_git(self):
        script = self.chance.choice(
            ["git commit -qam mine", "git add -u", "git status -s", "git gc -q", "git branch side"]
        )
        self.story.append(script)
        self.box.command("sh", "-c", script)

    def use_database(self):
        """The user's server starts, adds a row, stops or crashes."""
        what = self.chance.choice(["insert", "insert", "stop", "crash"]) if self.server else "insert"
        self.story.append(f"server: {what}")
        if what != "insert":
            return self.stop_server(b"crash\n" if what == "crash" else b"")
        self.server = self.server or self.box.start(self.box.home / "sql.py", program=sys.executable)
        self.server.stdin.write(f"insert into t values ('{self.token('user')}')\n".encode())
        self.server.stdin.flush()
        assert self.server.stdout.readline()

    def stop_server(self, last_words=b""):
        if self.server:
            self.server.communicate(last_words)
            self.box.forget(self.server)
        self.server = None

    def install_packages(self):
        for number in range(70):
            self.box.write(f"node_modules/{number}", self.chance.randbytes(10_000))

    def rename_project(self):
        self.stop_server()
        self.story.append("rename the project")
        self.box.project = self.box.project.rename(self.box.root / self.token("project"))
        self.ask("purge", cwd=self.box.root / "other", caches=True)

    def start_turn(self):
        self.hook("UserPromptSubmit")

    # The agent

    def command(self, name):
        """Returns a command, most often one that changes the named file."""
        other, token, sql = self.chance.choice(TEXTS), self.token("step"), f"{sys.executable} {self.box.home}/sql.py"
        on_file = [
            f"echo {token} >> {name}",
            f"sed -i 1i{token} {name}",
            f"sed -i 1d {name}",
            f"echo {token} > {name}",
            f"rm {name}",
            f"mv {name} {other}",
            f": <> {name}",
        ]
        others = [
            "git commit -qam step",
            "git checkout -q .",
            "git clean -fdxq -e 'sync-*'",
            "git stash -q",
            "git stash clear",
            "git branch -qD side",
            "git reset -q --hard HEAD~",
            f"""{sql} "insert into t values ('{token}')" """,
            f"{sql} 'delete from t'",
        ]
        return f"mkdir -p src results; {self.chance.choice(on_file if self.chance.random() < 0.6 else others)}"

    def step(self):
        """Two commands, between which anything may happen."""
        chance, name = self.chance, self.chance.choice(TEXTS)
        way, first, second = chance.choice(WAYS), self.command(name), chance.choice(["true", self.command(name)])
        between = chance.choices(["", "save", "save elsewhere", "kill", "fill"], [10, 4, 2, 1, self.has_small_disk])[0]
        self.story.append(f"step, {way}: {first}; [{between}]; {second}")
        self.done[way] += 1
        run = self._own_step if way == "own" else self._job
        with run(way, first, second, between) as outcome:
            own = self.advance()
            if between.startswith("save"):
                self.save(name if between == "save" else None)
            elif between == "kill":
                self.kill_daemon()
            users = self.advance()
        later = self.advance()
        is_recorded = way in ("bubblewrap", "landlock")
        effect = own.then(later) if is_recorded else own.then(users).then(later)
        step, told = outcome["id"], outcome["told"]
        self.effects[step] = effect
        self.fresh.add(step)
        if users.gained and not is_recorded:
            self.mixed.add(step)
        if between == "fill":
            self.starved.add(step)
        if between != "kill" or way == "own":
            self.check_step_told(effect, told, between == "fill")
            # A save between two of a job's writes is named, since the job may have destroyed it.
            for name in files_of(users.gained) & files_of(own.gained | own.lost) & files_of(later.lost):
                is_net_change = name in files_of(effect.gained | effect.lost)
                assert not is_recorded or not is_net_change or "someone else" in told or between == "fill", told
        if "someone else saved during it" in told:
            # That loss was said to have no copy, so no undo is expected to bring it back.
            self.effects[step] = effect._replace(lost=effect.lost - users.gained)
        if self.server and "git clean" in first + second:
            self.stop_server(b"crash\n")
        self.now = self.look()

    @contextmanager
    def _own_step(self, _way, first, second, between):
        call = {"tool_name": "Bash", "tool_input": {"command": f"{first}; {second}"}, "tool_use_id": self.token("call")}
        started, outcome = time.time(), {}
        self.hook("PreToolUse", **call)
        self.box.command("sh", "-c", first)
        yield outcome
        with self.full_disk(between == "fill"):
            # The daemon also catches up by itself, and must meet the full disk there too.
            time.sleep(self.chance.choice([0, 0.3]) if between == "fill" else 0)
            # A command that half writes a database on a full disk is not what is tested here.
            self.box.command(
                "sh", "-c", second if between != "fill" or second.split("; ")[-1].startswith("rm") else "true"
            )
            answer = self.hook("PostToolUse", **call, tool_response={"stdout": "", "stderr": ""})
        with self.asking("log", limit=3) as result:
            events = [
                event
                for event in result()["events"]
                if event["time"] > started - 0.02 and event["subject"].startswith("claude")
            ]
        self.story.pop()
        outcome["id"] = next((event["id"] for event in events if event.get("id")), "")
        outcome["told"] = " ".join([answer, *(event["detail"] for event in events)])
        self.story.append(f"  {outcome}")

    @contextmanager
    def _job(self, way, first, second, between):
        box, outcome = self.box, {}
        box.configure({"sandbox.changes": "compare" if way == "compared" else "record"})
        box.configure({"sandbox.backend": "auto" if way == "compared" else way})
        if between == "fill" and not second.split("; ")[-1].startswith("rm"):
            second = "true"
        code = f"{first}; mkdir sync-here; while [ -e sync-here ]; do sleep 0.005; done; {second}; true"
        with self.asking("ctx_execute", language="shell", code=code) as result:
            wait_until((box.project / "sync-here").exists, pause=0.002)
            yield outcome
            if between == "kill":
                # The supervisor finishes its record, which the next daemon waits for.
                outcome |= {"id": self.ask("jobs", all=True)["jobs"][0]["id"], "told": ""}
                self.story.pop()
                self.ask("log", limit=1)
                return (box.project / "sync-here").rmdir()
            with self.full_disk(between == "fill"):
                (box.project / "sync-here").rmdir()
                reply = result()
        outcome |= {"id": reply["id"], "told": " ".join([reply["text"], *reply["notes"]])}
        if between == "fill":
            self.ask("log", limit=1)

    def check_step_told(self, effect, told, is_starved):
        """Rules 1 and 6: every loss is said, and nothing precious gives way."""
        if is_starved and re.search("unknown, since|couldn't be", told):
            return
        for name in files_of(effect.lost):
            assert re.search(rf"[( ]{re.escape(name)}[-,)]|, …\)", told), f"{name} isn't named in {told}"
        for name, earlier in effect.refs.items():
            if earlier and self.now.refs.get(name) != earlier:
                assert re.search(f"git: .*({name}|…)", told), f"{name} isn't named in {told}"
        assert is_starved or self.starved or "can't be undone" not in told, told

    def undo(self):
        chance, steps = self.chance, [step for step in self.effects if step]
        kind = chance.choices(["bare", "id", "through", "turn", "redo", "force"], [5, 2, 2, 1, 3, 1])[0]
        step = chance.choice(steps[-6:] or ["run:1"])
        params = {"id": {"id": step}, "through": {"through": step}, "turn": {"turn": True}, "force": {"force": True}}
        method, params = "redo" if kind == "redo" else "ctx_undo", params.get(kind, {})
        mishap = chance.choices(["", "kill", "fill"], [10, 1, self.has_small_disk])[0]
        self.story.append(f"{method} {params} [{mishap}]")
        before, inodes = self.now, self.database_inodes()
        preview = self.ask(method, dry_run=True, **params)
        assert self.look() == before, "a dry run changed something"
        if "refusal" in preview:
            return
        if mishap and method == "ctx_undo" and len(preview["steps"]) == 1 and preview["text"].startswith("would"):
            reply = self.undo_despite(mishap, preview, params)
        else:
            mishap, reply = "", self.ask(method, **params)
            assert reply["failed"] == preview["failed"] and reply["steps"] == preview["steps"]
        effect = self.advance()
        self.done[f"{'partial' if reply['failed'] else 'whole'} {method}"] += 1
        self.check_undo(reply, effect, before, is_forced=kind == "force", is_whole_story=not mishap)
        assert inodes == self.database_inodes(), "the database was swapped beneath its server"
        self.fresh -= set(reply["steps"])
        if not mishap and reply["id"]:
            self.effects[reply["id"]] = effect
            self.fresh.add(reply["id"])
            # Rule 2: all that it removed can come back.
            if (effect.lost or effect.gained) and (kind == "force" or chance.random() < 0.25):
                again = self.ask("ctx_undo", id=reply["id"])
                self.effects[again["id"]] = self.advance()
                self.fresh.discard(reply["id"])
                assert self.now == before and not again["failed"], "the undo couldn't be taken back"

    def undo_despite(self, mishap, preview, params):
        """Rule 2: the next try finishes an undo that was cut short."""
        self.done[f"undo with a {mishap}"] += 1
        params = {"id": preview["steps"][0], "force": params.get("force", False)}
        with self.full_disk(mishap == "fill"), self.asking("ctx_undo", **params) as result:
            if mishap == "kill":
                time.sleep(self.chance.uniform(0.002, 0.02))
                self.kill_daemon()
            else:
                result()
        reply = self.ask("ctx_undo", **params)
        assert reply["failed"] <= preview["failed"], "the next try didn't finish it"
        return reply | {"failed": preview["failed"], "exact": preview["exact"]}

    def database_inodes(self):
        return [file.stat().st_ino for file in sorted(self.box.project.glob(f"{DATABASE}*"))] if self.server else []

    def check_undo(self, reply, effect, before, is_forced, is_whole_story):
        text, steps = reply["text"], reply["steps"]
        if is_whole_story:
            # Rule 3: it names all that it changed, and fails just if it left something.
            named = {re.sub(r"-(wal|shm)$", "", name) for name in re.findall(r"(?m)^[a-z]+ {2,}(\S+)", text)}
            assert files_of(effect.gained | effect.lost) <= named, "a file changed that isn't named"
            assert all(re.search(f"(?m)^git .*{name}", text) for name in effect.refs), "a ref moved that isn't named"
            assert reply["failed"] == bool(re.search(r"(?m)^left |the same places later", text))
        if any(step not in self.effects for step in steps):
            return  # It takes back an undo that was cut short, whose parts the account doesn't know.
        # Rule 5: it removes only what the steps wrote. A checkpointed step has the user's saves, and must say so.
        written = {version for step in steps for version in self.effects[step].gained}
        assert is_forced or effect.lost <= written, f"it removed {effect.lost - written}"
        assert self.mixed.isdisjoint(steps) or not effect.lost or not reply["exact"], "it claims to know who wrote"
        assert self.starved or "no copy" not in text, "something precious had no copy"
        if not reply["failed"] and not is_forced and self.fresh.issuperset(steps):
            expected, refs = before.versions, dict(before.refs)
            for step in steps:
                expected = (expected - self.effects[step].gained) | self.effects[step].lost
                refs |= self.effects[step].refs
            assert self.now.versions == expected, f"it succeeded, but {self.now.versions ^ expected} differ"
            assert self.now.refs == {name: value for name, value in refs.items() if value}, "a ref didn't come back"

    def play(self, rounds):
        actions = {
            self.step: 10,
            self.undo: 9,
            self.save: 4,
            self.use_git: 1.5,
            self.use_database: 2,
            self.install_packages: 0.7,
            self.start_turn: 1,
            self.rename_project: 0.4,
            self.kill_daemon: 0.2,
        }
        for _ in range(rounds):
            self.chance.choices(list(actions), list(actions.values()))[0]()
            self.now = self.look()


@contextmanager
def box_on_a_small_disk(is_small):
    box = Box()
    if is_small:
        settings = (box.home / ".gitconfig").read_text()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m,mode=700", "small", box.root], check=True)
        box.data.mkdir(), box.project.mkdir(), box.write(box.home / ".gitconfig", settings)
    try:
        yield box
    finally:
        if is_small:
            box.cli("daemon", "stop", cwd="/")
            subprocess.run(["umount", "--lazy", box.root], check=True)
        box.close()


@contextmanager
def ctxbox_without(rule):
    """Yields the variables that make the daemon a copy which lacks that rule."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        copy = shutil.copytree(os.path.dirname(ctxboxd.__file__), f"{folder}/ctxboxd")
        shutil.copytree(f"{os.path.dirname(ctxboxd.__file__)}/../ctxbox", f"{folder}/ctxbox")
        name, old, new = WITHOUT[rule]
        source = Path(copy, name).read_text()
        if source.count(old) != 1:
            sys.exit(f"{name} has changed, so WITHOUT must too")
        Path(copy, name).write_text(source.replace(old, new))
        yield {"PYTHONPATH": folder}


def play(rounds, first_seed, has_small_disk, env):
    done = Counter()
    for seed, start in enumerate(range(0, rounds, ROUNDS_PER_PROJECT), first_seed):
        with box_on_a_small_disk(has_small_disk) as box:
            box.env |= env
            project = Project(box, seed, has_small_disk)
            try:
                project.play(min(ROUNDS_PER_PROJECT, rounds - start))
                assert "Traceback" not in box.log.replace("failed\nTraceback", ""), box.log
            except Exception:
                print(*project.story, f"\nfailed with --seed {seed}, after {start} rounds or more", sep="\n")
                raise
            done += project.done
    print(f"{rounds} rounds from seed {first_seed} passed: {dict(sorted(done.items()))}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("rounds", nargs="?", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without", type=int, choices=WITHOUT)
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if sys.platform == "linux" and not options.in_namespace:
        unshare = ["unshare", "--mount", *([] if os.getuid() == 0 else ["--map-root-user"])]
        os.execvp("unshare", [*unshare, sys.executable, "-m", "history.model", *sys.argv[1:], "--in-namespace"])
    if options.without:
        with ctxbox_without(options.without) as env:
            play(options.rounds, options.seed, options.in_namespace, env)
    else:
        play(options.rounds, options.seed, options.in_namespace, {})


if __name__ == "__main__":
    main()
