"""Rates how severe a line sounds, by the vocabulary that all tools share."""

import re

FATAL, ERROR, TROUBLE, WARNING = 4.0, 3.0, 2.0, 1.0
# A word's level is this much higher where it stands as a label, as in `error:`.
LABELLED = 0.5


def _words(alternatives: str) -> re.Pattern[str]:
    """Matches these words, but not inside a name, a path or a flag: test_error, src/error.rs, -Werror."""
    return re.compile(rf"(?<![\w/.@$\\])(?<!\w-)(?<!--)(?:{alternatives})(?![\w/@\\]|[.-]\w|\(\))", re.IGNORECASE)


_LEVELS = (
    (
        FATAL,
        _words(
            "fatal|panic(?:ked)?|segfault|segmentation fault|core dumped|out of memory|oom(?:-?kill(?:ed|er)?)?"
            "|abort(?:ed)?|crit(?:ical)?|emerg(?:ency)?|deadlock(?:ed)?|corrupt(?:ed|ion)?|crash(?:ed)?|data race"
            "|sig(?:segv|abrt|bus|kill|ill)|stack overflow|no space left|unhandled|uncaught|unrecoverable|killed"
        ),
    ),
    (ERROR, _words("errors?|err!?|fail(?:s|ed|ing|ures?)?|not ok|exception|traceback|caused by|severe|conflict|died")),
    (
        TROUBLE,
        _words(
            "cannot|can't|could ?n[o']t|unable|denied|refused|rejected|forbidden|unauthori[sz]ed|invalid|illegal"
            "|no such|not found|missing|undefined|unresolved|unexpected(?:ly)?|mismatch(?:ed)?|timed out|expired"
            "|exceeded|exhausted|broken|violat(?:es|ed|ion)|assert(?:ion)?|vulnerab\\w+|unreachable|unavailable"
            "|does ?n[o']t (?:exist|match)|incompatible|definitely lost|leak(?:ed)?"
        ),
    ),
    (WARNING, _words("warn(?:ings?)?|deprecated")),
)
_MARKED_ERROR = re.compile(
    r"\b[A-Z]\w*(?:Error|Exception|Sanitizer)(?:[:)]| \[|$)|^E {2,}\S|^\W{0,8}[✗✘✖×✕❌●] |\*\*\* "
    r'|(?:" |(?:status|code)"?[=:] ?|[A-Z]{3} /\S* )5\d\d\b|(?i:exit(?:ed)?(?: with)? (?:code|status))[ :=]+[1-9]'
    r"|错误|失败|异常|エラー|失敗|오류|실패|致命"
)
_PASSING = re.compile(
    r"^\W{0,12}(?:ok|PASS|RUN|OK|SKIP|Subtest)\b|[✓✔√]|\b(?:PASSED|XFAIL|SKIPPED)\b"
    r"|\.\.\. ?(?:ok|skipped|ignored)\b|\sok$"
)
_FAILING = re.compile(r"\b(?:FAIL|FAILED|FATAL)\b|\b[1-9]\d* (?:failed|failing|errors?)\b")
_VERDICT = re.compile(r"\bFAIL(?:ED|URE)?\b")
_ZERO_ERRORS = re.compile(
    r"(?i)\b(?:0|no|without) (?:\w+ )?(?:errors?|fail\w*|warnings?|vulnerabilities|critical)\b"
    r'|(?:errors?|err|fail\w*|warnings?|exception|fatal)"?\s*[=: ]\s*(?:0\b|null|nil|<nil>|none|false|""|\[\])'
)
_INFO_LABEL = re.compile(r"(?i)^.{0,60}?\b(?:info|debug|trace|note|hint|help)\b[\]:\" ]")
# A quick first test: every word above contains one of these, and most lines contain none.
_CLUES = re.compile(
    r"err|fa[it]|panic|seg|core|memory|oom|abort|crit|emerg|dead|corrupt|crash|race|sig|overflow|no |un[a-z]{4}"
    r"|kill|not|n't|except|traceb|caused|severe|confl|died|denied|re[fj]|forbid|inval|illeg|mis|timed|ex[pchi]"
    r"|broken|viol|assert|vuln|incomp|lost|leak|warn|deprec|sanit|^e  |\*\*\*|5\d\d|[^\x00-\x7f]"
)
# A large output is searched for these words, since rating every line would take too long.
STRONG_CLUES = (b"fatal", b"panic", b"error", b"fail", b"exception", b"crit", b"kill", b"fault", b"corrupt")


def reports_a_pass(line: str) -> bool:
    return bool(_PASSING.search(line)) and not _FAILING.search(line)


def severity_of(line: str) -> float:
    """Returns the line's level, from 0 to a little over FATAL."""
    if not _CLUES.search(line.lower()) or reports_a_pass(line):
        return 0.0
    text = _ZERO_ERRORS.sub(lambda match: " " * len(match[0]), line)
    level, position = 0.0, 0
    if marked := _MARKED_ERROR.search(text):
        level, position = ERROR + 0.3, marked.start()
    for base, pattern in _LEVELS:
        if base + LABELLED <= level:
            break
        for match in pattern.finditer(text):
            weighted = base + _emphasis(text, match)
            if weighted > level:
                level, position = weighted, match.start()
    # A mild label, such as `warning:` or `INFO`, outranks what the line goes on to mention, except for FAIL.
    label = _LEVELS[-1][1].search(text, 0, position) or _INFO_LABEL.search(text, 0, position)
    if not label or _VERDICT.search(text):
        return level
    return max(min(level - 1, ERROR - 0.5), min(level, WARNING))


def _emphasis(text: str, match: re.Match[str]) -> float:
    """Returns what to add to a word's level: more for a label (ERROR, error:), and less in mid-sentence."""
    before, after = text[max(0, match.start() - 8) : match.start()], text[match.end() : match.end() + 2]
    if match[0].isupper() or after[:1] in (":", "[", "]") or after == "  " or "vel" in before:
        return LABELLED
    return 0.0 if match[0][0].isupper() or not before.strip() or before.endswith(": ") else -0.6
