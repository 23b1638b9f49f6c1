"""Is the answer in the first reply? Each case really runs its tool, through ctxbox.

python -m bench.digests [--show] [NAME...]
"""

import shutil
import statistics
import sys
from base64 import b64decode

from bench import digest_cases, digest_cases_held_out
from bench.common import print_table, throwaway_box
from ctxboxd.support.text import clean


def measure(case, show):
    with throwaway_box() as box:
        if not shutil.which(case.tool, path=box.env["PATH"]):
            sys.exit(f"{case.name} needs {case.tool} on PATH")
        for name, content in case.files.items():
            box.write(name, content)
        box.sh(case.setup)
        result = box.call("ctx_execute", {"language": "shell", "code": case.command, "intent": case.intent})
        streams = (box.call("runs.bytes", {"id": result["id"], "stream": name}) for name in ("stdout", "stderr"))
        whole = b"".join(b64decode(stream["data"]) for stream in streams)
    reply = result["text"]
    if show:
        print(f"----- {case.name}\n{reply}\n")
    assert len(whole) > 8192, f"{case.name} printed only {len(whole)} bytes: {reply}"
    assert all(part in clean(whole) for part in case.answer), f"{case.name} never printed its answer: {reply}"
    ends = clean(whole[:4096] + b"\n" + whole[-4096:])
    found = [all(part in text for part in case.answer) for text in (reply, ends)]
    return [case.name, case.tool, "yes" if case.intent else "", len(whole), len(reply.encode()), *found]


def main():
    names = [word for word in sys.argv[1:] if word != "--show"]
    totals = []
    for title, module in (("first", digest_cases), ("second", digest_cases_held_out)):
        rows = [measure(case, "--show" in sys.argv) for case in module.CASES if not names or case.name in names]
        if rows:
            print_table([title, "tool", "intent", "output", "reply", "in reply", "in first and last 4 KiB"], rows)
            _, tools, _, _, sizes, ours, theirs = zip(*rows, strict=True)
            totals.append([title, len(rows), len(set(tools)), sum(ours), int(statistics.median(sizes)), sum(theirs)])
    print_table(["set", "cases", "tools", "answered", "median bytes", "first and last 4 KiB"], totals)


if __name__ == "__main__":
    main()
