"""git over HTTPS."""

import re

from ctxboxd.grants.grant import URL_HOST, Grant

_STORES = ("~/.git-credentials", "~/.config/git/credentials")

GRANT = Grant(
    "git",
    env=("GIT_AUTHOR_*", "GIT_COMMITTER_*", "GIT_SSL_CAINFO", "GIT_CONFIG_GLOBAL"),
    files=(*_STORES, "$XDG_CONFIG_HOME/git/credentials", "~/.netrc"),
    hosts=("github.com", "gitlab.com", "bitbucket.org", "codeberg.org"),
    named_hosts=lambda user: re.findall(URL_HOST, user.read(*_STORES)),
)
