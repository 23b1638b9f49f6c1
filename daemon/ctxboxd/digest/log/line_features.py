"""What kind of line this is, by the habits that programs share. No trait is about one tool or service."""

import re

from ctxboxd.digest.log.prefixes import TIMESTAMP

# A line's own time and level hide its indent and its first word.
_LABEL = re.compile(rf"(?:{TIMESTAMP})?(?:#*\[\w{{4,7}}\] ?)?")
_NONZERO_NUMBER = re.compile(r"[1-9]\d*")
_WORD = re.compile(r"[a-z]+")
_TELLING_CHARACTERS = 200

_BY_START = {
    "frame": r'\s*(?:at \S|from \S+:\d|File "|#\d+ +\S|\d+: +(?:0x|\w+::))|\s+\S+[\w)]:\d+(?::\d+)?\)?(?: \+0x\w+)?$',
    "ruler": r"\s*([-=_*#~─━⎯+])\1{3}",
    "pointer": r"[\s|]*[~^]+\s*$|[\s|]+\^",
    "code": r"\s*>?\s*\d* ?\|",
    "command": r"(?:\$|\++|>|Run|RUN) \S",
    "item": r"\s*(?:\d+\)|\d+\. |[●✗✘✖×✕❌] )",
    "change": r"\s*[-+] ?\S|@@ ",
    "activity": r"\W*[A-Z][a-z]+ing\b|\W*(?:Get|Hit|Ign):",
    "setting": r"\s*[\w.-]+(?: [\w.-]+){0,2}\s*[:=]\s*\S+$",
    "label": r"\W*\w+:(?: |$)",
}
_BY_CONTENT = {
    "location": r"\.[a-zA-Z]\w{0,9}(?::\d|\(\d|\", line \d)|line \d|^\s+\d+:\d+ ",
    "failure_count": r"1 (?:\w+ )?(?:fail|error|problem|offen|issue|violation)|(?:[Ff]ail\w*|[Ee]rrors?)[:=] ?1",
    "success_count": r"\d (?:\w+ )?(?:pass|succe|test|example|spec)|\b0 (?:fail|error)",
    "bad_exit": r"(?:[Ee]xit\w*|[Ss]tatus|returned|Error)(?: with)?(?: (?:exit |error )?(?:code|status))?[ :=(]+-?1",
    "good_exit": r"(?:[Ee]xit\w*|[Ss]tatus|returned)(?: with)?(?: (?:exit )?(?:code|status))?[ :=(]+0\b",
    "verdict": r"\bFAIL|[✗✘✖✕❌]|^\s*not ok",
    "shout": r"\b(?:ERROR|FATAL)\b",
    "exception": r"[a-z](?:Error|Exception)\b",
    "address": r"://",
    "quotation": r"['\"`‘]",
    "measure": r"\d ?(?:%|[kKMG]i?B\b|m?s\b|sec)",
    "tick": r"[✓✔√]|\.\.\. ?ok\b",
    "introduction": r":\s*$",
    "sentence": r"[a-z][.!]\s*$",
}
_BY_WORD = {
    "expectation": "expected expect expecting actual got received want wanted assert assertion asserting should equal",
    "negation": "not no cannot unable never nothing missing unknown undefined unexpected invalid without none",
    "failure": "fail fails failed failing failure failures",
    "error": "error errors err fatal panic panicked exception",
    "warning": "warn warning warnings deprecated deprecation",
    "success": "ok pass passed passing success successful successfully succeeded done finished complete completed",
    "testing": "test tests spec specs example examples suite suites testing",
    "advice": "please see try help hint note use run report information details",
    "setup": "install installed installing download downloaded downloading fetching cache version package packages",
    "timeout": "timeout timed killed terminated stalled aborted",
}
TRAITS = (*_BY_START, *_BY_CONTENT, *_BY_WORD)

_TESTS = (
    *(re.compile(pattern).match for pattern in _BY_START.values()),
    *(re.compile(pattern).search for pattern in _BY_CONTENT.values()),
)
_VOCABULARIES = tuple(frozenset(words.split()) for words in _BY_WORD.values())


def essence(text: str) -> str:
    """The start of the line's own text, with every number but 0 as 1. Lines that share it share their traits."""
    start = match.end() if (match := _LABEL.match(text)) else 0
    return _NONZERO_NUMBER.sub("1", text[start : start + _TELLING_CHARACTERS])


def traits_of(text: str) -> bytes:
    """A 0 or a 1 for each of TRAITS. `text` is a line's essence."""
    words = _WORD.findall(text.lower())
    return bytes(
        [test(text) is not None for test in _TESTS] + [not known.isdisjoint(words) for known in _VOCABULARIES]
    )
