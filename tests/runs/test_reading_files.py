import base64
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
    box.configure({"policy.deny": ["Read(./.env)"], "sandbox.hide": ["secret.png"]})
    for name, target in {"out": outside, "in": ".env", "up": box.home}.items():
        (box.project / name).symlink_to(target)
    os.mkfifo(box.project / "pipe")
    for name, cause in [
        *((name, "closed to scripts") for name in (str(outside), "../home/outside.txt", "out", "up/outside.txt")),
        *((name, "denied") for name in (".env", "in", "secret.png")),
        ("pipe", "not a regular file"),
        (".", "is a folder"),
        ("absent.txt", "no run, indexed source or file"),
    ]:
        assert cause in box.call_error("ctx_read", {"id": name}), name
