"""The files that a command outside the sandbox is redirected to."""

import os
import threading

import pytest

pytestmark = pytest.mark.slow


def test_each_kind_of_redirection_works(box):
    box.configure({"sandbox.outside": ["cat *"]})
    box.write("in", "1\n")
    for line in ("cat - <in >'o ut'", "cat in>>'o ut' 2>&1", "cat absent in &> both", "cat absent 2> errors"):
        assert "outside the sandbox" in (done := box.run("shell", line)).stdout + done.stderr
    assert box.sh("cat 'o ut'; grep -c . both errors") == "1\n1\nboth:2\nerrors:1\n"


def test_a_link_that_comes_after_the_check_is_not_followed(box):
    box.configure({"sandbox.outside": ["echo *"]})
    target, out, done = box.write(box.home / "notes", "mine"), box.project / "out", threading.Event()

    def flip():
        while not done.wait(0.003):
            os.symlink(target, box.project / "link")
            os.replace(box.project / "link", out)
            done.wait(0.003)
            out.unlink()

    thread, editor = threading.Thread(target=flip), box.bridge()
    thread.start()
    try:
        for number in range(40):
            editor.request(
                "tools/call", {"name": "ctx_execute", "arguments": {"language": "sh", "code": f"echo {number} > out"}}
            )
    finally:
        done.set()
        thread.join()
    assert target.read_text() == "mine"
