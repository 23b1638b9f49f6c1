"""Marks what a reader leaves out of a document's text, and finds those marks again for a reply."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, get_args

from ctxboxd.support.text import counted

Kind = Literal[
    "picture",
    "drawing",
    "chart",
    "formula",
    "recording",
    "frame",
    "embedded file",
    "scripted form",
    "rich output",
    "output ending",
    "sheet ending",
    "scanned page",
    "illegible page",
]
# Every mark has this word, so the full-text index can find them.
MARK_WORD = "omitted"
_MARK = re.compile(rf"\[{MARK_WORD}: ({'|'.join(get_args(Kind))})(?: (\d+))?(?:, [^\[\]\n]*)?\]")
_MAX_DETAIL, _MAX_RANGES = 300, 8


def omitted(kind: Kind, detail: str = "", page: int | None = None) -> str:
    """Returns a mark such as "[omitted: picture, The network]" or "[omitted: scanned page 3]"."""
    detail = " ".join(detail.replace("[", "(").replace("]", ")").split())
    if len(detail) > _MAX_DETAIL:
        detail = f"{detail[:_MAX_DETAIL]}…"
    name = f"{kind} {page}" if page else kind
    return f"[{MARK_WORD}: {name}, {detail}]" if detail else f"[{MARK_WORD}: {name}]"


def without_marks(text: str) -> str:
    return _MARK.sub("", text)


def omissions_in(text: str) -> dict[str, list[int]]:
    """Returns the page of each mark, or 0 if it names none, by kind."""
    found = defaultdict(list)
    for kind, page in _MARK.findall(text):
        found[kind].append(int(page[:9] or 0))
    return dict(found)


def _ranges(pages: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for page in pages:
        if spans and spans[-1][1] == page - 1:
            spans[-1][1] = page
        else:
            spans.append([page, page])
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    return ", ".join([*shown[:_MAX_RANGES], "…"] if len(shown) > _MAX_RANGES else shown)


def summary(omissions: dict[str, list[int]]) -> str:
    """Returns words such as "3 scanned pages (2-4), 1 picture". Whole pages come first."""
    return ", ".join(
        counted(len(pages), kind) + (f" ({_ranges(pages)})" if all(pages) else "")
        for kind, pages in sorted(omissions.items(), key=lambda item: not all(item[1]))
    )
