"""Every preset grant. A package manager's registries are not listed, but asked of the user's own tool."""

from ctxboxd.grants import aws, cargo, gcloud, gh, git, go, kubectl, npm, pip

PRESETS = {module.GRANT.name: module.GRANT for module in (gh, aws, gcloud, kubectl, git, npm, pip, cargo, go)}
# The grant that opens everything.
ALL = "all"
