"""Tells a program's routine log from text that a reader asked for, and finds the headings of such text."""

import re
from collections.abc import Callable
from typing import Literal

from ctxboxd.digest.prefixes import TIMESTAMP, find_prefix, has_tasks, task_of
from ctxboxd.digest.templates import Templates
from ctxboxd.support.text import indent_of

# "other" is neither plainly a log nor plainly written by a person, as a status, a plan or a report is.
TextKind = Literal["log", "source", "prose", "other"]

_LINE_NUMBER = re.compile(r"^ *\d+\t")
_TIMED = re.compile(rf".{{0,24}}?{TIMESTAMP}")
_LOG_LINE = re.compile(
    r"\W{0,4}(?:INFO|DEBUG|WARN(?:ING)?|ERROR|TRACE|PASS|FAIL|RUN|OK|ok)\b(?! ?[=(,])"
    r"|[\[(](?i:info|debug|warn|error|pass)[\])]|\s*(?:warning|error)(?:\[\w+\])?: |\s*[✓✔√✗✖] |\s*--- (?:PASS|FAIL)"
    r"|\[ *\d+(?:%|/\d+| of \d+)\]|\s*\S+:\d+(?::\d+)?:(?: |$)|(?:Get|Hit):\d|\s+at \S.*:\d+|#\d+ \d|\[ +(?:RUN|OK) "
    r"|\s*(?:-+ )?[A-Za-z][a-z]+(?:ing:?|ed) (?:\S+ ){0,2}\S*[\d/_.-]\w|[$+] [a-z]+ |\S+ (?:.* )?-[co] \S+\.\w+"
    r"|.*(?:\.\.\. ?(?:ok|yes|no|done|skipped)?| PASS(?:ED.*)?|\d%\]|\d ?[kKM]i?B(?:/s)?\)?|\d ?ms[\])]?)$"
)
# Versions, hashes, the machine's own paths and echoed commands are common in logs, and rare in what people write.
_MACHINE_WORDS = re.compile(
    r"\d\.\d+\.\d|(?:^|[ =(:'\"])/(?:home|usr|tmp|var|opt|Users|root)/|\b[0-9a-f]{12}|^[$+] \w"
    r"|\b(?i:install|download|build|compil)(?:ed|ing)\b"
)
_CODE_LINE = re.compile(
    r".*[{};,(\[]\s*$|\s*(?:[})\]]|#[ !a-z#]|//|/?\*|</?\w|@\w|- \S|[\w.]+\(.*\)$|[\w.\"'$\[\]-]+ [:+]?= \S)"
    r"|\s*(?:def|class|import|from|return|if|else|for|end|let|const|var|fn|func)\b"
    r"|\s+(?:[\w.\"'-]+:(?: |$)|-[\w-]+[ ,=])"
)
_STOP_WORD = re.compile(r"\b(?:the|an?|of|is|are|that|and|you|to|be|it|or|with|for) |[\u3040-\u9fff]{4}")
_MODIFIERS = r"(?:(?:export|default|pub(?:\(\w+\))?|async|public|private|protected|static|abstract|final|unsafe) )"
DEFINITION = re.compile(
    rf"\s*{_MODIFIERS}*(?:def|defp|defmodule|class|fn|func|function|impl|trait|module|sub)[ <]\W{{0,2}}\w"
    rf"|\s*{_MODIFIERS}*(?:struct|enum|interface|type) \w+(?:$| ?[<={{]| (?:struct|interface|extends))"
    r"|\s*(?:public|private|protected) [\w<>\[\], ]+\(|export (?:const|let) \w|\s*(?:describe|test|it)\([\"'`]"
    # A method without a keyword, a function of C, a constant, and the line that `head` puts between files.
    r"|\s{0,4}(?!if|for|while|switch|catch|else|return)(?:\w+ )?\w+\([^;]*\)(?:: [^;]+)? \{$"
    r"|\w[\w *]{1,60}[ *]\w+\(|[A-Z_]{3,} = |==> .+ <==$"
)
_TITLE = re.compile(r"(#{1,5}|={1,5}) \S")
_RULE = re.compile(r"([=~^-])\1+$")
# The line above a section of settings, of help or of a report.
_SECTION = re.compile(r" {0,4}\S.*:$|\[\[?[\w.\"' -]+\]\]?$|[A-Z][A-Z ]{3,}$|==> .+ <==$")
_MAX_SAMPLED_LINES, _MAX_JUDGED_LINES = 2000, 50_000
# A log that ends in this many lines of something else only led up to them.
_REPORT_LINES = 25


