import json
import os
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.index import store, writer
from ctxboxd.index.query import parse_query
from ctxboxd.index.rerank import ChunkOrigin, final_order, role_of
from ctxboxd.index.search import DocumentFilter, Searcher
from ctxboxd.index.semantic import fuse
from ctxboxd.index.sources import Source
from harness import wait_until

NOTES = {
    "ran": "Yesterday the job ran twice.",
    "hook": "Call useEffect after the first render.",
    "cluster": "The kubernetes cluster has three nodes.",
    "names": "Set max_retry_count, or pass --dry-run, or call os.path.join.",
    "decoy": "The path to join the dry season run: retry at max count.",
    "zh": "数据库连接失败时，猫会自动重试。",
    "ja": "設定ファイルを読み込みます。",
    "ko": "데이터베이스를 다시 시작합니다.",
    "fr": "Le café est fermé.",
}


def hits(box, query, **params):
    return box.call("ctx_search", {"queries": query, **params})["results"][0]["hits"]


def stored_texts(box):
    (path,) = box.data.glob("projects/*/knowledge.db")
    with sqlite3.connect(path) as db:
        texts = "".join(row[0] for row in db.execute("SELECT text FROM chunks"))
    db.close()
    return texts


def searcher_of(folder, texts):
    path = str(folder / "knowledge.db")
    store.create(path)
    for name, text in texts.items():
        writer.put_text(path, Source(name=name, kind="text"), text.encode())
    searcher = Searcher(store.connect_to_read(path))
    searcher.notice_changes()
    return searcher


def ranked(searcher, query, similarities=None):
    """Returns the hits' names in their final order, with a `?` after each weak one."""
    ranking = searcher.rank(query, DocumentFilter(), 5)
    ranking.similarities.update(similarities or {})
    scores = fuse(query, ranking)
    origins = searcher.origins(scores)
    chunks = [*final_order(scores, origins, query, searcher.code_share)]
    weak = searcher.weak_hits(ranking, chunks)
    return [f"{origins[chunk].name}?" if chunk in weak else origins[chunk].name for chunk in chunks]


def test_a_hit_is_weak_if_it_has_little_of_the_query_and_is_not_close_in_meaning(tmp_path):
    searcher = searcher_of(tmp_path, NOTES)
    assert ranked(searcher, "how many nodes has the cluster") == ["cluster"]
    assert ranked(searcher, "a cluster of grapes on the vine") == ["cluster?"]
    assert ranked(searcher, "kubernetes cluster job") == ["cluster", "ran?"]
    for query in ("kuberentes", "useEff", "running", "maxRetryCount", "数据库", "猫", "--"):
        assert not ranked(searcher, query)[0].endswith("?"), query
    assert ranked(searcher, "数据可视化图表的颜色") == ["zh?"]
    cluster = [*NOTES].index("cluster") + 1
    assert ranked(searcher, "container orchestration", {cluster: 0.6}) == ["cluster"]
    assert ranked(searcher, "container orchestration", {cluster: 0.3}) == ["cluster?"]


def test_an_exact_phrase_comes_first_but_a_repeated_question_does_not(tmp_path):
    filler = "Other matters fill the rest of this long page. " * 20
    texts = {
        "topic": "# Locks held\n\nA held lock, held locks, and who is holding locks.",
        "message": f"{filler}It then says: The lock is\nheld. {filler}",
        "link": f"{filler}See also: Why is a lock held? {filler}",
    }
    searcher = searcher_of(tmp_path, NOTES | texts)
    assert ranked(searcher, "the lock is held")[0] == "message"
    assert ranked(searcher, '"is held"')[0] == "message"
    for query in ("is held", "the locks is held", "Why is a lock held?"):
        assert ranked(searcher, query)[0] == "topic", query


def test_a_page_on_the_subject_comes_before_a_passing_mention(tmp_path):
    section = "# Part\n\nA replica follows its leader, and takes over from it.\n\n"
    texts = {"mention": section.replace(", and takes over from it", ""), "page": section * 4}
    assert ranked(searcher_of(tmp_path, NOTES | texts), "replica leader")[:2] == ["page", "mention"]


def test_contractions_add_no_words():
    assert parse_query("Why doesn't the user’s cache expire? I'm lost").words == ["user", "cache", "expire", "lost"]
    assert parse_query("don't").words == ["don", "t"]


@pytest.mark.parametrize(
    ("query", "lower", "higher"),
    [
        ("retry a request", "docs/releases/2.1.md", "docs/retries.md"),
        ("retry a request", "CHANGELOG.md", "docs/release-process.md"),
        ("which release added retries", "docs/retries.md", "CHANGELOG.md"),
        ("retry a request", "searchindex.js", "retries.html"),
        ("retry a request", "src/retry.h", "src/retry.c"),
    ],
)
def test_what_only_mentions_a_subject_gives_way(query, lower, higher):
    origins = {}
    for chunk, name in enumerate((lower, higher)):
        is_code = name.endswith((".js", ".h", ".c"))
        origins[chunk] = ChunkOrigin(chunk, name, is_code, 1000, role_of(name, is_code))
    scores = {0: 0.9, 1: 1.0} if "release" in query else {0: 1.0, 1: 0.9}
    assert [*final_order(scores, origins, query, 0.05)] == [1, 0]


