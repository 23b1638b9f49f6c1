"""The Cargo registries that the user has set up or used."""

import glob
import os
import re

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools


def _hosts(user: UserTools) -> list[str]:
    folder = user.env.get("CARGO_HOME", f"{user.home}/.cargo")
    indexes = glob.glob(f"{glob.escape(folder)}/registry/index/*-*/config.json")
    used = [os.path.basename(os.path.dirname(index)).rpartition("-")[0] for index in indexes]
    return [*used, *re.findall(URL_HOST, user.read(f"{folder}/config.toml", *indexes))]


GRANT = Grant(
    "cargo",
    env=("CARGO_REGISTRY_*", "CARGO_REGISTRIES_*"),
    files=("~/.cargo/credentials.toml", "~/.cargo/credentials", "$CARGO_HOME/credentials.toml"),
    named_hosts=_hosts,
)
