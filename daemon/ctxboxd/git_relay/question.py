"""Works out what the user is asked to approve for the grants `ssh` and `signing`. Call this from a thread."""

from typing import NamedTuple

from ctxboxd.config.store import Config
from ctxboxd.git.repository import find_checkout
from ctxboxd.git_relay.job_setup import key_lists
from ctxboxd.git_relay.remotes import remote_destinations
from ctxboxd.git_relay.settings import UserSettings
from ctxboxd.git_relay.signing_key import project_settings, signing_key
from ctxboxd.grants import signing, ssh
from ctxboxd.support.errors import Refusal


class Question(NamedTuple):
    """What a grant gives, in words, and what a yes stores with it."""

    text: str
    hosts: list[str]
    git_settings: dict[str, str] | None = None


def granted_destinations(config: Config) -> list[str]:
    name = ssh.GRANT.name
    return [*ssh.with_usual_user(config.settings.known_grants[name].hosts), *config.added_hosts.get(name, ())]


def relay_question(name: str, config: Config, user: UserSettings, hosts: list[str], is_everywhere: bool) -> Question:
    if name == ssh.GRANT.name:
        return _about_ssh(config, user, hosts)
    if hosts:
        raise Refusal(f"The grant {signing.GRANT.name} has no hosts. Leave out --host.")
    return _about_signing(user, is_everywhere)


def _about_ssh(config: Config, user: UserSettings, hosts: list[str]) -> Question:
    for host in hosts:
        if not ssh.parse_destination(host):
            raise Refusal(f"{host!r} is not a host for ssh. Give [USER@]HOST[:PORT], such as git@example.org:2222.")
    checkout = find_checkout(user.workspace.root) if user.workspace.git else None
    new = [*(remote_destinations(checkout, user.caller) if checkout else ()), *ssh.with_usual_user(hosts)]
    listed = ", ".join(dict.fromkeys([*granted_destinations(config), *new])) or "none yet; add one with --host"
    lines = [
        "  git's fetch and push as you, for every repository that your ssh can reach at these hosts",
        f"  hosts: {listed}",
        "  Your ssh runs outside the sandbox. Your keys and your agent stay closed.",
    ]
    if "core.sshcommand" in user.of_project:
        lines.append("  The repository's own core.sshCommand won't be used. Put its options in ~/.ssh/config.")
    return Question("\n".join(lines), new)


def _about_signing(user: UserSettings, is_everywhere: bool) -> Question:
    # One repository's settings mustn't choose the key for all the others.
    approved = {} if is_everywhere else project_settings(user)
    found = signing_key(user, approved)
    if found.kind != "ssh":
        default = found.committer
    else:
        default = found.default_key_command and f"the first that `{found.default_key_command}` prints"
    lines = [
        "  your signature on any commit or tag that it makes",
        f"  key: {found.key or default or 'none yet; set user.signingKey'}",
        f"  program: {found.programs.get(found.kind, 'none, as gpg.format is unknown')}",
        *(f"  from this repository's config, as it is now: {name} = {value}" for name, value in approved.items()),
        *(f"  public keys, to verify signatures: {path}" for path in key_lists(user).values()),
        "  The program runs outside the sandbox. Your keys and your agent stay closed.",
    ]
    return Question("\n".join(lines), [], approved)
