"""Makes stand-ins: redacted copies of settings files that are hidden because they may hold a login.

Some tools won't start if they can't read their settings. A copy keeps only what is known to be harmless.
"""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

# Some registries put the token in the address, so a path must be made of plain words.
_PLAIN_PATH = re.compile(r"(?:/(?:[a-z]{1,14}\d?(?:[-_.][a-z]{1,14}\d?)*)?)*")
_SECRET = re.compile(r"(?i)pass|token|secret|key|auth|credential")
# No ordinary setting is longer, and looking for addresses in a line takes quadratic time.
_MAX_LINE_LENGTH = 2000
NOTICE = "ctxbox has left logins out of this copy. For the real file, the user can run `ctxbox grant {}`."


class StandIn(NamedTuple):
    text: str
    # Whether nothing was left out. A backend that can't mount the copy may then show the real file.
    is_whole: bool = False


# Takes the real file's text and returns its stand-in, or None if the text isn't in the expected format.
Redact = Callable[[str], StandIn | None]


def is_plain_url(url: str) -> bool:
    """Returns whether a URL has no part that could hold a login or a token."""
    try:
        parts = urlsplit(url.lower() if url.isupper() else url)
    except ValueError:
        return False
    return "@" not in parts.netloc and not parts.query and bool(_PLAIN_PATH.fullmatch(parts.path))


def line_redactor(grant: str, keys: str) -> Redact:
    """Returns a redactor for files that have one setting on each line.

    It keeps the settings that are true or false, and those whose key matches the pattern `keys`.
    """

    def is_harmless(line: str) -> bool:
        if len(line) > _MAX_LINE_LENGTH:
            return False
        if re.fullmatch(r"\[[a-z]+\]\s*", line):
            return True
        setting = re.fullmatch(r"""([@\w]\S*?)(?:\s*=\s*|:\s+)(.*?)\s*""", line)
        if not setting or _SECRET.search(line) or line.endswith("\\"):
            return False
        urls = re.findall(r"""\w+://[^\s"']*?(?=:?(?:[\s"']|$))""", line)
        if not all(map(is_plain_url, urls)):
            return False
        key, value = setting.groups()
        return value.strip("\"'").lower() in ("true", "false") or bool(re.fullmatch(keys, key, re.IGNORECASE))

    def redact(text: str) -> StandIn | None:
        lines = [line for line in text.removeprefix("\ufeff").splitlines() if line.strip() not in ("", "---")]
        if lines and not any(re.match(r"[#;\[]|\S+\s*=|\S+:(\s|$)", line) for line in lines):
            return None
        # Comments are dropped too, because people leave old logins in them.
        kept = [*filter(is_harmless, (re.sub(r"\s[#;].*", "", line) for line in lines))]
        notice = [f"# {NOTICE.format(grant)}"] if kept != lines else []
        return StandIn("".join(f"{line}\n" for line in (*notice, *kept)), kept == lines)

    return redact
