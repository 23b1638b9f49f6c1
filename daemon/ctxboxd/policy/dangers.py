"""What is refused in every mode, whatever the rules say."""

import re
from collections.abc import Iterable, Iterator
from os.path import join, normpath
from typing import NamedTuple

from ctxboxd.policy.shell import Analysis, Command
from ctxboxd.policy.words import UNKNOWN
from ctxboxd.policy.wrappers import program_name
from ctxboxd.support.files import is_within, within_any

SELF_WIDENING = "only the user may grant, trust, approve or change a setting, from a terminal"
_SYSTEM = (
    "/etc", "/usr", "/bin", "/sbin", "/lib", "/lib64", "/boot", "/sys", "/proc", "/dev", "/System", "/private/etc",
)  # fmt: skip
_HARMLESS = re.compile(
    r"/dev/(null|zero|full|u?random|tty|std(in|out|err)|(fd|shm|tcp|udp|pts)(/.*)?)|/proc/[^/]+/fd/.*"
)
_MAKES_FILE_SYSTEM = re.compile(r"mkfs(\..+)?|mke2fs|mkswap|mkdosfs|mkntfs|wipefs|newfs(_.+)?")
_OPEN_TO_ALL = re.compile(r"0*[0-7]?777|(a|ugo)[+=]rwx|u[+=]rwx,g[+=]rwx,o[+=]rwx")
_FORKS_FOREVER = re.compile(
    r"^[ \t]*+(?:(?:import os;?\s*+)?while\s+(?:True|1):\s*os\.fork\(\)\s*$"
    r"|fork\s+while\s+(?:fork|1|true)\b|loop\s*\{\s*fork\s*\})",
    re.MULTILINE,
)


class Places(NamedTuple):
    home: str
    workspace: str


def shown(command: Command) -> str:
    return " ".join(word.text for word in command.words).replace(UNKNOWN, "…")


def operands(command: Command) -> list[str]:
    """Returns the arguments that aren't options, as absolute paths."""
    texts = (text for text in command.arguments if text and not text.startswith("-"))
    return [re.sub("^//", "/", normpath(join(command.cwd or UNKNOWN, text))) for text in texts]


def written_by(command: Command) -> list[str]:
    program, texts = program_name(command.words[0]), command.arguments
    if program == "dd":
        return [normpath(join(command.cwd or UNKNOWN, text[3:])) for text in texts if text.startswith("of=")]
    if program == "sed" and any(text.startswith(("-i", "--in-place")) for text in texts):
        return operands(command)[1:]
    if program in ("tee", "truncate", "shred"):
        return operands(command)
    return operands(command)[-1:] if program in ("cp", "mv", "install", "ln") and "-t" not in texts else []


def _is_system(path: str, places: Places) -> bool:
    is_users_own = within_any(path, [place for place in places if place != "/"])
    return within_any(path, _SYSTEM) and not _HARMLESS.fullmatch(path) and not is_users_own


def _removes_everything(command: Command, places: Iterable[str]) -> bool:
    program, texts = program_name(command.words[0]), command.arguments
    if program == "rm":
        recursive = any(re.fullmatch(r"-(?=.*[rR])[A-Za-z]+|--r[ecursive]*", text) for text in texts)
    else:
        unfiltered = {text for text in texts if text.startswith("-")} <= {"-delete", "-depth", "-xdev"}
        recursive = program == "find" and "-delete" in texts and unfiltered
    targets = (re.sub(r"/\*+$", "", path) or "/" for path in operands(command))
    return recursive and any(is_within(place, target) for target in targets for place in places)


def widens_sandbox(command: Command) -> bool:
    texts = [program_name(word) for word in command.words]
    if texts[0].startswith("python") and "-m" in texts[:-1]:
        texts = texts[texts.index("-m") + 1 :]
    subcommand = next((text for text in texts[1:] if not text.startswith("-")), "")
    asks_help = "--help" in texts or "-h" in texts
    is_ours = texts[0] == "ctxbox" or texts[0].startswith("ctxboxd.")
    # The parser takes any start of a flag for the flag.
    approves = subcommand == "install" and any(text[2:] and "--approve".startswith(text) for text in texts)
    configures = subcommand == "config" and _changes_a_setting(command, texts[texts.index("config") + 1 :])
    return is_ours and (subcommand in ("grant", "trust") or approves or configures) and not asks_help


def _changes_a_setting(command: Command, arguments: list[str]) -> bool:
    words = [text for text in arguments if text not in ("get", "--json", "--project")]
    is_spelt_out = all(word.exact and "=" not in word.text for word in command.words[1:])
    return len(words) > 1 or not is_spelt_out


def dangers(analysis: Analysis, code: str, places: Places) -> Iterator[tuple[str, str]]:
    """Yields each danger as a reason and the part of the script that it concerns."""
    yield from (("it is a fork bomb", bomb) for bomb in analysis.fork_bombs)
    if "fork" in code and (bomb := _FORKS_FOREVER.search(code)):
        yield "it is a fork bomb", bomb[0].strip()
    overwrites = "it would overwrite a system file or a device"
    yield from ((overwrites, f"> {path}") for path in analysis.written if _is_system(path, places))
    for command in analysis.commands:
        program, texts = program_name(command.words[0]), command.arguments
        first_operand = next((text for text in texts if not text.startswith("-")), "")
        if program in ("rm", "find") and _removes_everything(command, places):
            yield "it would remove /, your home folder or the whole workspace", shown(command)
        elif program in ("rm", "find") and _removes_everything(command, [f"{places.workspace}/.git"]):
            yield "it would remove the project's git history", shown(command)
        elif program == "chmod" and _OPEN_TO_ALL.fullmatch(first_operand):
            yield "it would let every user change the files; use 755 or u+x", shown(command)
        elif _MAKES_FILE_SYSTEM.fullmatch(program) and not set(texts) <= {"--help", "--version", "-V"}:
            yield "it would make a file system", shown(command)
        elif any(_is_system(path, places) for path in written_by(command)):
            yield overwrites, shown(command)
        elif widens_sandbox(command):
            yield SELF_WIDENING, shown(command)
