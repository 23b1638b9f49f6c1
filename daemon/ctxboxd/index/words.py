"""Prepares text for the full-text tables, and queries to match it. No I/O."""

import re
import unicodedata
import zlib
from functools import lru_cache
from operator import add

UNSPACED = re.compile(
    r"[\u3005\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\u0e00-\u0e7f\U00020000-\U0002ffff]+"
)
_WORD = re.compile(r"[^\W_]+")
_SIGN = r"[-+*/%&|^~!=<>?:.@$]"
OPERATOR = re.compile(rf"{_SIGN}(?<!{_SIGN}.){_SIGN}{{1,3}}+(?!{_SIGN})")
MARKED_NAME = re.compile(r"\b(?:[A-Za-z]#|[A-Za-z]+\+\+)(?![#+]|(?<=#)\w)")
_TO_SPACES = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256))
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

STOP_WORDS = frozenset(
    """a about above after again all also am an and any anyone are as at be because been being between both but by
    can could did do does doing done for from get had has have having he her here him his how i if in into is it
    its just me might more most much must my no nor not of on once only or other our over same shall she should so
    some such than that the their them then there these they this those through to too under until up upon very was
    we were what when where whether which while who whom why will with would you your""".split()
)
# What the Porter stemmer doesn't join.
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


def _pairs(run: re.Match[str]) -> str:
    """Each character begins one token, so a prefix search finds a word of one character too."""
    return f" {' '.join(map(add, run[0], run[0][1:] + ' '))} "


def segmented(text: str) -> str:
    return text if text.isascii() else UNSPACED.sub(_pairs, unicodedata.normalize("NFKC", text))


def words_in(text: str) -> list[str]:
    return text.encode().translate(_TO_SPACES).decode().split() if text.isascii() else _WORD.findall(text)


def humps(word: str) -> list[str]:
    return _HUMP.split(word)


def symbol_token(symbol: str) -> str:
    """The tokenizer drops punctuation, so `C++` and `<=>` are indexed under words that stand for them."""
    return f"0{symbol.lower().encode().hex()}0"


def definition_token(name: str) -> str:
    """One word for all of a name's spellings. Its digits keep it from the stemmer, and apart from the text's words."""
    return f"1{''.join(words_in(name)).lower()}1"


def spelling_token(name: str) -> str:
    """One word for a name exactly as it is spelt, so that `Model` is told from `model`."""
    return f"2{zlib.crc32(name.encode()):x}2"


def for_index(text: str) -> tuple[str, set[str]]:
    """Returns the text for the stem table, with camelCase also taken apart, and its distinct words."""
    text = segmented(text)
    distinct = set(words_in(text))
    parts = filter(None, map(_parted, distinct))
    symbols = {*OPERATOR.findall(text), *(MARKED_NAME.findall(text) if "#" in text or "++" in text else ())}
    return " ".join([text, *parts, *map(_symbol_token, symbols)]), distinct


def longer_words(words: set[str]) -> set[str]:
    """Those that are worth finding by a fragment or a misspelling, in lower case."""
    return {word.lower() for word in words if 3 < len(word) <= 64}


@lru_cache(1 << 16)
def _parted(word: str) -> str:
    is_mixed_case = (
        3 < len(word) <= 64 and word[0].isalpha() and not word[1:].islower() and not word.isupper()
    )
    return " ".join(humps(word)) if is_mixed_case else ""


_symbol_token = lru_cache(1 << 10)(symbol_token)


def one_edit_away(word: str) -> set[str]:
    letters = set("abcdefghijklmnopqrstuvwxyz" + word)
    splits = [(word[:at], word[at:]) for at in range(len(word) + 1)]
    deleted = {start + rest[1:] for start, rest in splits}
    swapped = {start + rest[1:2] + rest[:1] + rest[2:] for start, rest in splits}
    inserted = {start + letter + rest for start, rest in splits for letter in letters}
    replaced = {start + letter + rest[1:] for start, rest in splits for letter in letters}
    return deleted | swapped | inserted | replaced
