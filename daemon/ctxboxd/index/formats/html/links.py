"""Chooses the links whose addresses are worth their room."""

import re
from urllib.parse import urljoin

from ctxboxd.index.formats.html.elements import Element

_FREE_CHARACTERS = 1000
_TEXT_PER_CHARACTER = 10
# Javadoc, rustdoc and Sphinx give such a title to a link that only names a type or a member.
_API_TITLE = re.compile(
    r"(?:class|interface|enum|annotation|record|type parameter)\b.{0,20} in |\(in |"
    r"(?:struct|enum|trait|primitive|type|fn|macro|mod|union|constant) [\w:]+$"
)


class Links:
    def __init__(self, url: str | None, root: Element) -> None:
        base = root.find("head/base[@href]")
        self._page = url or ""
        self._base = self._page if base is None else _absolute(self._page, base.get("href", "")) or self._page
        self._seen = {"", self._page}
        self._spent = 0
        # The writer counts the page's text so far here.
        self.text_size = 0

    def address(self, link: Element, label: str) -> str:
        """Gives nothing for a local file, whose links lead nowhere useful."""
        href, room = link.get("href", "").strip(), _FREE_CHARACTERS + self.text_size // _TEXT_PER_CHARACTER
        if not self._page or href[:1] in ("", "#") or self._spent + len(href) > room:
            return ""
        if label[0] == label[-1] == "`" or _API_TITLE.match(link.get("title", "")):
            return ""
        address = _absolute(self._base, href)
        page = address.partition("#")[0]
        if page in self._seen or address == label or self._spent + len(address) > room:
            return ""
        self._seen.add(page)
        self._spent += len(address)
        return address


def _absolute(base: str, href: str) -> str:
    try:
        address = urljoin(base, href).replace(" ", "%20")
    except ValueError:
        return ""
    return address if address.startswith(("http://", "https://", "mailto:")) and len(address) < 2000 else ""
