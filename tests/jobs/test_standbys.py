"""A standby is faster, and nothing else."""

import os
import sys

import pytest

from harness import http_server, wait_until
from scripts import PRINT_42, PROGRAMS

SELF_PORTRAITS = {
    "python": """import atexit, os, sys
atexit.register(print, "bye"), print(os.environ["TMPDIR"], file=sys.stderr)
print(__name__, len(sys.argv), repr(sys.stdin.read()), sorted(os.environ), os.listdir("/dev/fd"), sorted(globals()))
1 / 0""",
    "javascript": """process.on("exit", code => console.log("bye", code)); console.error(process.env.TMPDIR);
console.log(require.main === module, process.argv.length, fs.readFileSync(0).length, Object.keys(process.env).sort());
throw new Error("x")""",
    "shell": 'trap "echo bye" EXIT; echo $TMPDIR >&2; echo $# $- $LINENO; cat; env | cut -d= -f1 | sort; ls /dev/fd/; exit 3',
}


@pytest.fixture(autouse=True)
def with_standbys(monkeypatch):
    monkeypatch.delenv("CTXBOX_STANDBYS", raising=False)


def warm_up(box, language):
    """Returns the scratch folder of the standby that then waits."""
    box.ok(language, PRINT_42[language])
    wait_until(lambda: box.call("daemon.status")["standbys"] == len(list((box.data / "tmp").iterdir())) == 1)
    (scratch,) = (box.data / "tmp").iterdir()
    return scratch


@pytest.mark.parametrize("language", SELF_PORTRAITS)
def test_a_script_cannot_tell_the_difference(each_backend, language):
    box = each_backend
    box.hide_programs("bun")

    def portrait():
        done = box.run(language, SELF_PORTRAITS[language], "--raw")
        scratch, *errors = done.stderr.split("\n")
        return scratch, (done.returncode, done.stdout, [line for line in errors if "/tmp/" not in line])

    def from_a_standby():
        """Under Landlock, another test's new folder in /tmp rightly discards one."""
        standby, (scratch, reply) = warm_up(box, language), portrait()
        return scratch == f"{standby}/tmp" and reply

    _, cold = portrait()
    assert wait_until(from_a_standby, 60) == cold and "bye" in cold[1]


@pytest.mark.slow
def test_a_standby_serves_one_job(bubblewrapped):
    scratch = warm_up(bubblewrapped, "shell")
    assert bubblewrapped.ok("shell", "echo $TMPDIR") == f"{scratch}/tmp" != bubblewrapped.ok("shell", "echo $TMPDIR")


READERS = {
    "python": "import os; print(os.environ['TMPDIR']); print(repr(FILE_CONTENT), open(os.environ['FILE']).read(), FILE_PATH)",
    "javascript": "console.log(process.env.TMPDIR); console.log([FILE_CONTENT, process.env.FILE_CONTENT], FILE_PATH)",
    "shell": 'echo $TMPDIR; printf "%q" "$FILE_CONTENT"; sh -c \'cat "$FILE"; echo "$FILE_PATH"\'',
}


@pytest.mark.slow
@pytest.mark.parametrize("language", READERS)
def test_a_standby_is_handed_an_input_file(bubblewrapped, language):
    box = bubblewrapped
    box.write("a b=c.txt", "größe=1\n$(x) \\ 'two'\n\n")

    def read():
        given = {"path": "a b=c.txt", "language": language, "code": READERS[language]}
        return box.call("ctx_execute_file", given)["text"].split("\n", 1)

    _, cold = read()
    standby = warm_up(box, language)
    assert read() == [f"{standby}/tmp", cold] and "größe=1" in cold and "a b=c.txt" in cold
    assert box.ok("shell", "echo ${FILE-none}") == "none"


@pytest.mark.slow
def test_a_standby_has_the_projects_proxy(bubblewrapped):
    box = bubblewrapped
    with http_server(lambda _: "tamarind") as server:
        box.configure({"sandbox.allowHosts": [f"127.0.0.1:{server.port}"]})
        standby = warm_up(box, "shell")
        fetch = f"echo $TMPDIR; curl -s 127.0.0.1:{server.port}/"
        assert box.ok("shell", fetch).split() == [f"{standby}/tmp", "tamarind"]
        standby = warm_up(box, "shell")
        box.configure({"sandbox.allowHosts": ["127.0.0.1:1025"]})
        reply = box.run("shell", fetch).stdout
    assert "/tmp" in reply and standby.name not in reply and "tamarind" not in reply


CHANGES = {
    "a rule": lambda box: box.write(".claude/settings.json", '{"permissions": {"deny": ["Read(note)"]}}'),
    "a command rule": lambda box: box.write(
        box.home / ".claude/settings.json", '{"permissions": {"deny": ["Bash(x)"]}}'
    ),
    "a file to hide": lambda box: box.write("deep/er/.env", "tamarind"),
    "a hidden file replaced": lambda box: os.rename(box.write("new", "tamarind"), box.project / ".env"),
    "a credential": lambda box: box.write(box.home / ".netrc", "tamarind"),
    "the environment": lambda box: box.env.update(TZ="UTC"),
    "a package": lambda box: box.write(next(box.project.glob(".venv/lib/*/site-packages")) / "new.pth"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_standby_never_serves_after_a_change(make_box, change):
    box = make_box("bubblewrap")
    box.sh(f"{sys.executable} -m venv --without-pip .venv")
    box.write(".env", "tamarind")
    box.write("note")
    box.configure({"sandbox.hide": ["**/.env"]})
    scratch = warm_up(box, "python")
    CHANGES[change](box)
    reply = box.run("python", "import os; os.system('echo $TMPDIR; cat .env deep/er/.env ~/.netrc')").stdout
    assert "/tmp/" in reply and scratch.name not in reply and "tamarind" not in reply
    wait_until(lambda: not scratch.exists())


def test_their_number_is_bounded(box):
    box.configure({"limits.standbys": 1})
    for language in ("shell", "python", "javascript"):
        box.ok(language, PRINT_42[language])
    wait_until(lambda: box.call("daemon.status")["standbys"] == len(list((box.data / "tmp").iterdir())) == 1)


@pytest.mark.slow
@pytest.mark.parametrize("language", ["go", "rust", "java", "c", "cpp", "csharp"])
def test_a_compiled_script_is_built_once(box, language):
    box.which(PROGRAMS[language])
    built = []
    for code in (PRINT_42[language], PRINT_42[language], PRINT_42[language].replace("7", "8")):
        answer = box.ok(language, code)
        built.append({path: path.stat().st_ino for path in box.data.glob("projects/*/cache/programs/*")})
    assert answer == "48" and built[0] == built[1] and len(built[2]) == 2
