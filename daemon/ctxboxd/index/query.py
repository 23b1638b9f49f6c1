"""Turns a query into terms, so that nothing in it becomes FTS5 syntax. No I/O."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, TypeVar

from ctxboxd.index.words import NAME_WITH_SYMBOL, OPERATOR, STOP_WORDS, UNSPACED_SCRIPT, split_camel_case, words_in

T = TypeVar("T")

_COMPOUND = re.compile(r"[^\W_]+(?:(?:[-._/]|::)+[^\W_]+)*")
_NAME = re.compile(r"[^\W\d]\w*")
_KEYWORD = r"(?:def|class|function|func|fn|struct|type|interface) +"
_ONE_NAME = re.compile(rf"\s*(?:{_KEYWORD})?[`@$]?\w+(?:(?:\.|::|#|->|\\)\w+)*[?!=]?(?:\(\))?`?\s*")
# What an apostrophe leaves, such as "doesn" and "t", would count as rare words.
_CONTRACTION = re.compile(r"(?i)\b[a-z]+n['’]t\b|(?<=[a-z]{2})['’](?:s|re|ve|ll|d)\b(?!['’])|\bI['’](?:m|ve|ll|d)\b")
_QUOTED = re.compile(r'\s*["“][^"“”]+["”]\s*')
_MAX_TERMS, _MAX_NAMES, _MAX_SYMBOLS = 48, 16, 8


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
    # The words that may name something in code, each with how likely that is, up to 1.
    names: dict[str, float]
    # Whether the whole query is one name, such as `parse_date` or `def Clock.now()`.
    is_one_name: bool
    # The words of each dotted name or path, with a space around each word and `|` between names.
    dotted_names: str
    # All of the query's words in their order, as from `wording_of`, and whether it stands in quotes.
    wording: str
    is_quoted: bool
    is_question: bool

    @property
    def identifier_parts(self) -> list[str]:
        return [part for parts in self.identifiers for part in parts if part not in STOP_WORDS]

    def names_file(self, path: str) -> bool:
        """Whether the query has the file's name, as in `text.py`, or its module's, as in `utils.text`."""
        if not self.dotted_names:
            return False
        *folders, name = path.lower().split("/")
        stem = name.partition(".")[0]
        module = folders[-2:] if stem in ("__init__", "index", "mod") else [*folders[-1:], stem]
        spellings = [name]
        if len(module) == 2:
            spellings.append("/".join(module))
        return any(f" {' '.join(words_in(each))} " in self.dotted_names for each in spellings)


def _symbols(text: str) -> list[str]:
    """Returns the query's operators, and names such as C++.

    An operator counts if it stands alone or the query is short. In a sentence, `...` and `--` are punctuation.
    """
    pieces = [piece.strip("`'\"") or piece for piece in text.split()]
    alone = [piece for piece in pieces if OPERATOR.fullmatch(piece)]
    attached = [found for found in OPERATOR.findall(text) if found not in ("::", "--", "..", "://")]
    found = [*NAME_WITH_SYMBOL.findall(text), *alone]
    if len(pieces) <= 3:
        found += attached
    else:
        found = [symbol for symbol in found if symbol not in ("...", "--")]
    if not found and len(pieces) == 1 and not words_in(text):
        found = pieces
    return _unique(found, _MAX_SYMBOLS)


def _names(text: str) -> dict[str, float]:
    names: dict[str, float] = {}
    text = re.sub(_KEYWORD, "", text, count=1) if _ONE_NAME.fullmatch(text) else text
    is_one_name = bool(_ONE_NAME.fullmatch(text))
    for match in _NAME.finditer(text):
        name = match[0]
        before, after = text[: match.start()], text[match.end() :]
        is_spelt_as_code = "_" in name or (name[1:] != name[1:].lower() and not name.isupper())
        is_marked = after.startswith(("(", "`")) or bool(re.search(r"\w(?:\.|::|#|->)$|@$", before[-3:]))
        is_qualifier = bool(re.match(r"(?:\.|::|#|->|\\)\w", after))
        is_capitalised = name[0].isupper() and bool(before.strip())
        if not is_qualifier and (is_spelt_as_code or is_marked or is_one_name):
            certainty = 1.0
        elif (is_qualifier or is_capitalised) and name.lower() not in STOP_WORDS:
            certainty = 0.5
        else:
            certainty = 0.0
        # In Ruby, `empty?` and `name=` are other methods than `empty` and `name`.
        if after.strip() in ("?", "!", "=") and is_one_name:
            names[name + after.strip()] = 1
            certainty = 0.2
        if certainty and len(names) < _MAX_NAMES:
            names[name] = max(certainty, names.get(name, 0))
    return names


def _unique(items: Iterable[T], limit: int = _MAX_TERMS) -> list[T]:
    return list(dict.fromkeys(items))[:limit]


def wording_of(text: str) -> str:
    """Returns the text's words without case or punctuation, and with one space between them."""
    return " ".join(words_in(unicodedata.normalize("NFKC", text).lower()))


def parse_query(text: str) -> Query:
    text = unicodedata.normalize("NFKC", text[:2000].encode(errors="replace").decode())
    wording = wording_of(text)
    is_quoted = bool(_QUOTED.fullmatch(text))
    is_question = text.rstrip().endswith("?") or wording.startswith(("how ", "what ", "why "))
    text = _CONTRACTION.sub("", text).strip() or text
    runs = UNSPACED_SCRIPT.findall(text)
    unspaced = [run[at : at + 2] for run in runs for at in range(max(1, len(run) - 1))]
    # The letter of `C#` is dropped, because alone it would match every C.
    spaced = UNSPACED_SCRIPT.sub(" . ", re.sub(r"\b[A-Za-z](?:#|\+\+)(?!\w)", " . ", text))
    compounds = _COMPOUND.findall(spaced)
    all_words = [word.lower() for compound in compounds for word in words_in(compound)]
    # Inside a name such as os.path.join or `is_not`, a stop word counts too.
    names = (compound for compound in compounds if re.search(r"[._:]", compound))
    in_names = {word.lower() for name in names for word in words_in(name)}
    words = [word for word in all_words if word not in STOP_WORDS or word in in_names]
    if not words and not unspaced:
        words = all_words
    identifiers = (
        tuple(part.lower() for word in words_in(compound) for part in split_camel_case(word)) for compound in compounds
    )
    dotted = (compound for compound in compounds if re.search("[./:]", compound))
    return Query(
        words=_unique(words),
        unspaced=_unique(unspaced, 2 * _MAX_TERMS),
        identifiers=_unique(parts for parts in identifiers if len(parts) > 1),
        neighbours=_unique(pair for pair in pairwise(all_words) if STOP_WORDS.isdisjoint(pair)),
        symbols=_symbols(text),
        names=_names(text),
        is_one_name=bool(_ONE_NAME.fullmatch(text)),
        dotted_names="|".join(f" {' '.join(words_in(name.lower()))} " for name in dotted),
        wording=wording,
        is_quoted=is_quoted,
        is_question=is_question,
    )


def phrase(*words: str) -> str:
    """Returns the words as a quoted FTS5 phrase, in which nothing is syntax."""
    return '"' + " ".join(words).replace('"', '""') + '"'


def any_of(phrases: list[str]) -> str:
    return f"({' OR '.join(phrases)})"
