"""Selects and expands the variables of a caller's environment."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matching_variables(env: dict[str, str], patterns: Iterable[str]) -> dict[str, str]:
    """Returns the variables whose names match one of the glob patterns."""
    patterns = tuple(patterns)
    prefixes = tuple(pattern.split("*")[0].split("?")[0] for pattern in patterns)
    candidates = (name for name in env if name.startswith(prefixes) and name and "=" not in name)
    return {name: env[name] for name in candidates if any(fnmatchcase(name, item) for item in patterns)}


def expand_paths(entries: Iterable[str], env: dict[str, str], home: str) -> list[str]:
    """Expands a leading `~` or `$VARIABLE` in each entry, and returns the absolute paths outside /dev.

    A variable may list several paths, as PATH does. An unset one yields none.
    """
    paths = []
    for entry in entries:
        start, slash, rest = entry.partition("/")
        if start == "~":
            bases = [home]
        elif start.startswith("$"):
            bases = env.get(start[1:], "").split(":")
        else:
            paths.append(entry)
            continue
        paths += [base + slash + rest for base in bases if base]
    return [path for path in paths if path.startswith("/") and not path.startswith("/dev/")]
