"""Hints about git's logins and signatures. Each names the grant that would help."""

import re
from collections.abc import Iterator

from ctxboxd.git.repository import find_checkout
from ctxboxd.git_relay.remotes import remote_destinations
from ctxboxd.grants import gh, signing, ssh
from ctxboxd.grants.presets import ALL, PRESETS
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.remedies import blocked
from ctxboxd.network.addresses import LOOPBACK_NAMES, allowed_hosts, normal_host
from ctxboxd.runs.record import Note
from ctxboxd.support.files import read_text_or_empty
from ctxboxd.support.variables import expand_paths

_GIT_GAVE_UP = re.compile(
    r"Could not read from remote repository|fatal: (?:ssh variant|unable to fork)|batch request: "
)
_FROM_SSH = re.compile(
    r"(?m)\bssh: |Host key verification failed|Permission denied \(|cannot run ssh|No user exists for uid|\.ssh/"
    r"|Bad owner or permissions|ssh_config|^(?:\w+: )?socket: "
)
_ADDRESS = re.compile(r"""(?<![\w@./:-])(?:(?:git\+)?ssh://[^\s'"]+|[\w.-]{1,64}@[\w.-]{1,253}:[^\s'"]+)""")
_SIGNING_ERROR = re.compile(r"gpg failed to sign|failed to write commit object|unable to sign the tag|failed to sign")
_ABOUT_A_KEY = re.compile(r"(?i)gpg|\bkey\b|ssh|agent")
_VERIFYING_ERROR = re.compile(r"Can't check signature|Unable to open allowed keys file|gpg: Fatal: .*\.gnupg")
_VERIFIES = re.compile(r"\bgit\b.*(?:verify|show-signature|%G|tag -v)")
_USES_A_LOGIN = re.compile(r"\bgit\b.{0,200}\b(?:clone|fetch|pull|push|remote|submodule|commit|tag|merge|rebase)\b")
_NO_LOGIN = re.compile(r"(?:could not read (?:Username|Password) for|Authentication failed for) '(https?://[^'\s]+)'")
_UNREACHED = re.compile(r"unable to access '(https?://[^'\s]+)'")
_URL_HOST = re.compile(r"(https?)://(?:[^/]*@)?([\w.-]+)(?::(\d{1,5}))?")


def relay_failures(run: EndedRun) -> Iterator[Note]:
    """Says why the daemon refused to run ssh or a signer, or why one gave up."""
    yield from run.relay_failures


def _can_grant(run: EndedRun, name: str) -> bool:
    """Whether the project lacks that grant, and no custom grant has taken its name."""
    return name not in run.scope.config.grants and run.scope.settings.known_grants[name].is_relayed


def _ran_git(run: EndedRun) -> bool:
    """A script that succeeds may only have shown git's error, from a log."""
    return not run.succeeded or bool(_USES_A_LOGIN.search(run.code))


def ssh_grant_missing(run: EndedRun) -> Iterator[Note]:
    if not _GIT_GAVE_UP.search(run.output) or not _FROM_SSH.search(run.output) or not _ran_git(run):
        return
    if _can_grant(run, name := ssh.GRANT.name):
        checkout = find_checkout(run.scope.workspace.root) if run.scope.workspace.git else None
        remotes = remote_destinations(checkout, run.scope.caller) if checkout else []
        named = filter(None, map(ssh.destination_of, _ADDRESS.findall(f"{run.code[:10_000]}\n{run.output}")))
        others = [str(each) for each in named if str(each) not in remotes and each.host in run.output]
        yield blocked("git can't use ssh here", ("grant", name, *(("--host", others[0]) if others else ())))
    elif run.setup.relayed_git and run.setup.relayed_git.has_ssh and "GIT_SSH_COMMAND" in run.code:
        yield Note("sandbox", "a script's own GIT_SSH_COMMAND runs inside the sandbox, without keys; leave it as it is")


def signing_grant_missing(run: EndedRun) -> Iterator[Note]:
    if not _can_grant(run, signing.GRANT.name):
        return
    if _SIGNING_ERROR.search(run.output) and _ABOUT_A_KEY.search(run.output) and _ran_git(run):
        yield blocked("signing keys and their agents are closed to scripts", ("grant", signing.GRANT.name))
    elif _VERIFYING_ERROR.search(run.output) and _VERIFIES.search(run.code):
        yield blocked("the keys that verify signatures are closed to scripts", ("grant", signing.GRANT.name))


def login_grant_missing(run: EndedRun) -> Iterator[Note]:
    if (url := _NO_LOGIN.search(run.output)) and _ran_git(run) and (grant := _login_grant(run, url[1])):
        yield blocked("git has no login here", ("grant", grant))


def grant_for_unreached(run: EndedRun, host: str) -> str | None:
    """Returns the grant that would open the `HOST[:PORT]` which git couldn't reach, and log in there too."""
    name = normal_host(re.sub(r":\d+$", "", host))
    names = LOOPBACK_NAMES if name in LOOPBACK_NAMES else (name,)
    urls = (url for url in _UNREACHED.findall(run.output) if (found := _URL_HOST.match(url)) and found[2] in names)
    return next((grant for url in urls if (grant := _login_grant(run, url, needs_login=True))), None)


def _login_grant(run: EndedRun, url: str, needs_login: bool = False) -> str | None:
    """Chooses `gh` for GitHub if the user has logged in with it, and otherwise `git`. Returns None if it is granted."""
    caller, grants = run.scope.caller, run.scope.config.grants
    if ALL in grants or not (found := _URL_HOST.match(url)):
        return None
    host, port = found[2], int(found[3] or (443 if found[1] == "https" else 80))

    def covers(name: str) -> bool:
        return any(each.covers(host, port) for each in allowed_hosts(run.scope.settings.known_grants[name].hosts))

    def text_of(name: str, file: str = "") -> str:
        paths = expand_paths(PRESETS[name].files, caller.env, caller.home)
        return "\n".join(read_text_or_empty(path + file) for path in paths)

    has_token = any(map(caller.env.get, ("GH_TOKEN", "GITHUB_TOKEN")))
    is_stored = re.search(rf"[@\s]{re.escape(host)}(?![\w.-])", text_of("git"))
    if (has_token and covers(gh.GRANT.name)) or re.search(
        rf"(?m)^{re.escape(host)}:", text_of(gh.GRANT.name, "/hosts.yml")
    ):
        names = [gh.GRANT.name, *(["git"] if is_stored else [])]
    else:
        # A host that the user has no login for needs only to be allowed.
        names = ["git"] if is_stored or not needs_login else []
    return next((name for name in names if name not in grants), None)
