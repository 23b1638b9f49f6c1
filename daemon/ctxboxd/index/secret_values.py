"""Masks the secrets in a file that is otherwise worth indexing. Every line keeps its number. No I/O."""

import re
from functools import lru_cache
from itertools import pairwise

from ctxboxd.index.secrets import is_template
from ctxboxd.support.masking import MASK

_SETTINGS_FILE = re.compile(
    r"""(?ix) \.(?:json[c5l]?|ya?ml|toml|ini|cfg|cnf|conf|config|properties|xml|plist|hcl|tfbackend|xcconfig
    |http|cred|auth)(?:\.(?:bak|backup|old|orig|local)|~)?$
    | (?:^|/)(?:\.[^/.]+|[^/.]*(?:rc|config|settings|credentials))$"""
)
# Tokens whose issuers give them a form of their own. These are masked in any file.
_ISSUED = re.compile(
    r"""(?x)(?<![\w-])(?:
        (?:gh[pousr]_|github_pat_|glpat-|npm_|hf_|pypi-|dop_v1_|shpat_|[sr]k_live_|whsec_|xox[abeprs]-
        |sk-|GOCSPX-|AIza|ya29\.)(?=[\w-]{0,40}[0-9A-Z])[\w-]{20,}
      | (?:AKIA|ASIA)[A-Z0-9]{16}\b | eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}
    )"""
)
_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)((?:[\w\s+/=\\]){60,})")

_NAME = r"(?<![\w.-])(?P<name>[\w.-]{2,100}+)"
_QUOTED = r'"""[^"]{0,9000}"""' r'|"(?:[^"\\\n]|\\.){0,9000}"' r"|'[^'\n]{0,9000}'"
_VALUE = rf"""{_QUOTED}|\[[^\[\]{{}}]{{0,9000}}\]|[^\s"'\[{{,;&][^\s"',;&}}]*(?: [^\s"',;&}}#]+)*"""
_IS = r"""["']?[ \t]*[:=][ \t]*"""
# The ways in which a settings file gives a value to a name: what comes before the value, and the value itself.
_ASSIGNMENTS = tuple(
    (re.compile(before, re.MULTILINE), re.compile(value))
    for before, value in (
        (rf"^[ \t]*+(?:- |export )?{_NAME}{_IS}", r"""[^\s"'\[{]\S*(?: +[^\s#]\S*)*"""),
        (rf"""{_NAME}{_IS}(?:\s{{1,200}}(?=["\[]))?""", _VALUE),
        # A block and a list in YAML.
        (rf"{_NAME}: [|>][+-]?\n", r"( +)\S.*(?:\n\1.*)*"),
        (rf"{_NAME}:\n", r"( *- ).*(?:\n\1.*)*"),
        # A flag and its value, in a list or on a command line.
        (r"""(?<![\w-])--(?P<name>[\w-]{2,100}+)(?:["']?,\s*|["']?\n *- | )""", rf"""{_QUOTED}|[^\s"'-][^\s"']*"""),
        # A name and a value that are fields side by side, and an element in XML.
        (rf"""\b(?:name|key){_IS}["']?{_NAME}["']?,?\s{{1,200}}["']?value{_IS}""", _VALUE),
        (rf"<(?:key>)?{_NAME}(?:</key>\s*<string)?>", r"[^<\n]+"),
    )
)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]{0,200}:)([^/@\s]{1,500})(?=@)")
_KUBERNETES_DATA = re.compile(r"(?m)^(?:data|stringData):\n((?: .*\n?)+)")
_LONG_WORD = re.compile(r"(?<![\w+/-])(?!sha\d+-)[\w+/-]{24,}={0,2}")

