"""Which documents a search looks at. Call this from a thread."""

import re

import apsw

from ctxboxd.git.ignore import ignore_spec
from ctxboxd.index.schema import EVERYWHERE
from ctxboxd.index.search import Selected
from ctxboxd.index.store import column
from ctxboxd.support.errors import Refusal

# A condition on `places`, whose first parameter is the checkout.
IN_CHECKOUT = f"checkout IN (?1, '{EVERYWHERE}')"
_BRACES = re.compile(r"([^{]*)\{([^{}]*)\}(.*)")
_MOST_GLOBS = 64


def _expanded(glob: str) -> list[str]:
    globs = [glob]
    while len(globs) < _MOST_GLOBS and _BRACES.fullmatch(globs[0]):
        parts = (match.groups() for match in map(_BRACES.fullmatch, globs) if match)
        globs = [f"{before}{each}{after}" for before, choices, after in parts for each in choices.split(",")]
    return globs


def _matching(db: apsw.Connection, checkout: str, glob: str) -> list[int]:
    """A glob is tried from the top, then as a whole path, then from any folder. A leading `!` gives all the rest."""
    globs = [each.removeprefix("./") for each in _expanded(glob.removeprefix("!"))]
    query = f"SELECT document, name, coalesce(path, name) FROM places WHERE {IN_CHECKOUT}"
    rows: list[tuple[int, str, str]] = list(db.execute(query, (checkout,)))
    for prefix, is_by_path in (("", False), ("", True), ("**/", False)):
        spec = ignore_spec(tuple(prefix + each for each in globs))
        if found := {number for number, name, path in rows if spec.covers(path if is_by_path else name)}:
            break
    return [document for document, _, _ in rows if (document in found) != glob.startswith("!")]


def _named(db: apsw.Connection, checkout: str, name: str) -> list[int]:
    query = f"SELECT document FROM places WHERE {IN_CHECKOUT} AND "
    folder = f"{name.removeprefix('./').rstrip('/')}/"
    found = (
        column(db, f"{query} ?2 IN (source, name, path)", checkout, name)
        or column(db, f"{query} (instr(name, ?2) = 1 OR instr(path, ?2) = 1)", checkout, folder)
        or (_matching(db, checkout, name) if re.search(r"^!|[*?\[{]", name) else [])
        or column(db, f"{query} instr(lower(name), lower(?2))", checkout, name.removeprefix("./"))
    )
    # A folder may be absent from this branch or this worktree.
    if found or column(db, "SELECT 1 FROM sources WHERE name = ?", name):
        return found
    known = ", ".join(f'"{each}"' for each in column(db, "SELECT name FROM sources LIMIT 8")) or "none"
    raise Refusal(f"No indexed source matches {name[:200]!r}. The sources include: {known}.")


def select(db: apsw.Connection, checkout: str, source: str | None) -> Selected:
    if source:
        return Selected(tuple(_named(db, checkout, source)), are_left_out=False)
    # Checkouts share most of their files, so few documents are only the others'.
    elsewhere = f"""SELECT DISTINCT document FROM places AS other WHERE NOT {IN_CHECKOUT}
        AND NOT EXISTS (SELECT 1 FROM places WHERE document = other.document AND {IN_CHECKOUT})"""
    return Selected(tuple(column(db, elsewhere, checkout)))
