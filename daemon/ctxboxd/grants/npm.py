"""The user's npm registries."""

import re

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools


def _hosts(user: UserTools) -> list[str]:
    scoped = re.findall(r"(?m)^[^#;\n]*registry\s*=.*", user.read("~/.npmrc", "$NPM_CONFIG_USERCONFIG"))
    return re.findall(URL_HOST, "\n".join([user.ask("npm", "config", "get", "registry"), *scoped]))


GRANT = Grant(
    "npm",
    env=("NPM_TOKEN", "NODE_AUTH_TOKEN", "NPM_CONFIG_*", "npm_config_*", "YARN_NPM_*"),
    files=("~/.npmrc", "~/.yarnrc.yml", "$NPM_CONFIG_USERCONFIG"),
    named_hosts=_hosts,
)
