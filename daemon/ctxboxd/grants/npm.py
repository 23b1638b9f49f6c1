"""The grant for the registries of the user's npm, pnpm and yarn."""

import re
import tempfile
from string import Template

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools, hosts_in_settings, line_redactor, without_comments

_PNPM_FOLDERS = ("~/.config/pnpm", "$XDG_CONFIG_HOME/pnpm", "~/Library/Preferences/pnpm")
_FILES = (
    *("~/.npmrc", "~/.yarnrc.yml", "$NPM_CONFIG_USERCONFIG"),
    *(f"{folder}/{name}" for folder in _PNPM_FOLDERS for name in ("rc", "auth.ini")),
)
_SETTINGS = ("~/.yarnrc", *(f"{folder}/config.yaml" for folder in _PNPM_FOLDERS))
# The copy keeps pnpm's layout settings. If they differed, pnpm would install the project's packages anew.
_REDACT = line_redactor(
    "npm",
    r"(?:@[\w.-]+:)?registry|npmRegistryServer|prefix|cache|save-prefix|fetch-[\w-]+|node-?[lL]inker|[\w-]+-dir|\w+Folder"
    r"|(?:public-)?hoist-pattern(?:\[\])?|(?:package-)?import-method|(?:min|minimum)-release-age",
)
# Without these, `config get` makes npm look for an update and write a log, and Corepack download a package manager.
_NO_SIDE_EFFECTS = {"npm_config_update_notifier": "false", "npm_config_logs_max": "0", "COREPACK_ENABLE_NETWORK": "0"}


def _hosts(user: UserTools) -> list[str]:
    def registry_of(program: str, key: str = "registry") -> list[str]:
        # Even `config get` makes a cache folder, which mustn't appear in HOME.
        with tempfile.TemporaryDirectory() as cache:
            variables = _NO_SIDE_EFFECTS | {"npm_config_cache": cache, "YARN_CACHE_FOLDER": cache}
            return re.findall(URL_HOST, user.ask(program, "config", "get", key, **variables))

    settings = Template(without_comments(user.read(*_FILES, *_SETTINGS))).safe_substitute(user.env)
    hosts = registry_of("npm") or registry_of("pnpm")
    # yarn names its own default even where it would use the registry in .npmrc.
    if not re.search(r"(?m)^\s*registry\s*=", settings):
        hosts += registry_of("yarn") or registry_of("yarn", "npmRegistryServer")
    return [
        *hosts,
        *hosts_in_settings(settings, r"""(?i)registry(server)?["']?\s*[=: ]"""),
        *hosts_in_settings(user.env_text, r"(?i)^(p?npm_config|yarn)_\S*registry\w*="),
    ]


GRANT = Grant(
    "npm",
    env=(
        *("NPM_TOKEN", "NODE_AUTH_TOKEN", "NPM_CONFIG_*", "npm_config_*", "pnpm_config_*"),
        *("YARN_NPM_*", "YARN_REGISTRY"),
    ),
    files=_FILES,
    discover_hosts=_hosts,
    settings=_SETTINGS,
    stand_ins={file: _REDACT for file in _FILES if not file.endswith("auth.ini")},
    stand_in_variables={"NPM_CONFIG_USERCONFIG": ("$NPM_CONFIG_USERCONFIG", "~/.npmrc")},
    downloaders=r"p?np[mx]|yarn|corepack|bunx|bun (?:add|i|install|update|x)",
    failed_download=r"npm (?:ERR!|error) code (?:ENOTCACHED|E403|EAI_AGAIN|ENOTFOUND|ECONN\w+)"
    r"|ERR_PNPM_\w*(?:FETCH|OFFLINE)|yarnpkg\.com/\S*docs/cli/(?:add|install|upgrade)|YN0001: .*RequestError"
    r"|Failed to resolve \S+ in package mirror|error: \w+ downloading (?:package manifest|tarball)",
)
