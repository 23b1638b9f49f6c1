"""The module proxies and the checksum database of the user's Go."""

import re

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools

_SETTINGS = ("~/.config/go/env", "$XDG_CONFIG_HOME/go/env", "~/Library/Application Support/go/env", "$GOENV")


def _hosts(user: UserTools) -> list[str]:
    proxies, _, checksums = user.ask("go", "env", "GOPROXY", "GOSUMDB", GOTOOLCHAIN="local").partition("\n")
    # The database is given as NAME, NAME+KEY or NAME+KEY URL.
    database = re.findall(URL_HOST, checksums) or re.findall(r"^[\w-]+(?:\.[\w-]+)+", checksums)
    return [*re.findall(URL_HOST, proxies), *database]


GRANT = Grant(
    "go",
    env=tuple("GOPROXY GOSUMDB GOPRIVATE GONOPROXY GONOSUMDB GOINSECURE GOENV".split()),
    named_hosts=_hosts,
    settings=_SETTINGS,
    failed_download=r"module lookup disabled by GOPROXY=off|(?m:^go: .*(?:Get \"http|reading http))",
)
