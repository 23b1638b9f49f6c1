"""The grant for git over HTTPS."""

import os
import re
from urllib.parse import quote, unquote

from ctxboxd.git.config import possible_settings, user_config_files
from ctxboxd.grants.grant import URL_HOST, Grant, Login, LoginWithStandIns, UserTools
from ctxboxd.network.addresses import allowed_hosts
from ctxboxd.network.tokens import ANY_USER, Token, stand_in_for
from ctxboxd.support.variables import expand_paths

_STORES = ("~/.git-credentials", "~/.config/git/credentials", "$XDG_CONFIG_HOME/git/credentials")
_NETRC = "~/.netrc"
# After a login, git tells each credential helper to store it, and the store can't be written from a sandbox. So
# this helper replaces the user's own: it passes `get` on to them, and ignores everything else.
_READ_ONLY_HELPER = (
    '!f() { rest=${GIT_CONFIG_PARAMETERS#"$CTXBOX_GIT_HELPERS"}; '
    '[ "$1" = get ] && GIT_CONFIG_PARAMETERS=${rest# } git credential fill || cat >/dev/null; }; f'
)
# With stand-ins, this helper has the logins that are in files.
_STORE_HELPER = '!f() { [ "$1" = get ] && git credential-store --file "$CTXBOX_GIT_LOGINS" get || cat >/dev/null; }; f'
# Git asks this program last. For its answer the proxy asks the user's own helpers, so that no keychain is opened
# until a script needs it.
_ASKPASS = f'#!/bin/sh\ncase $1 in Username*) echo {ANY_USER} ;; *) echo "$CTXBOX_GIT_PASSWORD" ;; esac\n'
# It captures the scheme, the user, the password and the host. git's store writes a port's colon as %3a.
_URL_WITH_LOGIN = re.compile(r"(?i)(https?)://([^/\s:@]*)(?::([^/\s@]*))?@([\w.-]+(?:(?::|%3a)\d+)?)")
_NETRC_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|\S+')
# It captures a section's address, or the last word of a header that logs in.
_SECTION_OR_HEADER = re.compile(
    r"""(?im)^\s*\[(?:http\s+"(.*?)")?"""
    r"""|extraheader\s*=\s*"?[\w-]*(?:authorization|token|key):.*?([^\s"]+)"?[ \t]*(?:[#;].*)?\r?$"""
)
# A user's name is no secret, but a token may stand in its place, and the password is then a dummy.
_TOKEN_AS_USER = re.compile(r"(?=.*\d)[\w-]{20,}")
_DUMMY_PASSWORD = re.compile(r"(?:x(?:-oauth-\w+)?)?")


def _settings_variables(*helpers: str) -> str:
    return " ".join(f"'credential.helper={helper}'" for helper in ("", *helpers))


def _login(_: UserTools) -> Login:
    return Login(dict.fromkeys(("GIT_CONFIG_PARAMETERS", "CTXBOX_GIT_HELPERS"), _settings_variables(_READ_ONLY_HELPER)))


def _hosts(user: UserTools) -> list[str]:
    return re.findall(URL_HOST, re.sub(r"(?im)%3a(?=\d+(?:/|$))", ":", user.read(*_STORES)))


def hosts_of_one_login(host: str) -> list[str]:
    """One login to GitHub covers its API, uploads, LFS and raw files."""
    if host == "github.com":
        return [host, "*.github.com", "raw.githubusercontent.com", "media.githubusercontent.com"]
    return [host, f"*.{host}"] if host == "github.localhost" or host.endswith(".ghe.com") else [host]


