"""The index follows worktrees, branches and renames, and keeps no secret."""

import os
import sqlite3
from contextlib import closing

import pytest

from harness import wait_until


def count(box, table):
    [path] = box.data.glob("projects/*/knowledge.db")
    with closing(sqlite3.connect(path)) as db:
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def found(box, query, cwd):
    return [hit["source"] for hit in box.call("ctx_search", {"queries": query}, cwd=cwd)["results"][0]["hits"]]


@pytest.mark.slow
@pytest.mark.parametrize("location", ["../tree", ".claude/worktrees/tree"])
def test_each_worktree_searches_its_own_files(box, location):
    box.write("docs/own.md", "apple")
    box.write("docs/same.md", "quince")
    box.git_repository()
    box.call("ctx_index", {"path": "."})
    box.call("ctx_index", {"content": "tamarind", "source": "notes"})
    box.sh(f"git worktree add -q {location}")
    main, tree = box.project, (box.project / location).resolve()
    box.write(tree / "docs/own.md", "banana")

    assert [found(box, word, tree) for word in ("apple", "banana", "quince", "tamarind")] == [
        *([], ["docs/own.md"], ["docs/same.md"], ["notes"])
    ]
    box.call("ctx_index", {"path": "."}, cwd=tree)
    assert [found(box, word, main) for word in ("apple", "banana")] == [["docs/own.md"], []]
    assert ["banana" in box.cli("read", "docs/own.md", cwd=cwd).stdout for cwd in (main, tree)] == [False, True]
    assert count(box, "documents") == 5
    box.write(tree / "docs/new.md", "cherry")
    wait_until(lambda: found(box, "cherry", tree))
    assert not found(box, "cherry", main)

    box.sh(f"git worktree remove --force {location}")
    assert [found(box, word, main) for word in ("apple", "quince")] == [["docs/own.md"], ["docs/same.md"]]
    wait_until(lambda: count(box, "documents") == 4)


@pytest.mark.slow
def test_a_folder_comes_and_goes_with_its_branch(box):
    box.git_repository()
    box.write("deep/docs/a.md", "apple")
    box.sh("git branch bare; git add .; git commit -qm docs")
    box.call("ctx_index", {"path": "deep/docs"})
    for _ in range(2):
        box.sh("git switch -q bare")
        assert "none of the indexed files" in box.call("ctx_search", {"queries": "apple"})["text"]
        box.sh("git switch -q -")
        assert box.found("apple") == ["deep/docs/a.md"]
    for word in ("banana", "cherry"):
        box.sh(f"rm -r deep; mkdir -p deep/docs; sleep 0.7; echo {word} > deep/docs/{word}.md")
        wait_until(lambda word=word: box.found(word))


@pytest.mark.slow
def test_a_name_that_is_not_utf8_does_not_end_the_watch(box):
    box.write("docs/a.md", "apple")
    box.call("ctx_index", {"path": "docs"})
    for word in ("banana", "cherry"):
        box.write(os.fsdecode(b"docs/caf\xe9.md"), word)
        box.write(f"docs/{word}.md", word)
        wait_until(lambda word=word: box.found(word))
    assert "can't be watched" not in box.cli("doctor").stdout


@pytest.mark.slow
@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_renamed_project_keeps_its_runs_and_its_index(box, is_restarted):
    box.write("docs/a.md", "apple")
    box.git_repository()
    box.ok("shell", "echo earlier")
    box.call("ctx_index", {"path": "docs"})
    box.call("ctx_index", {"content": "tamarind", "source": "notes"})
    if is_restarted:
        box.cli("daemon", "stop")
    for name in ("renamed", "project"):
        box.project = box.project.rename(box.root / name)
        assert (box.found("tamarind"), box.found("apple")) == (["notes"], ["docs/a.md"])
        assert "earlier" in box.cli("read", "run:1").stdout and box.ok("shell", "echo on") == "on"
        box.write(f"docs/{name}.md", f"{name}berry")
        wait_until(lambda name=name: box.found(f"{name}berry"))

    box.sh("rm -rf project; mkdir stranger", cwd=box.root)
    assert "Nothing is indexed" in box.cli("search", "tamarind", cwd=box.root / "stranger").stdout


def test_the_index_holds_what_git_lists_and_follows_its_rules(box):
    box.git_repository()
    box.write(".gitignore", "build/\n")
    box.write(box.home / ".config/git/ignore", "private.md\n")
    names = "a.md b.md private.md build/forced.md build/late.md .cache/forced.md .cache/a.md node_modules/forced.md"
    for name in names.split():
        box.write(f"src/{name}", "plum")
    box.sh("git add -f src/*/forced.md src/.cache/forced.md")
    box.call("ctx_index", {"path": "src"})

    def indexed():
        return {name.removeprefix("src/") for name in box.found("plum", limit=20)}

    expected = {"a.md", "b.md", "build/forced.md", ".cache/forced.md"}
    assert indexed() == expected
    for command, toggled in {
        "echo a.md > .git/info/exclude": "a.md",
        "echo b.md >> .gitignore": "b.md",
        "git add -f src/build/late.md": "build/late.md",
        "git config core.excludesFile /dev/null": "private.md",
        "echo '!b.md' > src/.gitignore": "b.md",
    }.items():
        box.sh(command)
        expected ^= {toggled}
        wait_until(lambda expected=expected: indexed() == expected)

    box.write("build/docs/page.md", "quince")
    box.call("ctx_index", {"path": "build"})
    assert box.found("quince") == ["build/docs/page.md"]


