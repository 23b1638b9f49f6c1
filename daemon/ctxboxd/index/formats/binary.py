"""Recognises PDF and Office files, and converts them in a process of their own, with limits on time and memory."""

import importlib
import os
import re
import resource
import signal
import sys
import unicodedata
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ctxboxd.index.formats.base import TooLarge, Unreadable, storable
from ctxboxd.index.formats.omissions import without_marks

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Converter = Callable[[bytes], str]

_MAX_CPU_SECONDS = 60
_MAX_MEMORY_BYTES = 2 << 30
_MAX_TEXT_CHARACTERS = 50_000_000
_ZIP_MAGIC = b"PK\x03\x04"
# Office's old formats begin so, and so does a new one with a password.
_OLD_OFFICE_MAGIC = b"\xd0\xcf\x11\xe0"
_OWN_HEADING = re.compile(r"(?m)^# (?:Page \d+|Slide \d+|Sheet .*)$")


class _Format(NamedTuple):
    # The module that has its `convert`, which is also the usual suffix.
    module: str
    program: str
    suffixes: str = ""
    media_type: str = ""
    main_part: bytes = b""

    @property
    def noun(self) -> str:
        return "PDF" if self is _PDF else f"{self.program} file"


_PDF = _Format("pdf", "its program")
_OFFICE = (
    _Format("docx", "Word", "docx docm dotx dotm doc", "word", b"word/document"),
    _Format("xlsx", "Excel", "xlsx xlsm xltx xlsb xls", "excel|spreadsheetml", b"xl/workbook."),
    _Format("pptx", "PowerPoint", "pptx pptm ppsx potx ppt pps", "powerpoint|presentationml", b"ppt/presentation."),
)
# The old formats, whose suffixes have three letters, are only recognised in order to be refused.
_READ_SUFFIXES = (".pdf", *(f".{suffix}" for kind in _OFFICE for suffix in kind.suffixes.split() if len(suffix) > 3))


def is_named_like_a_document(name: str) -> bool:
    return name.lower().endswith(_READ_SUFFIXES)


def is_pdf(data: bytes) -> bool:
    return data[:1024].lstrip().startswith(b"%PDF-")


def _format_of(data: bytes, name: str, media_type: str) -> _Format | None:
    if is_pdf(data):
        return _PDF
    if not data.startswith((_ZIP_MAGIC, _OLD_OFFICE_MAGIC)):
        return None
    suffix = name.lower().rpartition(".")[2]
    named = [kind for kind in _OFFICE if suffix in kind.suffixes.split() or re.search(kind.media_type, media_type)]
    # A download often has no name, so the list of names at the end of its archive counts too.
    listing = data[-200_000:] if data.startswith(_ZIP_MAGIC) else b""
    listing = listing[listing.rfind(_ZIP_MAGIC) + 1 :]
    return next(iter([kind for kind in (*named, *_OFFICE) if kind.main_part in listing] or named), None)


def _convert(kind: _Format, convert: Converter, data: bytes) -> str:
    one = f"{'an' if kind.noun[0] == 'E' else 'a'} {kind.noun}"
    if data.startswith(_OLD_OFFICE_MAGIC):
        raise Unreadable(f"{one} in the old format or with a password; save it as a plain .{kind.module}")
    try:
        with warnings.catch_warnings(action="ignore"):
            text = convert(data)
        if len(text) > _MAX_TEXT_CHARACTERS:
            raise TooLarge(f"has over {_MAX_TEXT_CHARACTERS:,} characters")
    except TooLarge as why:
        raise Unreadable(f"{one} that {why}; split it, or save it as text") from None
    except MemoryError:
        raise Unreadable(f"{one} that takes too much memory to read; split it, or save it as text") from None
    except Unreadable:
        raise
    except Exception as error:  # A damaged file can fail in any way.
        cause = " ".join(storable(str(error)[:80]).split())
        raise Unreadable(f"a damaged {kind.noun} ({cause}); save it again from {kind.program}") from None
    if not _OWN_HEADING.sub("", without_marks(text)).strip():
        guess = "a scan; run it through OCR" if kind.module == "pdf" else "of pictures alone"
        raise Unreadable(f"{one} without text, perhaps {guess}")
    return unicodedata.normalize("NFC", storable(text))


def converter_for(data: bytes, name: str, media_type: str) -> Converter | None:
    """Returns the function that makes Markdown of such a file or raises `Unreadable`, or None for other files."""
    if (kind := _format_of(data, name, media_type)) is None:
        return None
    # Each format's libraries are slow to import, so that waits for its first file.
    return partial(_convert, kind, importlib.import_module(f"{__package__}.{kind.module}").convert)


def _lower_limit(which: int, value: int) -> None:
    limits = [limit for limit in resource.getrlimit(which) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(which, (min([value, *limits]),) * 2)


def _convert_in_child(converter: Converter, data: bytes, seconds: int, parent: int, answer: "Connection") -> None:
    def end_if_orphaned(*_: object) -> None:
        if os.getppid() != parent:
            os._exit(1)

    signal.signal(signal.SIGALRM, end_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_CPU, seconds)
    if sys.platform == "linux":
        with open("/proc/self/statm") as sizes:
            _lower_limit(resource.RLIMIT_AS, int(sizes.read().split()[0]) * resource.getpagesize() + _MAX_MEMORY_BYTES)
    try:
        answer.send(converter(data))
    except Unreadable as why:
        answer.send(why)
    signal.setitimer(signal.ITIMER_REAL, 0)


def run_limited(converter: Converter, data: bytes, seconds: int = _MAX_CPU_SECONDS) -> str:
    """Converts in a child process, so that a file that stalls or crashes a library costs only itself."""
    import multiprocessing

    # macOS's own libraries, which PDFium uses, can't be called after a fork.
    context = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_convert_in_child, args=(converter, data, seconds, os.getpid(), sender))
    with receiver:
        with sender:
            child.start()
        try:
            result: str | Unreadable = receiver.recv()
        except (EOFError, OSError):
            result = Unreadable(
                f"a document that crashed its reader or took over {seconds} s; split it, or save it as text"
            )
        finally:
            child.kill()
            child.join()
    if isinstance(result, Unreadable):
        raise result
    return result
