"""The grant for gh, GitHub's command line."""

import re

from ctxboxd.grants.grant import Grant, Login, UserTools

_PUBLIC = "github.com"
_FOLDERS = ("~/.config/gh", "$XDG_CONFIG_HOME/gh", "$GH_CONFIG_DIR")
# Runs' artifacts and logs come from these. A wildcard would also open anybody's own storage account.
_ARTIFACTS = tuple(f"productionresultssa{number}.blob.core.windows.net" for number in range(20))


def _hosts_file(user: UserTools) -> str:
    return user.read(*(f"{folder}/hosts.yml" for folder in _FOLDERS))


def _logged_in_hosts(user: UserTools) -> set[str]:
    return set(re.findall(r"(?m)^([\w.-]+(?::\d+)?):\s*$", _hosts_file(user)))


def _current_host(user: UserTools) -> str:
    logins = _logged_in_hosts(user)
    return user.env.get("GH_HOST") or (logins.pop() if len(logins) == 1 else _PUBLIC)


def _token_variables(host: str) -> tuple[str, str]:
    """Returns the variables in which gh looks for a host's token."""
    if host in (_PUBLIC, "github.localhost") or host.endswith(".ghe.com"):
        return "GH_TOKEN", "GITHUB_TOKEN"
    return "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN"


def _hosts_sharing_token(user: UserTools) -> set[str]:
    """Returns the other hosts to which gh would send the current host's token, if that were in a variable."""
    current = _current_host(user)
    return {host for host in _logged_in_hosts(user) - {current} if _token_variables(host) == _token_variables(current)}


def _login(user: UserTools) -> Login:
    host = _current_host(user)
    names = _token_variables(host)
    if any(map(user.env.get, names)):
        return Login()
    token = user.ask("gh", "auth", "token", "--hostname", host).strip()
    if not token:
        return Login()
    if _hosts_sharing_token(user) and token in _hosts_file(user):
        # gh finds the token in its file. It ignores this variable, which only gets the token masked in output.
        return Login({"CTXBOX_GH_TOKEN": token})
    return Login({names[0]: token})


def _hosts(user: UserTools) -> list[str]:
    current = _current_host(user)
    reachable = _logged_in_hosts(user)
    sharing = _hosts_sharing_token(user)
    if sharing and _token_variables(current)[0] in _login(user).env:
        # A token from the keyring has to go in a variable, so the hosts that would also receive it stay closed.
        reachable -= sharing
    hosts = [current, *reachable]
    # On ghe.com, the API and the downloads are on subdomains.
    return [*hosts, *(f"*.{host}" for host in hosts if host.endswith(".ghe.com"))]


GRANT = Grant(
    "gh",
    env=("GH_*", "GITHUB_TOKEN", "GITHUB_ENTERPRISE_TOKEN"),
    files=_FOLDERS,
    hosts=(_PUBLIC, "*.github.com", "*.githubusercontent.com", *_ARTIFACTS),
    login=_login,
    discover_hosts=_hosts,
    is_required=True,
    uses_keyring=True,
)
