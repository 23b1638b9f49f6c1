"""The grant for Amazon Web Services.

Keys in the environment would override any profile that a script picks. So a job gets a copy of the user's config
instead. In it, each profile that can't log in from a sandbox has a `credential_process` that yields the same
identity.
"""

import configparser
import io
import json
import shlex
from contextlib import suppress

from ctxboxd.grants.grant import Grant, Login, UserTools

# The parts of a login: each one's name in a credential process's output, and in a settings file.
_KEYS = {
    "AccessKeyId": "aws_access_key_id",
    "SecretAccessKey": "aws_secret_access_key",
    "SessionToken": "aws_session_token",
}
_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
# Prefixes of the settings that tell a profile where to fetch its keys.
_LOGIN_KEYS = (
    *("sso_", "role_", "web_identity_", "credential_", "login_session", "source_profile"),
    *("external_id", "mfa_serial", "duration_seconds"),
)
_ROLE_FLAGS = {"role_arn": "--role-arn", "external_id": "--external-id", "duration_seconds": "--duration-seconds"}
_AS_PROCESS_OUTPUT = "merge(Credentials, {Version: `1`})"


def _parsed(text: str) -> configparser.RawConfigParser:
    parser = configparser.RawConfigParser(strict=False)
    parser.read_string(text)
    return parser


def _export_keys(user: UserTools) -> dict[str, str]:
    """Returns the current profile's keys, fetched outside the sandbox, where single sign-on works."""
    with suppress(ValueError, AttributeError):
        answer = json.loads(user.ask("aws", "configure", "export-credentials"))
        return {part: str(answer[part]) for part in _KEYS if answer.get(part)}
    return {}


def _print_keys_command(keys: dict[str, str], env: dict[str, str]) -> list[str]:
    """Returns a command that prints the keys from variables that this adds to `env`, so that no file holds them."""
    variables = {f"CTXBOX_{len(env)}_{_KEYS[part].upper()}": value for part, value in keys.items()}
    env |= variables
    form = json.dumps({"Version": 1} | dict.fromkeys(keys, "%s"))
    return ["sh", "-c", " ".join(["printf", shlex.quote(form), *(f'"${name}"' for name in variables)])]


def _assume_role_command(profile: configparser.SectionProxy, env: dict[str, str]) -> list[str]:
    """Returns a command that assumes the profile's role. The CLI could do so itself, but fails to write its cache."""
    command = ["aws", "--profile", profile["source_profile"], "--output", "json", "sts", "assume-role"]
    for key, flag in _ROLE_FLAGS.items():
        if key in profile:
            command += [flag, profile[key]]
    command += ["--role-session-name", profile.get("role_session_name", "ctxbox"), "--query", _AS_PROCESS_OUTPUT]
    # The source profile may name no region. STS in us-east-1 answers for all of them.
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or profile.get("region", "us-east-1")
    return [*command, "--region", region]


def _set_credential_process(profile: configparser.SectionProxy, command: list[str]) -> None:
    for key in [key for key in profile if key.startswith((*_LOGIN_KEYS, *_KEYS.values()))]:
        del profile[key]
    profile["credential_process"] = shlex.join(command)


def _profiles(settings: configparser.RawConfigParser) -> list[tuple[str, configparser.SectionProxy]]:
    sections = (name for name in settings.sections() if not name.startswith(("sso-session ", "services ")))
    return [(name.removeprefix("profile ").strip(), settings[name]) for name in sections]


def _fetches_keys(profile: configparser.SectionProxy) -> bool:
    """Returns whether a profile fetches its keys from somewhere, rather than holding them."""
    return any(key.startswith(_LOGIN_KEYS) for key in profile)


def _can_assume_role(name: str, profile: configparser.SectionProxy) -> bool:
    """Returns whether a profile assumes a role with another profile's keys, and needs no MFA code."""
    has_other_source = profile.get("source_profile", name) != name
    return "role_arn" in profile and has_other_source and "mfa_serial" not in profile


def _read_settings(user: UserTools) -> dict[str, configparser.RawConfigParser]:
    """Returns both settings files by their variables, or neither if one is broken or a job could write it."""
    texts = {name: user.read(f"${name}" if user.env.get(name) else usual) for name, usual in _FILES.items()}
    with suppress(configparser.Error):
        if all(text or not user.env.get(name) for name, text in texts.items()):
            return {name: _parsed(text) for name, text in texts.items()}
    return {}


def _without_keys(settings: configparser.RawConfigParser, env: dict[str, str]) -> str:
    """Returns the text of a settings file, with its stored keys moved into `env`."""
    for _, profile in _profiles(settings):
        keys = {part: profile[key] for part, key in _KEYS.items() if key in profile}
        if keys and not _fetches_keys(profile):
            _set_credential_process(profile, _print_keys_command(keys, env))
    settings.write(text := io.StringIO())
    return text.getvalue()


def _login(user: UserTools) -> Login:
    if not (files := _read_settings(user)):
        return Login()
    current = user.env.get("AWS_PROFILE") or user.env.get("AWS_DEFAULT_PROFILE") or "default"
    exported = {} if "AWS_ACCESS_KEY_ID" in user.env else _export_keys(user)
    env: dict[str, str] = {}
    print_exported = _print_keys_command(exported, env)
    profiles = [(variable, *found) for variable, settings in files.items() for found in _profiles(settings)]
    # A profile that also has stored keys is left alone: without its role it would use those, another identity.
    with_keys = {name for _, name, profile in profiles if "aws_access_key_id" in profile}
    changed = set()
    for variable, name, profile in profiles:
        if name in with_keys or not _fetches_keys(profile):
            continue
        if name == current and exported:
            _set_credential_process(profile, print_exported)
            changed.add(variable)
        elif _can_assume_role(name, profile):
            _set_credential_process(profile, _assume_role_command(profile, user.env))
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
