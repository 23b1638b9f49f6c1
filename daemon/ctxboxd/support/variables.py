"""Picking values out of a caller's environment."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def listed_variables(env: dict[str, str], patterns: Iterable[str]) -> dict[str, str]:
    patterns = tuple(patterns)
    prefixes = tuple(pattern.split("*")[0].split("?")[0] for pattern in patterns)
    candidates = (name for name in env if name.startswith(prefixes) and name and "=" not in name)
    return {name: env[name] for name in candidates if any(fnmatchcase(name, item) for item in patterns)}


def locate(entries: Iterable[str], env: dict[str, str], home: str) -> list[str]:
    """Absolute paths for entries that begin with `~` or a variable. An unset variable gives none."""
    paths = []
    for entry in entries:
        start, slash, rest = entry.partition("/")
        bases = [home] if start == "~" else env.get(start[1:], "").split(":") if start[:1] == "$" else [start]
        paths += [base + slash + rest for base in bases if base or not start]
    return [path for path in paths if path.startswith("/") and not path.startswith("/dev/")]