def test_what_a_query_finds(box):
    for name, text in NOTES.items():
        box.write(name, text)
    box.call("ctx_index", {"path": "."})
    expected = {
        "running job": "ran",
        "useEff": "hook",
        "effect": "hook",
        "kuberentes": "cluster",
        "kubernetis": "cluster",
        "max_retry_count": "names",
        "--dry-run": "names",
        "os.path.join": "names",
        "maxRetryCount": "names",
        "猫": "zh",
        "试": "zh",
        "连接": "zh",
        "为什么数据库连不上": "zh",
        "設定": "ja",
        "데이터베이스": "ko",
        "CAFE": "fr",
    }
    results = box.call("ctx_search", {"queries": list(expected)})["results"]
    assert {result["query"]: [hit["source"] for hit in result["hits"]][:1] for result in results} == {
        query: [name] for query, name in expected.items()
    }
    assert "ran" in box.found("running") and box.found("retry", source="decoy") == ["decoy"]


@pytest.mark.slow
def test_no_query_text_is_an_error(tmp_path):
    searcher = searcher_of(tmp_path, {"a": "\n# a\n".join(NOTES.values()), "a.py": "def run(body):\n    body ** 2\n"})

    @given(
        st.text()
        | st.lists(st.sampled_from([*"\"'*^:()-+_{}\0 ", "AND", "NEAR", "NOT ", "body:", "猫", "run"])).map("".join)
    )
    def any_query(text):
        assert all(0 <= score <= 1 for score in searcher.rank(text, DocumentFilter(), 5).scores.values())
        ranked(searcher, text)

    any_query()
    searcher.db.close()


@pytest.mark.slow
def test_hits_show_their_lines_and_share_the_budget(box):
    sections = "".join(
        f"## Part {n}\n{'filler words. ' * 60}the quince {n} is ripe. {'more. ' * 60}\n" for n in range(8)
    )
    box.write("docs/guide.md", f"# Guide\n{sections}")
    assert "quince" not in box.call("ctx_index", {"path": "docs"})["text"]
    text = box.call("ctx_search", {"queries": "quince", "limit": 8, "budget": 1400})["text"]
    assert len(text.encode()) <= 1400 and text.count("the quince") == 8
    assert "docs/guide.md · lines 4-5 · Guide > Part 1" in text
    assert "4  ## Part 1" in box.call("ctx_read", {"id": "docs/guide.md", "lines": "4-5"})["text"]
    box.ok("shell", "seq 5000; echo ripe quince")
    assert "5001  ripe **quince**" in box.call("ctx_search", {"queries": "quince", "source": "run:1"})["text"]


@pytest.mark.slow
def test_projects_do_not_see_each_other_and_purge_removes(box):
    box.cli("index", "-", "--source", "note", input="tamarind")
    other = box.write(box.root / "other/a", "pelican").parent
    box.cli("index", ".", cwd=other)
    assert "no hits" in box.cli("search", "tamarind", cwd=other).stdout
    box.cli("daemon", "stop")
    assert box.found("tamarind") == ["note"] and box.cli("sources").stdout.startswith("note  text")
    assert box.cli("purge", "nothing").returncode == box.cli("purge").returncode == 1
    box.cli("purge", "note")
    assert box.found("tamarind") == [] and box.call("sources")["sources"] == []


def test_a_folder_says_what_was_skipped_and_why(box):
    box.git_repository()
    files = {".gitignore": "[z-a]\n*.log\nbuild/\n", "docs/.gitignore": "!keep.log\n", "docs/a.png": b"\x89PNG\0plum"}
    files |= dict.fromkeys(
        ("docs/keep.log", "docs/a.log", "docs/build/a", "docs/vault/a", "docs/.env", "docs/no.txt"), "plum"
    )
    for name, content in (files | {"docs/big": "plum " * 300, "docs/zh.txt": "李子 plum".encode("gbk")}).items():
        box.write(name, content)
    box.write(box.home / ".netrc", "plum")
    box.sh("ln -s ~/.netrc docs/link; mkfifo docs/pipe")
    box.configure({"policy.deny": ["Read(vault/**)"], "limits.indexedFileBytes": 1000})
    reply = box.call("ctx_index", {"path": "docs", "exclude": "no.*"})["text"]
    reasons = (
        "2 (ignored)",
        "binary",
        "Read(vault/**)",
        "secrets",
        "excluded",
        "indexedFileBytes",
        "closed",
        "regular",
    )
    assert all(reason in reply for reason in reasons), reply
    assert sorted(box.found("plum", limit=20)) == ["docs/keep.log", "docs/zh.txt"] and box.found("李子")
    assert box.call("ctx_index", {"path": "docs", "exclude": "no.*"})["changed"] == 0
    assert box.call("ctx_index", {"path": "docs/a.png"})["failed"]
    assert "Refused" in box.call_error("ctx_index", {"path": "docs/vault/a"})


