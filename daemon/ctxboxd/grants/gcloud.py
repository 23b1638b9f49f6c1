"""Google Cloud."""

from ctxboxd.grants.grant import Grant, Login, UserTools


def _login(user: UserTools) -> Login:
    token = user.ask("gcloud", "auth", "print-access-token").strip()
    return Login({"CLOUDSDK_AUTH_ACCESS_TOKEN": token} if token else {})


GRANT = Grant(
    "gcloud",
    env=("CLOUDSDK_*", "GOOGLE_*", "GCLOUD_*"),
    files=("~/.config/gcloud", "$CLOUDSDK_CONFIG", "$GOOGLE_APPLICATION_CREDENTIALS"),
    hosts=("*.googleapis.com", "accounts.google.com"),
    login=_login,
    is_required=True,
)
