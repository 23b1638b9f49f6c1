"""GitHub's command line."""

import re

from ctxboxd.grants.grant import Grant, Login, UserTools

_PUBLIC = "github.com"
_FOLDERS = ("~/.config/gh", "$XDG_CONFIG_HOME/gh", "$GH_CONFIG_DIR")
# Runs' artifacts and logs come from these. A wildcard would also open anybody's own storage account.
_ARTIFACTS = tuple(f"productionresultssa{number}.blob.core.windows.net" for number in range(20))


def _hosts_file(user: UserTools) -> str:
    return user.read(*(f"{folder}/hosts.yml" for folder in _FOLDERS))


def _logins(user: UserTools) -> set[str]:
    """The hosts that the user has logged in to."""
    return set(re.findall(r"(?m)^([\w.-]+(?::\d+)?):\s*$", _hosts_file(user)))


def _current_host(user: UserTools) -> str:
    logins = _logins(user)
    return user.env.get("GH_HOST") or (logins.pop() if len(logins) == 1 else _PUBLIC)


def _token_variables(host: str) -> tuple[str, str]:
    is_run_by_github = host in (_PUBLIC, "github.localhost") or host.endswith(".ghe.com")
    return (
        ("GH_TOKEN", "GITHUB_TOKEN")
        if is_run_by_github
        else ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")
    )


def _rivals(user: UserTools) -> set[str]:
    """The other hosts to which gh would send the current one's token, if that were in a variable."""
    current = _current_host(user)
    return {host for host in _logins(user) - {current} if _token_variables(host) == _token_variables(current)}


def _login(user: UserTools) -> Login:
    names = _token_variables(host := _current_host(user))
    if any(map(user.env.get, names)):
        return Login()
    token = user.ask("gh", "auth", "token", "--hostname", host).strip()
    # gh ignores this variable, which is there so that the token is masked.
    name = "CTXBOX_GH_TOKEN" if _rivals(user) and token in _hosts_file(user) else names[0]
    return Login({name: token} if token else {})


def _hosts(user: UserTools) -> list[str]:
    current = _current_host(user)
    is_from_keyring = _rivals(user) and _token_variables(current)[0] in _login(user).env
    hosts = [current, *(_logins(user) - _rivals(user) if is_from_keyring else _logins(user))]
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
