"""Where the sandbox's filters interrupt or kill a program, the reply names a step that works."""

import platform
import struct

import pytest

from ctxboxd.jobs.hints.remedies import pattern_to_suggest
from ctxboxd.policy.outside import plain_line

TICKING = """
import os, signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
try:
    for _ in range(3000):
        os.mkdir("d")
        os.rmdir("d")
finally:
    signal.setitimer(signal.ITIMER_REAL, 0)
"""


def i386_program():
    """Returns a static 32-bit executable that exits with 7."""
    code, base, start = bytes.fromhex("b801000000bb07000000cd80"), 0x08048000, 52 + 32
    header = struct.pack("<16sHHIIIIIHHH6x", b"\x7fELF\1\1\1", 2, 3, 1, base + start, 52, 0, 0, 52, 32, 1)
    segment = struct.pack("<8I", 1, 0, base, base, start + len(code), start + len(code), 5, 0x1000)
    return header + segment + code


@pytest.mark.slow
def test_an_interrupted_write_names_the_setting_that_prevents_it(bubblewrapped):
    box = bubblewrapped
    assert "`ctxbox config sandbox.changes compare`" in box.run("python", TICKING).stdout
    assert "sandbox:" not in box.run("shell", "echo 'read: Interrupted system call' >&2; exit 1").stdout
    box.configure({"sandbox.changes": "compare"})
    box.sh("rm -rf d")
    assert box.run("python", TICKING).returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the program is for i386")
def test_a_32_bit_program_is_told_how_to_run_outside(each_backend):
    box = each_backend
    box.write("old", i386_program(), 0o755)
    if box.command("sh", "-c", "./old").returncode != 7:
        pytest.skip("this kernel runs no 32-bit program")
    for language, code in (
        ("shell", "./old"),
        ("shell", "./old; echo went on"),
        ("python", "import subprocess; subprocess.run('./old', check=True)"),
    ):
        done = box.run(language, code)
        assert "32-bit" in done.stdout + done.stderr and "`ctxbox allow command" in done.stdout + done.stderr, code
    box.configure({"sandbox.outside": ["./old"]})
    assert box.run("shell", "./old").returncode == 7


def test_a_command_is_suggested_only_if_its_pattern_would_match():
    assert pattern_to_suggest(plain_line("docker  run   -e 'A=b c'")) == "docker run -e A=b c"
    for code in ("docker run -e 'A=b  c'", "docker run ''", "docker ps '*'", "make test", "docker ps; ls", "cd x"):
        assert pattern_to_suggest(plain_line(code)) == "", code
