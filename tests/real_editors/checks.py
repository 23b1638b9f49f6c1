"""Questions about what a model was shown."""

import base64
import re


def run_named_in(shown):
    return re.search(r"run:\d+", shown)[0]


def kept_lines(box, run_id):
    """All of a run's output, as the daemon gives it."""
    data = b""
    while piece := base64.b64decode(
        box.call("runs.bytes", {"id": run_id, "stream": "stdout", "offset": len(data)})["data"]
    ):
        data += piece
    return data.decode().splitlines()


def lines_of_log_in(shown):
    """The lines of the suite's log that are shown whole, by number. Codex's scripts show them inside JSON."""
    return set(re.findall(r"(?:^|\n|\\n|: )ok (\d+)\.*(?=\n|\\n)", shown))
