"""The installed ctxbox keeps the contract that contract.json records."""

from functools import reduce

import pytest

from contract.snapshot import breaks, current, recorded


def test_the_contract_is_kept_and_recorded(box):
    contract = current(box)
    assert list(breaks(recorded(), contract)) == []
    assert contract == recorded(), "The contract has grown. In tests/, run python -m contract.snapshot"


@pytest.mark.parametrize(
    ("path", "value", "is_break"),
    [
        ("commands stats", None, True),
        ("commands run flags --raw", None, True),
        ("commands run flags --raw takes", "text", True),
        ("commands run required", ["1", "2"], True),
        ("commands install operands 1 enum", ["cursor"], True),
        ("methods jobs", None, True),
        ("methods ctx_execute result exitCode", "string", True),
        ("methods ctx_execute params properties code maxLength", 10, True),
        ("methods ctx_search params properties limit maximum", 10, True),
        ("methods stats params required", ["days"], True),
        ("tools ctx_read properties grep", None, True),
        ("config properties sandbox properties network default", "allow", True),
        ("config properties limits properties redirects", None, True),
        ("languages python", [], True),
        ("commands run flags --new", {"takes": "text"}, False),
        ("methods ctx_search params properties limit maximum", 1000, False),
        ("methods ctx_execute params required", None, False),
        ("methods ctx_execute result more", "string", False),
    ],
)
def test_what_counts_as_a_break(path, value, is_break):
    changed = recorded()
    *above, last = path.split()
    holder = reduce(dict.__getitem__, above, changed)
    if value is None:
        del holder[last]
    else:
        holder[last] = value
    assert bool(list(breaks(recorded(), changed))) == is_break
