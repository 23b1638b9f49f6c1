"""The results of `doctor`'s checks, and their layout as text."""

from typing import Literal

from msgspec import Struct

from ctxboxd.support.text import printable


class Check(Struct):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str


def format_checks(checks: list[Check]) -> str:
    indent = "\n" + " " * 17
    lines = (f"{check.status:<5}{check.name:<12}{check.detail}".replace("\n", indent) for check in checks)
    return printable("\n".join(lines))
