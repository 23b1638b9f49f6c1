"""Amazon Web Services.

Keys in the environment would outrank any profile that a script picks. So a job gets a copy of the user's
config instead, in which each profile that can't log in from a sandbox has another way to the same identity.
"""

import configparser
import io
import json
import shlex
from contextlib import suppress

from ctxboxd.grants.grant import Grant, Login, UserTools

# Each part of a login, as a process prints it and as a settings file holds it.
_KEYS = {
    "AccessKeyId": "aws_access_key_id",
    "SecretAccessKey": "aws_secret_access_key",
    "SessionToken": "aws_session_token",
}
_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_LOGIN_KEYS = (
    *("sso_", "role_", "web_identity_", "credential_", "login_session", "source_profile"),
    *("external_id", "mfa_serial", "duration_seconds"),
)
_ROLE_FLAGS = {
    "role_arn": "--role-arn",
    "external_id": "--external-id",
    "duration_seconds": "--duration-seconds",
}
_AS_PROCESS_OUTPUT = "merge(Credentials, {Version: `1`})"


def _parsed(text: str) -> configparser.RawConfigParser:
    parser = configparser.RawConfigParser(strict=False)
    parser.read_string(text)
    return parser


def _fetched(user: UserTools) -> dict[str, str]:
    """The current profile's keys. Single sign-on and a password manager work only outside."""
    with suppress(ValueError, AttributeError):
        answer = json.loads(user.ask("aws", "configure", "export-credentials"))
        return {part: str(answer[part]) for part in _KEYS if answer.get(part)}
    return {}


def _printing(keys: dict[str, str], env: dict[str, str]) -> list[str]:
    """A command that prints the keys. It takes them from `env`, to which they are added, so that no file has them."""
    variables = {f"CTXBOX_{len(env)}_{_KEYS[part].upper()}": value for part, value in keys.items()}
    env |= variables
    form = json.dumps({"Version": 1} | dict.fromkeys(keys, "%s"))
    return ["sh", "-c", " ".join(["printf", shlex.quote(form), *(f'"${name}"' for name in variables)])]


def _assuming(profile: configparser.SectionProxy, env: dict[str, str]) -> list[str]:
    """The command line does this by itself too, but then fails to write its cache."""
    flags = [word for key, flag in _ROLE_FLAGS.items() if key in profile for word in (flag, profile[key])]
    flags += [
        "--role-session-name",
        profile.get("role_session_name", "ctxbox"),
        "--query",
        _AS_PROCESS_OUTPUT,
    ]
    # The source profile may name no region, and STS answers for all in this one.
    flags += [
        "--region",
        env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or profile.get("region", "us-east-1"),
    ]
    return ["aws", "--profile", profile["source_profile"], "--output", "json", "sts", "assume-role", *flags]


def _log_in_with(profile: configparser.SectionProxy, command: list[str]) -> None:
    for key in [key for key in profile if key.startswith((*_LOGIN_KEYS, *_KEYS.values()))]:
        del profile[key]
    profile["credential_process"] = shlex.join(command)


def _profiles(settings: configparser.RawConfigParser) -> list[tuple[str, configparser.SectionProxy]]:
    sections = (name for name in settings.sections() if not name.startswith(("sso-session ", "services ")))
    return [(name.removeprefix("profile ").strip(), settings[name]) for name in sections]


def _has_login(profile: configparser.SectionProxy) -> bool:
    """Whether it gets its keys from somewhere, and doesn't just hold them."""
    return any(key.startswith(_LOGIN_KEYS) for key in profile)


def _can_assume_alone(name: str, profile: configparser.SectionProxy) -> bool:
    return (
        "role_arn" in profile and profile.get("source_profile", name) != name and "mfa_serial" not in profile
    )


def _settings(user: UserTools) -> dict[str, configparser.RawConfigParser]:
    """None of them if one is broken, or can be written by scripts and so isn't read here."""
    texts = {name: user.read(f"${name}" if user.env.get(name) else usual) for name, usual in _FILES.items()}
    with suppress(configparser.Error):
        if all(text or not user.env.get(name) for name, text in texts.items()):
            return {name: _parsed(text) for name, text in texts.items()}
    return {}


def _without_keys(settings: configparser.RawConfigParser, env: dict[str, str]) -> str:
    for _, profile in _profiles(settings):
        keys = {part: profile[key] for part, key in _KEYS.items() if key in profile}
        if keys and not _has_login(profile):
            _log_in_with(profile, _printing(keys, env))
    settings.write(text := io.StringIO())
    return text.getvalue()


def _login(user: UserTools) -> Login:
    if not (files := _settings(user)):
        return Login()
    current = user.env.get("AWS_PROFILE") or user.env.get("AWS_DEFAULT_PROFILE") or "default"
    fetched, env = {} if "AWS_ACCESS_KEY_ID" in user.env else _fetched(user), dict[str, str]()
    printing_fetched = _printing(fetched, env)
    profiles = [(variable, *found) for variable, settings in files.items() for found in _profiles(settings)]
    # Without its role, a profile with keys of its own would fall back on them, which are another identity.
    with_keys = {name for _, name, profile in profiles if "aws_access_key_id" in profile}
    changed = set()
    for variable, name, profile in profiles:
        is_fetched = name == current and fetched
        if name not in with_keys and _has_login(profile) and (is_fetched or _can_assume_alone(name, profile)):
            _log_in_with(profile, printing_fetched if is_fetched else _assuming(profile, user.env))
            changed.add(variable)
    return Login(env, {variable: _without_keys(files[variable], env) for variable in sorted(changed)})


GRANT = Grant(
    "aws",
    env=("AWS_*",),
    files=("~/.aws", "$AWS_SHARED_CREDENTIALS_FILE", "$AWS_CONFIG_FILE", "$AWS_WEB_IDENTITY_TOKEN_FILE"),
    hosts=("*.amazonaws.com", "*.api.aws", "*.amazonaws.com.cn"),
    login=_login,
    is_required=True,
)
