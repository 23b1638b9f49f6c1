"""Tells a script that left a process running how to keep one. No I/O."""

import re

from ctxboxd.jobs.prepare import Request

# Many tools leave a helper for a moment, so the script must also show that it meant to leave something.
_AMPERSAND = r"(?<![&|<>])&(?![&>])"
_STARTS_ONE = re.compile(
    rf"{_AMPERSAND}|\b(?:nohup|setsid|Popen|spawn\w*|fork|[Ss]tart)\b|daemon|detach|\.sh\b"
)
_ENDS_ONE = re.compile(r"\b(?:p?kill\w*|terminate)\b")
_LINE_IN_BACKGROUND = re.compile(rf"(?m){_AMPERSAND}[ \t]*$")


def left_running(request: Request, left: int | None) -> list[str]:
    """`left` is the number of processes, where the supervisor could count them."""
    code, is_shell = request.code, request.language.syntax is None
    if request.session:
        # A session's helpers, such as a pool or a browser, are there for its later calls.
        if left and is_shell and re.search(_AMPERSAND, code) and not re.search(r"\bwait\b", code):
            return ["note: what `&` left running is paused between calls; for a server, use `background`"]
        return []
    if left is None:
        left = is_shell and bool(_LINE_IN_BACKGROUND.search(code)) and not re.search(r"\bwait\b", code)
    if not left or not _STARTS_ONE.search(code) or _ENDS_ONE.search(code):
        return []
    remedy = "keep it in the foreground of a `background` job" if request.background else "use `background`"
    return [f"note: a process that the script left running was ended with it; to keep one going, {remedy}"]