class _Swapper:
    """Puts stand-ins in the text of the files that hold git's logins. Each is for its own host."""

    def __init__(self, granted: list[str]) -> None:
        self.granted, self.tokens = granted, list[Token]()

    def _stand_in(self, real: str, host: str | None) -> str:
        entries = allowed_hosts(self.granted if host is None else hosts_of_one_login(host))
        self.tokens.append(Token(stand_in_for(real), real, entries))
        return self.tokens[-1].stand_in

    def _login(self, user: str, password: str, host: str | None) -> tuple[str, str]:
        return (
            self._stand_in(user, host) if _TOKEN_AS_USER.fullmatch(user) else user,
            password if _DUMMY_PASSWORD.fullmatch(password) else self._stand_in(password, host),
        )

    def in_urls(self, text: str) -> str:
        def swapped(url: re.Match[str]) -> str:
            scheme, user, password, host = url.groups()
            place = unquote(host) + (":80" if scheme.lower() == "http" and ":" not in unquote(host) else "")
            user, stand_in = self._login(user, unquote(password or ""), place)
            return f"{scheme}://{user}{'' if password is None else f':{stand_in}'}@{host}"

        return _URL_WITH_LOGIN.sub(swapped, text)

    def in_config(self, text: str) -> str:
        host = None

        def swapped(found: re.Match[str]) -> str:
            nonlocal host
            if found[2] is None:
                host = next(iter(re.findall(URL_HOST, found[1] or "")), None)
                return found[0]
            return found[0].replace(found[2], self._stand_in(found[2], host))

        return _SECTION_OR_HEADER.sub(swapped, self.in_urls(text))

    def in_netrc(self, text: str) -> tuple[str, str]:
        """Returns the file, and its logins as lines of git's store. Its `default` is for the granted hosts."""
        words = iter(word.strip('"') for word in _NETRC_WORD.findall(re.sub(r"(?m)^\s*#.*", "", text)))
        entries: list[dict[str, str]] = [{}]
        for word in words:
            if word in ("machine", "default"):
                entries.append({})
            if word in ("machine", "login", "password"):
                entries[-1][word] = next(words, "")
        netrc, store = "", ""
        for entry in (entry for entry in entries[1:] if entry.get("password")):
            machine = entry.get("machine")
            login, password = self._login(entry.get("login", ""), entry["password"], machine)
            netrc += f"{f'machine {machine}' if machine else 'default'} login {login} password {password}\n"
            hosts = [machine] if machine else [host for host in self.granted if "*" not in host]
            store += "".join(f"https://{quote(login, safe='')}:{password}@{host}\n" for host in hosts)
        return netrc, store


def _users_settings(user: UserTools) -> list[tuple[str, str]]:
    return possible_settings(user_config_files(user.home, user.env), user.home).entries


def _needs_real_token(user: UserTools) -> str:
    """The proxy has no client certificate, and always checks the server's."""
    for name, value in _users_settings(user):
        is_unchecked = name.endswith(".sslverify") and value.lower() in ("false", "no", "off", "0")
        if name.startswith("http.") and (is_unchecked or name.endswith(".sslcert")):
            return f"ctxbox can't make git's connections with your setting {name}"
    return ""


def _with_stand_ins(user: UserTools, hosts: dict[str, list[str]]) -> LoginWithStandIns:
    swapper = _Swapper(hosts["git"])
    stores = {path: swapper.in_urls(user.read(path)) for path in expand_paths(_STORES, user.env, user.home)}
    netrc, from_netrc = swapper.in_netrc(user.read(_NETRC))
    configs = {path: swapper.in_config(user.read(path)) for path in user_config_files(user.home, user.env)}
    # A line that isn't a login with a stand-in in it may be a secret in some other form.
    stand_ins = [token.stand_in for token in swapper.tokens]
    for path, text in stores.items():
        stores[path] = "".join(f"{line}\n" for line in text.splitlines() if any(each in line for each in stand_ins))
    # `gh auth setup-git` makes gh the helper for its hosts, and a job's git no longer runs the user's helpers itself.
    from_helpers = Token(
        stand_in_for("the helpers' password"), "", allowed_hosts([*hosts["git"], *hosts.get("gh", ())])
    )
    # Beside another helper, the store may be out of date. Then the choice is left to the git outside.
    helpers = {value for name, value in _users_settings(user) if re.fullmatch(r"credential\.(?:.*\.)?helper", name)}
    stored = "".join(stores.values()) if helpers <= {"store", ""} else ""
    parameters = f"{_settings_variables(_STORE_HELPER)} 'credential.interactive=true'"
    login = Login(
        {"GIT_CONFIG_PARAMETERS": parameters, "CTXBOX_GIT_PASSWORD": from_helpers.stand_in},
        {"CTXBOX_GIT_LOGINS": from_netrc + stored, "GIT_ASKPASS": _ASKPASS},
    )
    copies = stores | configs | {os.path.join(user.home, _NETRC[2:]): netrc}
    return LoginWithStandIns([*swapper.tokens, from_helpers], login, copies)


GRANT = Grant(
    "git",
    env=("GIT_AUTHOR_*", "GIT_COMMITTER_*", "GIT_SSL_CAINFO", "GIT_CONFIG_GLOBAL"),
    files=(*_STORES, _NETRC),
    hosts=("github.com", "gitlab.com", "bitbucket.org", "codeberg.org"),
    login=_login,
    with_stand_ins=_with_stand_ins,
    needs_real_token=_needs_real_token,
    stand_in_variables={"NETRC": (_NETRC,)},
    discover_hosts=_hosts,
    settings=("~/.gitconfig", "~/.config/git/config", "$XDG_CONFIG_HOME/git/config"),
)
