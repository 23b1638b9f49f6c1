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

_VARIABLES = {
    "AccessKeyId": "CTXBOX_AWS_ACCESS_KEY_ID",
    "SecretAccessKey": "CTXBOX_AWS_SECRET_ACCESS_KEY",
    "SessionToken": "CTXBOX_AWS_SESSION_TOKEN",
}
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
        return {name: str(answer[key]) for key, name in _VARIABLES.items() if answer.get(key)}
    return {}


def _printing(fetched: dict[str, str]) -> list[str]:
    keys = [key for key, name in _VARIABLES.items() if name in fetched]
    form = json.dumps({"Version": 1} | dict.fromkeys(keys, "%s"))
    return ["sh", "-c", " ".join(["printf", shlex.quote(form), *(f'"${_VARIABLES[key]}"' for key in keys)])]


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
    for key in [key for key in profile if key.startswith(_LOGIN_KEYS)]:
        del profile[key]
    profile["credential_process"] = shlex.join(command)


def _login(user: UserTools) -> Login:
    def settings(variable: str, usual: str) -> configparser.RawConfigParser:
        return _parsed(user.read(f"${variable}" if user.env.get(variable) else usual))

    try:
        config = settings("AWS_CONFIG_FILE", "~/.aws/config")
        keys = settings("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    except configparser.Error:
        return Login()  # The job's own tool will say what is wrong with the file.
    current = user.env.get("AWS_PROFILE") or user.env.get("AWS_DEFAULT_PROFILE") or "default"
    fetched = {} if "AWS_ACCESS_KEY_ID" in user.env else _fetched(user)
    for section in config.sections():
        name, profile = section.removeprefix("profile ").strip(), config[section]
        # Without its role, such a profile would fall back on its own keys, which are another identity.
        has_own_keys = "aws_access_key_id" in profile or keys.has_option(name, "aws_access_key_id")
        if has_own_keys or not (section == "default" or section.startswith("profile ")):
            continue
        if name == current and fetched:
            _log_in_with(profile, _printing(fetched))
        elif (
            "role_arn" in profile
            and profile.get("source_profile", name) != name
            and "mfa_serial" not in profile
        ):
            _log_in_with(profile, _assuming(profile, user.env))
    config.write(text := io.StringIO())
    return Login(fetched, {"AWS_CONFIG_FILE": text.getvalue()})


GRANT = Grant(
    "aws",
    env=("AWS_*",),
    files=("~/.aws", "$AWS_SHARED_CREDENTIALS_FILE", "$AWS_CONFIG_FILE", "$AWS_WEB_IDENTITY_TOKEN_FILE"),
    hosts=("*.amazonaws.com", "*.api.aws", "*.amazonaws.com.cn"),
    login=_login,
    is_required=True,
)
