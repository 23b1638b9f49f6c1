"""Sets a job up to use tokens through its proxy. Call these from a thread."""

import re

from ctxboxd.config.scope import Scope
from ctxboxd.git_relay.settings import UserSettings
from ctxboxd.grants.settings import certificate_files
from ctxboxd.network.certificates import bundle_for_jobs
from ctxboxd.network.tokens import Token, Tokens
from ctxboxd.support import disk
from ctxboxd.support.errors import Refusal

# Each of these replaces a client's list of authorities, or else is the one through which it can be given more.
_BUNDLE_VARIABLES = """SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS PIP_CERT
    npm_config_cafile CARGO_HTTP_CAINFO DENO_CERT BUNDLE_SSL_CA_CERT""".split()
# Node reads its file at every start, so it gets a short one.
_ADDS_TO_THE_USUAL = ("NODE_EXTRA_CA_CERTS",)
_MIN_MASKED_LENGTH = 12


def tokens_for_proxy(tokens: tuple[Token, ...], scope: Scope, writable: list[str]) -> Tokens:
    if not tokens:
        return Tokens()
    user = UserSettings(scope.caller, scope.workspace, writable)
    named = [each.value for each in user.all if each.name.startswith("http.") and each.name.endswith(".sslcainfo")]
    named += [*filter(None, map(scope.caller.env.get, _BUNDLE_VARIABLES)), *certificate_files(scope.caller)]
    files = tuple(path for path in dict.fromkeys(scope.paths_in(named)) if disk.is_file(path) and user.is_safe(path))
    if all(token.real for token in tokens):
        return Tokens(tokens, files)
    try:
        git = user.program("git")
    except Refusal:  # Then no job has a git to ask with either.
        return Tokens(tuple(token for token in tokens if token.real), files)
    # This git runs in no checkout, so it would miss the settings that are included for this one.
    included = (each for each in user.all if each.name.startswith("credential.") and each.files[1:])
    flags = (
        word for each in included if all(map(user.is_safe, each.files)) for word in ("-c", f"{each.name}={each.value}")
    )
    env = user.environment() | {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "GCM_INTERACTIVE": "never"}
    if user.is_safe(own_config := scope.caller.env.get("GIT_CONFIG_GLOBAL", "")):
        env["GIT_CONFIG_GLOBAL"] = own_config
    return Tokens(tokens, files, (git, *flags, "credential", "fill"), env)


def with_projects_helpers(tokens: Tokens, env: dict[str, str], scope: Scope, writable: list[str]) -> dict[str, str]:
    """Returns the variables with the repository's own credential helpers, which the grant's would shut out."""
    if not tokens.git_command:
        return env
    settings = UserSettings(scope.caller, scope.workspace, writable).of_project
    helpers = (f"{name}={value}" for name, value in settings.items() if re.fullmatch(r"credential\..*helper", name))
    quoted = ("'" + text.replace("'", "'\\''").replace("!", "'\\!'") + "'" for text in helpers)
    return env | {"GIT_CONFIG_PARAMETERS": " ".join([env["GIT_CONFIG_PARAMETERS"], *quoted])}


def real_values(tokens: Tokens) -> tuple[str, ...]:
    """Returns what to mask in a job's output, which may have it from a file. A short password may be a mere word."""
    return tuple(token.real for token in tokens.each if len(token.real) >= _MIN_MASKED_LENGTH)


def trust_files(tokens: Tokens, scope: Scope, env: dict[str, str]) -> dict[str, str]:
    """Returns the files that make a job's programs trust the proxy, as in `Setup.granted_files`.

    They also hold each authority that the user's variables and settings name, since they take the place of those.
    """
    if not any(token.hosts for token in tokens.each):
        return {}
    named = [env[name] for name in _BUNDLE_VARIABLES if env.get(name)]
    users = [*filter(disk.is_file, [*named, *certificate_files(scope.caller), *tokens.certificate_files])]
    replacing = " ".join(name for name in _BUNDLE_VARIABLES if name not in _ADDS_TO_THE_USUAL)
    extra = [env[name] for name in _ADDS_TO_THE_USUAL if env.get(name)]
    return {replacing: bundle_for_jobs(users), " ".join(_ADDS_TO_THE_USUAL): bundle_for_jobs(extra, has_usual=False)}
