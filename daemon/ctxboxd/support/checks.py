"""One line of `doctor`'s report."""

from typing import Literal

from msgspec import Struct

from ctxboxd.support.text import printable


class Check(Struct):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str


def as_text(checks: list[Check]) -> str:
    indent = "\n" + " " * 17
    lines = (f"{check.status:<5}{check.name:<12}{check.detail}".replace("\n", indent) for check in checks)
    return printable("\n".join(lines))
