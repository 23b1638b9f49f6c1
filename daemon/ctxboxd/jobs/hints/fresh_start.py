"""Hints for a script that expects what a terminal keeps between commands: its processes and its directory."""

import os
import re
from collections.abc import Iterator

from ctxboxd.digest.read_calls import Reader, stop_call
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.other_runs import MAX_PARSED_CHARS, MAY_START_A_PROCESS, EarlierScript
from ctxboxd.languages.all_languages import language_named
from ctxboxd.policy.shell import Command, analyse
from ctxboxd.policy.wrappers import program_name
from ctxboxd.runs.record import Note, Record
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import is_within, read_text_or_empty
from ctxboxd.support.safe_path import UNREACHABLE
from ctxboxd.support.text import shorten

# Each program that signals or looks for a process, with a pattern that its arguments match when it does.
_PROCESS_PROGRAMS = {
    **dict.fromkeys(("pkill", "killall", "kill-port", "pgrep", "pidof", "pstree", "ps", "fuser"), ""),
    "kill": r"^(?!-[lL]\b|(?:-\S+ )*(?:0|%\S*)$)",
    "lsof": r"(?:^| )-\w*[ipc]",
    **dict.fromkeys(("ss", "netstat"), r"(?:^| )-\w*p"),
}
_PROCESS_PROGRAM = re.compile(rf"(?<![\w.-])(?:{'|'.join(_PROCESS_PROGRAMS)})(?![\w-])")
_PROCESS_CALL = re.compile(
    r"\b(?:os\.kill(?:pg)?|[Pp]rocess\.kill|syscall\.Kill|os\.FindProcess|posix_kill|psutil\.(?:pid\w+|process_iter))\b"
    r"|\bpsutil\.Process\((?!\))|(?<![\w.>])(?<!def )(?<!function )kill(?:\(| +(?:\d|['\"]?[A-Z]+['\"]?\s*(?:,|=>)))"
)
_INLINE_CODE = re.compile(r"\b(?:python|node|ruby|perl|php)[\d.]* +(?:-\w*[cer]\b|(?:- *)?<<)")
# The script's own shell or interpreter, as the operand of a command or a call.
_ITSELF = re.compile(r"[^;&|\n]{0,40}?(?:\$\$|\$\{?(?:BASHPID|PPID)\b|(?i:getp\w*(?:id|grp)\()|\b[Pp]rocess\.p?pid\b)")
# What stands after one of these may run later than the text that follows it.
_RUNS_LATER = re.compile(r"\b(?:trap|def|function|sub|atexit)\b|\(\) *\{|=>")
_PID_FILE = re.compile(r"""(?:\bcat +|\$\(< *|open\(['"])([\w./-]{0,200}pid)\b""")
# Files are dated by a clock that lags by up to this much.
_CLOCK_TICK_SECONDS = 0.01
_MAX_NAMED_JOBS = 3

_CHANGES_DIRECTORY = re.compile(r"\b(?:cd|pushd)\b")
_CHDIR = re.compile(r"""\bchdir[( ]\s*['"]([^'"\n\0]+)['"]""")
_KEEP_A_DIRECTORY = "give `cwd`, or use a `session`"
_MISSING = re.compile(
    r"(?i)no such file|not (?:be )?found|(?:can ?not|can't|could ?n[o']t|unable to) (?:find|open|locate|load|read|stat)"
    r"|(?:not|n't) exist|ENOENT|no module named|no rule to make|did not match any"
)
_MAX_ERROR_CHARS = 2000
_NAME = re.compile(r"[\w@.+/-]*\w")
_MODULE_SUFFIXES = ("", ".py", ".js", ".ts", ".rb")
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
# Errors that don't name the file which is wanted. A pattern's group is a target that the file must define.
_WANTED_FILES = (
    (re.compile(r"No rule to make target [`'‘]([\w./-]+)|no makefile found"), _MAKEFILES),
    (re.compile(r'(?:Missing script:|Command) "?([\w:.-]+)"?(?: not found|$)', re.MULTILINE), ("package.json",)),
    (re.compile(r"not a git repository"), (".git",)),
    (re.compile(r"cannot find main module|does not contain main module"), ("go.mod",)),
)


def process_of_another_run(run: EndedRun) -> Iterator[Note]:
    request, backend = run.setup.request, run.setup.backend
    if not backend.confines or (request.language.name, request.session) in run.others.sessions_with_processes:
        return
    if not (uses := _uses_of_others_processes(run)):
        return
    jobs = run.others.running_in_background
    if backend.has_namespaces:
        cause = "each run has its own processes: it can't see or signal another run's or the user's, and a pid from "
        cause += "elsewhere names nothing here, or this run's own shell"
    elif any("kill" in use.lower() for use in uses) and (jobs or "not permitted" in run.output.lower()):
        cause = "a run can signal only the processes that it started"
    else:
        return
    yield Note("note", f"{cause}. {_how_to_stop(jobs, run.scope.caller.reader)}", is_aside=True)


def _uses_of_others_processes(run: EndedRun) -> list[str]:
    """Returns the programs and calls with which the script reaches for a process that it can't have started."""
    code, syntax = run.code[:MAX_PARSED_CHARS], run.setup.request.language.syntax
    uses = list(_PROCESS_CALL.finditer(code)) if syntax or _INLINE_CODE.search(code) else []
    if mentions := list(_PROCESS_PROGRAM.finditer(code)):
        commands = analyse(syntax, code, None, run.home).commands
        programs = {program_name(command.words[0]) for command in commands if _is_about_a_process(command)}
        uses += (mention for mention in mentions if mention[0] in programs)
    if uses and (start := MAY_START_A_PROCESS.search(code)) and not _reads_an_older_pid(run, code):
        later = _RUNS_LATER.search(code, 0, start.start())
        uses = [use for use in uses if use.start() < (later or start).start()]
    return [use[0] for use in uses if not _ITSELF.match(code, use.end())]


