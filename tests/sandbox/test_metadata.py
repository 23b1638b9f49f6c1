"""Changes to files' modes, owners, times, attributes and flags under Landlock, which the supervisor confines."""

import json
import os
import sys

import pytest

from ctxboxd.support.kernel import NUMBERS

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="Landlock is Linux's"), pytest.mark.slow]

# For each path, this makes every call in every way of naming the file, and prints the result of each.
EVERY_CALL = """
import ctypes, errno, json, os, struct
libc = ctypes.CDLL(None, use_errno=True)
HERE, EMPTY = -100, 0x1000
value = ctypes.create_string_buffer(b"v")
details, times = struct.pack("QII", ctypes.addressof(value), 1, 0), struct.pack("4q", 5, 6, 7, 8)
ids, setting = (os.getuid(), os.getgid()), (b"user.a", b"v", 1, 0)

def calls(path, link):
    os.symlink(path, link)
    held = os.open(path, os.O_PATH)
    folder = os.open(os.path.dirname(path), os.O_PATH)
    for name in (path, link, b"/proc/self/fd/%d" % held, b"/proc/%d/fd/%d" % (os.getpid(), held)):
        yield from [("chmod", name, 0o640), ("chown", name, *ids), ("utime", name, times), ("utimes", name, times)]
        yield from [("setxattr", name, *setting), ("removexattr", name, b"user.a")]
    yield from [("lchown", path, *ids), ("lsetxattr", path, *setting), ("lremovexattr", path, b"user.a")]
    yield from [("fchmodat", HERE, path, 0o640), ("futimesat", HERE, path, times)]
    for *at, flags in ((HERE, link, 0), (folder, os.path.basename(path), 0x100), (held, b"", EMPTY)):
        yield from [("fchmodat2", *at, 0o640, flags), ("fchownat", *at, *ids, flags), ("utimensat", *at, times, flags)]
        yield from [("setxattrat", *at, flags, b"user.a", details, 16), ("removexattrat", *at, flags, b"user.a")]
    yield "file_setattr", HERE, path, bytes(24), 24, 0
    try:
        reader = os.open(path, os.O_RDONLY)
    except PermissionError:
        return
    yield from [("fchmod", reader, 0o640), ("fchown", reader, *ids), ("utimensat", reader, None, times, 0)]
    yield from [("fsetxattr", reader, *setting), ("fremovexattr", reader, b"user.a")]
    for getter, setter in ((0x80086601, 0x40086602), (0x801C581F, 0x401C5820)):
        present = ctypes.create_string_buffer(28)
        libc.ioctl(reader, ctypes.c_ulong(getter), present)
        yield "ioctl", reader, setter | 1 << 32, present

def result(name, *arguments):
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return name, errno.errorcode[ctypes.get_errno()] if libc.syscall(NUMBERS[name], *widened) else "ok"

for path in PATHS:
    link = os.fsencode(f"{os.environ['TMPDIR']}/{os.urandom(4).hex()}")
    made = calls(os.fsencode(os.path.abspath(os.path.expandvars(path))), link)
    print(json.dumps(sorted({result(*call) for call in made if call[0] in NUMBERS})))
"""


def outcomes(box, *paths, **options):
    """Returns for each path the set of ways in which the calls ended."""
    script = f"NUMBERS, PATHS = {NUMBERS}, {[*map(str, paths)]}\n{EVERY_CALL}"
    lines = box.run("python", script, **options).stdout.splitlines()
    return [{outcome for _, outcome in json.loads(line)} for line in lines[: len(paths)]]


def private_files(box):
    return [box.write(box.home / name, "made-up", 0o600) for name in (".ssh/id_test", "other/file")]


def metadata_of(paths):
    return [(path.stat().st_mode, path.stat().st_mtime_ns, os.listxattr(path)) for path in paths]


