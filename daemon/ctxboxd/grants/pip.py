"""The user's Python package index."""

import re

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools


def _hosts(user: UserTools) -> list[str]:
    """An index may serve its files from another host, which only its own pages name."""
    if not re.search(r"\b(pip3?|uvx?|poetry|pdm|pipx|tox|twine)\b", user.code):
        return []
    pages = user.ask("pip3", "index", "versions", "pip", "-vv", "--no-input", "--disable-pip-version-check")
    return re.findall(rf"(?m)^\s*(?:Found link|Fetched page|Getting page) {URL_HOST}", pages)


GRANT = Grant(
    "pip",
    env=("PIP_*", "UV_*", "TWINE_*"),
    files=("~/.pypirc", "~/.config/pip", "$XDG_CONFIG_HOME/pip", "~/.pip", "$PIP_CONFIG_FILE"),
    named_hosts=_hosts,
)
