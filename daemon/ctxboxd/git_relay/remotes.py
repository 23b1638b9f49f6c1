"""Finds where a checkout's remotes and submodules log in, for the user to approve. Call this from a thread."""

import re
from collections.abc import Iterator

from ctxboxd.git.config import GitConfig, settings_in
from ctxboxd.git.repository import claimed_layout
from ctxboxd.grants.ssh import destination_of
from ctxboxd.project import Caller
from ctxboxd.support.files import is_within, read_text_or_empty, real_path

_ADDRESS = re.compile(r"remote\..+\.(?:url|pushurl|lfsurl|lfspushurl)|submodule\..+\.url|lfs\.(?:url|pushurl)")
_SUBMODULE_PATH = re.compile(r"submodule\..+\.path")


def remote_destinations(checkout: str, caller: Caller) -> list[str]:
    found = map(destination_of, _addresses(checkout, caller, set()))
    return list(dict.fromkeys(str(destination) for destination in found if destination))


def _addresses(checkout: str, caller: Caller, seen: set[str]) -> Iterator[str]:
    """Yields each address as git would fetch from it and push to it, here and in the submodules."""
    if checkout in seen or not (layout := claimed_layout(checkout)):
        return
    seen.add(checkout)
    config = GitConfig(layout.git_dir, layout.common_dir, caller.home, caller.env)
    settings = [(each.name, each.value) for each in config.settings]
    names = {name for name, _ in settings}
    tracked = [
        pair for file in (".gitmodules", ".lfsconfig") for pair in settings_in(read_text_or_empty(f"{checkout}/{file}"))
    ]
    for name, url in (*settings, *(pair for pair in tracked if pair[0] not in names)):
        if _ADDRESS.fullmatch(name):
            yield _rewritten(url, settings, ".insteadof") or url
            if name.endswith(".url") and f"{name.removesuffix('url')}pushurl" not in names:
                yield _rewritten(url, settings, ".pushinsteadof")
    for name, path in tracked:
        if _SUBMODULE_PATH.fullmatch(name) and is_within(below := real_path(f"{checkout}/{path}"), checkout):
            yield from _addresses(below, caller, seen)


def _rewritten(url: str, settings: list[tuple[str, str]], key: str) -> str:
    """Applies the longest `url.BASE.KEY` that the address starts with. Returns "" if there is none."""
    rules = [(start, name[4 : -len(key)]) for name, start in settings if name.startswith("url.") and name.endswith(key)]
    matching = [rule for rule in rules if url.startswith(rule[0])]
    start, base = max(matching, key=lambda rule: len(rule[0]), default=(url, ""))
    return base + url.removeprefix(start)
