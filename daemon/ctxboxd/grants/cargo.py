"""The Cargo registries that the user has set up or used."""

import glob
import os
import re

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools, hosts_in_settings, variables_as_settings
from ctxboxd.support.variables import listed_variables


def _hosts(user: UserTools) -> list[str]:
    folder = user.env.get("CARGO_HOME", f"{user.home}/.cargo")
    indexes = glob.glob(f"{glob.escape(folder)}/registry/index/*-*/config.json")
    used = [os.path.basename(os.path.dirname(index)).rpartition("-")[0] for index in indexes]
    variables = variables_as_settings(listed_variables(user.env, ["CARGO_REGISTRIES_*"]))
    settings = f"{user.read(f'{folder}/config.toml', f'{folder}/config')}\n{variables}"
    return [
        *used,
        *re.findall(URL_HOST, user.read(*indexes)),
        *hosts_in_settings(settings, r"(?i)(index|registry)\s*="),
    ]


GRANT = Grant(
    "cargo",
    env=("CARGO_REGISTRY_*", "CARGO_REGISTRIES_*"),
    files=("~/.cargo/credentials.toml", "~/.cargo/credentials", "$CARGO_HOME/credentials.toml"),
    named_hosts=_hosts,
    downloaders=r"cargo",
    failed_download=r"you're using offline mode|offline mode \(via `--offline|but --offline was specified"
    r"|failed to update registry `|failed to (?:get|download) (?:from )?`",
)
