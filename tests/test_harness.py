"""Lists that name tests go stale silently when a test is moved or renamed, so they are checked here."""

from harness import NEED_AN_ORDINARY_USER, REPOSITORY


def test_the_tests_that_need_an_ordinary_user_exist():
    sources = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    assert [name for name in NEED_AN_ORDINARY_USER if f"def {name}(" not in sources] == []


def test_the_tests_for_the_virtual_machine_exist():
    for line in (REPOSITORY / "tests/vm/checks.txt").read_text().splitlines():
        file, _, name = line.partition("::")
        assert f"def {name.partition('[')[0]}" in (REPOSITORY / file).read_text(), line