@pytest.mark.parametrize("gitignore", [None, "", ".venv/"])
def test_a_rebuildable_folder_is_indexed_only_if_it_is_named(box, gitignore):
    if gitignore is not None:
        box.write(".gitignore", gitignore)
        box.git_repository()
    for name in ("app.py", ".venv/lib/site-packages/a/b.py", ".venv/lib/site-packages/a/__pycache__/b.txt"):
        box.write(name, "plum = 1")
    box.call("ctx_index", {"path": "."})
    assert box.found("plum") == ["app.py"]
    for path in (".venv", ".venv/lib"):
        box.call("ctx_index", {"path": path})
        assert box.found("plum", source=path) == [".venv/lib/site-packages/a/b.py"]


@pytest.mark.slow
def test_the_index_follows_the_disk_and_the_rules(box):
    box.write("docs/a.md", "apple")
    box.write("single.md", "fig")
    box.git_repository()
    for path in ("docs", "single.md"):
        box.call("ctx_index", {"path": path})
    box.write("docs/new/deep/b.md", "banana")
    os.rename(box.write("saved", "guava"), box.project / "single.md")
    wait_until(lambda: "banana" in stored_texts(box) and "guava" in stored_texts(box))
    box.sh("git checkout -qb other; git mv docs/a.md docs/moved.md; git commit -qm moved")
    wait_until(lambda: box.found("apple") == ["docs/moved.md"])
    box.sh("git checkout -q -; rm -r docs/new")
    assert box.found("banana") == []
    wait_until(lambda: box.found("apple") == ["docs/a.md"])
    box.cli("daemon", "stop")
    box.write("docs/a.md", "cherry")
    wait_until(lambda: box.found("cherry") == ["docs/a.md"])
    box.configure({"policy.deny": ["Read(a.md)"]})
    assert box.found("cherry") == [] and "cherry" not in box.cli("read", "docs/a.md").stdout
    wait_until(lambda: "cherry" not in stored_texts(box))
    box.configure({"policy.deny": []})
    wait_until(lambda: box.found("cherry") == ["docs/a.md"])


@pytest.mark.slow
def test_one_huge_line_in_each_format(box):
    line = "lorem ipsum " * 625_000 + "marmalade " + "lorem ipsum " * 625_000
    for name, content in {"a.log": line, "a.md": line, "a.json": json.dumps({"text": line})}.items():
        box.write(name, content)
    assert box.call("ctx_index", {"path": "."})["chunks"] > 3 * 7500
    snippets = [hit["snippet"] for hit in hits(box, "marmalade")]
    assert len(snippets) == 3 and all("marmalade" in text and len(text) <= 1000 for text in snippets)


@pytest.mark.slow
def test_eight_clients_index_and_search_at_once(box):
    wires = [box.bridge(handshake=False) for _ in range(8)]

    def everyone(name, arguments):
        for client, wire in enumerate(wires):
            wire.ask("tools/call", {"name": name, "arguments": arguments(client)})
        return [wire.receive()["result"] for wire in wires]

    for client in range(8):
        for note in range(300):
            box.write(f"c{client}/{note}.md", f"note c{client}n{note}x")
    assert not any(result["isError"] for result in everyone("ctx_index", lambda client: {"path": f"c{client}"}))
    for note in range(0, 300, 20):
        everyone("ctx_index", lambda client, note=note: {"content": f"extra {client} {note}"})
        results = everyone("ctx_search", lambda client, note=note: {"queries": f"c{client}n{note}x"})
        assert all(f"c{client}/{note}.md" in result["content"][0]["text"] for client, result in enumerate(results))
    wait_until(lambda: sum(path.stat().st_size for path in box.data.glob("projects/*/*-wal")) == 0)


@pytest.mark.slow
def test_a_purge_of_what_is_not_there_removes_nothing(box):
    box.call("ctx_index", {"content": "tamarind", "source": "notes"})
    box.ok("shell", "true")
    for arguments in (["/"], ["nosuch", "--runs"], ["nosuch", "--all"], ["run:9", "--all"], ["run:x"]):
        assert box.cli("purge", *arguments).returncode == 1
    assert "notes" in box.cli("sources").stdout and "run:1" in box.cli("jobs", "--all").stdout
    assert box.cli("purge", "notes", "--runs").stdout == "removed 1 source and 1 run\n"
