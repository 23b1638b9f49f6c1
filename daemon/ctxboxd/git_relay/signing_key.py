"""Works out which key and program sign for the user. Call these from a thread."""

from typing import NamedTuple

from ctxboxd.git_relay.job_side import SIGNERS
from ctxboxd.git_relay.settings import UserSettings

_NAMES = ("gpg.format", "user.signingkey", "gpg.program", "gpg.ssh.defaultkeycommand")
_PROGRAMS = tuple(f"gpg.{kind}.program" for kind in SIGNERS)
# Without user.signingKey, git asks gpg for the committer's key.
_IDENTITY = ("user.name", "user.email", "committer.name", "committer.email")


class SigningKey(NamedTuple):
    """The settings that decide a signature. Each is as git's config has it."""

    kind: str
    # The value of user.signingKey, or "".
    key: str
    default_key_command: str
    # The committer, as `NAME <EMAIL>`, or "" without an address.
    committer: str
    # The program for each value of gpg.format.
    programs: dict[str, str]


def project_settings(user: UserSettings) -> dict[str, str]:
    """Returns the repository's own say in signing, which counts only as the user has approved it."""
    return {name: value for name, value in user.of_project.items() if name in (*_NAMES, *_PROGRAMS, *_IDENTITY)}


def signing_key(user: UserSettings, approved: dict[str, str]) -> SigningKey:
    settings = user.own | approved
    programs = SIGNERS | {"openpgp": settings.get("gpg.program", SIGNERS["openpgp"])}
    programs = {kind: settings.get(f"gpg.{kind}.program", usual) for kind, usual in programs.items()}
    name, email = (settings.get(f"committer.{part}") or settings.get(f"user.{part}", "") for part in ("name", "email"))
    return SigningKey(
        kind=settings.get("gpg.format", "openpgp"),
        key=settings.get("user.signingkey", ""),
        default_key_command=settings.get("gpg.ssh.defaultkeycommand", ""),
        committer=f"{name} <{email}>".lstrip() if email else "",
        programs=programs,
    )
