"""Turns text into the words and tokens of the full-text tables, for documents and queries alike. No I/O."""

import os
import re
import unicodedata
import zlib
from collections.abc import Iterable
from functools import lru_cache
from operator import add
from typing import NamedTuple

from ctxboxd.index.chunking import Chunk

# Chinese, Japanese, Korean and Thai, which don't put spaces between all their words.
UNSPACED_SCRIPT = re.compile(
    r"[\u3005\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\u0e00-\u0e7f\U00020000-\U0002ffff]+"
)
_WORD = re.compile(r"[^\W_]+")
_SIGN = r"[-+*/%&|^~!=<>?:.@$]"
OPERATOR = re.compile(rf"{_SIGN}(?<!{_SIGN}.){_SIGN}{{1,3}}+(?!{_SIGN})")
# Names such as C# and C++.
NAME_WITH_SYMBOL = re.compile(r"\b(?:[A-Za-z]#|[A-Za-z]+\+\+)(?![#+]|(?<=#)\w)")
_TO_SPACES = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256))
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

STOP_WORDS = frozenset(
    """a about above after again all also am an and any anyone are as at be because been being between both but by
    can could did do does doing done for from get had has have having he her here him his how i if in into is it
    its just me might more most much must my no nor not of on once only or other our over same shall she should so
    some such than that the their them then there these they this those through to too under until up upon very was
    we were what when where whether which while who whom why will with would you your""".split()
)
# Forms of one word that the Porter stemmer doesn't reduce to one stem.
_IRREGULAR = """run/ran begin/began/begun break/broke/broken bring/brought build/built buy/bought catch/caught
    choose/chose/chosen come/came deal/dealt draw/drew/drawn drive/drove/driven eat/ate/eaten fall/fell/fallen feed/fed
    feel/felt fight/fought find/found fly/flew/flown forget/forgot/forgotten freeze/froze/frozen give/gave/given
    go/went/gone grow/grew/grown hang/hung hear/heard hide/hid/hidden hold/held keep/kept know/knew/known lead/led
    lose/lost make/made mean/meant meet/met pay/paid ride/rode/ridden rise/rose/risen say/said see/saw/seen
    seek/sought sell/sold send/sent shake/shook/shaken show/shown sing/sang/sung sink/sank/sunk sit/sat sleep/slept
    speak/spoke/spoken spend/spent spin/spun stand/stood steal/stole/stolen stick/stuck strike/struck swim/swam/swum
    take/took/taken teach/taught tell/told think/thought throw/threw/thrown understand/understood wake/woke/woken
    wear/wore/worn win/won write/wrote/written bind/bound override/overrode/overridden overwrite/overwrote/overwritten
    rewrite/rewrote/rewritten rebuild/rebuilt undo/undid/undone child/children man/men woman/women person/people
    foot/feet tooth/teeth mouse/mice goose/geese index/indices matrix/matrices vertex/vertices vortex/vortices
    analysis/analyses axis/axes criterion/criteria phenomenon/phenomena radius/radii leaf/leaves half/halves"""
IRREGULAR_FORMS = tuple(tuple(group.split("/")) for group in _IRREGULAR.split())


def _character_pairs(run: re.Match[str]) -> str:
    """Returns overlapping pairs. Each character begins one, so a prefix search finds a word of one character too."""
    return f" {' '.join(map(add, run[0], run[0][1:] + ' '))} "


def segmented(text: str) -> str:
    """Returns the text with its unspaced scripts split into tokens."""
    return text if text.isascii() else UNSPACED_SCRIPT.sub(_character_pairs, unicodedata.normalize("NFKC", text))


def words_in(text: str) -> list[str]:
    return text.encode().translate(_TO_SPACES).decode().split() if text.isascii() else _WORD.findall(text)


def split_camel_case(word: str) -> list[str]:
    return _CAMEL_CASE_BOUNDARY.split(word)


