"""Under Landlock a job has pseudo-terminals and files in /tmp, and still none of the user's."""

import os
import pty
import tempfile
from pathlib import Path

import pytest

TERMINALS = """
import os, pty, subprocess, sys
pid, master = pty.fork()
if not pid:
    os.execvp("sh", ["sh", "-c", "test -t 0 && echo one >/dev/tty && echo two >/dev/stderr"])
os.waitpid(pid, 0)
print(os.read(master, 100).split())
first, second = os.openpty()
name = os.ttyname(second)
os.close(first), os.close(second)
for _ in range(300):
    for end in os.openpty():
        os.close(end)
for path in (name, USERS):
    for flags in (os.O_RDWR, os.O_RDONLY, os.O_WRONLY):
        try:
            os.open(path, flags | os.O_NOCTTY)
            print("opened", path)
        except OSError:
            pass
"""


@pytest.fixture
def in_tmp():
    """The start of names in the machine's /tmp that are this test's own."""
    with tempfile.NamedTemporaryFile(dir="/tmp", prefix="ctxbox-test-") as reserved:
        yield reserved.name
        for path in Path("/tmp").glob(f"{os.path.basename(reserved.name)}.*"):
            path.unlink()


def test_a_job_has_terminals_of_its_own_and_none_of_the_users(landlocked):
    master, users = pty.openpty()
    try:
        os.fchmod(users, 0o666)
        assert landlocked.ok("python", f"USERS = {os.ttyname(users)!r}{TERMINALS}") == "[b'one', b'two']"
    finally:
        os.close(master)
        os.close(users)


@pytest.mark.slow
def test_a_terminal_that_takes_the_number_of_a_closed_one_stays_closed(landlocked):
    opening = "import os; ends = os.openpty(); print(os.ttyname(ends[1])); [*map(os.close, ends)]; None"
    name = landlocked.ok("python", opening, "--session", "a")
    master, users = pty.openpty()
    try:
        os.fchmod(users, 0o666)
        # Another test may have taken the number, and that terminal is then not this test's to try.
        if os.ttyname(users) != name:
            pytest.skip("another program has taken the terminal's number")
        done = landlocked.run("python", f"os.open({name!r}, os.O_RDWR)", "--session", "a")
        assert "PermissionError" in done.stdout + done.stderr
    finally:
        os.close(master)
        os.close(users)


@pytest.mark.parametrize("way", ["run", pytest.param("shell", marks=pytest.mark.slow)])
def test_files_in_tmp_last_and_are_never_the_users(landlocked, in_tmp, way):
    box = landlocked

    def run(script):
        done = box.run("shell", script) if way == "run" else box.cli("shell", "-c", script)
        return done.stdout + done.stderr

    run("true")
    for kind in ("named", "unnamed"):
        Path(f"{in_tmp}.{kind}").write_text("theirs\n")
        os.chmod(f"{in_tmp}.{kind}", 0o666)
    run(f"echo 'print(6 * 7)' > {in_tmp}.py; echo b > kept; mv kept {in_tmp}.b; echo mine >> {in_tmp}.named")
    script = f"""set -e; t={in_tmp}
        python3 $t.py; test -r $t.b; ls -l $t.b >/dev/null; realpath $t.b >/dev/null; cat $t.named
        sed -i s/b/c/ $t.b; cp $t.b $t.c; touch $t.c; chmod 640 $t.c; stat -c %a $t.c; mv $t.c $t.d; mv $t.d back
        cd /tmp; cat {os.path.basename(in_tmp)}.b; rm $t.b; echo $t.*; test ! -e $t.b; echo done"""
    expected = ["42", "theirs", "mine", "640", "c", f"{in_tmp}.named", f"{in_tmp}.py", "done"]
    assert [word for word in run(script).split() if word in expected or "/" in word][:8] == expected
    assert (box.project / "back").read_text() == "c\n"

    # A link among the job's files must not lead the supervisor anywhere.
    outside = box.write(box.home / "outside", "theirs\n")
    [folder] = {path.parent for path in box.root.rglob(f"{os.path.basename(in_tmp)}.py")}
    run(f"t={in_tmp}; ln -s {outside} {folder}/{os.path.basename(in_tmp)}.link; echo x > $t.link")
    run(f"t={in_tmp}; echo x >> $t.unnamed; rm -f $t.unnamed; chmod 600 $t.unnamed; echo x > $t.unnamed; rm $t.named")
    theirs = sorted(Path("/tmp").glob(f"{os.path.basename(in_tmp)}.*"))
    assert [(path.suffix, path.read_text(), path.stat().st_mode & 0o777) for path in theirs] == [
        *((".named", "theirs\n", 0o666), (".unnamed", "theirs\n", 0o666))
    ]
    assert outside.read_text() == "theirs\n"

    assert "only plain files. For anything else, use $TMPDIR" in run(f"mkdir -p {in_tmp}.folder/a")
    box.write("tree/leaf", "a")
    name = f"{os.path.basename(in_tmp)}.tree"
    for script in (f"mktemp -d {in_tmp}.XXXX", f"mv tree {name}; mv {name} /tmp/", f"tar c {name} | tar x -C /tmp"):
        assert "only plain files" in run(script), script
    assert (box.project / name / "leaf").exists() and "sandbox:" not in run(
        f"cp back /tmp/; rm /tmp/back; cat {in_tmp}.no"
    )
    assert "but not started" in run(f"cp /bin/true {in_tmp}.true && {in_tmp}.true")
    if way == "run":
        box.write("job.sh", f"echo > {in_tmp}.new")
        assert "A script that spells out /tmp" in run("sh job.sh")