def is_logged(line: str) -> bool:
    """Whether the line reads as a program's report of its progress."""
    return bool(_LOG_LINE.match(line[:300]))


def is_sentence(line: str) -> bool:
    return len(_STOP_WORD.findall(line, 0, 300)) > 1


def unquoted(lines: list[str]) -> list[str]:
    """Returns the start of each line's own text. What Markdown quotes between fences is made blank."""
    texts = []
    is_fenced = False
    for line in lines:
        text = _LINE_NUMBER.sub("", line[:300])
        texts.append("" if is_fenced else text)
        is_fenced ^= text.lstrip().startswith("```")
    return texts


def kind_of(lines: list[str]) -> TextKind:
    """Judges the text by a sample of its lines, or of its first ones if it is very long."""
    lines = lines[:_MAX_JUDGED_LINES]
    texts = [text for text in unquoted(lines)[:: len(lines) // _MAX_SAMPLED_LINES + 1] if text.strip()]

    def share(test: Callable[[str], object]) -> float:
        return sum(bool(test(text)) for text in texts) / len(texts)

    # Very long lines are minified or encoded, unless they are paragraphs.
    if not texts or sum(map(len, lines)) > (30_000 if share(is_sentence) > 0.5 else 3000) * len(lines):
        return "log"
    prefix = find_prefix(texts)
    # A history of commits or events has times too, but unlike a log it seldom says the same thing twice.
    templates = Templates([(text, 1) for text in texts])
    repeats_itself = len({templates.of(text) for text in texts}) * 3 < len(texts)
    are_logged = [
        is_logged(text) or is_logged(prefix.sub("", text, count=1)) or (repeats_itself and bool(_TIMED.match(text)))
        for text in texts
    ]
    logged = sum(are_logged) / len(texts)
    code, prose = share(_CODE_LINE.match), share(is_sentence)
    if logged <= 0.05 and code + prose >= 0.3 and share(_MACHINE_WORDS.search) <= 0.55 * min(code + prose, 1):
        return "source" if code > 0.4 and sum(bool(DEFINITION.match(text)) for text in texts) > 2 else "prose"
    is_counting = len({re.sub(r"\d+", "", text) for text in texts}) * 20 < len(texts) and not share(_SECTION.match)
    # A plain word before a colon is likelier to be a field's name than a task's.
    is_from_tasks = has_tasks(texts) and share(lambda text: task_of(text).isalpha()) < 0.5
    ends_in_report = sum(are_logged[-_REPORT_LINES:]) < 2
    is_log = (logged - prose > 0.25 and not ends_in_report) or ((is_counting or is_from_tasks) and prose < 0.3)
    return "log" if is_log else "other"


def headings_of(lines: list[str], kind: TextKind) -> dict[int, int]:
    """Returns the depth of each definition in source, or of each title or section in other text, by its index."""
    texts = unquoted(lines)
    if kind == "source":
        return {i: indent_of(text.expandtabs(4)) for i, text in enumerate(texts) if DEFINITION.match(text)}
    depths = {}
    for i, (above, text, below) in enumerate(zip(["", *texts], texts, [*texts[1:], ""], strict=False)):
        if title := _TITLE.match(text):
            depths[i] = len(title[1])
        elif text[:1].strip() and _RULE.match(below) and len(below) >= min(len(text), 5):
            depths[i] = "=-~^".index(below[0]) + 1
        elif text and ((_RULE.match(above) and i - 2 not in depths) or _SECTION.match(text)):
            depths[i] = 6 + indent_of(text) + is_sentence(text)
    return depths
