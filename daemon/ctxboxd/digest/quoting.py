"""How a reply quotes lines, says what it leaves out, and keeps within its size."""

from collections.abc import Iterable, Sequence

from ctxboxd.support.text import counted, size_of


def numbered(number: int, text: str) -> str:
    return f"{number}  {text}"


def gap(lines: int) -> str:
    return f"  … {counted(lines, 'line')}"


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


def first_that_fit(lines: Iterable[str], room: int) -> list[str]:
    fitting = []
    for line in lines:
        if (room := room - size_of(line) - 1) < 0:
            break
        fitting.append(line)
    return fitting


def listed(names: Sequence[str], room: int, separator: str = ", ") -> str:
    """As many of the names as fit, and a count of the others. With no room for one, it is empty."""
    if len(names) < room and size_of(whole := separator.join(names)) <= room:
        return whole
    room -= len(f" and {len(names):,} more")
    fitting = []
    for name in names:
        if (room := room - size_of(name) - len(separator)) < 0:
            break
        fitting.append(name)
    return f"{separator.join(fitting)} and {len(names) - len(fitting):,} more" if fitting else ""
