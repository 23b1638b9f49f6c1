"""The module proxies and the checksum database of the user's Go."""

import re

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools

_SETTINGS = ("~/.config/go/env", "$XDG_CONFIG_HOME/go/env", "~/Library/Application Support/go/env", "$GOENV")


def _hosts(user: UserTools) -> list[str]:
    """Each answer is a list of URLs or of bare paths. The database may be followed by its key."""
    answers = user.ask("go", "env", "GOPROXY", "GOSUMDB", "GOPRIVATE", GOTOOLCHAIN="local")
    entries = (entry for entry in re.split(r"[\s,|]+", answers) if not entry.startswith("file:"))
    named = (re.match(URL_HOST, entry if "://" in entry else f"https://{entry}") for entry in entries)
    return [found[1] for found in named if found and re.search(r"[.:]\w+$", found[1])]


GRANT = Grant(
    "go",
    env=tuple("GOPROXY GOSUMDB GOPRIVATE GONOPROXY GONOSUMDB GOINSECURE GOENV".split()),
    named_hosts=_hosts,
    settings=_SETTINGS,
    downloaders=r"go",
    failed_download=r"module lookup disabled by GOPROXY=off|(?m:^go: .*(?:Get \"http|reading http))",
)
