"""The grant for the package indexes of the user's pip, uv and Poetry."""

import re
import sys

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools, hosts_in_settings, line_redactor, without_comments

# Runs pip from the wheel that comes with Python, for a user whose only pip is in a project's environment.
_BUNDLED_PIP = """import ensurepip, glob, runpy, sys, sysconfig
for folder in filter(None, (sysconfig.get_config_var("WHEEL_PKG_DIR"), ensurepip.__path__[0] + "/_bundled")):
    sys.path += glob.glob(glob.escape(folder) + "/pip-*.whl")
runpy.run_module("pip", run_name="__main__")"""
_PIPS = (("pip3",), ("pip",), (sys.executable, "-I", "-c", _BUNDLED_PIP))
_CONFIG_FOLDERS = ("~/.config", "$XDG_CONFIG_HOME", "~/Library/Application Support")
_PIP_SETTINGS = (
    "$PIP_CONFIG_FILE",
    *(f"{folder}/pip/pip.conf" for folder in reversed(_CONFIG_FOLDERS)),
    "~/.pip/pip.conf",
)
_REDACT = line_redactor("pip", r"index[-_]url|trusted[-_]host|cache[-_]dir|retries|timeout")
_UV_SETTINGS = (*(f"{folder}/uv/uv.toml" for folder in (*_CONFIG_FOLDERS, "/etc")), "$UV_CONFIG_FILE")
_POETRY_FOLDERS = (*(f"{folder}/pypoetry" for folder in _CONFIG_FOLDERS), "$POETRY_CONFIG_DIR")
_POETRY_SETTINGS = tuple(f"{folder}/config.toml" for folder in _POETRY_FOLDERS)


def _pip_hosts(user: UserTools) -> list[str]:
    """Returns the hosts of pip's indexes. The default index is stated only in pip's help."""
    for pip in _PIPS:
        if usage := user.ask(*pip, "install", "--help", COLUMNS="1000", PIP_NO_COLOR="1"):
            index = re.findall(rf"(?s)--index-url <url>.{{,200}}?\(default\s+{URL_HOST}", usage)
            settings = user.ask(*pip, "config", "list", PIP_DISABLE_PIP_VERSION_CHECK="1")
            return [*index, *hosts_in_settings(settings, r"\.(extra-index-url|index-url|find-links)=")]
    return []


def _uv_hosts(user: UserTools) -> list[str]:
    settings = f"{without_comments(user.read(*_UV_SETTINGS))}\n{user.env_text}"
    named = hosts_in_settings(settings, r"""^UV_\w*(INDEX|LINKS)\w*=|(?<!publish-)\b(url|find-links)\s*=|^\s*["']""")
    if re.search(r"(?m)^(UV_DEFAULT_INDEX|UV_INDEX_URL|\s*index-url\s*)=|\bdefault\s*=\s*true", settings):
        return named
    usage = user.ask("uv", "pip", "install", "--help")
    return [*named, *re.findall(rf"by\s+default:\s+<{URL_HOST}", usage)]


def _hosts(user: UserTools) -> list[str]:
    poetry_settings = f"{user.read(*_POETRY_SETTINGS)}\n{user.env_text}"
    poetry_hosts = hosts_in_settings(poetry_settings, r"^POETRY_REPOSITORIES_\w+=|\burl\s*=")
    return [*_pip_hosts(user), *_uv_hosts(user), *poetry_hosts]


GRANT = Grant(
    "pip",
    env=("PIP_*", "UV_*", "TWINE_*", "POETRY_HTTP_BASIC_*", "POETRY_PYPI_TOKEN_*", "POETRY_REPOSITORIES_*"),
    files=(
        *("~/.pypirc", "~/.config/pip", "$XDG_CONFIG_HOME/pip", "~/.pip", *_PIP_SETTINGS),
        *(f"{folder}/auth.toml" for folder in _POETRY_FOLDERS),
        "~/.local/share/uv/credentials",
    ),
    discover_hosts=_hosts,
    settings=(
        *("/etc/pip.conf", "/etc/xdg/pip/pip.conf", *_UV_SETTINGS, *_POETRY_SETTINGS),
        *(f"{folder}/{name}/config.toml" for folder in _CONFIG_FOLDERS for name in ("pdm", "hatch")),
    ),
    stand_in_variables={"PIP_CONFIG_FILE": _PIP_SETTINGS},
    downloaders=r"pip[\d.]*|__pip-runner__|uvx?|poetry|pdm|pipenv|hatch",
    failed_download=r"Retrying \(Retry\(total=\d.* after connection broken|Could not install packages due to an"
    r"|Failed to (?:fetch: `?http|download `\S+`)|All attempts to connect to \S+ failed"
    r"|[Nn]etwork (?:connectivity is|was) disabled|No matching distribution found for|error: connection-failed",
    stand_ins=dict.fromkeys(_PIP_SETTINGS, _REDACT),
)
