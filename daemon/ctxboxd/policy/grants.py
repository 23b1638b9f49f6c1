"""The usual credential files, and the grants that open them."""

import re
from typing import NamedTuple

ALL = "all"


class Preset(NamedTuple):
    env: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()


# A package manager's registries are not listed: they are asked of the user's own tool and settings.
PRESETS = {
    "gh": Preset(
        ("GH_*", "GITHUB_TOKEN", "GITHUB_ENTERPRISE_TOKEN"),
        ("~/.config/gh", "$XDG_CONFIG_HOME/gh", "$GH_CONFIG_DIR"),
        ("github.com", "*.github.com", "*.githubusercontent.com"),
    ),
    "aws": Preset(
        ("AWS_*",),
        ("~/.aws", "$AWS_SHARED_CREDENTIALS_FILE", "$AWS_CONFIG_FILE", "$AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("*.amazonaws.com", "*.api.aws", "*.amazonaws.com.cn"),
    ),
    "gcloud": Preset(
        ("CLOUDSDK_*", "GOOGLE_*", "GCLOUD_*"),
        ("~/.config/gcloud", "$CLOUDSDK_CONFIG", "$GOOGLE_APPLICATION_CREDENTIALS"),
        ("*.googleapis.com", "accounts.google.com"),
    ),
    "kubectl": Preset(("KUBECONFIG",), ("~/.kube", "$KUBECONFIG")),
    "git": Preset(
        ("GIT_AUTHOR_*", "GIT_COMMITTER_*", "GIT_SSL_CAINFO", "GIT_CONFIG_GLOBAL"),
        ("~/.git-credentials", "~/.config/git/credentials", "$XDG_CONFIG_HOME/git/credentials", "~/.netrc"),
        ("github.com", "gitlab.com", "bitbucket.org", "codeberg.org"),
    ),
    "npm": Preset(
        ("NPM_TOKEN", "NODE_AUTH_TOKEN", "NPM_CONFIG_*", "npm_config_*", "YARN_NPM_*"),
        ("~/.npmrc", "~/.yarnrc.yml", "$NPM_CONFIG_USERCONFIG"),
    ),
    "pip": Preset(
        ("PIP_*", "UV_*", "TWINE_*"),
        ("~/.pypirc", "~/.config/pip", "$XDG_CONFIG_HOME/pip", "~/.pip", "$PIP_CONFIG_FILE"),
    ),
    "cargo": Preset(
        ("CARGO_REGISTRY_*", "CARGO_REGISTRIES_*"),
        ("~/.cargo/credentials.toml", "~/.cargo/credentials", "$CARGO_HOME/credentials.toml"),
    ),
}
CREDENTIAL_FILES = (
    *(path for preset in PRESETS.values() for path in preset.files),
    *("~/.ssh", "~/.gnupg", "~/.azure", "~/.oci", "~/.docker/config.json", "~/.config/containers/auth.json"),
    *("~/.password-store", "~/.local/share/keyrings", "~/.local/share/kwalletd", "~/Library/Keychains"),
    *("~/.pgpass", "~/.my.cnf", "~/.vault-token", "~/.terraform.d/credentials.tfrc.json", "~/.s3cfg"),
    *("~/.config/op", "~/.config/rclone", "~/.config/hub", "~/.config/glab-cli", "~/.config/sops"),
    "~/.gem/credentials",
    *("~/.cache/huggingface/token", "~/.config/github-copilot", "~/.local/share/opencode/auth.json"),
    *("~/.claude/.credentials.json", "~/.codex/auth.json", "~/.gemini/oauth_creds.json"),
    *("~/.mozilla", "~/.config/google-chrome", "~/.config/chromium", "~/Library/Cookies"),
)
_SECRET_NAME = re.compile(
    r"(?i)token|secret|passw|passphrase|credential|cookie|(?:^|_|api)(?:key|auth|pass|pat|dsn)(?:_|$)"
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_SHORTEST_SECRET = 6


def locate(entries: tuple[str, ...], env: dict[str, str], home: str) -> list[str]:
    """Absolute paths for entries that begin with `~` or a variable. An unset variable gives none."""
    paths = []
    for entry in entries:
        start, slash, rest = entry.partition("/")
        bases = [home] if start == "~" else env.get(start[1:], "").split(":") if start[:1] == "$" else [start]
        paths += [base + slash + rest for base in bases if base or not start]
    return [path for path in paths if path.startswith("/") and not path.startswith("/dev/")]


def secret_values(env: dict[str, str]) -> tuple[str, ...]:
    named = (
        value
        for name, value in env.items()
        if _SECRET_NAME.search(name) and not re.fullmatch(r"(/[\w.@ -]+){2,}", value)
    )
    in_urls = (password for value in env.values() for password in _URL_PASSWORD.findall(value))
    return tuple(sorted({value for value in (*named, *in_urls) if len(value) >= _SHORTEST_SECRET}))
