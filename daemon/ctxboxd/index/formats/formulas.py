"""Writes formulas as TeX, from MathML or from Office's OMML, and writes raised and lowered text in prose."""

import re
from collections.abc import Iterable
from itertools import groupby

from lxml import etree

OMML = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
# MathML's invisible operators, such as the one for "times".
_INVISIBLE = dict.fromkeys(range(0x2061, 0x2065))
_ACCENTS = {
    **dict.fromkeys("¯‾―_\u0304\u0305", "overline"),
    **dict.fromkeys("^ˆ\u0302", "hat"),
    **dict.fromkeys("~˜\u0303", "tilde"),
    **dict.fromkeys("→\u20d7", "vec"),
    **dict.fromkeys("˙\u0307", "dot"),
}
_NOT_SHOWN = ("annotation", "annotation-xml", "mphantom", "del")
_ONE_TERM = re.compile(r"[-−+]?(?:\w+|\d+[.,]\d+)")


def grouped(text: str) -> str:
    """Puts parentheses around anything but one number or word."""
    return text if _ONE_TERM.fullmatch(text) or re.fullmatch(r"\([^()]*\)", text) else f"({text})"


def script_marks(text: str, is_raised: bool, before: str, after: str) -> tuple[str, str]:
    """Returns what to put around a superscript or a subscript, so that 2⁵³ isn't read as 253.

    `before` and `after` are the characters beside it. Ordinals, "[1]", "®" and the 2 of H₂O need no marks.
    """
    is_ordinal = is_raised and before.isdecimal() and text in ("st", "nd", "rd", "th")
    is_count = not is_raised and before.isalpha() and text.isdecimal() and not after.isdecimal()
    if is_ordinal or is_count or text.startswith("[") or not any(map(str.isalnum, text)):
        return "", ""
    mark = "^" if is_raised else "_"
    return (mark, "") if grouped(text) == text and not after.isalnum() else (f"{mark}(", ")")


def joined_runs(runs: Iterable[tuple[str, int]]) -> str:
    """Joins runs of text. With each comes a number, which is positive if it is raised and negative if lowered."""
    merged = [("".join(text for text, _ in group), shift) for shift, group in groupby(runs, lambda run: run[1])]
    line = ""
    for number, (text, shift) in enumerate(merged, 1):
        if shift and (core := text.strip()):
            after = " " if text[-1].isspace() or number == len(merged) else merged[number][0][:1]
            opening, closing = script_marks(core, shift > 0, line[-1:], after)
            text = text.replace(core, opening + core + closing, 1)
        line += text
    return line


def _name(element: etree._Element) -> str:
    """Returns a tag without its namespace, or without the prefix that HTML's parser leaves in it."""
    return str(element.tag).rpartition("}")[2].rpartition(":")[2]


def _joined(parts: list[str]) -> str:
    """Joins the parts of a row. A space keeps two numbers or a name and a letter apart."""
    text = ""
    for part in parts:
        text += f" {part}" if text[-1:].isalnum() and part[:1].isalnum() else part
    return text


def _scripts(base: str, lower: str = "", upper: str = "") -> str:
    if len(base) > 1 and not base.isalnum() and base[-1] not in ")]|":
        base = f"{{{base}}}"
    return base + (f"_{{{lower}}}" if lower else "") + (f"^{{{upper}}}" if upper else "")


def _fraction(upper: str, lower: str, has_bar: bool) -> str:
    return f"\\frac{{{upper}}}{{{lower}}}" if has_bar else f"{{{upper} \\atop {lower}}}"


def _root(base: str, degree: str = "") -> str:
    return f"\\sqrt[{degree}]{{{base}}}" if degree else f"\\sqrt{{{base}}}"


def _over(base: str, mark: str) -> str:
    return f"\\{_ACCENTS[mark]}{{{base}}}" if mark in _ACCENTS else _scripts(base, upper=mark)


def _matrix(rows: list[str]) -> str:
    return "\\begin{matrix}" + " \\\\ ".join(rows) + "\\end{matrix}"


def from_mathml(element: etree._Element) -> str:
    name = _name(element)
    if name in _NOT_SHOWN:
        return ""
    parts = [from_mathml(child) for child in element]
    first, second, third = [*parts, "", "", ""][:3]
    match name:
        case "mfrac":
            return _fraction(first, second, not re.fullmatch(r"0[a-z]*", element.get("linethickness", "")))
        case "msup":
            return _scripts(first, upper=second)
        case "mover":
            return _over(first, second)
        case "msub" | "munder":
            return _scripts(first, second)
        case "msubsup" | "munderover":
            return _scripts(first, second, third)
        case "mmultiscripts":
            split = next((n for n, child in enumerate(element) if _name(child) == "mprescripts"), len(parts))
            before = _scripts("", *parts[split + 1 : split + 3])
            return (f"{{}}{before}" if before else "") + _scripts(first, *parts[1:split][:2])
        case "msqrt":
            return _root(_joined(parts))
        case "mroot":
            return _root(first, second)
        case "mfenced":
            separator = element.get("separators", ",").strip()[:1]
            return element.get("open", "(") + separator.join(parts) + element.get("close", ")")
        case "mtable":
            return _matrix(parts)
        case "mtr" | "mlabeledtr":
            return " & ".join(parts)
        case "mspace":
            return " " + _joined(parts)
        case "apply":
            return f"{_name(element[0])}({', '.join(filter(None, parts))})" if parts else ""
    return _joined([(element.text or "").translate(_INVISIBLE).strip(), *parts])


def from_omml(element: etree._Element) -> str:
    name = _name(element)
    if name == "t":
        return element.text or ""
    if name in _NOT_SHOWN or name.endswith("Pr"):
        return ""
    children = [(_name(child), from_omml(child)) for child in element]
    part = dict(children).get
    base, lower, upper = part("e", ""), part("sub", ""), part("sup", "")
    items = [text for child, text in children if child in ("e", "mr")]

    def option(key: str, default: str) -> str:
        found = element.find(f"{OMML}{name}Pr/{OMML}{key}")
        return default if found is None else found.get(f"{OMML}val", default)

    match name:
        case "f":
            return _fraction(part("num", ""), part("den", ""), option("type", "bar") != "noBar")
        case "sSup" | "sSub" | "sSubSup":
            return _scripts(base, lower, upper)
        case "sPre":
            return "{}" + _scripts("", lower, upper) + base
        case "rad":
            return _root(base, part("deg", ""))
        case "nary":
            return f"{_scripts(option('chr', '∫'), lower, upper)}{{{base}}}"
        case "d":
            return option("begChr", "(") + option("sepChr", "|").join(items) + option("endChr", ")")
        case "func":
            return f"{part('fName', '')}{grouped(base) if grouped(base)[0] == '(' else ' ' + base}"
        case "limLow":
            return _scripts(base, part("lim", ""))
        case "limUpp":
            return _over(base, part("lim", ""))
        case "acc":
            return _over(base, option("chr", "^"))
        case "bar":
            return _over(base, "¯") if option("pos", "bot") == "top" else f"\\underline{{{base}}}"
        case "m" | "eqArr":
            return _matrix(items)
        case "mr":
            return " & ".join(items)
    # Word splits a number into runs at will.
    text = ""
    for child, piece in children:
        text = text + piece if child in ("r", "t", "ins") and piece[:1].isdecimal() else _joined([text, piece])
    return text.translate(_INVISIBLE)
