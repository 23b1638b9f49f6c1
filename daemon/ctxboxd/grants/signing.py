"""The grant `signing`, which has the user's own key sign a job's commits and tags."""

from ctxboxd.grants.grant import Grant

GRANT = Grant("signing", is_relayed=True)
