"""Measures how many of a site's code blocks come back exactly, against what headless Chromium shows.

    python tests/bench/code_blocks.py [--pages 200] [--show 5] FOLDER...

Nothing of the converter is used to find or read the blocks. See docs/benchmarks.md for the method.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from ctxboxd.index.chunking import extract
from ctxboxd.index.formats.base import Unreadable

# A reader opens folded parts and other tabs, and copies neither buttons nor numbers that can't be selected.
READ_BLOCKS = r"""(() => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const isNumbers = (element) => /^[\d\s]*\d[\d\s]*$/.test(element.textContent);
  const read = (block) => {
    for (let up = block; up; up = up.parentElement) {
      if (up.tagName == "DETAILS") up.open = true;
      if (getComputedStyle(up).display == "none") up.style.setProperty("display", "block", "important");
    }
    for (const inner of all("*", block)) {
      const isControl = inner.tagName == "BUTTON" || inner.tagName == "SUMMARY";
      if (isControl || (isNumbers(inner) && getComputedStyle(inner).userSelect == "none"))
        inner.style.setProperty("display", "none", "important");
      if (inner.tagName == "DETAILS") inner.open = true;
      // Docusaurus lays numbered lines out as a table, in which innerText would put a tab before each.
      if (inner.matches("span, div") && getComputedStyle(inner).display.startsWith("table-") && block.querySelector("br"))
        inner.style.setProperty("display", "inline", "important");
    }
    // innerText adds a line before each inner block that neither the screen nor the clipboard has.
    if (!all("*", block).some((inner) => inner.tagName != "CODE" && getComputedStyle(inner).display == "block")) return block.innerText;
    [block, ...all("*", block)].forEach((inner) => inner.style.setProperty("user-select", "text", "important"));
    getSelection().selectAllChildren(block);
    return getSelection().toString();
  };
  const isGutter = (pre) => isNumbers(pre) && (getComputedStyle(pre).userSelect == "none" || pre.closest("td + td") == null && pre.closest("td")?.nextElementSibling);
  // A browser would copy these, but they aren't code: ¶, [source], [docs], ⓘ and line numbers.
  all("a.headerlink, .viewcode-link, .viewcode-back, a.tooltip, .notable-traits, .source-line-no, span.linenos").forEach((mark) => mark.remove());
  const blocks = all("pre").filter((pre) => !pre.parentElement.closest("pre") && !isGutter(pre));
  const signatures = all("dt.sig, div.member-signature, div.type-signature, .code-header");
  return {blocks: blocks.map(read), signatures: signatures.map(read)};
})()"""
FENCED = re.compile(r"^(`{3,})[^`\n]*\n(.*?)\n\1$", re.MULTILINE | re.DOTALL)


class Browser:
    """Speaks the DevTools protocol over a pair of pipes."""

    def __init__(self, requests, answers):
        self.requests, self.answers, self.unread, self.events, self.session = requests, answers, b"", [], {}
        target = self.ask("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.ask("Target.attachToTarget", targetId=target, flatten=True)
        self.ask("Page.enable")
        # ctxbox runs no scripts either.
        self.ask("Emulation.setScriptExecutionDisabled", value=True)

    def receive(self):
        while b"\0" not in self.unread:
            if not (more := os.read(self.answers, 1 << 20)):
                raise SystemExit("Chromium has ended.")
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def ask(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self.session}
        os.write(self.requests, json.dumps(request).encode() + b"\0")
        while "id" not in (message := self.receive()):
            self.events.append(message["method"])
        return message["result"]

    def read(self, path):
        self.events.clear()
        self.ask("Page.navigate", url=path.resolve().as_uri())
        while "Page.loadEventFired" not in self.events:
            self.events.append(self.receive().get("method"))
        return self.ask("Runtime.evaluate", expression=READ_BLOCKS, returnByValue=True)["result"]["value"]


@contextmanager
def browser():
    if not (program := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        raise SystemExit("Install chromium-headless-shell or chromium.")
    (their_input, requests), (answers, their_output) = os.pipe(), os.pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        options = ["--headless", "--remote-debugging-pipe", "--host-resolver-rules=MAP * ~NOTFOUND"]
        options += ["--no-proxy-server", "--window-size=1600,1000", f"--user-data-dir={home}"]
        # Chromium refuses to start its sandbox as root.
        if os.getuid() == 0:
            options.append("--no-sandbox")
        process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *options],
            stdin=their_input,
            stdout=their_output,
            env={**os.environ, "HOME": home},
        )
        os.close(their_input)
        os.close(their_output)
        try:
            yield Browser(requests, answers)
        finally:
            process.terminate()
            process.wait()


def as_pasted(code):
    """The clipboard has spaces for no-break spaces. Javadoc's hints for wrapping, and empty lines around
    a block, aren't part of it."""
    return code.replace("\xa0", " ").replace("\u200b(", "(").strip("\n")


def as_signature(code):
    return as_pasted(code).replace("\u200b", "").strip()


def pages_of(folder, limit):
    pages = sorted(path for path in folder.rglob("*.html") if path.is_file())
    random.Random(0).shuffle(pages)
    # A page that only leads to another would take the browser away.
    return [path for path in pages if not re.search(rb'(?i)http-equiv="?refresh', path.read_bytes())][:limit]


def measure(chromium, folder, max_pages, max_shown):
    counts, seconds = Counter(), 0.0
    for path in pages_of(folder, max_pages):
        data, started = path.read_bytes(), time.process_time()
        try:
            text = extract(data, path.name, url=f"https://docs.test/{path.relative_to(folder)}").content
        except Unreadable:
            text = ""
        seconds += time.process_time() - started
        counts.update(pages=1, bytes=len(data))
        shown = chromium.read(path)
        for kind, tidy in (("blocks", as_pasted), ("signatures", as_signature)):
            wanted = Counter(tidy(code) for code in shown[kind] if code.strip())
            missed = wanted - Counter(tidy(code) for _, code in FENCED.findall(text))
            counts.update({kind: wanted.total(), f"exact {kind}": wanted.total() - missed.total()})
            for code in missed:
                counts["listed"] += 1
                if counts["listed"] <= max_shown:
                    print(f"missed in {path}: {code[:400]!r}")
    figures = (counts[name] for name in ("pages", "blocks", "exact blocks", "signatures", "exact signatures"))
    speed = counts["bytes"] / 1e6 / (seconds or 1)
    print(f"| {folder} | {' | '.join(f'{figure:,}' for figure in figures)} | {speed:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--pages", type=int, default=200, help="the size of each folder's seeded sample")
    parser.add_argument("--show", type=int, default=0, help="how many misses to print for each folder")
    arguments = parser.parse_args()
    extract(b"<p>The first call imports the libraries.", "a.html")
    print("| Folder | Pages | Blocks | Exact | Signatures | Exact | MB/s |\n" + "|---" * 7 + "|")
    with browser() as chromium:
        for folder in arguments.folders:
            measure(chromium, folder, arguments.pages, arguments.show)
