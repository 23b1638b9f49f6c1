"""What the tests of changes share."""

import json
import os
import stat
from contextlib import contextmanager

import pytest

from ctxbox.system import SYSTEM
from harness import wait_until

needs_the_record = pytest.mark.skipif(not SYSTEM.has_seccomp, reason="writes can't be intercepted on this system")


def picture(folder, but=(".git",)):
    """Every path below the folder, with its mode and its content or target."""
    found = {}
    for above, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in but]
        for path in (os.path.join(above, name) for name in (*folders, *files) if name not in but):
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, folder)] = mode, content
    return found


def kinds(result):
    return {change["path"]: change["kind"] for change in result["changes"]}


def run(box, script, *flags, language="shell", **options):
    done = box.cli("run", language, "-", "--json", *flags, input=script, **options)
    assert done.returncode != 125, done.stderr
    return json.loads(done.stdout)


def undo(box, *arguments, **options):
    return json.loads(box.cli("undo", "--json", *arguments, **options).stdout)


def project(box, **files):
    """A repository with these files committed. In a name, `__` is a slash and a leading `_` a dot."""
    for name, content in {"_gitignore": "build/\n.env\n/sync-*\n", **files}.items():
        box.write("/".join(f".{part[1:]}" if part[0] == "_" else part for part in name.split("__")), content)
    box.sh("git init -q -b main . && git add . && git commit -qm first")


@contextmanager
def during_a_job(box, before="", after=""):
    """The block runs between the two parts of a job's script. Then the dictionary gets the job's result."""
    wait = "touch sync-begun; until [ -e sync-go ]; do sleep 0.02; done"
    job, result = box.start("run", "shell", f"{before}\n{wait}\n{after}", "--json"), {}
    wait_until((box.project / "sync-begun").exists, 30)
    try:
        yield result
    finally:
        box.write("sync-go")
        result.update(json.loads(job.communicate()[0]))
        for name in ("sync-begun", "sync-go"):
            (box.project / name).unlink()
