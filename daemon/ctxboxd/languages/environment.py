"""A job's environment: those of the caller's variables that are listed, and caches that it may write."""

import os
from collections.abc import Callable, Iterable

from ctxboxd.languages.language import Language
from ctxboxd.languages.table import LANGUAGES
from ctxboxd.launcher.command import isolated_python
from ctxboxd.project.caller import Caller
from ctxboxd.support.variables import listed_variables

_COMMON = """PATH HOME USER LOGNAME TERM TZ LANG LANGUAGE LOCALE_ARCHIVE XDG_CONFIG_HOME XDG_DATA_HOME
    LD_LIBRARY_PATH SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE CONDA_PREFIX JAVA_HOME
    SDKROOT DEVELOPER_DIR ASDF_DIR ASDF_DATA_DIR MISE_DATA_DIR MISE_CONFIG_DIR"""
_PASSED = frozenset(" ".join([_COMMON, *(language.passed_variables for language in LANGUAGES)]).split())
_PASSED_PATTERNS = ("LC_*", "ASDF_*_VERSION", "MISE_*_VERSION")


def job_environment(
    caller: Caller,
    extra: Iterable[str],
    granted: dict[str, str],
    cache: str,
    is_online: Callable[[Language], bool],
) -> dict[str, str]:
    env = {name: value for name, value in caller.env.items() if name in _PASSED}
    env |= listed_variables(caller.env, (*_PASSED_PATTERNS, *extra)) | granted
    env |= {"HOME": caller.home, "XDG_CACHE_HOME": cache}
    env.setdefault("PATH", "/usr/local/bin:/usr/bin:/bin")
    if not env.keys() & {"LANG", "LC_ALL", "LC_CTYPE"}:
        env["LANG"] = "C.UTF-8"
    # Output that is still in a buffer would be lost at a timeout.
    env.setdefault("PYTHONUNBUFFERED", "1")
    for language in LANGUAGES:
        by_network = language.online_variables if is_online(language) else language.offline_variables
        added = language.tool_variables | by_network
        env |= {name: value.format(cache=cache) for name, value in added.items()}
    return env


def lending_commands(
    own: Language, code: str, caller_env: dict[str, str], env: dict[str, str]
) -> list[list[str]]:
    """Commands that lend the user's package caches to the project, for tools that can't use a read-only one.

    They must run in the sandbox, because scripts can plant links in the project's cache.
    """
    loans = (loan for each in LANGUAGES for loan in each.loans(code, each is own, caller_env, env))
    needed = (loan for loan in loans if loan.source != loan.target and os.path.isdir(loan.source))
    return [[*isolated_python("ctxboxd.launcher.mirror"), *loan] for loan in needed]
