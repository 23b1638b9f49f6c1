"""Tells from the text of a shell's command how far its exit code and its output can be trusted. No I/O."""

import re

from ctxboxd.jobs.hints.other_runs import MAX_PARSED_CHARS

_VIEWERS = "cat|head|tail|nl|sed|awk|[ef]?grep|rg|find|ls|wc|sort|uniq|cut|tr|diff|jq|echo|printf|cd|pwd|true"
_VIEWER = re.compile(rf"\s*(?:$|(?:{_VIEWERS}|git (?:--no-pager )?(?:log|show|diff|grep|blame|status))(?!\S))")
_VIEWERS_ERROR = re.compile(rf"(?m)^(?:\S*/)?(?:{_VIEWERS}|[gm]awk|bash|zsh|\(eval\)|fatal|error|warning):.*")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_STARTS_ANOTHER = re.compile(r"[$<>]\(|-exec|-ok")
_SEPARATOR = re.compile(r"[|;\n]|(?<!>)&(?!>)")
_GOES_ON_AFTER_A_FAILURE = re.compile(r"[|;\n]")


def only_shows_text(command: str) -> bool:
    """Whether it only reads and searches, so that an error in its output is most likely a file's content."""
    if len(command) > MAX_PARSED_CHARS or _STARTS_ANOTHER.search(command):
        return False
    return all(map(_VIEWER.match, _SEPARATOR.split(_QUOTED.sub("_", command))))


def errors_of_viewers(output: str) -> str:
    """Returns the lines that such a command's programs printed about themselves."""
    return "\n".join(_VIEWERS_ERROR.findall(output))


def may_hide_a_failure(command: str) -> bool:
    """Whether it may exit with 0 after a failure, as `make 2>&1 | tail` and `make; echo $?` do."""
    return bool(_GOES_ON_AFTER_A_FAILURE.search(_QUOTED.sub("_", command[:MAX_PARSED_CHARS].strip())))
