"""The repositories of the user's Composer."""

import os
import tempfile
from pathlib import Path

from ctxboxd.grants.grant import Grant, UserTools, hosts_in_settings
from ctxboxd.grants.stand_ins import NOTICE, StandIn

_FOLDERS = ("~/.composer", "~/.config/composer", "$XDG_CONFIG_HOME/composer", "$COMPOSER_HOME")
_LOGINS = tuple(f"{folder}/auth.json" for folder in _FOLDERS)


def _hosts(user: UserTools) -> list[str]:
    """Composer writes to its folder when it is asked, so it is asked about a copy."""
    own = next(filter(None, (user.read(f"{folder}/config.json") for folder in reversed(_FOLDERS))), "{}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes(os.fsencode(own))
        quietly = {
            "COMPOSER_HOME": folder,
            "COMPOSER_DISABLE_NETWORK": "1",
            "COMPOSER_CACHE_DIR": "/dev/null",
        }
        listing = user.ask(
            "composer", "config", "--global", "--list", "--no-plugins", "--no-interaction", **quietly
        )
    return hosts_in_settings(listing, r"^\[repositories\..*\.url\]")


def _without_logins(text: str) -> StandIn | None:
    return StandIn(f'{{"_comment": "{NOTICE.format("composer")}"}}\n') if "{" in text[:10] else None


GRANT = Grant(
    "composer",
    env=("COMPOSER_*",),
    files=_LOGINS,
    named_hosts=_hosts,
    settings=tuple(f"{folder}/config.json" for folder in _FOLDERS),
    failed_read=r"json_decode\(\): Argument #1 .* bool given in \S+/Composer/",
    downloaders=r"composer",
    failed_download=r"curl error \d+ while downloading|Network disabled, request canceled|In CurlDownloader\.php"
    r"""|The "http\S+" file could not be downloaded""",
    stand_ins=dict.fromkeys(_LOGINS, _without_logins),
)
