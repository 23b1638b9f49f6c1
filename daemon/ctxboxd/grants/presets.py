"""Every preset grant. A package manager's registries are not listed, but asked of the user's own tool."""

from ctxboxd.grants import (
    aws,
    bundler,
    cargo,
    composer,
    gcloud,
    gh,
    git,
    go,
    gradle,
    kubectl,
    maven,
    npm,
    pip,
)

_MODULES = (gh, aws, gcloud, kubectl, git, npm, pip, cargo, go, maven, gradle, bundler, composer)
PRESETS = {module.GRANT.name: module.GRANT for module in _MODULES}
# The grant that opens everything.
ALL = "all"
