import base64
import json
import os
import struct
import zlib

import pytest


def png(width, height=1):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes((width + 1) * height))) + chunk(b"IEND", b"")
    )


# Each is one grey pixel.
PICTURES = {
    "png": png(1),
    "gif": b"GIF89a\1\0\1\0\x80\0\0\x80\x80\x80\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;",
    "webp": base64.b64decode("UklGRh4AAABXRUJQVlA4TBEAAAAvAAAAAAdQwAIWsP+BiOh/AAA="),
    "jpeg": base64.b64decode(
        "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAP//////////////////////////////////////////////////////////////"
        "////////////////////////wAALCAABAAEBAREA/8QAFAABAAAAAAAAAAAAAAAAAAAAAP/EABQQAQAAAAAAAAAAAAAAAAAA"
        "AAD/2gAIAQEAAD8AP//Z"
    ),
}


def read(box, name, **more):
    return box.call("ctx_read", {"id": name, **more})["text"]


async def test_pictures_come_as_images_whatever_their_names(box, anyio_backend):
    async with box.mcp() as client:
        for kind, content in PICTURES.items():
            box.write("out/plot.bin", content)
            text, image = (await client.call_tool("ctx_read", {"id": "out/plot.bin"})).content
            assert f"{kind.upper()}, 1x1" in text.text
            assert (image.mime_type, base64.b64decode(image.data)) == (f"image/{kind}", content)
    assert box.cli("read", "plot.bin", cwd=box.project / "out").stdout.startswith("plot.bin · JPEG, 1x1")


def test_a_picture_that_a_model_would_reject_is_refused(box):
    box.configure({"limits.imageBytes": 1000})
    for content, cause in [
        (png(1) + bytes(1000), "limits.imageBytes"),
        (png(8001), "8,000 pixels"),
        (png(1)[:-12], "unfinished"),
        (b"\xff\xd8\xff", "damaged"),
        (b"\x7fELF\0\0\0\xff\xfe", "not text"),
    ]:
        box.write("shot.png", content)
        assert cause in box.call_error("ctx_read", {"id": "shot.png"})


@pytest.mark.slow
def test_a_file_is_read_like_a_run_but_after_runs_and_sources(box):
    box.write("notes.txt", "".join(f"line {n}\n" for n in range(1, 3001)))
    assert read(box, "notes.txt", lines="7").split("\n") == ["notes.txt · 3,000 lines", "7  line 7"]
    assert "1 matching line" in read(box, str(box.project / "notes.txt"), grep="line 2999")
    assert 'more: ctx_read(id="notes.txt", lines=' in read(box, "notes.txt")

    box.write("1", "the file")
    assert "the file" in read(box, "1")
    box.ok("shell", "echo the run")
    assert "the run" in read(box, "1") and "the file" in read(box, "./1")
    box.call("ctx_index", {"content": "the source", "source": "notes.txt"})
    assert "the source" in read(box, "notes.txt")
    box.write("empty")
    assert read(box, "empty") == "empty · 0 lines"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_as_people_save_it(box, encoding):
    box.write("saved.txt", "café au lait\r\nsecond\r\n".encode(encoding))
    headline, *lines = read(box, "saved.txt").split("\n")
    assert lines == ["1  café au lait", "2  second"]
    assert ("read as" in headline) == (encoding != "utf-8-sig")
    assert "read as koi8-r" in read(box, "saved.txt", encoding="koi8-r")


def test_the_rules_hold_and_home_is_closed(box):
    outside = box.write(box.home / "outside.txt", "private")
    box.write(".env", "private")
    box.write("secret.png", png(1))
    box.write("vault/a.py", "def private(): pass")
    box.write("open.py", "def public(): pass")
    box.configure({"policy.deny": ["Read(./.env)", "Read(./vault/**)"], "sandbox.hide": ["secret.png"]})
    for name, target in {"out": outside, "in": ".env", "up": box.home}.items():
        (box.project / name).symlink_to(target)
    os.mkfifo(box.project / "pipe")
    for name, cause in [
        *((name, "closed to scripts") for name in (str(outside), "../home/outside.txt", "out", "up/outside.txt")),
        *((name, "denied") for name in (".env", "in", "secret.png")),
        ("pipe", "not a regular file"),
        *((name, "closed to scripts") for name in ("up", str(box.home), "out:1", "up/outside.txt::a")),
        *((name, "denied") for name in (".env:1", "in::a", "vault")),
        ("absent.txt", "no run, indexed source or file"),
    ]:
        assert cause in box.call_error("ctx_read", {"id": name}), name
    assert read(box, ".").split("\n")[:-1] == ["./ · 1 file", "open.py: public"]


@pytest.mark.slow
def test_targets_folders_and_documents_read_the_same_with_and_without_an_index(box):
    cell = {"cell_type": "markdown", "source": "# Findings\nAll well."}
    for name, text in {
        "shop/cart.py": "class Cart:\n    def total(self):\n        return 'e\u0301'\n",
        "shop/README.md": "# Inner\n",
        "shop/made.py": "def made(): pass\n",
        "README.md": "# Outer\ncafe\u0301\n",
        ".gitignore": "made.py\n",
        "at 12:30": "a real name\n",
        "log/a.txt": "text\n",
        "page.html": "<h1>Title</h1>\n<p>Words</p>\n",
        "base.html": "{% block a %}\n<p>Words</p>\n",
        "book.ipynb": json.dumps({"cells": [cell], "nbformat": 4}),
    }.items():
        box.write(name, text)
    box.sh("git init -q")
    for _ in ("without", "with"):
        for name in ("shop/cart.py:3:9:", f"{box.project}/shop/cart.py:2", "shop/cart.py::Cart::total[a-1]"):
            assert "Cart.total, lines 2-3\n2 " in read(box, name)
        assert read(box, "shop").split("\n")[:-1] == ["shop/ · 2 files", "README.md: Inner", "cart.py: Cart, .total"]
        assert "cart.py: Cart" in read(box, ".") and "a.txt" in read(box, "log/") and "a.txt" not in read(box, "log")
        assert "a real name" in read(box, "at 12:30") and "a real name" in read(box, "at 12:30:1")
        assert "Inner" in box.cli("read", "README.md", cwd=box.project / "shop").stdout
        assert "2  <p>Words</p>" in read(box, "base.html") and "2  <p>Words</p>" in read(box, "page.html:2")
        assert "cafe\u0301" in read(box, "README.md")
        assert "2  All well." in read(box, "book.ipynb::Findings") and "cells" in read(
            box, "book.ipynb", encoding="utf-8"
        )
        assert "is a folder" in box.call_error("ctx_read", {"id": "shop", "grep": "a"})
        box.call("ctx_index", {"path": "."})
    assert "converted to text" in read(box, "page.html") and "<h1>" in read(box, "page.html", encoding="utf-8")
    box.write("page.html", "<h1>Changed</h1>\n")
    assert "# Changed" in read(box, "page.html")
    box.call("ctx_index", {"source": "manual", "content": "".join(f"# Part {n}\n" + "words\n" * 99 for n in range(30))})
    assert "\n  Part 29:2901\nmore: " in read(box, "manual") and "lines 701-800" in read(box, "manual::Part 7")