def _reads_an_older_pid(run: EndedRun, code: str) -> bool:
    for name in _PID_FILE.findall(code):
        with logging_failure("looking at a pid file", errnos=UNREACHABLE):
            if os.path.getmtime(os.path.join(run.setup.cwd, name)) < run.others.time - _CLOCK_TICK_SECONDS:
                return True
    return False


def _is_about_a_process(command: Command) -> bool:
    pattern = _PROCESS_PROGRAMS.get(program_name(command.words[0]))
    return pattern is not None and bool(re.search(pattern, " ".join(command.arguments)))


def _how_to_stop(jobs: list[Record], reader: Reader) -> str:
    if not jobs:
        return f"No background job is running in this checkout; {stop_call(reader, 'run:N')} would stop one"
    named = ", ".join(f"{job.id} ({shorten(job.title, 50)})" for job in jobs[-_MAX_NAMED_JOBS:])
    return f"Still running in the background: {named}; to stop {jobs[-1].id}, use {stop_call(reader, jobs[-1].id)}"


def ends_in_cd(run: EndedRun) -> Iterator[Note]:
    request, code = run.setup.request, run.code
    is_shell_run = request.language.syntax is None and not request.session
    if not is_shell_run or len(code) > MAX_PARSED_CHARS or not _CHANGES_DIRECTORY.search(code):
        return
    commands, end = _commands_and_last_directory(code, run.setup.cwd, run.home)
    programs = [command.words[0].text for command in commands if command.words[0].text not in ("pwd", "exit")]
    changes = [program for program in programs if program in ("cd", "pushd")]
    # A script that ends in `cd -` or `cd "$OLDPWD"` only tidies up.
    has_moved = end != run.setup.cwd if end else len(changes) == 1
    if changes and programs[-1] == changes[-1] and has_moved:
        yield Note("note", f"`cd` lasts for one run; to run later scripts there, {_KEEP_A_DIRECTORY}", is_aside=True)


def missing_after_earlier_cd(run: EndedRun) -> Iterator[Note]:
    """Names the folder that a recent run changed to, if it has what this run didn't find."""
    cwd = run.setup.cwd
    # A pipe into `tail` hides a failure, but a long output that merely has such words is no error.
    if run.setup.request.session or (run.succeeded and len(run.output) > _MAX_ERROR_CHARS):
        return
    if not _MISSING.search(run.output) and not _wanted_files(run.output):
        return
    folder = next(filter(None, (_changed_to(script, run.home) for script in run.others.scripts)), None)
    own = EarlierScript(run.setup.request.language.name, run.code[:MAX_PARSED_CHARS], cwd)
    if not folder or folder == cwd or not is_within(folder, run.scope.workspace.root) or _changed_to(own, run.home):
        return
    wanted = [*_wanted_files(run.output), *((name, "") for name in _missing_names(run))]
    if name := next((name for name, target in wanted if _has(folder, name, target) > _has(cwd, name, target)), None):
        place = os.path.relpath(folder, run.scope.workspace.root)
        text = f"{name} is in {place}, but an earlier `cd` lasts for one run; {_KEEP_A_DIRECTORY}"
        yield Note("note", text, is_aside=run.succeeded)


def _commands_and_last_directory(code: str, cwd: str | None, home: str) -> tuple[list[Command], str | None]:
    # The directory of a command that is added at the end is the one in which the script ends.
    commands = analyse(None, f"{code}\n:", cwd, home).commands
    return (commands[:-1], commands[-1].cwd) if commands else ([], None)


def _changed_to(script: EarlierScript, home: str) -> str | None:
    """Returns the directory in which a script ends, if that isn't where it began."""
    end = None
    if language_named(script.language).syntax:
        if script.cwd and (names := _CHDIR.findall(script.code)):
            end = os.path.normpath(os.path.join(script.cwd, *names))
    elif _CHANGES_DIRECTORY.search(script.code):
        end = _commands_and_last_directory(script.code, script.cwd, home)[1]
    return None if end == script.cwd else end


def _wanted_files(output: str) -> list[tuple[str, str]]:
    """Returns the files that a tool's error asks for, each with the target that it must define, or ""."""
    errors = ((pattern.search(output), names) for pattern, names in _WANTED_FILES)
    return [(name, error[1] if error.lastindex else "") for error, names in errors if error for name in names]


def _missing_names(run: EndedRun) -> Iterator[str]:
    """Yields the relative paths that the errors may mean, with a module's name as each file that it could be."""
    lines = [line[:500] for line in run.output.split("\n") if _MISSING.search(line)]
    for line in lines[-5:]:
        for word in _NAME.findall(line):
            name = word.removeprefix(f"{run.setup.cwd}/").removeprefix("./")
            # Any other word is the message's own.
            is_a_name = re.search(r"[./]", word) or re.search(rf"""['"`‘]{re.escape(word)}|{re.escape(word)}:""", line)
            if not name.startswith(("/", "..")) and (is_a_name or name in run.code.split()):
                yield from (stem + end for stem in (name, name.replace(".", "/")) for end in _MODULE_SUFFIXES)


def _has(folder: str, name: str, target: str) -> bool:
    path = f"{folder}/{name}"
    if not target:
        return os.path.lexists(path)
    return bool(re.search(rf'(?m)(?:^|[ "]){re.escape(target)}"? *:', read_text_or_empty(path)))
