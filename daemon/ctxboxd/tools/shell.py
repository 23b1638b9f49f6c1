"""`ctxbox shell`: runs one command of a conversation in that conversation's sandbox."""

import os
from typing import NamedTuple

import trio
from msgspec import Struct
from msgspec.structs import replace

from ctxbox.connection import is_utf8
from ctxbox.set_aside import command_key
from ctxboxd.config.scope import Scope
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.events import EditorInstance
from ctxboxd.editors.processes import Process, owner_of_shell
from ctxboxd.editors.shell_call import CONVERSATION_VARIABLE, PROJECT_VARIABLE, ShellCall, is_stand_in
from ctxboxd.grants.allowance import Allowance
from ctxboxd.jobs.job import Job
from ctxboxd.jobs.prepare import Request
from ctxboxd.jobs.shell.command import ShellCommand, ShellLaunch, Terminal
from ctxboxd.jobs.shell.conversations import ShellKey
from ctxboxd.jobs.shell_environment import without_secrets
from ctxboxd.languages.all_languages import SHELL
from ctxboxd.project import Caller
from ctxboxd.runs.record import StoredRun
from ctxboxd.runs.usage import NOTES, Tally
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.text import size_of
from ctxboxd.tools.operation import Services


class ShellParams(Struct, kw_only=True):
    """What `client/ctxbox/shell.py` sends. Its texts may hold bytes that aren't UTF-8."""

    options: list[str]
    script: str
    operands: list[str]
    # The editor whose stand-in was called, and the shell that it stands in for.
    editor: str
    program: str
    cwd: str
    env: dict[str, str]
    umask: int
    # The path of standard output if that is a file, and whether standard error is the same.
    output_file: str
    is_merged: bool


class Prepared(NamedTuple):
    owner: Process
    scope: Scope
    launch: ShellLaunch


def _as_text(text: str) -> str:
    return os.fsencode(text).decode(errors="replace")


def prepare(services: Services, params: ShellParams, client: int) -> Prepared | None:
    """Returns None for an editor's own call, which the process `client` runs itself. Call this from a thread."""
    if not is_utf8(params.cwd):
        raise Refusal(f"The directory name {params.cwd!a} is not UTF-8. Rename it.")
    env = {name: value for name, value in params.env.items() if is_utf8(name + value)}
    owner, owners_directory = owner_of_shell(client)
    caller = Caller(cwd=params.cwd, env=env, parent=owner.pid, reader="tool" if params.editor else "command")
    named = env.get(CONVERSATION_VARIABLE, ""), env.get(PROJECT_VARIABLE, "")
    # bash begins its errors with $0, which would otherwise be its whole path.
    operands = params.operands or ([] if params.program else ["bash"])
    call = ShellCall(params.script, params.options, params.script, operands, *named)
    if params.editor:
        editor = EDITORS[params.editor]
        instance = EditorInstance(env, caller.home, owners_directory or params.cwd, services.scopes.paths.data)
        if (editors_call := editor.read_shell_call(call.without_login(), instance, params.output_file)) is None:
            return None
        call = editors_call
        # The model may choose the directory of a command, so that mustn't decide what the command may write.
        if not call.project and editor.shell_variable in env:
            if not owners_directory:
                raise Refusal(f"The folder in which {editor.name} was started can't be found. Start it again.")
            call = call._replace(project=owners_directory)
        env |= {"PATH": call.search_path} if call.search_path else {}
        env |= {"SHELL": params.program} if is_stand_in(env.get("SHELL")) else {}
    if env.get(PROJECT_VARIABLE):
        # A program that Claude Code has started may have inherited that editor's project, which would come first.
        inherited = {each.project_variable for each in EDITORS.values()}
        env = {name: value for name, value in env.items() if name not in inherited}
    roots = [os.path.join(params.cwd, call.project)] if call.project else []
    caller = replace(caller, env=env, conversation=call.conversation, roots=roots)

    scope = services.scopes.resolve_for_shell(caller, params.cwd)
    opened = [
        *(Allowance("read", path) for path in call.readable),
        *(Allowance("write", path) for path in call.writable),
    ]
    scope = scope.allowing(opened, frozenset())
    odd = without_secrets({name: params.env[name] for name in params.env.keys() - env.keys()}, ())
    return Prepared(owner, scope, ShellLaunch(call, params.program, odd, params.umask))


async def run_command(
    services: Services, params: ShellParams, prepared: Prepared, terminal: Terminal
) -> tuple[StoredRun, int]:
    """Returns the run, with all the notes that are for the caller, and the signal that ended its shell or 0."""
    owner, scope, launch = prepared
    shell = await services.shells.get(ShellKey(owner, launch.call.conversation, scope.workspace.root), scope)
    shell.commands += 1
    code = _as_text(launch.call.command)
    request = Request(scope, SHELL, code, params.cwd, has_editor_asked=bool(params.editor))
    request = replace(request, shell_tmp=shell.tmp, shell_tmpdir=shell.tmpdir)
    command = ShellCommand(services.jobs, shell, launch, terminal)
    run = await shell.run(Job(request, services.jobs, command))
    shell.remember(command_key(code), run)
    if launch.call.directory_file:
        await trio.to_thread.run_sync(_tell_directory, command, launch.call.directory_file)
    earlier, shell.notes = shell.notes, []
    record = replace(run.record, notes=[*map(str, earlier), *run.record.notes])
    if params.editor and record.notes:
        services.usage.count(NOTES, Tally(returned=size_of("\n".join(record.notes))), launch.call.conversation)
    return run._replace(record=record), command.ending_signal


def _tell_directory(command: ShellCommand, editors_file: str) -> None:
    with logging_failure("telling the editor a command's directory"):
        if line := command.last_directory():
            with open(os.open(editors_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(line)
