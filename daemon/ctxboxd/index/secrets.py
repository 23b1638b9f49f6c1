"""Recognises the files that are likely to hold secrets, which a folder's index leaves out. No I/O."""

import re

# The reason that a reply gives for such a file.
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
_TEMPLATE = re.compile(
    r"(?i)[._-](?:example|sample|template|dist|defaults?)(?:\.[^/]*)?$|(?:^|/)(?:example|sample)\.[^/]*$"
)
_BACKUP_MARK = re.compile(r"(?i)(?:(?<=/)|^)#(?=[^/]*#$)|(?:[~#]|\.(?:bak|backup|old|orig|save|swp))$")
# openssl may write parameters or attributes before a key. Composer's auth.json is recognised by its content,
# because its name is too common.
_KEY_OR_LOGIN = re.compile(
    rb"""(?s)(?:\A\s*(?:(?:-----BEGIN |Bag Attributes|Key Attributes).*?)?|"private_key": ?")"""
    rb"""-----BEGIN [A-Z ]*PRIVATE KEY"""
    rb"""|\A\s*\{\s*"(?:http-basic|bearer|(?:github|gitlab|bitbucket)-(?:oauth|token))"\s*:"""
)


def is_template(path: str) -> bool:
    return bool(_TEMPLATE.search(path))


def is_named_like_a_secret(path: str) -> bool:
    """Whether the path has a secret's name, or is a backup of one. A template such as `.env.example` is no secret."""
    is_listed = _NAMES.search(path) or _NAMES.search(_BACKUP_MARK.sub("", path))
    return bool(is_listed) and not is_template(path)


def holds_a_secret(data: bytes) -> bool:
    """Whether the file is itself a key or a login. A page or a test that only quotes one doesn't count."""
    return bool(_KEY_OR_LOGIN.search(data, 0, 1024))
