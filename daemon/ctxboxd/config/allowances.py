"""Checks what the user is about to allow, and says what is dangerous about it. Call these from a thread."""

import os
import re
import stat

from ctxboxd.config.scope import Scope
from ctxboxd.grants.allowance import Allowance, Kind, quoted
from ctxboxd.network.addresses import HOST_PATTERN, allowed_hosts, kind_of_name
from ctxboxd.policy.built_in_rules import SYSTEM_FOLDERS
from ctxboxd.policy.outside import pattern_problem
from ctxboxd.policy.rules import Rule
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import expand_home, is_within, real_path, within_any
from ctxboxd.support.masking import is_secret
from ctxboxd.support.variables import matching_variables

# What is in these places of HOME is run or obeyed by programs outside the sandbox. A * stands for a space.
_OBEYED_IN_HOME = """.ssh .gnupg .gitconfig .profile .bashrc .bashrc.d .bash_profile .bash_login .bash_logout
    .bash_aliases .zshrc .zshenv .zprofile .zlogin .oh-my-zsh .xprofile .xinitrc .vimrc .vim .emacs.d .tmux.conf
    bin .local/bin .config/git .config/systemd .config/autostart .config/environment.d .config/fish .config/nvim
    .config/Code .config/direnv .local/share/applications .local/share/systemd .local/share/dbus-1 .vscode .claude
    .vscode-server .claude.json .codex .gemini .copilot .cursor .config/opencode Applications Library/LaunchAgents
    Library/Services Library/Scripts Library/Application*Support/Code"""
_OBEYED_ELSEWHERE = (*SYSTEM_FOLDERS, "/Applications", "/Library", "/opt/homebrew", "/var/spool", "/run")
_OBEYED_IN_A_CHECKOUT = re.compile(r"/\.(?:git|vscode|idea|claude|cursor|envrc|mcp\.json|ctxbox\.toml)(?:/|$)")
_RUNS_ANYTHING = re.compile(
    r"(?i)docker|podman|containerd|crio|colima|lima|orbstack|buildkit|lxd|incus|libvirt|snapd|dbus|/bus$|systemd"
    r"|\.X11-unix|wayland|sway|hypr|/tmux|/screen/|kitty|wezterm|nvim|emacs|vscode|launchd"
)
_HOLDS_A_LOGIN = re.compile(r"(?i)ssh|gpg|gnupg|keyring|agent|1password|secretive")
_DOCKER_PORTS, _DOCKER_VARIABLES = (2375, 2376), ("DOCKER_HOST", "CONTAINER_HOST")
_WHOLE_MACHINE = "Through it a script can run anything, so this opens the whole machine."
_LOGIN = "It holds a login, which a script could then use or print."


def checked(kind: Kind, text: str, scope: Scope) -> Allowance:
    """Returns the allowance for what the user typed, or raises Refusal with what is wrong."""
    allowance = spelled_out(kind, text, scope)
    value = allowance.value
    if kind == "host":
        if not re.fullmatch(HOST_PATTERN, value) or not 0 < (allowed_hosts([value])[0].port or 1) < 65536:
            raise Refusal(f"{quoted(text)} is not a host. Give a name, perhaps with a port, such as example.org:8443.")
        if kind_of_name(allowed_hosts([value])[0].host) == "forbidden":
            raise Refusal(f"{value} is a link-local or metadata address, which is never allowed.")
        if rule := rule_against_host(value, scope):
            raise Refusal(f"{value} is denied by {rule}, which this can't override. Change that rule.")
    elif kind == "env" and not re.fullmatch(r"[A-Za-z_][\w*]*", value, re.ASCII):
        raise Refusal("Give only the variable's name, such as DATABASE_URL. Jobs get the value that their caller has.")
    elif kind == "device" and value != "gpu":
        raise Refusal("The only device is `gpu`.")
    elif kind == "command" and (problem := pattern_problem(value)):
        raise Refusal(f"{quoted(text)} can't be listed: {problem}.")
    elif kind in ("read", "write", "socket"):
        _check_path(allowance, scope)
    return allowance


def spelled_out(kind: Kind, text: str, scope: Scope) -> Allowance:
    """Returns the form in which it is kept: a real path, a host without its URL, or a command with single spaces."""
    if kind == "loopback":
        if text:
            raise Refusal("`loopback` takes no value. To reach one port, run `ctxbox allow host localhost:PORT`.")
    elif not text.strip():
        raise Refusal(f"Say which {kind}, as in `ctxbox allow --help`.")
    if kind in ("read", "write", "socket"):
        path = real_path(os.path.join(scope.caller.cwd, expand_home(text, scope.caller.home)))
        return Allowance(kind, f"{path}/" if text.endswith("/") and not os.path.exists(path) else path)
    if kind == "host":
        text = re.sub(r"^\w+://(?:[^/]*@)?([^/?#]*).*", r"\1", text.strip())
    return Allowance(kind, " ".join((text.lower() if kind in ("host", "device") else text).split()))


