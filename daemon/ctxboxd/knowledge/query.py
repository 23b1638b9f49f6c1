"""Turns a query into terms, so that nothing in it becomes FTS5 syntax. No I/O."""

import re
import unicodedata
from itertools import pairwise
from typing import NamedTuple

from ctxboxd.knowledge.words import STOP_WORDS, UNSPACED, humps, words_in

_COMPOUND = re.compile(r"[^\W_]+(?:(?:[-._/]|::)+[^\W_]+)*")
_MOST_TERMS = 48


class Query(NamedTuple):
    words: list[str]
    # Pairs of characters, and single ones, from scripts that don't space their words.
    unspaced: list[str]
    # The parts of each identifier, such as ("max", "retry") for max_retry or maxRetry.
    identifiers: list[tuple[str, ...]]
    # Words that stand next to each other.
    neighbours: list[tuple[str, str]]


def parse_query(text: str) -> Query:
    text = unicodedata.normalize("NFKC", text[:2000].encode(errors="replace").decode())
    unspaced = [run[at : at + 2] for run in UNSPACED.findall(text) for at in range(max(1, len(run) - 1))]
    compounds = _COMPOUND.findall(UNSPACED.sub(" . ", text))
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
    )


def phrase(*words: str) -> str:
    return '"' + " ".join(words).replace('"', '""') + '"'


def any_of(phrases: list[str]) -> str:
    return f"({' OR '.join(phrases)})"
