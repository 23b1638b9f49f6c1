"""The ways in which test runners and linters head a failure. Many tools share each form."""

import re
from typing import Literal, NamedTuple


class Form(NamedTuple):
    # It may have the groups `name`, `place`, `level` and `message`.
    heading: re.Pattern[str]
    noun: Literal["failure", "finding"] = "failure"
    # The line at which the details stop. Without it, they stop where the indent returns to the heading's.
    end: re.Pattern[str] | None = None
    # A line near the heading that must be there too, and that may give the `name` or the `place`.
    second_line: re.Pattern[str] | None = None
    # Where the details come before the heading, the line that announced the test by its `name`.
    opener: re.Pattern[str] | None = None
    # Other text can look like a "possible" form, and a "summary" repeats what other forms say in full.
    certainty: Literal["certain", "possible", "summary"] = "certain"
    # Whether headings that follow each other share the details after the last.
    shares_details: bool = False


def _form(heading: str, end: str = "", second_line: str = "", opener: str = "", **others: object) -> Form:
    patterns = {"end": end, "second_line": second_line, "opener": opener}
    compiled = {name: re.compile(text) for name, text in patterns.items() if text}
    return Form(re.compile(heading))._replace(**compiled, **others)  # type: ignore[arg-type]


_PATH = r"(?:[A-Za-z]:)?(?:[^\s:()]{0,200}\.[A-Za-z]\w{0,9}|[\w./-]{0,200}[a-z]file)"
_LEVEL = r"(?i:(?:fatal )?error|warning|warn|info|style)"
_TIME = r"(?: [\[(]?[<\d. ]+m?s[\])]?)?"
_CLOSING_COUNTS = (
    r"(?:FAILURES!|ERRORS!|Tests: \d|--$|There w\w+ \d|Finished in |\d+ (?:runs|tests|specs?), )"
)
# A finding's details are indented, or stand beside a gutter, or are notes on it.
_AFTER_FINDING = rf"(?![ \t]|\d+ +\||\[\w+\]\s\s|{_PATH}:[\d:]+ note: )"

FORMS = (
    # ____ test_total ____
    _form(r"_+ (?!_ )(?P<name>\S.*) _+$", end=r"={3,}( |$)|!{3,} |-+ (?:coverage|generated)"),
    # ---- tests::total stdout ----
    _form(r"---- (?P<name>.+) stdout ----$", end=r"(?:failures|successes):$"),
    # --- FAIL: TestTotal (0.00s)
    _form(r"\s*--- FAIL: (?P<name>\S+)", opener=r"=== (?:RUN|CONT|NAME) +(?P<name>\S+)"),
    # [  FAILED  ] Cart.Total (0 ms)
    _form(r"\[  FAILED  \] (?P<name>[^\s,]+).* \(\d+ ms\)$", opener=r"\[ RUN +\] (?P<name>\S+)"),
    # FAIL: test_total (tests.Cart), above a rule
    _form(r"(?:FAIL|ERROR): (?P<name>\S.*)", end=r"={20,}$|Ran \d+ test", second_line=r"-{20,}$"),
    #  FAIL  cart.test.ts > total
    _form(r" +FAIL  +(?P<name>\S.* [>\[] .*)", end=r"⎯", shares_details=True),
    #   ● cart › total
    _form(r" +● (?!Console$)(?P<name>\S.*)"),
    # not ok 7 - total
    _form(r"\s*not ok \d+ (?:- )?(?!.*# (?i:todo|skip))(?P<name>.*)", end=r"\s*(?:ok |\.\.\.$|# Subtest|1\.\.)|[^\s#]"),
    # total(CartTest)  Time elapsed: 0 s  <<< FAILURE!
    _form(r"(?:\[ERROR\] )?(?P<name>[\w.$]+\S*) +(?:-- )?Time elapsed: .*<<< (?:FAILURE|ERROR)!", end=r"$|\["),
    # CartTest > total FAILED
    _form(r"(?P<name>\w\S* > .+) FAILED$"),
    #   Failed Cart.Total [3 ms]
    _form(r" +Failed (?P<name>\S.*) \[[<\d. ]+m?s\]$", end=r"$|\s+(?:Passed|Skipped) "),
    # Failure:, above the test's name
    _form(r"\s*(?:\d+\) )?(?:Failure|Error):$", end=r"$", second_line=r"(?P<name>[\w:]+#\S.*?)(?: \[(?P<place>.+)\])?:$"),
    # 1) cart total
    _form(r"\s*\d{1,4}\) (?P<name>\S.*)", end=rf"\s*(?:{_CLOSING_COUNTS}|[✓✔]|\d+ (?:passing|failed))", certainty="possible"),
    # ✖ total (3ms)
    _form(rf"\s*[✖✗✘✕×] (?!\d+ problem|failing tests)(?P<name>\S.*?){_TIME}$", end=r"\s*[✓✔▶ℹ]|\S", certainty="summary"),
    # FAILED tests/test_cart.py::test_total - assert 1 == 2
    _form(r"(?:FAILED|ERROR) (?P<name>\S+::.*?)(?: - (?P<message>.*))?$", certainty="summary"),
    # cart.c:3:9: error: message
    _form(
        rf"(?:\[(?P<level>{_LEVEL})\] )?(?P<place>{_PATH}(?::\d+(?::\d+)?|:\[\d+,\d+\]|\(\d+,\d+\)))"
        r"(?::| -)? (?!note: |in \S+$|\W*(?:required|instantiated) )(?P<message>\S.*)",
        end=_AFTER_FINDING, noun="finding", certainty="possible",
    ),
    #   3:9  error  message, below the file's name
    _form(
        rf"\s+(?P<place>\d+:\d+) +(?P<level>{_LEVEL}|✖|⚠) +(?P<message>\S.*)",
        end=r"^", noun="finding", certainty="possible",
    ),
    # error[E0382]: message, above an arrow to the place
    _form(
        r"(?P<message>(?:error|warning|[A-Z]+\d+|[a-z-]+(?=:))\b.+)",
        end=r"$", second_line=r"\s*(?:-->|┌─) (?P<place>\S+:\d+\S*)$", noun="finding", certainty="possible",
    ),
)  # fmt: skip

# Most lines are no heading, and one pattern tells that sooner than all of them.
ANY_HEADING = re.compile("|".join(re.sub(r"\?P<\w+>", "?:", form.heading.pattern) for form in FORMS))
