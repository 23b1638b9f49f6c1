"""The formats in which test runners, compilers and linters print a failure. Many tools share each format."""

import re
from dataclasses import dataclass
from re import compile as pattern
from typing import Literal

MAX_HEADING_LENGTH = 1000


@dataclass(frozen=True, eq=False)
class FailureFormat:
    """One format of a failure's heading, with the rules for finding the details that belong to it."""

    # The heading's pattern may have the groups `name`, `location`, `level` and `message`.
    heading: re.Pattern[str]
    noun: Literal["failure", "finding"] = "failure"
    # The line at which the details stop. Without it, they stop where the indent returns to the heading's.
    end: re.Pattern[str] | None = None
    # Whether details that begin indented stop with their indent, although the format has an `end`.
    may_indent: bool = False
    # A line just below the heading that must be there too. It may give the `name` or the `location`.
    second_line: re.Pattern[str] | None = None
    # Where the details come before the heading, the line that announced the test by its `name`.
    opener: re.Pattern[str] | None = None
    # Whether headings that follow each other share the details after the last.
    shares_details: bool = False
    # Whether a name can go on in further indented lines, the last of which ends in a colon.
    has_nested_name: bool = False
    # Whether the file's name is on a line of its own above the headings, as ESLint prints it.
    stands_under_file: bool = False
    # Whether the heading also stands above tests that didn't fail, so that the details must tell.
    needs_evidence: bool = False
    # Whether the heading always means that the run failed. A finding doesn't: good builds print them too.
    is_certain: bool = True
    # Whether runners use this format to list what they say in full elsewhere.
    is_summary: bool = False


_PATH = r"(?:[A-Za-z]:)?(?:[^\s:()]{0,200}\.[A-Za-z]\w{0,9}|[\w./-]{0,200}[a-z]file)"
# A path may have spaces only if a line, a column and a level follow it.
_SPACED_PATH = r"[\w./][\w ./-]{1,200}\.\w{1,4}(?=:\d+:\d+: (?:error|warning))"
_LOCATION = rf"(?P<location>(?:{_PATH}|{_SPACED_PATH})(?::\d+(?::\d+)?|:\[\d+,\d+\]|\(\d+,\d+\)))"
_LEVEL = r"(?i:(?:fatal )?error|warning|warn|info|style)"
_CLOSING_COUNTS = r"FAILURES!|ERRORS!|Tests: \d|--$|There w\w+ \d|Finished in |\d+ (?:runs|tests|specs?|pass|failed)"

