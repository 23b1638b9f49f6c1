"""The programs of a background job print each line at once, and are otherwise as in any run."""

import sys

import pytest

from conftest import slow_if

SERVER = '#include <stdio.h>\n#include <unistd.h>\nint main(void) { puts("listening"); sleep(99); }\n'
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux preloads the library")


def in_background(box, code, until):
    return box.call("ctx_execute", {"language": "shell", "code": code, "background": True, "until": until})


@pytest.mark.parametrize("program", ["perl", slow_if(True, "ruby")])
def test_an_interpreters_line_arrives(box, program):
    box.which(program)
    assert in_background(box, f"""{program} -e 'print "listening\\n"; sleep 99'""", "listening")["matched"]


@needs_linux
@pytest.mark.slow
def test_a_c_programs_line_arrives(each_backend):
    box = each_backend
    box.which("cc")
    box.write("server.c", SERVER)
    assert in_background(box, "cc server.c -o server && sh -c ./server", "listening")["matched"]


@needs_linux
@pytest.mark.slow
def test_a_file_keeps_its_full_buffer(box):
    box.which("cc")
    box.write("quit.c", SERVER.replace("sleep(99)", "_exit(0)"))
    code = "cc quit.c -o quit; ./quit > file; ./quit | cat >> file; echo size $(wc -c < file)"
    assert "size 0" in in_background(box, code, "size")["text"]


@needs_linux
@pytest.mark.slow
def test_a_sanitized_program_and_a_tainted_script_still_start(box):
    box.write("main.c", "int main(void) { return 0; }")
    if box.command("sh", "-c", "cc -fsanitize=address main.c -o main").returncode:
        pytest.skip("the compiler has no AddressSanitizer")
    code = "ASAN_OPTIONS=detect_leaks=0 ./main && perl -T -e 1 && PERL5LIB=lib perl -e 1; echo ended $?"
    assert in_background(box, code, "ended")["text"].split("\n")[1] == "ended 0"


@pytest.mark.slow
def test_the_users_options_stay_and_other_runs_get_none(box):
    box.configure({"sandbox.env": ["PERL5OPT"]})
    box.env["PERL5OPT"] = "-Mstrict"
    assert "[-Mstrict -I" in in_background(box, 'echo "[$PERL5OPT]"', "]")["text"]
    assert box.ok("shell", 'echo "[$PERL5OPT$LD_PRELOAD]"') == "[-Mstrict]"


def test_a_wait_that_saw_nothing_mentions_buffers(box):
    box.ok("shell", "sleep 99", "--background")
    assert "in a buffer" in box.call("ctx_read", {"id": "run:1", "until": "ready", "wait": 0})["text"]
