"""A kept result is always the one that would be worked out now."""

import os
import shutil
import tempfile
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.support import disk, survey
from ctxboxd.support.files import is_within, read_small, real_path
from ctxboxd.support.survey import Kept

NAMES = st.sampled_from(["a", "b", "a/a", "a/b", "b/a", "a/a/b"])
TARGETS = st.sampled_from(["a", "b", ".", "../b", "a/b", "gone/../a"])
CHANGES = st.one_of(
    st.tuples(st.sampled_from(["folder", "remove", "write", "chmod"]), NAMES, st.just("")),
    st.tuples(st.just("link"), NAMES, TARGETS),
    st.tuples(st.just("rename"), NAMES, NAMES),
)
LOOKS = {
    "exists": disk.exists,
    "lexists": disk.lexists,
    "is_dir": disk.is_dir,
    "is_link": disk.is_link,
    "is_executable": disk.is_executable,
    "real_path": real_path,
    "content": read_small,
    "names": lambda path: sorted(disk.names_in(path)),
    "glob": lambda path: sorted(disk.glob(f"{path}/*/b")),
}


def change(top, kind, name, other):
    path = f"{top}/{name}"
    if not all(is_within(real_path(os.path.dirname(f"{top}/{each}")), top) for each in (name, other)):
        return
    if kind in ("write", "chmod", "folder") and not is_within(real_path(path), top):
        return
    with suppress(OSError):
        if kind == "folder":
            os.makedirs(path)
        elif kind == "remove":
            shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
        elif kind == "write":
            with open(path, "wb") as file:
                file.write(os.urandom(4))
        elif kind == "chmod" and os.path.isfile(path):
            os.chmod(path, os.stat(path).st_mode ^ 0o100)
        elif kind == "link":
            os.symlink(other, path)
        elif kind == "rename":
            os.rename(path, f"{top}/{other}")


@given(st.sampled_from(sorted(LOOKS)), NAMES, st.lists(CHANGES, max_size=12))
def test_a_kept_result_follows_every_change(look, name, changes):
    def work():
        try:
            return LOOKS[look](f"{top}/{name}")
        except OSError as error:
            return error.errno

    with tempfile.TemporaryDirectory() as folder:
        os.makedirs(top := real_path(f"{folder}/top"))
        inner, outer = Kept(1), Kept(1)
        for each in changes:
            change(top, *each)
            assert outer.get("", lambda: inner.get("", work)) == work()


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(survey, "_SETTLE_NS", -1)


def test_work_is_done_again_only_for_a_reason(tmp_path, settled):
    kept, file = Kept(1), tmp_path / "settings"
    file.write_text("one")

    def get(inputs=None):
        return kept.get("", lambda: [read_small(str(file)), disk.exists(f"{tmp_path}/absent")], inputs)

    first = get()
    (tmp_path / "another").touch()
    assert get() is first
    assert get("other inputs") is not first
    file.write_text("longer")
    assert get("other inputs") == [b"longer", False]


def test_times_that_are_too_fresh_prove_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_SETTLE_NS", 10**15)
    kept, file = Kept(1), tmp_path / "settings"
    file.write_text("one")
    assert kept.get("", lambda: [read_small(str(file))]) is not kept.get("", lambda: [read_small(str(file))])


def test_a_result_can_expire(settled):
    kept = Kept(1)
    assert kept.get("", lambda: [survey.expire_at(0)]) is not kept.get("", lambda: [None])
