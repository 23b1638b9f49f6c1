"""The built-in rules: commands that are refused in every mode, whatever the user's rules say."""

import re
from collections.abc import Iterable
from os.path import join, normpath
from typing import NamedTuple

from ctxboxd.policy.shell import Analysis, Command
from ctxboxd.policy.words import UNKNOWN
from ctxboxd.policy.wrappers import program_name
from ctxboxd.support.files import is_within, within_any

SELF_WIDENING = "only the user may allow, grant, trust, approve or change a setting, from a terminal"
_OVERWRITES_SYSTEM = "it would overwrite a system file or a device"
SYSTEM_FOLDERS = (
    "/etc", "/usr", "/bin", "/sbin", "/lib", "/lib64", "/boot", "/sys", "/proc", "/dev", "/System", "/private/etc",
)  # fmt: skip
_HARMLESS_DEVICE = re.compile(
    r"/dev/(null|zero|full|u?random|tty|std(in|out|err)|(fd|shm|tcp|udp|pts)(/.*)?)|/proc/[^/]+/fd/.*"
)
_MAKES_FILE_SYSTEM = re.compile(r"mkfs(\..+)?|mke2fs|mkswap|mkdosfs|mkntfs|wipefs|newfs(_.+)?")
_WORLD_WRITABLE_MODE = re.compile(r"0*[0-7]?777|(a|ugo)[+=]rwx|u[+=]rwx,g[+=]rwx,o[+=]rwx")
_FORK_LOOP = re.compile(
    r"^[ \t]*+(?:(?:import os;?\s*+)?while\s+(?:True|1):\s*os\.fork\(\)\s*$"
    r"|fork\s+while\s+(?:fork|1|true)\b|loop\s*\{\s*fork\s*\})",
    re.MULTILINE,
)


class UserFolders(NamedTuple):
    home: str
    workspace: str


def operands(command: Command) -> list[str]:
    """Returns the arguments that aren't options, as absolute paths."""
    texts = (text for text in command.arguments if text and not text.startswith("-"))
    return [re.sub("^//", "/", normpath(join(command.cwd or UNKNOWN, text))) for text in texts]


def paths_written_by(command: Command) -> list[str]:
    """Returns the paths that a well-known program writes to, such as the target of `cp`."""
    program, texts = program_name(command.words[0]), command.arguments
    if program == "dd":
        return [normpath(join(command.cwd or UNKNOWN, text[3:])) for text in texts if text.startswith("of=")]
    if program == "sed" and any(text.startswith(("-i", "--in-place")) for text in texts):
        return operands(command)[1:]
    if program in ("tee", "truncate", "shred"):
        return operands(command)
    if program in ("cp", "mv", "install", "ln") and "-t" not in texts:
        return operands(command)[-1:]
    return []


def _is_system_path(path: str, folders: UserFolders) -> bool:
    is_users_own = within_any(path, [folder for folder in folders if folder != "/"])
    return within_any(path, SYSTEM_FOLDERS) and not _HARMLESS_DEVICE.fullmatch(path) and not is_users_own


def _removes_any(command: Command, folders: Iterable[str]) -> bool:
    """Returns whether an `rm` or a `find` would remove the whole of one of the folders."""
    program, texts = program_name(command.words[0]), command.arguments
    if program == "rm":
        recursive = any(re.fullmatch(r"-(?=.*[rR])[A-Za-z]+|--r[ecursive]*", text) for text in texts)
    else:
        unfiltered = {text for text in texts if text.startswith("-")} <= {"-delete", "-depth", "-xdev"}
        recursive = program == "find" and "-delete" in texts and unfiltered
    targets = (re.sub(r"/\*+$", "", path) or "/" for path in operands(command))
    return recursive and any(is_within(folder, target) for target in targets for folder in folders)


def widens_sandbox(command: Command) -> bool:
    """Returns whether this is a ctxbox command that only the user may run, such as `ctxbox grant`."""
    texts = [program_name(word) for word in command.words]
    if texts[0].startswith("python") and "-m" in texts[:-1]:
        texts = texts[texts.index("-m") + 1 :]
    subcommand = next((text for text in texts[1:] if not text.startswith("-")), "")
    asks_help = "--help" in texts or "-h" in texts
    is_ours = texts[0] == "ctxbox" or texts[0].startswith("ctxboxd.")
    # argparse accepts any prefix of a flag, such as --app for --approve.
    approves = subcommand == "install" and any(text[2:] and "--approve".startswith(text) for text in texts)
    configures = subcommand == "config" and _changes_a_setting(command, texts[texts.index("config") + 1 :])
    allows = subcommand == "allow" and texts[1:] != ["allow", "--list"]
    return is_ours and (subcommand in ("grant", "trust") or allows or approves or configures) and not asks_help


def _changes_a_setting(command: Command, arguments: list[str]) -> bool:
    """Returns whether `ctxbox config` is given a value, or a word that could expand to one."""
    words = [text for text in arguments if text not in ("get", "--json", "--project")]
    is_literal = all(word.exact and "=" not in word.text for word in command.words[1:])
    return len(words) > 1 or not is_literal


def first_danger(analysis: Analysis, code: str, folders: UserFolders) -> tuple[str, str] | None:
    """Returns the first part of a script that breaks a built-in rule, and the reason."""
    if analysis.fork_bombs:
        return analysis.fork_bombs[0], "it is a fork bomb"
    if "fork" in code and (bomb := _FORK_LOOP.search(code)):
        return bomb[0].strip(), "it is a fork bomb"
    for path in analysis.written:
        if _is_system_path(path, folders):
            return f"> {path}", _OVERWRITES_SYSTEM
    for command in analysis.commands:
        if reason := _why_dangerous(command, folders):
            return command.text, reason
    return None


def _why_dangerous(command: Command, folders: UserFolders) -> str | None:
    program, texts = program_name(command.words[0]), command.arguments
    first_operand = next((text for text in texts if not text.startswith("-")), "")
    if program in ("rm", "find") and _removes_any(command, folders):
        return "it would remove /, your home folder or the whole workspace"
    if program in ("rm", "find") and _removes_any(command, [f"{folders.workspace}/.git"]):
        return "it would remove the project's git history"
    if program == "chmod" and _WORLD_WRITABLE_MODE.fullmatch(first_operand):
        return "it would let every user change the files; use 755 or u+x"
    if _MAKES_FILE_SYSTEM.fullmatch(program) and not set(texts) <= {"--help", "--version", "-V"}:
        return "it would make a file system"
    if any(_is_system_path(path, folders) for path in paths_written_by(command)):
        return _OVERWRITES_SYSTEM
    if widens_sandbox(command):
        return SELF_WIDENING
    return None
