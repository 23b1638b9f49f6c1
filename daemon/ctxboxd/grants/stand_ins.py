"""Copies of hidden settings files without their logins, for tools that won't start if they can't read theirs.

Only what is known to be harmless is kept.
"""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

# Some registries put the token in the address, so a path must be made of plain words.
_PLAIN_PATH = re.compile(r"(?:/(?:[a-z]{1,14}\d?(?:[-_.][a-z]{1,14}\d?)*)?)*")
_SECRET = re.compile(r"(?i)pass|token|secret|key|auth|credential")
# No ordinary setting is longer, and looking for addresses in a line takes quadratic time.
_LONGEST_LINE = 2000
NOTICE = "ctxbox has left logins out of this copy. For the real file, the user can run `ctxbox grant {}`."


class StandIn(NamedTuple):
    text: str
    # Whether nothing was left out, so that the real file may be shown where no mount can put this in its place.
    is_whole: bool = False


# Takes the real file's text, and gives None where that isn't in the expected form.
Redact = Callable[[str], StandIn | None]


def is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url.lower() if url.isupper() else url)
    except ValueError:
        return False
    return "@" not in parts.netloc and not parts.query and bool(_PLAIN_PATH.fullmatch(parts.path))


def keeping_lines(grant: str, keys: str) -> Redact:
    """For files with one setting on a line. It keeps those that are true or false, or whose key matches `keys`."""

    def is_harmless(line: str) -> bool:
        if len(line) > _LONGEST_LINE:
            return False
        if re.fullmatch(r"\[[a-z]+\]\s*", line):
            return True
        setting = re.fullmatch(r"""([@\w]\S*?)(?:\s*=\s*|:\s+)(.*?)\s*""", line)
        if not setting or _SECRET.search(line) or line.endswith("\\"):
            return False
        are_plain = all(map(is_plain_url, re.findall(r"""\w+://[^\s"']*?(?=:?(?:[\s"']|$))""", line)))
        return are_plain and bool(
            setting[2].strip("\"'").lower() in ("true", "false")
            or re.fullmatch(keys, setting[1], re.IGNORECASE)
        )

    def redact(text: str) -> StandIn | None:
        lines = [line for line in text.removeprefix("\ufeff").splitlines() if line.strip() not in ("", "---")]
        if lines and not any(re.match(r"[#;\[]|\S+\s*=|\S+:(\s|$)", line) for line in lines):
            return None
        # People leave an old login in a comment.
        kept = [*filter(is_harmless, (re.sub(r"\s[#;].*", "", line) for line in lines))]
        notice = [f"# {NOTICE.format(grant)}"] if kept != lines else []
        return StandIn("".join(f"{line}\n" for line in (*notice, *kept)), kept == lines)

    return redact
