"""The path finder's cached result always equals that of a fresh walk."""

import errno
import os
import random
import shutil
import subprocess
from contextlib import suppress

import pytest

from ctxbox.system import SYSTEM
from ctxboxd.policy import path_finder
from ctxboxd.policy.decide import Policy
from ctxboxd.policy.path_finder import PathFinder
from ctxboxd.policy.rules import RuleList
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import outermost

DENIES = ("Read(.env)", "Read(*.pem)", "Read(!b.pem)", "Read(secrets/**)", "Read(a/*/key)")
NAMES = (".env", "a.pem", "b.pem", "secrets", "a", "b", "key")


def by_walking(policy, top):
    found = set()
    for folder, folders, files in os.walk(top):
        denied = {
            name for name in (*folders, *files) if policy.decide_path("Read", f"{folder}/{name}").effect == "deny"
        }
        found |= {f"{folder}/{name}" for name in denied}
        folders[:] = set(folders) - denied
    return found


def change(rng, top):
    def somewhere():
        return f"{rng.choice(sorted(folder for folder, _, _ in os.walk(top)))}/{rng.choice(NAMES)}"

    def replace(path):
        shutil.rmtree(path)
        os.makedirs(f"{path}/b/secrets")

    actions = [os.mkdir] * 3 + [lambda path: open(path, "x").close(), os.unlink, shutil.rmtree, replace]
    with suppress(OSError):
        rng.choice([*actions, *[lambda path: os.rename(path, somewhere())] * 3])(somewhere())


@pytest.mark.parametrize("watches", ["enough", "too few", "none"])
def test_each_change_shows_at_once(tmp_path, monkeypatch, watches):
    (top := tmp_path / "above/project").mkdir(parents=True)
    policy = Policy([RuleList("f", "deny", DENIES)], (str(top),), "/h")
    finder = PathFinder()
    rng = random.Random(1)
    if watches == "none":
        monkeypatch.setattr(path_finder, "WATCHABLE_FILE_SYSTEMS", ())
    elif watches == "too few":
        opened = finder._events._open
        monkeypatch.setattr(finder._events, "_open", lambda: min(opened(), 4))
    for turn in range(400):
        for _ in range(rng.randrange(4)):
            change(rng, top)
        if turn % 150 == 149:
            os.rename(top.parent, tmp_path / str(turn))
            (top / "a/b/key").mkdir(parents=True)
        assert set(outermost(finder.find(policy.paths))) == by_walking(policy, top), turn


def test_lost_events_lose_no_secret_and_a_quiet_tree_is_not_looked_at(tmp_path, monkeypatch):
    for number in range(50):
        (tmp_path / f"d{number}/deep").mkdir(parents=True)
    policy, finder = Policy([RuleList("f", "deny", DENIES)], (str(tmp_path),), "/h"), PathFinder()
    assert finder.find(policy.paths) == []
    subprocess.run("seq 17000 | xargs touch; touch ../d7/deep/.env", shell=True, cwd=tmp_path / "d1", check=True)
    assert finder.find(policy.paths) == [f"{tmp_path}/d7/deep/.env"]
    for number in range(80):
        finder.find(Policy([RuleList("f", "deny", ("Read(.env)",))], (f"{tmp_path}/d2/{number}",), "/h").paths)
    looked_at, real = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **how: looked_at.append(path) or real(path, **how))
    assert finder.find(policy.paths) == [f"{tmp_path}/d7/deep/.env"]
    # Without inotify, each of the 100 folders costs a stat, and a second one if it has just changed.
    assert len(looked_at) < (10 if SYSTEM.has_proc else 220)


def test_a_folder_that_cannot_be_listed_refuses_and_is_tried_again(tmp_path, monkeypatch):
    (tmp_path / ".env").touch()
    finder, rules = (PathFinder(), Policy([RuleList("f", "deny", ("Read(.env)",))], (str(tmp_path),), "/h").paths)

    def out_of_descriptors(_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patched, pytest.raises(Refusal, match="can't be listed"):
        patched.setattr(os, "scandir", out_of_descriptors)
        finder.find(rules)
    assert finder.find(rules) == [f"{tmp_path}/.env"]


def test_a_symlink_loop_is_passed_over(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/key").touch()
    rules = Policy([RuleList("f", "deny", ("Read(./*/key)",))], (str(tmp_path),), "/h").paths
    assert PathFinder().find(rules) == [f"{tmp_path}/a/key"]
