"""The references name everything that the code offers."""

import re

import msgspec

from ctxbox.parser import build_parser, subcommands
from ctxboxd.config.layers import _leaves
from ctxboxd.config.schema import Settings
from ctxboxd.runtimes.languages import find_language
from ctxboxd.tools.table import OPERATIONS
from harness import REPOSITORY


def page(name):
    return (REPOSITORY / "docs" / name).read_text()


def test_every_command_has_an_example_and_its_flags_are_listed():
    for name, command in subcommands(build_parser()).items():
        row = next(
            line for line in page("command-line.md").splitlines() if re.search(rf"^\|[^|]*`{name}\b", line)
        )
        flags = {flag for action in command._actions for flag in action.option_strings} - {
            "-h",
            "--help",
            "--json",
        }
        assert (
            f"ctxbox {name}" in command.epilog and {flag for flag in flags if f"`{flag}`" not in row} == set()
        )


def test_every_method_argument_and_key_is_listed():
    manual = page("tools.md") + page("protocol.md")
    for name, operation in OPERATIONS.items():
        assert f"`{name}`" in page("protocol.md")
        assert [
            field for field in operation.params.__struct_fields__ if not re.search(rf"`{field}\??`", manual)
        ] == []
    for key, _ in _leaves(msgspec.to_builtins(Settings()), ()):
        assert f"`{'<language>.' + key[1] if find_language(key[0]) else '.'.join(key)}`" in page(
            "configuration.md"
        )


def test_the_tests_that_the_security_page_names_exist():
    sources = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", page("security.md"))
    assert named and [name for name in named if f"def {name}(" not in sources] == []
