"""The Kubernetes clusters in the user's kubeconfig."""

import re

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools


def _hosts(user: UserTools) -> list[str]:
    return re.findall(rf"""server"?:\s*['"]?{URL_HOST}""", user.read("~/.kube/config", "$KUBECONFIG"))


GRANT = Grant("kubectl", ("KUBECONFIG",), ("~/.kube", "$KUBECONFIG"), named_hosts=_hosts, is_required=True)