def test_secrets_are_left_out_and_named(box):
    secrets = ".envrc prod.env .env.local .npmrc server.key terraform.tfstate id_ed25519 config/secrets.yml".split()
    unnamed = ".env~ #.env# x/prod.env.bak secrets/db.txt x/app-secrets.yaml x/.kube/config x/pip.conf".split()
    for name in (*secrets, ".env", ".env.example", "secrets.py", "environment.md"):
        box.write(name, "TOKEN=hunter2")
    box.write("deploy", "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n")
    (box.project / "settings").symlink_to(".env")
    reply = box.call("ctx_index", {"path": "."})["text"]
    assert all(name in reply for name in (*secrets, "deploy", "settings")), reply
    box.write("x/ec", "-----BEGIN EC PARAMETERS-----\nAA\n-----BEGIN EC PRIVATE KEY-----\nhunter2\n")
    box.write("x/auth.json", '{"github-oauth": {"github.com": "hunter2"}}')
    for name in unnamed:
        box.write(name, "TOKEN=hunter2")
    for folder in (".", "x/.kube"):
        box.call("ctx_index", {"path": folder})
    assert sorted(box.found("hunter2", limit=20)) == [".env.example", "environment.md", "secrets.py"]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["code"], ["--all"]])
def test_purged_text_and_its_words_leave_the_disk(box, arguments):
    box.call("ctx_index", {"content": "tamarind quokkas " * 30, "source": "notes"})
    for version in ("xylophonist", "zeppelinist"):
        box.write("code/a.py", f"def {version}_fn():\n    return '{version} quokkaing'\n" * 200)
        box.call("ctx_index", {"path": "code"})
    assert box.cli("purge", *arguments).returncode == 0
    # The disk space that is held in reserve is random bytes, in which any three letters can turn up.
    files = [path for path in box.data.rglob("*") if path.is_file() and not path.name.startswith("reserve-for-")]
    stored = b"".join(path.read_bytes() for path in files)
    assert not [word for word in (b"xylophon", b"zeppelin", b"quokkai", b"kai") if word in stored]
    assert box.found("tamarnid") == box.found("amarin") == (["notes"] if arguments == ["code"] else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ok\n" * 100 + "Не удалось прочитать файл настроек\n", "cp1251"),
        ("Nie udało się odczytać pliku ustawień, proszę sprawdzić uprawnienia.\n", "cp1250"),
        ("Ayarlar dosyası okunamadı, lütfen izinleri değiştirin ve yeniden deneyin.\n", "cp1254"),
        ("설정 파일을 읽을 수 없습니다\n", "euc_kr"),
    ],
    ids=lambda value: value[:6],
)
def test_another_encoding_is_named_and_can_be_overridden(box, text, encoding):
    box.write("a.txt", text.encode(encoding))
    line, garbled = text.split("\n")[-2], text.encode(encoding).decode("koi8-r").split("\n")[-2]
    script = {"language": "python", "code": "print(FILE_CONTENT)", "path": "a.txt"}
    assert line in (reply := box.call("ctx_execute_file", script)["text"]) and "was read as" in reply
    assert garbled in box.call("ctx_execute_file", script | {"encoding": "koi8-r"})["text"]

    assert "not UTF-8: a.txt" in box.call("ctx_index", {"path": "a.txt"})["text"]
    assert line in (reply := box.cli("read", "a.txt").stdout) and "read as" in reply
    assert "as koi8-r" in box.cli("index", "a.txt", "--encoding", "KOI8_R").stdout
    assert garbled in box.cli("read", "a.txt").stdout
    assert "Give an encoding" in box.call_error("ctx_index", {"path": "a.txt", "encoding": "zlib"})


@pytest.mark.slow
def test_the_first_search_after_a_large_switch_or_a_link_has_the_checkouts_own_lines(box):
    box.git_repository()
    for number in range(600):
        box.write(f"src/m{number}.py", f"def handler_{number}():\n    pass\n")
    box.sh(
        "git add . && git commit -qm code && git branch plain && sed -i '1i import os' src/* && git commit -qam more"
    )
    (box.root / "link").symlink_to(box.project)
    assert box.call("ctx_index", {"path": f"{box.root}/link/src"})["source"] == "src"
    assert "lines 2-3" in box.cli("search", "handler_599").stdout
    box.sh("git switch -q plain")
    assert "lines 1-2" in (reply := box.cli("search", "handler_599").stdout) and "still being" not in reply
