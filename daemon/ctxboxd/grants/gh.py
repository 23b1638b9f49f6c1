"""GitHub's command line."""

from ctxboxd.grants.grant import Grant, UserTools


def _login(user: UserTools) -> dict[str, str]:
    (host,) = _hosts(user)
    is_public = host in ("github.com", "github.localhost")
    names = ("GH_TOKEN", "GITHUB_TOKEN") if is_public else ("GH_ENTERPRISE_TOKEN",)
    if any(map(user.env.get, names)):
        return {}
    token = user.ask("gh", "auth", "token", "--hostname", host).strip()
    return {names[0]: token} if token else {}


def _hosts(user: UserTools) -> list[str]:
    return [user.env.get("GH_HOST", "github.com")]


GRANT = Grant(
    "gh",
    env=("GH_*", "GITHUB_TOKEN", "GITHUB_ENTERPRISE_TOKEN"),
    files=("~/.config/gh", "$XDG_CONFIG_HOME/gh", "$GH_CONFIG_DIR"),
    hosts=("github.com", "*.github.com", "*.githubusercontent.com"),
    login=_login,
    named_hosts=_hosts,
    is_required=True,
    uses_keyring=True,
)
