"""32 clients in 8 projects make mixed calls. Every reply must be its own, and the daemon must stay flat.

python -m bench.load [CALLS]
"""

import math
import os
import random
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

from bench.common import print_table, status_mb, throwaway_box
from ctxboxd.supervisor.process_tree import LISTING
from harness import http_server

CLIENTS, PROJECTS = 32, 8
FILES = {
    "md": "%s file",
    "rs": "/// %s file\nfn main() {}\n",
    "html": "<h1>Guide</h1><pre>%s file</pre>",
    "yaml": "openapi: 3.0.0\npaths:\n  /pets:\n    get:\n      summary: %s file\n",
    "ipynb": '{"cells": [{"cell_type": "markdown", "source": "%s file"}], "nbformat": 4}',
}


class Client:
    """Each action is given a token that no other has, and checks its replies."""

    def __init__(self, box, number, url):
        self.project, self.name, self.url = f"p{number % PROJECTS}", f"client{number}", url
        self.folder = box.write(box.root / self.project / "name", self.project).parent
        self.port = 4000 + number
        self.wire, self.chance, self.calls = box.bridge(cwd=self.folder), random.Random(number), 0
        self.wire.tool("ctx_index", content=f"project {self.project}", source="about")

    def tool(self, name, **arguments):
        self.calls += 1
        return self.wire.tool(name, **arguments)

    def shell(self, token):
        assert self.tool("ctx_execute", language="sh", code=f"echo {token}; cat name") == f"{token}\n{self.project}"

    def python(self, token):
        assert f'"stdout":"{token}\\n"' in self.tool("run_python", code=f"print({token!r})")

    def failure(self, token):
        lines = self.chance.choice([3000, 3000, 40_000])
        reply = self.tool("ctx_execute", language="sh", code=f"seq {lines}; echo FATAL {token}; exit 1")
        assert reply.startswith("exit 1") and token in reply, reply
        assert token in self.tool("ctx_read", id=re.search(r"run:\d+", reply)[0], grep="FATAL")

    def batch(self, token):
        reply = self.tool("ctx_batch_execute", commands=[f"echo {token}a", f"echo {token}b"], concurrency=2)
        assert re.findall(r"client\w+", reply) == [f"{token}a", f"{token}b"], reply

    def refusal(self, token):
        assert f"`shipit {token}` is denied" in self.tool("ctx_execute", language="sh", code=f"shipit {token}")

    def note(self, token):
        self.tool("ctx_index", content=f"{token} note", source=self.name)
        assert f"1  {token} note" in (reply := self.tool("ctx_read", id=self.name)), reply

    def file(self, token):
        suffix, form = self.chance.choice(list(FILES.items()))
        (self.folder / f"{self.name}.{suffix}").write_text(form % token)
        self.tool("ctx_index", path=f"{self.name}.{suffix}")
        assert f"{token} file" in (reply := self.tool("ctx_search", queries=token)), reply

    def page(self, token):
        reply = self.tool("ctx_fetch_and_index", url=f"{self.url}/{token}", source=f"{self.name}-page", queries=token)
        assert f"{token} page" in reply, reply

    def undo(self, token):
        file = self.folder / f"{self.name}.txt"
        reply = self.tool("ctx_execute", language="sh", code=f"echo {token} > {file.name}")
        assert "1 added" in reply and file.read_text() == f"{token}\n", reply
        reply = self.tool("ctx_undo", id=re.search(r"run:\d+", reply)[0])
        assert not file.exists(), reply

    def session(self, token):
        reply = self.tool("ctx_execute", language="py", session="shared", code=f"print({token!r})")
        assert re.findall(r"client\w+", reply) == [token], reply

    def server(self, token):
        code = f"socat -d -d TCP-LISTEN:{self.port},fork 'SYSTEM:echo {token}'"
        given = {"background": True, "ports": [self.port], "until": "listening"}
        started = self.tool("ctx_execute", language="sh", code=code, **given)
        reply = self.tool("ctx_execute", language="sh", code=f"cat </dev/tcp/127.0.0.1/{self.port}")
        assert reply == f"{token}\n", (started, reply)
        self.tool("ctx_read", id=re.search(r"run:\d+", started)[0], stop=True)

    def search(self, token):
        reply = self.tool("ctx_search", queries=["project", f"absent{token}"])
        assert re.findall(r"project (p\d)", reply) == [self.project] and f"absent{token}" in reply, reply

    def work(self, until):
        shares = {self.shell: 10, self.python: 3, self.failure: 3, self.batch: 1, self.refusal: 3}
        shares |= {self.undo: 2, self.session: 2, self.server: 1}
        shares |= {self.note: 7, self.file: 2, self.page: 2, self.search: 64}
        while self.calls < until:
            (action,) = self.chance.choices([*shares], [*shares.values()])
            action(f"{self.name}n{self.calls}x")


def sample(box, pid):
    counts = (len(os.listdir(f"/proc/{pid}/{name}")) for name in ("fd", "task"))
    helpers = sum(status_mb(child, "Pss") for child in LISTING.descendants(pid))
    wal = sum(path.stat().st_size for path in box.data.glob("projects/*/knowledge.db-wal")) / 1e6
    return status_mb(pid, "VmRSS"), helpers, *counts, wal


def endure(box, calls, stages):
    """A row for each stage: the medians of a sample each second, and the largest the logs were."""
    box.configure({"policy.deny": ["Bash(shipit *)"]})
    with http_server(lambda request: f"{request.path} page") as server, ThreadPoolExecutor(CLIENTS) as pool:
        clients = [Client(box, number, server.url) for number in range(CLIENTS)]
        pid = box.pid
        for stage in range(1, stages + 1):
            each = math.ceil(calls * stage / stages / CLIENTS)
            started, samples = time.monotonic(), [sample(box, pid)]
            working = [pool.submit(client.work, each) for client in clients]
            while wait(working, timeout=1).not_done:
                samples.append(sample(box, pid))
            for future in working:
                future.result()
            medians = [statistics.median_low(figures) for figures in zip(*samples, strict=True)]
            made = sum(client.calls for client in clients)
            yield [f"{made:,}", time.monotonic() - started, *medians[:-1], max(figures[-1] for figures in samples)]
    assert box.pid == pid and box.log == "", box.log


if __name__ == "__main__":
    with throwaway_box() as subject:
        header = ["Calls", "Seconds", "Daemon, MB", "Helpers and jobs, MB", "Descriptors", "Threads", "WAL, MB"]
        print_table(header, endure(subject, int(sys.argv[1]) if sys.argv[1:] else 50_000, stages=10))
