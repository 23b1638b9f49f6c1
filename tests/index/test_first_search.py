"""A search needs no set-up, and sees every finished write."""

import os
import random

import pytest

from ctxboxd.index import first_search
from ctxboxd.index.backlog import Backlog, Wanted, most_wanted, plan_writes
from ctxboxd.index.writer import ScannedFile
from ctxboxd.support import changed_paths
from harness import wait_until


def scanned(name, size=10, folder=""):
    return ScannedFile(name, f"{folder}/{name}", "stamp", size)


def test_the_first_search_indexes_the_project_unless_it_has_sources_or_is_home(box):
    assert "no files that can be indexed" in box.cli("search", "plum").stdout
    box.write("src/a.py", "def plum():\n    pass\n")
    box.write(".env", "plum=1")
    reply = box.call("ctx_search", {"queries": "plum"})["text"]
    # A search waits only a few seconds for the first indexing, which a busy machine may not finish in that time.
    if "still being indexed" in reply:
        wait_until(lambda: "still being indexed" not in box.cli("search", "plum").stdout)
        reply = box.cli("search", "plum").stdout
    else:
        assert "indexed first (1 document," in reply and 'ctx_index(path=".")' in reply
    assert "def plum" in reply and ".env" not in reply
    assert "indexed first" not in box.cli("search", "plum").stdout

    box.call("ctx_index", {"content": "tamarind", "source": "notes"})
    box.cli("purge", ".")
    assert "own files aren't indexed" in box.cli("search", "plum").stdout and box.found("plum") == []

    box.write(box.home / "diary.md", "plum")
    for folder in (box.home, "/"):
        assert "never indexes your home folder" in box.cli("search", "plum", cwd=folder).stdout


def test_a_project_that_is_too_large_is_told_what_to_index():
    files = [
        scanned(f"{folder}/m{n}.go") for folder, count in (("tests", 9), ("a b", 5), ("cmd", 2)) for n in range(count)
    ]
    assert first_search.refusal_for(files) is None
    refusal = first_search.refusal_for([*files, scanned("data/all.csv", first_search.MAX_BYTES)])
    assert "`ctxbox index 'a b'`" in refusal.text("command") and refusal.text("tool").endswith("are a b, cmd.")


def test_source_goes_first_and_a_search_puts_its_own_files_before_that(tmp_path):
    texts = {"tests/test_a.py": "def plum(): ...", "docs/a.md": "", "b.py": "plum()", "a.py": "plumber()", "c.py": ""}
    files = []
    for name, text in texts.items():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        files.append(scanned(name, folder=tmp_path))
    backlog = Backlog()
    backlog.add(plan_writes(files, {"gone.py": None}, ""))
    assert backlog.names == ["gone.py", "b.py", "a.py", "c.py", "docs/a.md", "tests/test_a.py"]
    backlog.put_first(most_wanted(files, Wanted(["plum"], None)))
    assert backlog.names[:4] == ["tests/test_a.py", "b.py", "a.py", "gone.py"]
    assert most_wanted(files, Wanted(["plum"], "docs/**")) == ["docs/a.md"]

    # A file that changes while it is being written waits for that write.
    first = backlog.take()
    backlog.add({"b.py": files[2]})
    assert backlog.take() == {}
    backlog.finish(first)
    assert [*backlog.take()] == ["b.py"]


@pytest.mark.slow
def test_a_long_first_indexing_answers_from_the_files_that_matter(box):
    for number in range(400):
        box.write(f"src/m{number}.py", "".join(f"def f_{number}_{n}(a):\n    return a + {n}\n" for n in range(900)))
    box.write("tests/z/last.py", "def needle_fn():\n    pass\n")
    reply = box.cli("search", "needle_fn").stdout
    assert "def needle_fn" in reply and "of 401 files so far" in reply
    box.ok("shell", "echo 'fresh_fn = 1' > fresh.py")
    assert box.found("fresh_fn")[0] == "fresh.py"
    assert box.cli("purge", ".").returncode == 0 and "Nothing is indexed" in box.cli("sources").stdout


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_after_any_change_the_next_search_has_exactly_the_files_that_git_lists(box, seed):
    box.git_repository()
    box.write("a/x.md", "plum")
    chance, wire = random.Random(seed), box.bridge()
    for _ in range(40):
        one, other = ("/".join(chance.choices("ab", k=chance.randint(1, 3))) for _ in range(2))
        name = chance.choice(["x.md", "y.md"])
        command = chance.choice(
            [
                *[f"mkdir -p {one} && echo plum > {one}/{name}"] * 3,
                f"rm -r {one}",
                f"rm -r {one}; mkdir -p {one}/a; echo plum > {one}/a/{name}",
                f"mv {one} {other}",
                f"mv {one} moved && mv moved {one}",
                f"echo {chance.choice([name, 'b/', ''])} > {one}/.gitignore",
            ]
        )
        listed = box.sh(f"({command}) 2>/dev/null || true; git ls-files -co --exclude-standard '*.md'").split()
        reply = wire.tool("ctx_search", queries="plum", limit=100, budget=50_000)
        assert {line.split()[1] for line in reply.split("\n") if line.startswith("--- ")} == set(listed), command


@pytest.mark.parametrize("has_inotify", [True, False])
def test_each_reader_of_shared_events_learns_of_every_change(tmp_path, monkeypatch, has_inotify):
    if has_inotify and not changed_paths.SYSTEM.has_proc:
        pytest.skip("inotify is Linux's")
    monkeypatch.setattr(changed_paths.SYSTEM, "has_proc", has_inotify)
    top = str((tmp_path / "top").resolve())
    os.mkdir(top)
    first, second = (changed_paths.watcher_for((top,), str(tmp_path.resolve())) for _ in range(2))
    try:
        for watcher in (first, second):
            watcher.changed_paths(is_exact=True)
            watcher.add(top)
        open(f"{top}/a", "w").close()
        assert f"{top}/a" in first.changed_paths(is_exact=True)
        first.close()
        open(f"{top}/b", "w").close()
        assert {f"{top}/a", f"{top}/b"} <= second.changed_paths(is_exact=True)
        wait_until(lambda: second.changed_paths(is_exact=True) == set())
    finally:
        first.close()
        second.close()
