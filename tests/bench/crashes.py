"""Kills the daemon at random moments during runs, sessions, undo, indexing and fetches, and checks what is left.

python -m bench.crashes [KILLS]
"""

import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from contextlib import closing
from itertools import count

import apsw

from bench.common import is_alive, print_table, throwaway_box
from ctxboxd.supervisor.process_tree import LISTING
from harness import http_server, processes_with, unique_seconds, wait_until

# Enough for several transactions, so that a kill can fall between them.
FILES, FILLER = 30, "filler text\n" * 8000
# The call that follows each of these. Any other is made again.
NEXT = {"write": "undo", "undo": "write", "server": "visit"}


class Editor:
    """One MCP connection that keeps a call of each kind going, through every kill."""

    def __init__(self, box, url):
        self.box, self.url, self.wire = box, url, box.bridge()
        self.marker, self.serial = unique_seconds(), count()
        self.open, self.acknowledged, self.interrupted = {}, [], Counter()
        # The last acknowledged write as (token, run), and each that a kill kept from being undone.
        self.written, self.to_undo = ("", ""), {}

    def begin(self, kind):
        token = f"{kind}{next(self.serial)}x"
        for number in range(FILES if kind == "folder" else 0):
            self.box.write(f"docs/{number}.md", f"{token}\n{FILLER}")
        for number in range(FILES if kind == "write" else 0):
            self.box.write(f"edited/{token}/{number}", "before")
        server = f"sleep {self.marker} & python3 -um http.server 4000 -b 127.0.0.1"
        sleeper = f"import os; os.system('setsid sleep {self.marker}')"
        name, arguments = {
            "run": ("ctx_execute", {"language": "sh", "code": f"seq 20000; echo FATAL {token}"}),
            "sleeper": ("ctx_execute", {"language": "python", "code": sleeper}),
            "write": ("ctx_execute", {"language": "sh", "code": f"sed -i s/before/after/ edited/{token}/*"}),
            "undo": ("ctx_undo", {"id": self.written[1]}),
            "session": ("ctx_execute", {"language": "py", "session": "s", "code": f"print({token!r})"}),
            "server": (
                "ctx_execute",
                {"language": "sh", "code": server, "background": True, "ports": [4000], "until": "Serving"},
            ),
            "visit": ("ctx_execute", {"language": "sh", "code": "curl -fsI localhost:4000"}),
            "text": ("ctx_index", {"content": f"{token}\n{FILLER[:5000]}", "source": token}),
            "folder": ("ctx_index", {"path": "docs"}),
            "page": ("ctx_fetch_and_index", {"url": f"{self.url}/{token}", "source": token}),
        }[kind]
        self.open[token] = kind
        self.wire.ask_tool(name, arguments, token)

    def take_answer(self):
        response = self.wire.receive()
        kind = self.open.pop(response["id"])
        if "error" in response:
            assert "Interrupted" in response["error"]["message"], response
            self.interrupted[kind] += 1
        else:
            assert not response["result"]["isError"], response
            token, reply = response["id"], response["result"]["content"][0]["text"]
            self.acknowledged.append((kind, token, reply))
            if kind == "write":
                self.written = token, re.search(r"run:\d+", reply)[0]
                self.to_undo[token] = self.written[1]
            elif kind == "undo":
                del self.to_undo[self.written[0]]
        return kind

    def work_until_killed(self, seconds):
        self.wire.request("ping")
        pid, children, sending = int((self.box.data / "daemon.lock").read_text()), [], threading.Lock()
        killed = threading.Event()

        def kill():
            with sending:
                children.extend(LISTING.descendants(pid))
                # A call still on its way would start the next daemon, before this one's remains are seen.
                os.kill(pid, signal.SIGSTOP)
                killed.set()
            threading.Timer(0.05, os.kill, (pid, signal.SIGKILL)).start()

        for kind in ("folder", "sleeper", "run", "text", "page", "write", "session", "server"):
            self.begin(kind)
        threading.Timer(seconds, kill).start()
        while self.open:
            kind = self.take_answer()
            with sending:
                if not killed.is_set():
                    self.begin(NEXT.get(kind, kind))
        wait_until(lambda: not any(map(is_alive, [pid, *children])) and not processes_with(f"sleep {self.marker}"))


