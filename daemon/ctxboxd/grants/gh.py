"""GitHub's command line."""

import re

from ctxboxd.grants.grant import Grant, Login, UserTools

_PUBLIC = "github.com"
_FOLDERS = ("~/.config/gh", "$XDG_CONFIG_HOME/gh", "$GH_CONFIG_DIR")
# Runs' artifacts and logs come from these. A wildcard would also open anybody's own storage account.
_ARTIFACTS = tuple(f"productionresultssa{number}.blob.core.windows.net" for number in range(20))


def _logins(user: UserTools) -> list[str]:
    """The hosts that the user has logged in to."""
    return re.findall(
        r"(?m)^([\w.-]+(?::\d+)?):\s*$", user.read(*(f"{folder}/hosts.yml" for folder in _FOLDERS))
    )


def _current_host(user: UserTools) -> str:
    logins = set(_logins(user))
    return user.env.get("GH_HOST") or (logins.pop() if len(logins) == 1 else _PUBLIC)


def _token_variables(host: str) -> tuple[str, str]:
    is_run_by_github = host in (_PUBLIC, "github.localhost") or host.endswith(".ghe.com")
    return (
        ("GH_TOKEN", "GITHUB_TOKEN")
        if is_run_by_github
        else ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")
    )


def _login(user: UserTools) -> Login:
    names = _token_variables(host := _current_host(user))
    if any(map(user.env.get, names)):
        return Login()
    token = user.ask("gh", "auth", "token", "--hostname", host).strip()
    return Login({names[0]: token} if token else {})


def _hosts(user: UserTools) -> list[str]:
    hosts = [_current_host(user), *_logins(user)]
    # There the API and the downloads are on subdomains.
    return [*hosts, *(f"*.{host}" for host in hosts if host.endswith(".ghe.com"))]


GRANT = Grant(
    "gh",
    env=("GH_*", "GITHUB_TOKEN", "GITHUB_ENTERPRISE_TOKEN"),
    files=_FOLDERS,
    hosts=(_PUBLIC, "*.github.com", "*.githubusercontent.com", *_ARTIFACTS),
    login=_login,
    named_hosts=_hosts,
    is_required=True,
    uses_keyring=True,
)
