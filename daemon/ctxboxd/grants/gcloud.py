"""Google Cloud.

A token in the environment would outrank any account that a script picks, and gcloud must write its folder to log in.
So each job gets a copy of that folder.
"""

import glob

from ctxboxd.grants.grant import Grant, Login, UserTools

_NEEDED = ("credentials.db", "access_tokens.db", "active_config", "configurations/config_*", "gce", "*.json")


def _login(user: UserTools) -> Login:
    folder = user.env.get("CLOUDSDK_CONFIG") or f"{user.home}/.config/gcloud"
    names = (name for pattern in _NEEDED for name in glob.glob(pattern, root_dir=folder))
    contents = {name: user.read(f"{folder}/{name}") for name in names}
    # A folder that scripts may write isn't read for them, and needs no copy.
    return Login(folders={"CLOUDSDK_CONFIG": contents} if any(contents.values()) else {})


GRANT = Grant(
    "gcloud",
    env=("CLOUDSDK_*", "GOOGLE_*", "GCLOUD_*"),
    files=("~/.config/gcloud", "$CLOUDSDK_CONFIG", "$GOOGLE_APPLICATION_CREDENTIALS"),
    hosts=("*.googleapis.com", "accounts.google.com"),
    login=_login,
    is_required=True,
)