def symbol_token(symbol: str) -> str:
    """Returns the word that stands for `C++` or `<=>` in the index, since the tokenizer drops punctuation."""
    return f"0{symbol.lower().encode().hex()}0"


def definition_token(name: str) -> str:
    """Returns one token for all spellings of a defined name, such as max_retry and maxRetry.

    Its digits keep the stemmer from changing it, and keep it apart from the text's own words.
    """
    return f"1{''.join(words_in(name)).lower()}1"


def spelling_token(name: str) -> str:
    """Returns a token for a defined name exactly as it is spelt, so that `Model` differs from `model`."""
    return f"2{zlib.crc32(name.encode()):x}2"


def for_index(text: str) -> tuple[str, set[str]]:
    """Returns the text to index, with camelCase parts and symbols' tokens added, and its distinct words."""
    text = segmented(text)
    distinct = set(words_in(text))
    parts = filter(None, map(_camel_case_parts, distinct))
    symbols = set(OPERATOR.findall(text))
    if "#" in text or "++" in text:
        symbols.update(NAME_WITH_SYMBOL.findall(text))
    return " ".join([text, *parts, *map(symbol_token, symbols)]), distinct


def longer_words(words: set[str]) -> set[str]:
    """Returns, in lower case, the words that are worth finding by a fragment or a misspelling."""
    return {word.lower() for word in words if 3 < len(word) <= 64}


@lru_cache(1 << 16)
def _camel_case_parts(word: str) -> str:
    is_mixed_case = word[0].isalpha() and not word[1:].islower() and not word.isupper()
    return " ".join(split_camel_case(word)) if is_mixed_case and 3 < len(word) <= 64 else ""


def one_edit_away(word: str) -> set[str]:
    letters = set("abcdefghijklmnopqrstuvwxyz" + word)
    splits = [(word[:at], word[at:]) for at in range(len(word) + 1)]
    deleted = {start + rest[1:] for start, rest in splits}
    swapped = {start + rest[1:2] + rest[:1] + rest[2:] for start, rest in splits}
    inserted = {start + letter + rest for start, rest in splits for letter in letters}
    replaced = {start + letter + rest[1:] for start, rest in splits for letter in letters}
    return deleted | swapped | inserted | replaced


# Only this much of a file goes into the `files` table. The rest says little about what the file is for.
_MAX_FILE_CHARACTERS = 400_000


class FullTextEntry(NamedTuple):
    """All that the full-text tables hold of one document."""

    # Each chunk's columns in `stems`: heading, body, name and defined.
    rows: list[tuple[str, str, str, str]]
    # For code, its columns in `files`: path, names and body.
    file_row: tuple[str, str, str] | None
    words: set[str]


def short_name(name: str, source: str) -> str:
    """Returns a document's name without the folders above its source, which one outside the project has."""
    if not name.startswith("/"):
        return name
    return name.removeprefix(os.path.dirname(source.rstrip("/"))).lstrip("/")


def full_text_entry(name: str, chunks: Iterable[Chunk], is_code: bool) -> FullTextEntry:
    stem = os.path.splitext(os.path.basename(name))[0]
    indexed_name = for_index(stem)[0] if is_code else segmented(stem)
    rows = []
    names = list[str]()
    words = set[str]()
    for chunk in chunks:
        body, own = for_index(chunk.text)
        words |= own
        heading = for_index(chunk.heading)[0] if is_code else segmented(chunk.heading)
        defined = " ".join(f"{definition_token(each)} {spelling_token(each)}" for each in chunk.names)
        rows.append((heading, body, indexed_name, defined))
        names += chunk.names
    if not is_code:
        return FullTextEntry(rows, None, words)
    path, own = for_index(os.path.splitext(name)[0])
    text = " ".join(body for _, body, _, _ in rows)[:_MAX_FILE_CHARACTERS]
    return FullTextEntry(rows, (path, for_index(" ".join(names))[0], text), words | own)
