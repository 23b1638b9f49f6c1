"""The sources and mirrors of the user's RubyGems and Bundler."""

import re

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools, hosts_in_settings, variables_as_settings
from ctxboxd.grants.stand_ins import keeping_lines

_CONFIG = ("$BUNDLE_USER_CONFIG", "$BUNDLE_USER_HOME/config", "~/.bundle/config")
_REDACT = keeping_lines("bundler", r"BUNDLE_(?:PATH|BIN|JOBS|RETRY|WITH|WITHOUT|(?:BUILD|MIRROR|GEM)__\S+)")


def _hosts(user: UserTools) -> list[str]:
    settings = f"{user.read(*_CONFIG)}\n{variables_as_settings(user.env)}"
    # A login's key is its host, with two underscores for a dot and three for a dash.
    logins = re.findall(r"""(?m)^BUNDLE_([A-Z0-9_]+__[A-Z]{2,})(?:: |=)["']?[^\s:/]+:[^/\s]""", settings)
    return [
        *re.findall(URL_HOST, user.ask("gem", "sources", "--list")),
        *hosts_in_settings(settings, r"^BUNDLE_MIRROR__"),
        *(key.replace("___", "-").replace("__", ".").lower() for key in logins),
    ]


GRANT = Grant(
    "bundler",
    env=("BUNDLE_*", "GEM_HOST_API_KEY"),
    files=(*_CONFIG, "~/.gem/credentials", "~/.local/share/gem/credentials"),
    named_hosts=_hosts,
    settings=("~/.gemrc", "~/.config/gem/gemrc", "/etc/gemrc"),
    stand_in_variable=("BUNDLE_USER_CONFIG", _CONFIG),
    downloaders=r"gem|bundler? (?:add|install|lock|update)",
    failed_download=r"Could not (?:fetch specs from|reach host|download gem)|Bundler::HTTPError"
    r"|Gem::RemoteFetcher::\w+Error|Unable to download data from|rubygems/search\?q=Failed\+to\+open\+TCP",
    stand_ins=dict.fromkeys(_CONFIG, _REDACT),
)
