"""Serves one sandbox's calls. Each program runs under a supervisor of its own, so it ends even if the daemon dies."""

import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

import trio

from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.git_relay import signatures
from ctxboxd.git_relay.channel import Call, Calls, Request
from ctxboxd.git_relay.job_setup import RelayedGit, calls_folder, is_relayed
from ctxboxd.git_relay.job_side import FAILED, SIGNERS, SSH
from ctxboxd.git_relay.question import granted_destinations
from ctxboxd.git_relay.settings import UserSettings
from ctxboxd.git_relay.signing_key import SigningKey, signing_key
from ctxboxd.git_relay.ssh_command import (
    NotGranted,
    advice_after_failure,
    parse_request,
    protocol_variables,
    ssh_command,
)
from ctxboxd.grants import signing, ssh
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.plan import Scratch
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.supervisor.client import Launcher
from ctxboxd.supervisor.messages import Begin, LaunchSpec
from ctxboxd.support.background import run_logged
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.safe_path import UNREACHABLE, remove_tree
from ctxboxd.support.text import printable

# Git LFS keeps eight connections open, beside git's own. More calls than this wait.
_MAX_CALLS = 32
_MAX_FAILURES = 3
_MAX_KEPT_BYTES = 1 << 20
# This leaves time to touch a hardware key, or to answer a dialog on the desktop.
_SIGNING_SECONDS = 45
_UNLOCK = {
    "ssh": "the user can add the key to their agent with `ssh-add`",
    "openpgp": "the user can unlock the key by signing once in a terminal",
}


class _Result(NamedTuple):
    exit_code: int
    stdout: bytes = b""
    stderr: bytes = b""


class _Output:
    """Keeps the end of a program's stream. With a call, it also passes the stream on as the job's stderr."""

    def __init__(self, call: Call | None = None) -> None:
        self.kept = b""
        self._call = call
        self._unsent = b""
        self._arrived = trio.Event()
        self._has_ended = False

    async def write(self, data: bytes) -> None:
        self.hold(data)

    def hold(self, data: bytes) -> None:
        self.kept = (self.kept + data)[-_MAX_KEPT_BYTES:]
        self._unsent = (self._unsent + data)[-_MAX_KEPT_BYTES:]
        self._arrived.set()

    def end(self) -> None:
        self._has_ended = True
        self._arrived.set()

    async def pass_on(self) -> None:
        """This is a task of its own, because a `write` can't be cancelled, and the job may never read."""
        while self._call and (self._unsent or not self._has_ended):
            await self._arrived.wait()
            self._arrived, data, self._unsent = trio.Event(), self._unsent, b""
            await self._call.send(stderr=data)


class GitRelay:
    """One sandbox's way to the user's ssh and signing programs. Make it in a thread, before the sandbox starts."""

    def __init__(self, relayed: RelayedGit, scratch: Scratch) -> None:
        relayed.write_files(scratch)
        self._calls = Calls(calls_folder(scratch))
        # Why calls were refused, or failed for want of an answer from the user.
        self.failures: list[Note] = []

    async def serve(self, scope: Scope, scopes: ScopeResolver, launcher: Launcher, scratch: ScratchFolders) -> None:
        """Answers calls until it is cancelled, which ends every program that it has started."""
        slots, signer_turn = trio.Semaphore(_MAX_CALLS), trio.Lock()

        async def answer(name: str) -> None:
            try:
                with ExitStack() as opened, logging_failure("answering a job's git", errnos=UNREACHABLE):
                    call = await trio.to_thread.run_sync(Call, f"{self._calls.folder}/{name}", opened)
                    await _Answer(call, launcher, scratch, signer_turn, self._note).give(scope, scopes)
            finally:
                slots.release()

        async with trio.open_nursery() as nursery:
            while True:
                for name in await self._calls.receive():
                    await slots.acquire()
                    nursery.start_soon(run_logged, answer, name)

    def _note(self, note: Note) -> None:
        if note not in self.failures and len(self.failures) < _MAX_FAILURES:
            self.failures.append(note)

    def close(self) -> None:
        self._calls.close()


def _current(scope: Scope, scopes: ScopeResolver, request: Request) -> tuple[Scope, UserSettings]:
    """Reads the grants and settings afresh, so that a revocation also holds for a job that is running."""
    scope = scopes.with_current_rules(scope)
    name = (ssh if request.program == SSH else signing).GRANT.name
    if not is_relayed(name, scope):
        raise NotGranted(f"{name} is not granted", ("grant", name))
    writable = [*scope.writable_roots(), *scopes.paths.private_folders]
    return scope, UserSettings(scope.caller, scope.workspace, writable)