# The comment above each format shows a heading.
FORMATS = (
    # ____ test_total ____
    FailureFormat(
        pattern(r"_+ (?!_ )(?P<name>\S.*) _+$"),
        end=pattern(r"={3,}( |$)|!{3,} |-+ (?:coverage|generated)"),
        needs_evidence=True,
    ),
    # ---- tests::total stdout ----
    FailureFormat(
        pattern(r"---- (?P<name>.+) stdout ----$"), end=pattern(r"(?:failures|successes):$"), needs_evidence=True
    ),
    # --- FAIL: TestTotal (0.00s)
    FailureFormat(pattern(r"\s*--- FAIL: (?P<name>\S+)"), opener=pattern(r"=== (?:RUN|CONT|NAME) +(?P<name>\S+)")),
    # [  FAILED  ] Cart.Total (0 ms)
    FailureFormat(
        pattern(r"\[  FAILED  \] (?P<name>[^\s,]++).* \(\d+ ms\)$"), opener=pattern(r"\[ RUN +\] (?P<name>\S+)")
    ),
    # FAIL: test_total (tests.Cart), above a rule
    FailureFormat(
        pattern(r"(?:FAIL|ERROR): (?P<name>\S.*)"),
        end=pattern(r"={20,}$|Ran \d+ test"),
        second_line=pattern(r"-{20,}$"),
    ),
    #  FAIL  cart.test.ts > total
    FailureFormat(pattern(r" +FAIL  +(?P<name>\S.* [>\[] .*)"), end=pattern(r"⎯"), shares_details=True),
    #   ● cart › total
    FailureFormat(pattern(r" +● (?!Console$)(?P<name>\S.*)"), needs_evidence=True),
    # not ok 7 - total
    FailureFormat(
        pattern(r"\s*not ok \d+ (?:- )?(?!.*# (?i:todo|skip))(?P<name>.*)"),
        end=pattern(r"\s*(?:ok |\.\.\.$|# Subtest|1\.\.)|[^\s#]"),
    ),
    # total(CartTest)  Time elapsed: 0 s  <<< FAILURE!
    FailureFormat(
        pattern(r"(?:\[ERROR\] )?(?P<name>[\w$]\S*+) +(?:-- )?Time elapsed: .*<<< (?:FAILURE|ERROR)!"),
        end=pattern(r"$|\["),
    ),
    # CartTest > total FAILED
    FailureFormat(pattern(r"(?P<name>\w\S*+ > .+) FAILED$")),
    # Failure:, above the test's name
    FailureFormat(
        pattern(r"\s*(?:\d+\) )?(?:Failure|Error):$"),
        end=pattern(r"$"),
        second_line=pattern(r"(?P<name>[\w:]+#\S.*?)(?: \[(?P<location>.+)\])?:$"),
    ),
    # 1) cart total
    FailureFormat(
        pattern(r"\s*\d{1,4}\) (?P<name>\S.*)"),
        end=pattern(rf"\s*(?:{_CLOSING_COUNTS}|[✓✔])"),
        may_indent=True,
        has_nested_name=True,
        needs_evidence=True,
        is_certain=False,
    ),
    # ✖ total (3ms)
    FailureFormat(
        pattern(r"\s*[✖✗✘✕×] (?!\d+ problem|failing tests)(?P<name>\S.*?)(?: \(?[\d.]+ ?m?s\)?)?$"),
        needs_evidence=True,
        is_certain=False,
        is_summary=True,
    ),
    # FAILED tests/test_cart.py::test_total - assert 1 == 2
    FailureFormat(pattern(r"(?:FAILED|ERROR) (?P<name>\S+::.*?)(?: - (?P<message>.*))?$"), is_summary=True),
    # cart.c:3:9: error: message
    FailureFormat(
        pattern(
            rf"(?:#*\[(?P<level>{_LEVEL})\] ?)?{_LOCATION}(?::| -)? "
            r"(?!note: |in \S+$|\W*(?:required|instantiated) )(?P<message>\S.*)"
        ),
        "finding",
        # The details are indented, or stand beside a gutter, or are notes.
        end=pattern(rf"(?![ \t]|\d+ +\||\[\w+\]\s\s|{_PATH}:[\d:]+ note: )"),
        is_certain=False,
    ),
    #   3:9  error  message, below the file's name
    FailureFormat(
        pattern(rf"\s+(?P<location>\d+:\d+) +(?P<level>{_LEVEL}|✖|⚠) +(?P<message>\S.*)"),
        "finding",
        end=pattern(r"^"),
        stands_under_file=True,
        is_certain=False,
    ),
    # error[E0382]: message, above an arrow to the location
    FailureFormat(
        pattern(r"(?P<message>(?:error|warning|[A-Z]+\d+|[a-z]+-[a-z-]+(?=:))\b.+)"),
        "finding",
        end=pattern(r"$"),
        second_line=pattern(r"\s*(?:-->|┌─) (?P<location>\S+:\d+\S*)$"),
        is_certain=False,
    ),
)

# Most lines aren't headings, and one combined pattern rules them out faster than each pattern in turn.
_ANY_HEADING = pattern("|".join(re.sub(r"\?P<\w+>", "?:", fmt.heading.pattern) for fmt in FORMATS))


def may_be_heading(text: str) -> bool:
    return bool(_ANY_HEADING.match(text, 0, MAX_HEADING_LENGTH))
