"""The references name everything that the code offers."""

import re

import msgspec

from contract.snapshot import recorded
from ctxbox.parser import build_parser, subcommands
from ctxboxd.config.schema import USER_ONLY, Limits, Settings, leaves
from ctxboxd.languages.all_languages import find_language
from ctxboxd.tools.all_operations import OPERATIONS
from harness import REPOSITORY


def page(name):
    return (REPOSITORY / "docs" / name).read_text()


def test_every_command_has_an_example_and_its_flags_are_listed():
    for name, command in subcommands(build_parser()).items():
        row = next(line for line in page("command-line.md").splitlines() if re.search(rf"^\|[^|]*`{name}\b", line))
        flags = {flag for action in command._actions for flag in action.option_strings} - {"-h", "--help", "--json"}
        assert f"ctxbox {name}" in command.epilog and {flag for flag in flags if f"`{flag}`" not in row} == set()


def test_every_method_argument_and_key_is_listed():
    manual = page("tools.md") + page("protocol.md")
    for name, operation in OPERATIONS.items():
        assert f"`{name}`" in page("protocol.md")
        assert [field for field in operation.params.__struct_fields__ if not re.search(rf"`{field}\??`", manual)] == []
    for key, _ in leaves(msgspec.to_builtins(Settings())):
        assert f"`{'<language>.' + key[1] if find_language(key[0]) else '.'.join(key)}`" in page("configuration.md")


def test_the_tests_that_the_security_page_names_exist():
    sources = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", page("security.md"))
    assert named and [name for name in named if f"def {name}(" not in sources] == []


def test_every_result_field_is_listed():
    for name, method in recorded()["methods"].items():
        row = next(line for line in page("protocol.md").splitlines() if re.search(rf"^\|[^|]*`{name}`", line))
        assert [field for field in method["result"].keys() - {"text", "failed"} if f"`{field}`" not in row] == []


def test_the_listed_defaults_of_limits_are_the_real_ones():
    units = {"": 1, "MiB": 1 << 20, "GiB": 1 << 30}
    rows = re.findall(r"(?m)^\| `limits\.(\w+)`( \*)? \| (\d+) ?(\w*) \|", page("configuration.md"))
    assert {key: int(number) * units[unit] for key, _, number, unit in rows} == msgspec.to_builtins(Limits())
    assert {("limits", key) for key, star, _, _ in rows if star} == USER_ONLY


def test_links_and_named_commands_lead_somewhere():
    for path in (*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", path.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (path.parent / file if file else path).read_text())
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (path.name, file, anchor)
        for package, module in re.findall(r"python -m (\w+)\.(\w+)", path.read_text()):
            assert (REPOSITORY / f"tests/{package}/{module}.py").exists()


def test_the_files_that_the_architecture_names_exist():
    described, _ = page("architecture.md").split("## Stored formats")
    named = re.findall(r"`([\w/]+(?:/|\.py|\.json))`", described)
    tops = REPOSITORY, REPOSITORY / "daemon/ctxboxd"
    assert len(named) > 80 and [name for name in named if not any((top / name).exists() for top in tops)] == []