class _Answer:
    """The work for one call."""

    _user: UserSettings

    def __init__(
        self,
        call: Call,
        launcher: Launcher,
        scratch: ScratchFolders,
        signer_turn: trio.Lock,
        on_failure: Callable[[Note], None],
    ) -> None:
        self._call, self._launcher, self._scratch = call, launcher, scratch
        self._signer_turn, self._on_failure = signer_turn, on_failure

    async def give(self, scope: Scope, scopes: ScopeResolver) -> None:
        await self._call.send()
        try:
            request = await trio.to_thread.run_sync(self._call.request)
            scope, self._user = await trio.to_thread.run_sync(_current, scope, scopes, request)
            result = await (self._ssh(request, scope) if request.program == SSH else self._signer(request, scope))
        except Refusal as refusal:
            await self._explain(str(refusal), refusal.remedy if isinstance(refusal, NotGranted) else ())
            result = _Result(FAILED)
        self._call.close_streams()
        await self._call.send(exit=result.exit_code, stdout=result.stdout)

    async def _explain(self, text: str, remedy: tuple[str, ...] = ()) -> None:
        self._on_failure(Note("sandbox", text := printable(text), remedy=remedy))
        await self._call.send(stderr=f"ctxbox: {text}\n".encode(errors="replace"))

    async def _ssh(self, request: Request, scope: Scope) -> _Result:
        asked = parse_request(request.arguments)
        argv = await trio.to_thread.run_sync(ssh_command, asked, granted_destinations(scope.config), self._user)
        result = await self._run(argv, math.inf, variables=protocol_variables(request.protocol), is_streamed=True)
        stderr = result.stderr.decode(errors="replace")
        if result.exit_code == FAILED and (advice := advice_after_failure(asked, stderr, self._user)):
            await self._explain(advice)
        return result

    async def _signer(self, request: Request, scope: Scope) -> _Result:
        payload = await trio.to_thread.run_sync(signatures.checked_object, request)
        key = signing_key(self._user, scope.config.git_settings.get(signing.GRANT.name, {}))
        # An agent that gpg starts ends with that gpg, so two must not run at once.
        async with self._signer_turn, self._own_folder() as folder:
            await (file := trio.Path(folder, "object")).write_bytes(payload)
            if request.signature is not None:
                await (signature := trio.Path(folder, "signature")).write_text(request.signature, "utf-8")
                command = partial(signatures.gpg_verify_command, request, key, self._user, str(signature))
                return await self._run(await trio.to_thread.run_sync(command), _SIGNING_SECONDS, str(file))
            if request.program == SIGNERS["ssh"]:
                result = await self._sign_with_ssh(request, key, str(file))
            else:
                argv = await trio.to_thread.run_sync(signatures.gpg_sign_command, request, key, self._user)
                result = await self._run(argv, _SIGNING_SECONDS, str(file))
        if result.exit_code:
            remedy = _UNLOCK.get(key.kind, _UNLOCK["openpgp"])
            await self._explain(f"signing failed, and no passphrase can be typed here; if it needs one, {remedy}")
        return result

    async def _sign_with_ssh(self, request: Request, key: SigningKey, file: str) -> _Result:
        value = await trio.to_thread.run_sync(signatures.checked_ssh_key, request, key, self._user)
        if literal := signatures.literal_key(value) if value else await self._default_key(key):
            await trio.Path(value := f"{file}.pub").write_bytes(os.fsencode(f"{literal}\n"))
        program = await trio.to_thread.run_sync(self._user.program, key.programs["ssh"])
        result = await self._run([program, "-Y", "sign", "-n", "git", "-f", value, file], _SIGNING_SECONDS)
        if result.exit_code or not await trio.Path(f"{file}.sig").is_file():
            return _Result(result.exit_code or FAILED)
        return _Result(0, await trio.Path(f"{file}.sig").read_bytes())

    async def _default_key(self, key: SigningKey) -> str:
        argv = await trio.to_thread.run_sync(self._user.command, key.default_key_command, "gpg.ssh.defaultKeyCommand")
        result = await self._run(argv, _SIGNING_SECONDS)
        if result.exit_code or not (literal := signatures.literal_key(os.fsdecode(result.stdout).partition("\n")[0])):
            raise Refusal(f"gpg.ssh.defaultKeyCommand gave no key; {_UNLOCK['ssh']}")
        return literal

    def _new_folder(self) -> str:
        with self._scratch.new() as scratch:
            return scratch.root

    @asynccontextmanager
    async def _own_folder(self) -> AsyncIterator[str]:
        """Yields a folder that no job can read or write."""
        folder = await trio.to_thread.run_sync(self._new_folder)
        try:
            yield folder
        finally:
            with trio.CancelScope(shield=True), logging_failure("removing a scratch folder", (FileNotFoundError,)):
                await trio.to_thread.run_sync(remove_tree, folder)

    async def _run(
        self,
        argv: list[str],
        seconds: float,
        stdin: str = os.devnull,
        variables: dict[str, str] | None = None,
        is_streamed: bool = False,
    ) -> _Result:
        """Runs a program outside the sandbox. If `is_streamed`, it reads and writes the job's FIFOs itself."""
        env = await trio.to_thread.run_sync(self._user.environment) | (variables or {})
        streams = {0: self._call.input, 1: self._call.output} if is_streamed else {}
        stdout, stderr = _Output(), _Output(self._call)
        async with self._own_folder() as folder, trio.open_nursery() as nursery:
            nursery.start_soon(stderr.pass_on)
            try:
                process = await self._launcher.start(LaunchSpec(argv, env, "/", stdin, folder), streams)
            except Refusal as refusal:
                stderr.hold(f"ctxbox: {refusal}\n".encode())
                exit_code = FAILED
            else:
                try:
                    if is_streamed:
                        self._call.close_streams()
                    exit_code = (await process.follow(stdout, stderr, seconds, Begin())).exit_code
                finally:
                    await process.close()
            stderr.end()
        return _Result(exit_code, stdout.kept, stderr.kept)
