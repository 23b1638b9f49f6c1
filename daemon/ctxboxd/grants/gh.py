"""The grant for gh, GitHub's command line."""

import re

from ctxbox.system import SYSTEM
from ctxboxd.grants.git import hosts_of_one_login
from ctxboxd.grants.grant import Grant, Login, LoginWithStandIns, UserTools, without_comments
from ctxboxd.network.addresses import allowed_hosts
from ctxboxd.network.tokens import Token, stand_in_for

_PUBLIC = "github.com"
_FOLDERS = ("~/.config/gh", "$XDG_CONFIG_HOME/gh", "$GH_CONFIG_DIR")
# Runs' artifacts and logs come from these. A wildcard would also open anybody's own storage account.
_ARTIFACTS = tuple(f"productionresultssa{number}.blob.core.windows.net" for number in range(20))
_USUAL_HOSTS = (_PUBLIC, "*.github.com", "*.githubusercontent.com", *_ARTIFACTS)
_TOKEN_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")
# These capture a host with its indented lines in hosts.yml, and a token in those.
_HOSTS_BLOCK = re.compile(r"(?m)^([\w.-]+(?::\d+)?):[ \t\r]*\n((?:[ \t].*\n?|\r?\n)*)")
_STORED_TOKEN = re.compile(r"""oauth_token:[ \t]*["']?([^\s"']+)""")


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
    return _with_subdomains([current, *reachable])


def _with_subdomains(hosts: list[str]) -> list[str]:
    """On ghe.com, the API and the downloads are on subdomains."""
    return [*hosts, *(f"*.{host}" for host in hosts if host.endswith(".ghe.com"))]


def _with_stand_ins(user: UserTools, hosts: dict[str, list[str]]) -> LoginWithStandIns:
    """Gives gh a folder of its own, which has a stand-in for each host's token, even one that is in the keyring."""
    current, logged_in = _current_host(user), _logged_in_hosts(user)
    # The user has added these to the grant, so they are for the login that is in use.
    added = [host for host in hosts["gh"] if host not in (*_USUAL_HOSTS, *_with_subdomains([current, *logged_in]))]
    tokens: list[Token] = []

    def stand_in(real: str, *for_hosts: str) -> str:
        covered = [each for host in for_hosts for each in hosts_of_one_login(host)]
        tokens.append(
            Token(stand_in_for(real), real, allowed_hosts([*covered, *(added if current in for_hosts else ())]))
        )
        return tokens[-1].stand_in

    env = {"GH_NO_UPDATE_NOTIFIER": "1"}
    for name in filter(user.env.get, _TOKEN_VARIABLES):
        readers = [host for host in (current, *sorted(logged_in), _PUBLIC) if name in _token_variables(host)]
        env[name] = stand_in(user.env[name], *(readers[:1] or added))

    blocks = {found[1]: found[2] for found in _HOSTS_BLOCK.finditer(without_comments(_hosts_file(user)))}
    logins = ""
    for host in dict.fromkeys([current, *blocks]):
        block = blocks.get(host, "")
        for stored in _STORED_TOKEN.findall(block):
            block = re.sub(rf"(?<=[\s\"']){re.escape(stored)}(?![^\s\"'])", stand_in(stored, host), block)
        indent = found[0] if (found := re.match(r"[ \t]+", block)) else "    "
        is_in_variable = any(name in env for name in _token_variables(host))
        real = "" if is_in_variable else user.ask("gh", "auth", "token", "--hostname", host).strip()
        if real and not re.search(rf"(?m)^{indent}oauth_token:", block):
            block = f"{indent}oauth_token: {stand_in(real, host)}\n{block}"
        if real and host == current and not _hosts_sharing_token(user):
            env[_token_variables(host)[0]] = stand_in(real, host)
        logins += f"{host}:\n{block}" if block else ""
    # A recent gh won't start unless it finds a version here, or can write one.
    settings = user.read(*(f"{folder}/config.yml" for folder in _FOLDERS))
    settings += "" if re.search(r"(?m)^version:", settings) else '\nversion: "1"\n'
    files = {"GH_CONFIG_DIR/hosts.yml": logins, "GH_CONFIG_DIR/config.yml": settings}
    return LoginWithStandIns(tokens, Login(env, files), {})


GRANT = Grant(
    "gh",
    env=("GH_*", "GITHUB_TOKEN", "GITHUB_ENTERPRISE_TOKEN"),
    files=_FOLDERS,
    hosts=_USUAL_HOSTS,
    login=_login,
    with_stand_ins=_with_stand_ins,
    needs_real_token=lambda _: "gh trusts only the keychain's authorities on a Mac" if SYSTEM.has_keychain else "",
    discover_hosts=_hosts,
    is_required=True,
    uses_keyring=True,
)