_SECRET_WORD = re.compile(
    r"(?:^| )(?:\w*(?:tokens?|secrets?|passwords?|passwd|passphrase|apikeys?)|pass|pwd|pat|dsn|auth$|bearer"
    r"|authorization|cookie$|credentials?$|(?:api|access|account|admin|app|auth|client|deploy|encryption"
    r"|licen[cs]e|master|private|service|session|signing|subscription) keys?)(?= |$)"
)
# A name that ends in one of these says something about a secret, and doesn't hold one.
_ABOUT_A_SECRET = frozenset(
    """name names file path dir url uri endpoint type id ref env var field header label title description message hint
    placeholder error length size count limit ttl expiry timeout mode method policy provider scope format""".split()
)
_NO_SECRET = re.compile(
    r"""(?x) (?i:true|false|yes|no|on|off|null|none|nil|read|write|inherit|required|optional|string)
    | (?i:password|token|secret)
    | [~^<>=v ]*\d{1,5}(?:\.[\dx*]+)*(?:-\w+)? | [|>*~][+-]? | \[?\s*\]?
    | (?:(?:Bearer|Basic|token)\ )?(?:\$[{(].*|\$[A-Z_]+|\{\{.*|\{env:.*|<.*>|%.*%|!\w+\ .*)
    | (?:~|\.{1,2})/\S* | /[a-z._/-]+ | https?://\S*
    | (?!Bearer\ |Basic\ |Token\ )[A-Z][a-z']+(?:\ \S+)+"""
)


@lru_cache(4096)
def _names_a_secret(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not words or words[-1] in _ABOUT_A_SECRET:
        return False
    return name.endswith("_KEY") or bool(_SECRET_WORD.search(" ".join(words)))


def _looks_random(word: str) -> bool:
    """Whether capitals, small letters and digits alternate as they don't in a name, a path or a hash."""
    kinds = [(letter.isupper(), letter.islower(), letter.isdigit()) for letter in word if letter.isalnum()]
    return len(set(kinds)) == 3 and sum(one != other for one, other in pairwise(kinds)) > len(word) * 0.45


def _masked(value: str) -> str:
    """Returns a value's replacement, with the same quotes and number of lines."""
    if value.startswith("["):
        return re.sub(_QUOTED, lambda item: _masked(item[0]), value)
    quote = next((mark for mark in ('"""', '"', "'") if value.startswith(mark)), "")
    inner = value.removeprefix(quote).removesuffix(quote)
    if _NO_SECRET.fullmatch(inner.strip()):
        return value
    return quote + re.sub(r"\S.*", MASK, inner) + quote


def _mask_values(text: str, before: re.Pattern[str], value: re.Pattern[str]) -> str:
    pieces, end = [], 0
    for match in before.finditer(text):
        if match.end() >= end and _names_a_secret(match["name"]) and (found := value.match(text, match.end())):
            pieces += [text[end : found.start()], _masked(found[0])]
            end = found.end()
    return "".join([*pieces, text[end:]])


def _mask_kubernetes(document: str) -> str:
    if not re.search(r"(?m)^kind: Secret$", document):
        return document
    return _KUBERNETES_DATA.sub(lambda data: re.sub(r"(?m)^( +(?:[\w.-]+: )?)\S.*", rf"\1{MASK}", data[0]), document)


def mask_secrets(path: str, text: str) -> str:
    """Returns a file's text without its secrets. Only in a settings file does a value's name give it away."""
    text = _ISSUED.sub(MASK, text)
    text = _PRIVATE_KEY.sub(lambda key: key[1] + re.sub(r"\S.*", MASK, key[2]), text)
    if is_template(path):
        return text
    name = path.rpartition("/")[2].removesuffix(".txt").removeprefix(".")
    if "." not in name and _names_a_secret(name) and len(text.split()) == 1:
        return _masked(text)
    if not _SETTINGS_FILE.search(path):
        return text
    for before, value in _ASSIGNMENTS:
        text = _mask_values(text, before, value)
    text = _URL_PASSWORD.sub(lambda url: url[1] + _masked(url[2]), text)
    text = "\n---".join(map(_mask_kubernetes, text.split("\n---")))
    return _LONG_WORD.sub(lambda word: MASK if _looks_random(word[0]) else word[0], text)
