"""What a file is for, by its path, and which of those a question is about. No I/O."""

import re
from functools import lru_cache
from typing import Literal

Role = Literal["source", "test", "docs", "example", "generated"]

_GENERATED = re.compile(
    r"(?i)(?:^|/)(?:vendor|third_party|dist|locales?|i18n)/|\.min\.\w+$|[._]pb2?\.\w+$|[._]generated\.|\.(?:lock|map|po|snap)$"
    r"|(?:^|/)(?:package-lock\.json|go\.sum)$"
)
# A folder called `test` deep inside a package is usually a library for writing tests.
_TEST = re.compile(
    r"(?i:(?:^|/)(?:tests|__tests__|testsuite|testdata|specs|e2e|fixtures|benches|[\w-]+[._-]tests?)/)"
    r"|(?i:(?:^|(?:^|/)src/|^(?:packages|crates|modules)/[^/]+/)(?:test|testing|spec|t)/)"
    r"|(?:^|/)(?:test_[^/]*|conftest\.py|tests\.\w+)$|[._-](?:tests?|spec)\.\w+$|[a-z0-9](?:Tests?|TestCase|Spec|IT)\.\w+$"
)
_EXAMPLE = re.compile(
    r"(?i)(?:^|(?:^|/)(?:packages|crates|docs?)/(?:[^/]+/)?|^[^/]+/)(?:examples?|samples?|demos?|benchmarks?)/"
)
_DOCS = re.compile(r"(?i)(?:^|/)(?:docs?|documentation|website)/")
_ASKS_FOR: dict[Role, re.Pattern[str]] = {
    "test": re.compile(
        r"(?i)^\W*(?:(?:unit|the|a|which|where (?:is|are)(?: the)?) )*(?:tests?|specs?|fixtures?)\b"
        r"|\b(?:tests?|specs?|tested)\W*$"
        r"|\b(?:tests?|specs?) (?:for|of|that|covering|cases?)\b|\btest_\w|\b(?-i:Test[A-Z]|[A-Z]\w+Test\b)"
    ),
    "docs": re.compile(
        r"(?i)\b(?:docs|documentation|readme|guide|tutorial|manual|change ?log|release notes)\b"
        r"|^\W*how (?:do|can|should) (?:i|we|you)\b|^\W*how to\b"
    ),
    "example": re.compile(r"(?i)\b(?:examples?|samples?|demos?|benchmarks?)\b"),
}


@lru_cache(1 << 14)
def role_of(name: str, is_code: bool) -> Role:
    if _GENERATED.search(name):
        return "generated"
    if _DOCS.search(name) and not is_code:
        return "docs"
    if _TEST.search(name):
        return "test"
    if _EXAMPLE.search(name):
        return "example"
    return "source" if is_code and not _DOCS.search(name) else "docs"


def roles_asked_for(query: str) -> set[Role]:
    return {role for role, pattern in _ASKS_FOR.items() if pattern.search(query[:2000])}