def check_index(editor):
    """On a copy, so that recovering the store is left to the next daemon. Whether the folder is half done."""
    for path in editor.box.data.glob("projects/*/knowledge.db"):
        assert not list(path.parent.glob("*damaged*"))
        with tempfile.TemporaryDirectory() as folder:
            for file in path.parent.glob("knowledge.db*"):
                shutil.copy(file, folder)
            with closing(apsw.Connection(f"{folder}/knowledge.db")) as db:
                assert db.execute("PRAGMA integrity_check").get == "ok"
                assert len({db.execute(f"SELECT count(*) FROM {t}").get for t in ("chunks", "stems")}) == 1
                sources = {name: json.loads(text) for name, text in db.execute("SELECT * FROM sources")}
                query = "SELECT text FROM chunks JOIN documents d ON d.id = document WHERE source = 'docs' AND first_line = 1"
                versions = [int(re.match(r"\D*(\d*)", text)[1] or 0) for (text,) in db.execute(query)]
        assert {token for kind, token, _ in editor.acknowledged if kind in ("text", "page")} <= sources.keys()
        folders = [int(token[6:-1]) for kind, token, _ in editor.acknowledged if kind == "folder"]
        assert min(versions, default=0) >= max(folders, default=0)
        return "docs" in sources and not sources["docs"].get("indexed")
    return False


def check_through_the_editor(editor):
    for kind, token, reply in editor.acknowledged:
        if kind == "run":
            kept = editor.wire.tool("ctx_read", id=re.search(r"run:\d+", reply)[0], lines="20001")
            assert kept.startswith("exit 0") and f"FATAL {token}" in kept, kept
        elif kind == "session":
            assert token in reply, reply
        elif kind == "write":
            files = list((editor.box.project / "edited" / token).iterdir())
            assert len(files) == FILES and {file.read_text() for file in files} == {"before"}, token
        elif kind in ("text", "page"):
            assert f"--- {token} " in editor.wire.tool("ctx_search", queries=token), token


def count_marked_runs(editor):
    marked = 0
    for path in editor.box.data.glob("projects/*/runs/*/run.json"):
        if json.loads(path.read_text())["state"] != "exited":
            assert editor.wire.tool("ctx_read", id=f"run:{path.parent.name}").startswith("interrupted")
            marked += 1
    return marked


def survive(box, kills):
    chance, half_done = random.Random(1), 0
    with http_server(lambda request: request.path) as server:
        editor = Editor(box, server.url)
        for _ in range(kills):
            editor.work_until_killed(chance.uniform(0, 2.5))
            half_done += check_index(editor)
            while editor.to_undo:
                editor.wire.tool("ctx_undo", id=editor.to_undo.popitem()[1])
    check_through_the_editor(editor)
    marked = count_marked_runs(editor)
    wait_until(lambda: "incomplete" not in box.cli("sources").stdout, 60)
    assert not list((box.data / "tmp").glob("*")) and " ERROR " not in box.log
    return editor, marked, half_done


if __name__ == "__main__":
    total = int(sys.argv[1]) if sys.argv[1:] else 200
    with throwaway_box() as victim:
        survivor, marked_runs, marked_folders = survive(victim, total)
    kept = Counter(kind for kind, _, _ in survivor.acknowledged)
    rows = [[kind, kept[kind], interrupted] for kind, interrupted in sorted(survivor.interrupted.items())]
    print_table([f"{total} kills", "acknowledged, and still there", "reported as interrupted"], rows)
    print(f"{marked_runs} runs were marked interrupted, and the folder incomplete {marked_folders} times")
