"""Chooses the variables of a shell's command: all of the caller's, except for secrets. No I/O."""

import re
from collections.abc import Iterable
from functools import lru_cache

from ctxboxd.grants.grant import Grant
from ctxboxd.grants.presets import PRESETS
from ctxboxd.index.secret_values import mask_secrets
from ctxboxd.support.masking import is_secret
from ctxboxd.support.variables import matching_variables

_SECRET_NAME = re.compile(r"(?i)_pwd$|private|webhook|bearer|jwt|salt|_headers$|connection_?string|^(?:op|bw)_session")
_SWITCH = re.compile(r"(?i)|[01]|true|false")
_LONG_HEX = re.compile(r"(?i)[0-9a-f]{32,}")
_NAMES_A_VERSION = re.compile(r"(?i)sha|hash|commit|rev|digest|_id$")
# With this, a `ctxbox` in the sandbox would try to start a daemon there.
_NEVER = ("CTXBOX_HOME",)
# A job gets these if the caller lacks them, but a shell must act as the caller's own does.
_DEFAULTS = ("PYTHONUNBUFFERED", "LANG")


@lru_cache(2048)
def _may_be_secret(name: str, value: str) -> bool:
    if _SWITCH.fullmatch(value):
        return False
    if is_secret(name, value) or (_SECRET_NAME.search(name) and name != "GOPRIVATE"):
        return True
    if _LONG_HEX.fullmatch(value):
        return not _NAMES_A_VERSION.search(name)
    line = f"{name}={value}"
    return not value.startswith("/") and mask_secrets(".env", line) != line


def without_secrets(env: dict[str, str], grants: Iterable[Grant]) -> dict[str, str]:
    """Leaves out what looks like a secret, and what the user has put in a grant of their own."""
    named = [pattern for grant in grants for pattern in (*grant.tokens, *(() if grant.name in PRESETS else grant.env))]
    withheld = {*matching_variables(env, named), *_NEVER}
    return {name: value for name, value in env.items() if name not in withheld and not _may_be_secret(name, value)}


def shell_environment(
    callers: dict[str, str], of_job: dict[str, str], granted: dict[str, str], grants: Iterable[Grant]
) -> dict[str, str]:
    """Returns a job's environment with the rest of the caller's added."""
    own = {name: value for name, value in of_job.items() if name in callers or name not in _DEFAULTS}
    return own | without_secrets(callers, grants) | granted | {"HOME": of_job["HOME"]}