@pytest.mark.parametrize(
    ("user", "simulated", "changes"),
    [("root", "", "record"), ("ordinary", "landlock=4", "record"), ("ordinary", "", "compare")],
)
def test_metadata_changes_only_where_the_job_may_write(make_box, user, simulated, changes):
    box = make_box("landlock", user)
    box.env["CTXBOX_SIMULATE"] = simulated
    outside, inside = private_files(box), [box.write("file"), box.write(box.home / "out/file")]
    box.configure({"sandbox.changes": changes, "sandbox.write": ["~/out"], "sandbox.read": ["~/other"]})
    before = metadata_of(outside)
    assert outcomes(box, *outside) == [{"EACCES"}] * 2
    assert metadata_of(outside) == before
    # An older kernel lacks file_setattr, and some disks have no attributes or flags.
    assert [found - {"ENOSYS", "ENOTSUP", "ENOTTY"} for found in outcomes(box, *inside)] == [{"ok"}] * 2
    assert [(path.stat().st_mode & 0o777, path.stat().st_mtime_ns) for path in inside] == [(0o640, 7_000_000_008)] * 2


def test_metadata_of_denied_files_and_a_read_only_workspace_stays(landlocked):
    box = landlocked
    files = [box.write(name, "x", 0o600) for name in ("secret", "frozen", box.home / "notes")]
    before = metadata_of(files)
    box.configure({"policy.deny": ["Read(./secret)", "Edit(./frozen)"]})
    assert outcomes(box, "secret", "frozen") == [{"EACCES"}, {"EROFS"}]
    assert outcomes(box, files[2], cwd=box.home) == [{"EACCES"}]
    assert metadata_of(files) == before


def test_metadata_calls_keep_their_meaning(make_box):
    box = make_box("landlock")
    key, _ = private_files(box)
    before = metadata_of([key])
    script = f"""
import errno, os, tempfile
def error(call, *arguments):
    try:
        call(*arguments)
    except OSError as problem:
        return errno.errorcode[problem.errno]
os.symlink({str(key)!r}, "link")
os.utime("link", (1, 2), follow_symlinks=False)
os.lchown("link", -1, os.getgid())
with tempfile.TemporaryFile() as nameless:
    for descriptor in (nameless.fileno(), os.pipe()[0]):
        os.fchmod(descriptor, 0o400)
        assert os.fstat(descriptor).st_mode & 0o777 == 0o400
os.utime("/dev/null")
open("file", "w").close()
print(os.lstat("link").st_mtime, error(os.chmod, "", 0), error(os.chmod, "absent", 0), error(os.fchmod, 99, 0))
print(error(os.chown, "file", 12345, -1), error(os.setxattr, "file", "trusted.a", b""))
"""
    assert box.ok("python", script).splitlines()[:2] == ["2.0 ENOENT ENOENT EBADF", "EPERM EPERM"]
    assert metadata_of([key]) == before


def test_a_descriptor_that_changes_during_the_call_reaches_nothing_outside(landlocked):
    key, _ = private_files(landlocked)
    script = f"""
import contextlib, os, threading
own, other = os.open("file", os.O_CREAT), os.open({str(key)!r}, os.O_PATH)
shared, results = os.dup(own), set()
def swap():
    while True:
        os.dup2(other, shared), os.dup2(own, shared)
threading.Thread(target=swap, daemon=True).start()
for _ in range(1000):
    try:
        results.add(os.chmod(f"/proc/self/fd/{{shared}}", 0o644))
    except PermissionError:
        results.add("refused")
print(len(results))
"""
    assert landlocked.ok("python", script).splitlines()[0] == "2"
    assert key.stat().st_mode & 0o777 == 0o600


def test_without_interception_no_metadata_changes_and_the_reply_says_so(landlocked):
    box = landlocked
    box.env["CTXBOX_SIMULATE"] = "no-interception"
    outside = private_files(box)
    before = metadata_of(outside)
    assert outcomes(box, *outside) == [{"ok", "ENOTSUP"}] * 2
    assert metadata_of(outside) == before
    reply = box.ok("shell", "git init -q a && touch a/b && tar cf a.tar a && tar xf a.tar -C $TMPDIR && cp -a a c")
    assert "chmod, chown and setting a file's times do nothing" in reply
    assert os.path.exists(box.project / "c/b")
