"""Decides what the user's key may sign for a job. Call these from a thread."""

import os
import re

from ctxboxd.git.config import expand_path
from ctxboxd.git_relay.channel import Request
from ctxboxd.git_relay.job_side import DEFAULT_KEY, SIGNERS
from ctxboxd.git_relay.settings import UserSettings
from ctxboxd.git_relay.signing_key import SigningKey
from ctxboxd.git_relay.ssh_command import NotGranted
from ctxboxd.grants.signing import GRANT
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import real_path

_ID = r"(?:[0-9a-f]{40}|[0-9a-f]{64})\n"
_PERSON = r"[^<>\n]*<[^<>\n]*> \d+ [+-]\d{4}\n"
_OTHER_HEADERS = r"(?>(?:[\w-]* .*\n)*)"
_COMMIT = rf"tree {_ID}(?:parent {_ID})*author {_PERSON}committer {_PERSON}"
_TAG = rf"object {_ID}type (?:commit|tag|tree|blob)\ntag .+\ntagger {_PERSON}"
_OBJECT_START = re.compile(rf"(?:{_COMMIT}|{_TAG}){_OTHER_HEADERS}\n".encode())
_GNUPG_FILES = ("gpg.conf", "gpgsm.conf", "gpg-agent.conf", "common.conf")
# A signature that a job chose must not make gpg fetch or import a key.
_VERIFYING = ("--batch", "--no-auto-key-retrieve", "--no-auto-key-import", "--keyid-format=long", "--status-fd=1")


def checked_object(request: Request) -> bytes:
    """Returns the payload if it is a commit or a tag. A signature on anything else could pass for a release's."""
    payload = request.payload.encode("latin-1", errors="replace")
    if b"\0" in payload or not _OBJECT_START.match(payload):
        raise Refusal("the user's key signs and verifies only git's commits and tags for a script, and this is neither")
    return payload


def _other_key() -> Refusal:
    return NotGranted("git asked for another signing key than the one that was granted", ("grant", GRANT.name))


def _no_key() -> Refusal:
    return Refusal("the user's git config names no signing key; they can set user.signingKey")


def _gnupg_program(kind: str, key: SigningKey, user: UserSettings) -> str:
    folder = user.environment().get("GNUPGHOME") or f"{user.caller.home}/.gnupg"
    for name in _GNUPG_FILES:
        user.check_safe(os.path.join("/", folder, name), "gpg's config")
    return user.program(key.programs[kind])


def gpg_sign_command(request: Request, key: SigningKey, user: UserSettings) -> list[str]:
    """Returns the command that signs its input, for OpenPGP or X.509."""
    if not (name := key.key or key.committer):
        raise _no_key()
    # A committer's name may come from elsewhere than the config, so only the address is compared.
    is_same = request.key == name if key.key else request.key.endswith(name[name.rindex("<") :])
    if request.program != SIGNERS.get(key.kind) or not is_same:
        raise _other_key()
    return [_gnupg_program(key.kind, key, user), "--status-fd=2", "-bsau", name]


def gpg_verify_command(request: Request, key: SigningKey, user: UserSettings, signature_file: str) -> list[str]:
    if request.program != SIGNERS["openpgp"] or not (request.signature or "").startswith("-----BEGIN PGP "):
        # gpgsm would store the signature's certificates, and fetch from the addresses in them.
        raise Refusal("a script can verify only OpenPGP and ssh signatures; verify this one outside ctxbox")
    return [_gnupg_program("openpgp", key, user), *_VERIFYING, "--verify", signature_file, "-"]


def literal_key(value: str) -> str:
    """Returns the public key that a value of user.signingKey spells out, or "" if the value is a path."""
    return value.removeprefix("key::").strip() if value.startswith(("key::", "ssh-")) else ""


def checked_ssh_key(request: Request, key: SigningKey, user: UserSettings) -> str:
    """Returns user.signingKey with a path made absolute, or "" if the default key's command must be asked."""
    if key.kind != "ssh":
        raise _other_key()
    asked = request.key_text.strip().encode("latin-1", errors="replace")
    if not key.key:
        if asked != DEFAULT_KEY.encode():
            raise _other_key()
        if not key.default_key_command:
            raise _no_key()
        return ""
    if literal := literal_key(key.key):
        if asked != os.fsencode(literal):
            raise _other_key()
        return key.key
    path = os.path.join(user.workspace.root, expand_path(key.key, user.caller.home))
    # A job could swap such a file for any other public key that the agent holds.
    user.check_safe(path, "the signing key")
    if "\0" in request.key or real_path(expand_path(request.key, user.caller.home)) != real_path(path):
        raise _other_key()
    return path
