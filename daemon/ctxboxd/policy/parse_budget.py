"""Bounds the work of analysing one script, so that none can hold the daemon up."""

import time
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ctxboxd.policy.words import UNKNOWN

_ALWAYS_QUICK, _PIECE_BYTES = 1000, 256
_PARSE_SECONDS, _PARSE_SECONDS_A_BYTE = 0.5, 1e-5
_STEPS, _STEPS_A_CHARACTER = 200_000, 30


class TooComplex(Exception):
    """The script can't be analysed with a fair amount of work."""


@cache
def _bash() -> Language:
    return Language(tree_sitter_bash.language())


class Effort:
    """The steps and parsing time left for one script. Running out of either raises TooTangled."""

    def __init__(self, script_size: int) -> None:
        self._steps = _STEPS + _STEPS_A_CHARACTER * script_size
        self._seconds = _PARSE_SECONDS + _PARSE_SECONDS_A_BYTE * script_size
        self._parser = Parser(_bash())

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooComplex

    def parse(self, source: bytes) -> Node:
        self.spend(50 + len(source))
        if len(source) <= _ALWAYS_QUICK:
            return self._parser.parse(source).root_node
        # Many syntax errors, or many variables on one line of a heredoc, take quadratic time.
        # Fed in pieces, the parser can be cut short.
        deadline = time.thread_time() + self._seconds

        def piece(offset: int, _point: object) -> bytes:
            return source[offset : offset + _PIECE_BYTES] if time.thread_time() < deadline else b""

        self._parser.parse(piece)
        self._seconds = deadline - time.thread_time()
        if self._seconds <= 0:
            raise TooComplex
        return self._parser.parse(source).root_node


class Variables:
    """What a script has assigned so far. Each expansion counts as work, since they can multiply."""

    def __init__(self, effort: Effort, **known: str) -> None:
        self._effort = effort
        self._values = known

    def get(self, name: str, default: str = UNKNOWN) -> str:
        value = self._values.get(name, default)
        self._effort.spend(len(value) // 16)
        return value

    def set(self, name: str, value: str) -> None:
        self._values[name] = value[:4000]
