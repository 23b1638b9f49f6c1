"""Every preset grant. A package manager's registries are not listed, but asked of the user's own tool."""

from ctxboxd.grants import aws, cargo, gcloud, gh, git, kubectl, npm, pip

PRESETS = {module.GRANT.name: module.GRANT for module in (gh, aws, gcloud, kubectl, git, npm, pip, cargo)}
# The grant that opens everything.
ALL = "all"
