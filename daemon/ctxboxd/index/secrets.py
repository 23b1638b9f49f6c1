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
      | [^/]*[-_.]secrets\.(?:json|ya?ml|toml|ini|properties|txt)
      | \.?secrets/(?:[^/]+/)?(?:[^/.]+|[^/]*\.(?:json|ya?ml|toml|ini|properties|txt))
      | \.yarnrc | pip\.conf | nuget\.config | \.m2/settings(?:-security)?\.xml | \.bundle/config
      | (?:client_secret|service[-_]?account)[^/]*\.json | \.docker/config\.json | \.kube/config
    )$"""
)
_ONLY_A_PATTERN = re.compile(
    r"(?i)[._-](?:example|sample|template|dist|defaults?)(?:\.[^/]*)?$|(?:^|/)(?:example|sample)\.[^/]*$"
)
_MARK_OF_A_COPY = re.compile(r"(?i)(?:(?<=/)|^)#(?=[^/]*#$)|(?:[~#]|\.(?:bak|backup|old|orig|save|swp))$")
# openssl writes a key after its parameters or attributes, and Composer's auth.json has too common a name to go by.
_LOGIN = re.compile(
    rb"""(?s)(?:\A\s*(?:(?:-----BEGIN |Bag Attributes|Key Attributes).*?)?|"private_key": ?")"""
    rb"""-----BEGIN [A-Z ]*PRIVATE KEY"""
    rb"""|\A\s*\{\s*"(?:http-basic|bearer|(?:github|gitlab|bitbucket)-(?:oauth|token))"\s*:"""
)


def is_named_like_a_secret(path: str) -> bool:
    is_listed = _NAMES.search(path) or _NAMES.search(_MARK_OF_A_COPY.sub("", path))
    return bool(is_listed) and not _ONLY_A_PATTERN.search(path)


def holds_a_secret(data: bytes) -> bool:
    """Only a file that is a key or a login counts, not a page or a test that quotes one."""
    return bool(_LOGIN.search(data, 0, 1024))
