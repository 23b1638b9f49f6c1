"""git over HTTPS."""

import re

from ctxboxd.grants.grant import URL_HOST, Grant, Login, UserTools

_STORES = ("~/.git-credentials", "~/.config/git/credentials", "$XDG_CONFIG_HOME/git/credentials")
# After a login git tells each helper to store it, and the store can't be written from a sandbox. So one helper
# stands in for the user's own: it passes a question on to them, and ignores all else.
_ASKING_ONLY = (
    '!f() { rest=${GIT_CONFIG_PARAMETERS#"$CTXBOX_GIT_HELPERS"}; '
    '[ "$1" = get ] && GIT_CONFIG_PARAMETERS=${rest# } git credential fill || cat >/dev/null; }; f'
)
_HELPERS = dict.fromkeys(
    ("GIT_CONFIG_PARAMETERS", "CTXBOX_GIT_HELPERS"),
    f"'credential.helper=' 'credential.helper={_ASKING_ONLY}'",
)


def _hosts(user: UserTools) -> list[str]:
    """The store writes a port's colon as %3a."""
    return re.findall(URL_HOST, re.sub(r"(?im)%3a(?=\d+(?:/|$))", ":", user.read(*_STORES)))


GRANT = Grant(
    "git",
    env=("GIT_AUTHOR_*", "GIT_COMMITTER_*", "GIT_SSL_CAINFO", "GIT_CONFIG_GLOBAL"),
    files=(*_STORES, "~/.netrc"),
    hosts=("github.com", "gitlab.com", "bitbucket.org", "codeberg.org"),
    login=lambda _: Login(_HELPERS),
    named_hosts=_hosts,
)
