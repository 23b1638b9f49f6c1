"""Random file operations in a job, while this process edits other files. Then undo.

python -m history.rounds [ROUNDS [BACKEND]]
"""

import json
import os
import random
import shutil
import signal
import sys
import threading
import time

from bench.common import throwaway_box
from history.trees import kinds, picture, project

# It runs in the job, and here too, to make the next round's tree.
OPERATIONS = """
import contextlib, mmap, os, random, shutil, time

def operate(seed, count, top, pause=0):
    chance = random.Random(seed)
    names = ["a", "b", "c d", "é", "build"]

    def path():
        return os.path.join(top, *chance.choices(names, k=chance.choice([1, 1, 2, 2, 3])))

    def write(mode):
        with open(path(), mode) as file:
            file.write(chance.randbytes(chance.choice([0, 1, 50, 5000])))

    def through_a_descriptor():
        folder = os.open(os.path.dirname(path()), os.O_RDONLY | os.O_DIRECTORY)
        file = os.open("../" * (chance.random() < 0.2) + chance.choice(names), os.O_RDWR, dir_fd=folder)
        os.close(folder)
        # An empty file can't be mapped. Left open outside the job, it would rightly count as written by someone else.
        with open(file, "rb", 0), mmap.mmap(file, 0) as content:
            content[0] = chance.randrange(256)
            os.fchmod(file, 0o640)

    def save_by_rename():
        target = path()
        with open(target + ".new", "wb") as file:
            file.write(chance.randbytes(9))
        os.replace(target + ".new", target)

    def make_link():
        os.symlink(chance.choice([*names, "a/b", os.path.abspath(path())]), path())

    def chmod():
        target = path()
        os.chmod(target, chance.choice([0o755, 0o700, 0o750] if os.path.isdir(target) else [0o644, 0o755, 0o600]))

    actions = [
        *[lambda: write("wb")] * 3, lambda: write("ab"), lambda: write("r+b"), lambda: write("xb"),
        *[lambda: os.makedirs(path())] * 2, lambda: os.rmdir(path()), lambda: shutil.rmtree(path()),
        lambda: os.unlink(path()), *[lambda: os.rename(path(), path())] * 2, make_link, chmod,
        lambda: os.truncate(path(), chance.randrange(99)), lambda: shutil.copy2(path(), path()),
        through_a_descriptor, save_by_rename,
    ]
    for _ in range(count):
        with contextlib.suppress(OSError, ValueError):
            chance.choice(actions)()
        time.sleep(pause)
"""
exec(OPERATIONS)
COMMIT = "os.system('git add job && git commit -qm job')"


def files_in(tree):
    shown = {path: entry for path, entry in tree.items() if entry[1] is not None}
    return {f"job/{path}": entry for path, entry in shown.items() if "build" not in path.split("/")[:-1]}


def expected_kinds(before, after):
    old, new = files_in(before), files_in(after)
    changed = (path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
    return {path: "added" if path not in old else "modified" if path in new else "deleted" for path in changed}


class User(threading.Thread):
    """Keeps editing files of its own, in place and by rename."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.is_done, self.written = folder, False, {}

    def run(self):
        while not self.is_done or not self.written:
            name, content = f"file{random.randrange(5)}", os.urandom(20)
            (self.folder / (first := random.choice([name, "new"]))).write_bytes(content)
            os.rename(self.folder / first, self.folder / name)
            self.written[name] = content
            time.sleep(0.002)


def _killed_part_way(box, params, chance):
    pid = box.pid
    with box.wire() as wire:
        wire.ask("ctx_execute", {"caller": box.caller, **params})
        time.sleep(chance.uniform(0.05, 0.4))
        os.kill(pid, signal.SIGKILL)
    # A supervisor removes its folder as it ends. One that had none yet stays until the next daemon starts.
    deadline = time.monotonic() + 10
    while list((box.data / "tmp").iterdir()) and time.monotonic() < deadline:
        time.sleep(0.02)


def one_round(box, seed, kills):
    chance, top, request = random.Random(seed), box.project / "job", Requests(box)
    shutil.rmtree(top, ignore_errors=True)
    top.mkdir()
    operate(f"{seed} before", 60, str(top))  # noqa: F821
    box.sh("git add -A job; git commit -qm before --allow-empty")
    operate(f"{seed} uncommitted", 10, str(top))  # noqa: F821
    before, head = picture(top), box.sh("git rev-parse HEAD; git ls-files --stage")
    is_killed, commits = kills and chance.random() < 0.1, chance.random() < 0.3
    code = f"{OPERATIONS}\noperate({seed}, 60, 'job', {0.004 * is_killed})\n{COMMIT * (commits and not is_killed)}"
    earlier_runs, user = request("jobs", all=True)["jobs"][:1], User(box.project / "user")
    user.start()
    try:
        if is_killed:
            _killed_part_way(box, {"language": "python", "code": code}, chance)
        else:
            result = request("ctx_execute", language="python", code=code)
    finally:
        user.is_done = True
        user.join()
    after = picture(top)
    request("jobs")  # This starts the daemon again after a kill.
    if not is_killed:
        assert not result["failed"] and kinds(result) == expected_kinds(before, after), (seed, result)
    on_top = commits and not is_killed and chance.random() < 0.5
    if on_top:
        box.sh("git add user; git commit -qm mine --allow-empty")
        head = box.sh("git rev-parse HEAD; git ls-files --stage")
    if before != after:
        last = request("jobs", all=True)["jobs"][0]
        assert [last["id"]] != [run["id"] for run in earlier_runs]
        undone = request("ctx_undo", id=last["id"])
        assert picture(top) == before, (seed, undone["text"])
        assert on_top or not undone["failed"], (seed, undone["text"])
        assert box.sh("git fsck --strict >/dev/null; git rev-parse HEAD; git ls-files --stage") == head, seed
        if chance.random() < 0.3:
            redone = request("ctx_undo", id=undone["id"])
            assert picture(top) == after and not redone["failed"], (seed, redone["text"])
            box.sh("git fsck --strict")
    assert all((user.folder / name).read_bytes() == content for name, content in user.written.items()), seed
    return is_killed


class Requests:
    def __init__(self, box):
        self._box = box

    def __call__(self, method, **params):
        done = self._box.cli("call", method, "-", input=json.dumps(params))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


def play(box, seeds, kills=True):
    """Gives the number of kills."""
    project(box, user__file0="")
    return sum(one_round(box, seed, kills) for seed in seeds)


if __name__ == "__main__":
    rounds, backend = [*sys.argv[1:], *["1000", "auto"][len(sys.argv) - 1 :]]
    with throwaway_box() as subject:
        subject.configure({"sandbox.backend": backend})
        first = random.randrange(10**6)
        print(f"{rounds} rounds from seed {first}, {play(subject, range(first, first + int(rounds)))} kills")