def _check_path(allowance: Allowance, scope: Scope) -> None:
    kind, path = allowance.kind, os.path.normpath(allowance.value)
    decision = scope.config.policy.decide_path("Edit" if kind == "write" else "Read", path)
    if decision.rule:
        raise Refusal(f"{path} is covered by {decision.rule}, which this can't override. Change that rule.")
    if kind == "write":
        if within_any(path, scope.credential_paths()):
            raise Refusal(f"{path} holds a login, which scripts can never write. Change it in your terminal.")
    elif not os.path.exists(path):
        raise Refusal(f"{path} doesn't exist.{' Start its server first.' if kind == 'socket' else ''}")
    elif kind == "socket" and not stat.S_ISSOCK(os.stat(path).st_mode):
        raise Refusal(f"{path} is not a socket. Give the socket's own file, such as /run/postgresql/.s.PGSQL.5432.")


def rule_against_host(entry: str, scope: Scope) -> Rule | None:
    """Returns a deny that names the host. A deny of all fetches is about that tool, and says nothing of a host."""
    decision = scope.config.policy.decide_host(allowed_hosts([entry])[0].host)
    rule = decision.rule if decision.effect == "deny" else None
    return rule if rule and rule.argument not in (None, "*") else None


def make_missing(allowance: Allowance) -> Allowance:
    """Only what exists can be opened, so this makes a missing file or folder. Returns the allowance to keep."""
    if allowance.kind != "write":
        return allowance
    os.makedirs(os.path.dirname(allowance.value), exist_ok=True)
    if not os.path.lexists(allowance.value):
        os.close(os.open(allowance.value, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
    return allowance._replace(value=os.path.normpath(allowance.value))


def danger_of(allowance: Allowance, scope: Scope) -> str:
    """Returns a warning if it opens far more than it seems to. No editor asks the user for such a thing."""
    kind, value, env = *allowance, scope.caller.env
    if kind == "host":
        [entry] = allowed_hosts([value])
        engines = (re.match(r"(?:tcp|https?)://([^/]+)", env.get(name, "")) for name in _DOCKER_VARIABLES)
        named = allowed_hosts(engine[1] for engine in engines if engine)
        if entry.port in _DOCKER_PORTS or any(entry.covers(host, port or 2375) for host, port in named):
            return f"That is Docker's port. {_WHOLE_MACHINE}"
        if entry.port is None and kind_of_name(entry.host) == "loopback":
            return "Without a port, this opens every service on this machine."
    elif kind == "socket":
        if _RUNS_ANYTHING.search(value) or _is_named_in(value, env, *_DOCKER_VARIABLES):
            return _WHOLE_MACHINE
        if _HOLDS_A_LOGIN.search(value) or _is_named_in(value, env, "SSH_AUTH_SOCK"):
            return "It signs with your keys, so a script could log in as you."
    elif kind == "env":
        passed = {value: ""} | matching_variables(env, [value])
        return _LOGIN if any(is_secret(name, text) for name, text in passed.items()) else ""
    elif kind == "read":
        if within_any(value, scope.credential_paths()):
            return _LOGIN
        if is_within(real_path(scope.caller.home), value):
            return "It opens all of your home folder, apart from the logins that ctxbox knows of."
    elif kind == "write":
        return _danger_of_writing(os.path.normpath(value), scope)
    elif kind == "loopback":
        return (
            "macOS can't tell a script's own servers from the rest, so this opens every service on this machine: "
            "databases, debuggers, other jobs' proxies. Some of those can run anything or reach any host. Other "
            "programs can reach a script's server, and so may other machines if it listens on every address."
        )
    elif kind == "command":
        return (
            "It is unconfined: it has all of your files, logins and network, and no deny on a path binds it. If it "
            "runs or obeys the project's files, which an agent can edit, this opens the whole machine."
        )
    return ""


def obeyed_in(home: str) -> list[str]:
    """Returns the places in HOME whose files are run or obeyed by programs outside the sandbox."""
    return [f"{home}/{name}".replace("*", " ") for name in _OBEYED_IN_HOME.split()]


def is_obeyed(path: str, scope: Scope) -> bool:
    """Whether the path is, holds or lies in a place whose files are run outside the sandbox."""
    home, env = real_path(scope.caller.home), scope.caller.env
    places = obeyed_in(home)
    places += [*map(real_path, places)]  # Many people keep these in a folder of their own, behind links.
    places += (real_path(folder) for folder in scope.caller.search_path.split(":") if folder.startswith("/"))
    # A project's own environment is no more trusted than the project, wherever it is kept.
    own = [scope.workspace.root, *map(real_path, filter(None, [env.get("VIRTUAL_ENV")]))]
    places = [place for place in places if not within_any(place, own)]
    is_system = within_any(path, _OBEYED_ELSEWHERE) and not is_within(path, home)
    touches_one = any(is_within(path.removesuffix(".lock"), place) or is_within(place, path) for place in places)
    return is_system or touches_one or bool(_OBEYED_IN_A_CHECKOUT.search(path))


def _danger_of_writing(path: str, scope: Scope) -> str:
    if is_obeyed(path, scope):
        return "Programs outside the sandbox run or obey what is there, so this opens the whole machine."
    if any(is_within(login, path) for login in scope.credential_paths()):
        return "It holds logins. They stay hidden, but the settings beside them don't."
    if is_within(scope.workspace.project, path):
        return "It holds this project, and so any others beside it."
    return ""


def _is_named_in(path: str, env: dict[str, str], *names: str) -> bool:
    return any(real_path(env[name].removeprefix("unix://")) == path for name in names if env.get(name))
