"""How a reply quotes lines, says what it leaves out, and keeps within its size."""

from collections.abc import Iterable, Sequence

from ctxboxd.support.text import counted, size_of


def numbered(number: int, text: str) -> str:
    return f"{number}  {text}"


def gap(count: int, noun: str = "line") -> str:
    return f"  … {counted(count, noun)}"


def gap_if_any(count: int, noun: str = "line") -> list[str]:
    return [gap(count, noun)] if count else []


def size_of_lines(lines: Iterable[str]) -> int:
    return sum(size_of(line) + 1 for line in lines)


def quoted(shown: dict[int, str]) -> list[str]:
    """Lines by their numbers, in order, with each gap between them counted."""
    lines, previous = [], None
    for number in sorted(shown):
        if previous is not None and number > previous + 1:
            lines.append(gap(number - previous - 1))
        lines.append(numbered(number, shown[number]))
        previous = number
    return lines


def first_that_fit(texts: Iterable[str], room: int, separator: str = "\n") -> list[str]:
    """The texts from the start that fit in `room` bytes, each with a separator after it."""
    fitting = []
    for text in texts:
        if (room := room - size_of(text) - len(separator)) < 0:
            break
        fitting.append(text)
    return fitting


def listed(names: Sequence[str], room: int) -> str:
    """As many of the names as fit, and a count of the others. With no room for one, it is empty."""
    if len(names) < room and size_of(whole := ", ".join(names)) <= room:
        return whole
    fitting = first_that_fit(names, room - len(f" and {len(names):,} more"), ", ")
    return f"{', '.join(fitting)} and {len(names) - len(fitting):,} more" if fitting else ""
