"""The files that a folder's index leaves out because they are likely to hold secrets. No I/O."""

import re

SECRETS = "likely to hold secrets"
_NAMES = re.compile(
    r"""(?ix)(?:^|/)(?:
        \.env(?:[._-][^/]*)? | [^/]*\.env | \.envrc | \.flaskenv | \.dev\.vars
      | [._]netrc | \.(?:npmrc|yarnrc\.yml|pypirc|pgpass|my\.cnf|htpasswd|git-credentials)
      | \.(?:dockercfg|s3cfg|boto|vault-token|vault_pass[^/]*)
      | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)? | kubeconfig
      | [^/]*\.(?:key|pem|p12|pfx|p8|ppk|jks|keystore|kdbx|ovpn|kubeconfig)
      | [^/]*\.tfstate(?:\.[^/]*)? | [^/]*\.tfvars(?:\.json)?
      | \.?(?:secrets?|credentials)(?:\.\w+)?\.(?:json|ya?ml|toml|ini|properties|txt) | \.secrets | credentials
      | (?:client_secret|service[-_]?account)[^/]*\.json | \.docker/config\.json | \.kube/config
    )$"""
)
_ONLY_A_PATTERN = re.compile(
    r"(?i)[._-](?:example|sample|template|dist|defaults?)(?:\.[^/]*)?$|(?:^|/)(?:example|sample)\.[^/]*$"
)
_PRIVATE_KEY = re.compile(rb"""(?:\A\s*|"private_key": ?")-----BEGIN [A-Z ]*PRIVATE KEY""")


def is_named_like_a_secret(path: str) -> bool:
    return bool(_NAMES.search(path)) and not _ONLY_A_PATTERN.search(path)


def holds_a_private_key(data: bytes) -> bool:
    """Only a file that is a key counts, not a page or a test that quotes one."""
    return bool(_PRIVATE_KEY.search(data, 0, 1024))
