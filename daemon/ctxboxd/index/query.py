"""Turns a query into terms, so that nothing in it becomes FTS5 syntax. No I/O."""

import re
import unicodedata
from itertools import pairwise
from typing import NamedTuple

from ctxboxd.index.words import MARKED_NAME, OPERATOR, STOP_WORDS, UNSPACED, humps, words_in

_COMPOUND = re.compile(r"[^\W_]+(?:(?:[-._/]|::)+[^\W_]+)*")
_NAME = re.compile(r"[^\W\d]\w*")
_KEYWORD = r"(?:def|class|function|func|fn|struct|type|interface) +"
_ONE_NAME = re.compile(rf"\s*(?:{_KEYWORD})?[`@$]?\w+(?:(?:\.|::|#|->|\\)\w+)*[?!=]?(?:\(\))?`?\s*")
_MOST_TERMS, _MOST_NAMES, _MOST_SYMBOLS = 48, 16, 8


class Query(NamedTuple):
    words: list[str]
    # Pairs of characters, and single ones, from scripts that don't space their words.
    unspaced: list[str]
    # The parts of each identifier, such as ("max", "retry") for max_retry or maxRetry.
    identifiers: list[tuple[str, ...]]
    # Words that stand next to each other.
    neighbours: list[tuple[str, str]]
    # Operators, and names such as C++.
    symbols: list[str]
    # What may be the name of something in code, each with how likely that is.
    names: dict[str, float]
    is_one_name: bool
    # The words of each dotted name or path, between spaces.
    joined: str

    def names_file(self, path: str) -> bool:
        """Whether the query has the file's name, as in `text.py`, or its module's, as in `utils.text`."""
        if not self.joined:
            return False
        *folders, name = path.lower().split("/")
        stem = name.partition(".")[0]
        module = folders[-2:] if stem in ("__init__", "index", "mod") else [*folders[-1:], stem]
        spellings = [name, *(["/".join(module)] if len(module) == 2 else [])]
        return any(f" {' '.join(words_in(each))} " in self.joined for each in spellings)


def _symbols(text: str) -> list[str]:
    """An operator counts if it stands alone or the query is short. In a sentence, `...` and `--` are punctuation."""
    pieces = [piece.strip("`'\"") or piece for piece in text.split()]
    alone = [piece for piece in pieces if OPERATOR.fullmatch(piece)]
    attached = [found for found in OPERATOR.findall(text) if found not in ("::", "--", "..", "://")]
    found = [*MARKED_NAME.findall(text), *alone, *(attached if len(pieces) <= 3 else ())]
    if len(pieces) > 3:
        found = [symbol for symbol in found if symbol not in ("...", "--")]
    if not found and len(pieces) == 1 and not words_in(text):
        found = pieces
    return [*dict.fromkeys(found)][:_MOST_SYMBOLS]


def _names(text: str) -> dict[str, float]:
    names: dict[str, float] = {}
    text = re.sub(_KEYWORD, "", text, count=1) if _ONE_NAME.fullmatch(text) else text
    for match in _NAME.finditer(text):
        name, before, after = match[0], text[: match.start()], text[match.end() :]
        is_spelt_as_code = "_" in name or (name[1:] != name[1:].lower() and not name.isupper())
        is_marked = after.startswith(("(", "`")) or bool(re.search(r"\w(?:\.|::|#|->)$|@$", before[-3:]))
        is_owner = bool(re.match(r"(?:\.|::|#|->|\\)\w", after))
        is_capitalised = name[0].isupper() and bool(before.strip())
        is_certain = not is_owner and (is_spelt_as_code or is_marked or _ONE_NAME.fullmatch(text))
        certainty = 1 if is_certain else 0.5 * (is_owner or is_capitalised) * (name.lower() not in STOP_WORDS)
        # In Ruby, `empty?` and `name=` are other methods than `empty` and `name`.
        if after.strip() in ("?", "!", "=") and _ONE_NAME.fullmatch(text):
            names[name + after.strip()], certainty = 1, 0.2
        if certainty and len(names) < _MOST_NAMES:
            names[name] = max(certainty, names.get(name, 0))
    return names


def parse_query(text: str) -> Query:
    text = unicodedata.normalize("NFKC", text[:2000].encode(errors="replace").decode())
    unspaced = [run[at : at + 2] for run in UNSPACED.findall(text) for at in range(max(1, len(run) - 1))]
    # Of `C#`, the letter alone would match every C.
    compounds = _COMPOUND.findall(UNSPACED.sub(" . ", re.sub(r"\b[A-Za-z](?:#|\+\+)(?!\w)", " . ", text)))
    spelled = [word.lower() for compound in compounds for word in words_in(compound)]
    # In a name, as in os.path.join or `is_not`, no word is filler.
    names = (compound for compound in compounds if re.search(r"[._:]", compound))
    named = {word.lower() for name in names for word in words_in(name)}
    words = [word for word in spelled if word not in STOP_WORDS or word in named]
    if not words and not unspaced:
        words = spelled
    parts = (
        tuple(part.lower() for word in words_in(compound) for part in humps(word)) for compound in compounds
    )
    return Query(
        list(dict.fromkeys(words))[:_MOST_TERMS],
        list(dict.fromkeys(unspaced))[: 2 * _MOST_TERMS],
        list(dict.fromkeys(identifier for identifier in parts if len(identifier) > 1))[:_MOST_TERMS],
        list(dict.fromkeys(pair for pair in pairwise(spelled) if STOP_WORDS.isdisjoint(pair)))[:_MOST_TERMS],
        _symbols(text),
        _names(text),
        bool(_ONE_NAME.fullmatch(text)),
        "|".join(f" {' '.join(words_in(each.lower()))} " for each in compounds if re.search("[./:]", each)),
    )


def phrase(*words: str) -> str:
    return '"' + " ".join(words).replace('"', '""') + '"'


def any_of(phrases: list[str]) -> str:
    return f"({' OR '.join(phrases)})"
