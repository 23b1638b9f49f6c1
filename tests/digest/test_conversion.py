"""Redraws, line ends and encodings, and how a reply says to read more."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.digest.conversion import decoded, foreign_encoding, with_rows_as_lines
from ctxboxd.digest.read_calls import read_call
from ctxboxd.digest.stream import stream_of
from ctxboxd.support.text import clean

CHINESE = "编译失败：找不到指定的文件，请检查路径是否正确。\n"


def shown(data):
    return with_rows_as_lines(stream_of("stdout", data.encode())).all_lines


@pytest.mark.parametrize("back", ["\r", "\x1b[G", "\x1b[1G\x1b[0K", "\x1b[2K\x1b[1G", "\x1b[1000D", "\r\x1b[K"])
@pytest.mark.parametrize("frame", ["{n}% done", "copied {n},000 of 9,000 files", "{n}/9 [00:0{n}, 3it/s]"])
def test_a_redrawn_line_shows_its_last_frame(back, frame):
    assert shown(back.join(frame.format(n=n) for n in range(1, 10)) + "\nend\n") == [frame.format(n=9), "end"]


@pytest.mark.parametrize(
    "rows",
    [
        ["id,city", "1,Oslo", '2,"Paris, Texas"', "3,Rome"],
        ["id;share", "1;10%", "2;20%"],
        ['{"id": 1}', '{"id": 2}', '{"id": 3}'],
        ["1\t2", "3\t4", "5\t6"],
        "Old files|from a Mac|end each|line with|a return|and no|line feed|at all".split("|"),
    ],
)
def test_rows_that_end_in_cr_are_all_shown(rows):
    assert shown("before\n" + "\r".join(rows) + "\r") == ["before", *rows]
    assert shown("\r".join(rows) + "\r\nafter\n") == [*rows, "after"]


def test_no_row_is_lost_where_a_huge_file_is_read_in_pieces():
    rows = [f"{n:05},a" for n in range(140_000)]
    assert shown("\r".join(rows)) == rows


def test_rows_that_end_in_cr_are_numbered_alike_in_the_reply_and_the_read(box):
    box.write("a.csv", "id,city\r" + "".join(f"{n},{'Rome' if n == 900 else 'Oslo'}\r" for n in range(2000)))
    assert "\n902  900,Rome\n" in box.ok("shell", "cat a.csv")
    assert box.cli("read", "run:1", "--lines", "902").stdout.endswith("\n902  900,Rome\n")


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-be"])
def test_output_in_another_encoding_says_how_to_read_it(box, encoding):
    box.write("out", ("report\n" + CHINESE * 3).encode(encoding))
    done = box.run("shell", "cat out")
    note = done.stderr
    assert "isn't UTF-8" in note and "UTF-8" not in done.stdout
    assert 'ctx_read(id="run:2", encoding=' in box.bridge().tool("ctx_execute", language="sh", code="cat out")
    assert f"\n4  {CHINESE}" in box.cli(*shlex.split(note.partition(" with ctxbox ")[2])).stdout
    found = box.call("ctx_read", {"id": "run:1", "encoding": encoding, "grep": "路径", "budget": 300})["text"]
    assert "3 matching lines" in found and "isn't UTF-8" not in found


def test_a_bad_encoding_is_refused_by_name(box):
    box.ok("shell", "echo hello")
    for name in ("klingon", "zlib", "idna", "a\0b"):
        assert "such as gbk" in box.call_error("ctx_read", {"id": "run:1", "encoding": name})
    assert "run's output" in box.call_error("ctx_read", {"id": "notes", "encoding": "gbk"})


def test_what_gets_a_note():
    def judged(data):
        return foreign_encoding(stream_of("stdout", data))

    assert judged(CHINESE.encode()) is judged(CHINESE.encode()[:10]) is judged(b"a.py\0b.py\0") is None
    assert judged("✓ passed ✓\n".encode() * 50 + CHINESE.encode("gbk")) == "gb18030"
    assert judged(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\n") == ""


@given(
    st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]) | st.just("\n")),
    st.sampled_from(["utf-16", "gb18030"]),
)
def test_decoding_gives_back_the_lines(text, encoding):
    stream = decoded(stream_of("stdout", text.encode(encoding)), encoding)
    assert stream.all_lines == stream_of("stdout", text.encode()).all_lines and clean(text.encode()) == text


@pytest.mark.slow
def test_the_command_line_suggests_commands_and_tools_suggest_tools(box):
    box.write("notes.md", "a note on tamarind\n")
    box.cli("index", "notes.md")
    replies = [
        box.ok("shell", "seq 9000"),
        box.ok("shell", "echo a; seq 900 >&2"),
        box.ok("shell", "true", "--background"),
        box.cli("batch", "seq 9000", "--query", "7").stdout,
        box.cli("read", "run:1").stdout,
        box.cli("search", "tamarind").stdout,
    ]
    assert all("ctxbox read" in text and "ctx_read" not in text for text in replies)
    following = box.cli(*shlex.split(replies[4].partition("more: ctxbox ")[2])).stdout
    assert int(following.splitlines()[1].split()[0]) == int(replies[4].splitlines()[-2].split()[0]) + 1
    assert "ctx_read(" in box.bridge().tool("ctx_execute", language="sh", code="seq 9000")
    assert "ctx_read(" in json.dumps(box.call("ctx_read", {"id": "run:1"}))
    assert shlex.split(read_call("command", "-a $(b)'s", lines="1-"))[2:] == ["--lines", "1-", "--", "-a $(b)'s"]


def test_a_move_to_the_left_keeps_what_stands_before_it():
    assert clean(b"Copying: 10%\x1b[3D55%\b\b\b100%\x1b[4D\nb\bbo\bold") == "Copying: 100%\nbold"
