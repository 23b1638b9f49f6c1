"""Amazon Web Services."""

import json
from contextlib import suppress

from ctxboxd.grants.grant import Grant, UserTools

_VARIABLES = {
    "AccessKeyId": "AWS_ACCESS_KEY_ID",
    "SecretAccessKey": "AWS_SECRET_ACCESS_KEY",
    "SessionToken": "AWS_SESSION_TOKEN",
}


def _login(user: UserTools) -> dict[str, str]:
    if "AWS_ACCESS_KEY_ID" not in user.env:
        with suppress(ValueError, AttributeError):
            answer = json.loads(user.ask("aws", "configure", "export-credentials"))
            return {name: str(answer[key]) for key, name in _VARIABLES.items() if answer.get(key)}
    return {}


GRANT = Grant(
    "aws",
    env=("AWS_*",),
    files=("~/.aws", "$AWS_SHARED_CREDENTIALS_FILE", "$AWS_CONFIG_FILE", "$AWS_WEB_IDENTITY_TOKEN_FILE"),
    hosts=("*.amazonaws.com", "*.api.aws", "*.amazonaws.com.cn"),
    login=_login,
    is_required=True,
)
