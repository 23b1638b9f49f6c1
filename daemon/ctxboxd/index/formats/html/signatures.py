"""Finds the signatures in an API reference, and the members that they name."""

import re
from typing import NamedTuple

from ctxboxd.index.formats.html.code import copied
from ctxboxd.index.formats.html.elements import Element, classes

_JAVA = frozenset(("member-signature", "type-signature", "memberSignature", "methodSignature"))
_RUST_MEMBER = re.compile(r"\b(?:fn|type|const(?! +(?:fn|unsafe|async|extern)\b)) +(?:r#)?(\w+)")
_SPHINX_NAME = frozenset(("sig-name", "descname"))
_SPHINX_PREFIX = frozenset(("sig-prename", "descclassname"))
_SPHINX_LANGUAGES = {"py": "python", "c": "c", "cpp": "cpp", "js": "javascript"}


class Signature(NamedTuple):
    code: str
    language: str
    # Empty where the page has a heading for the member already.
    name: str = ""


def _read(element: Element, keeps_spaces: bool) -> str:
    # Javadoc puts zero-width spaces where a line may wrap.
    return copied(element, keeps_spaces).replace("\u200b", "").strip()


def _sphinx(term: Element, names: list[str]) -> Signature | None:
    prefix, name = "", ""
    for part in term:
        if not _SPHINX_NAME.isdisjoint(classes(part)):
            name = _read(part, False)
            break
        if not _SPHINX_PREFIX.isdisjoint(classes(part)):
            prefix += _read(part, False)
    if not name and "sig" not in names:
        return None
    code, anchor = _read(term, False), term.get("id", "")
    # The anchor has the member's module and class, which the signature often leaves out.
    name = anchor.removeprefix("c.") if name and anchor.endswith(f".{name}") else prefix + name or code
    language = next((_SPHINX_LANGUAGES[each] for each in names if each in _SPHINX_LANGUAGES), "")
    return Signature(code, language, name)


def _rust(header: Element) -> Signature:
    code = "\n".join(map(str.rstrip, _read(header, True).split("\n")))
    start = re.sub(r"(?m)^#\[.*\n", "", code).partition("\n")[0]
    member = None if re.match(r"(?:unsafe )?impl\b", start) else _RUST_MEMBER.search(start)
    return Signature(code, "rust", member[1] if member else start.removesuffix(" where"))


def signature_of(element: Element, tag: str) -> Signature | None:
    names = classes(element)
    if tag == "dt":
        return _sphinx(element, names)
    if "code-header" in names and tag in ("h3", "h4"):
        return _rust(element)
    return None if _JAVA.isdisjoint(names) else Signature(_read(element, True), "java")
