"""Relays a job's requests to a host that a token is for. It puts the real token in, and takes it out of each answer."""

import os
import re
import ssl
import subprocess
import time
import zlib
from collections.abc import Iterator
from contextlib import aclosing, suppress
from urllib.parse import unquote_to_bytes, urlsplit

import h11
import trio

from ctxboxd.network.addresses import AllowedHost, normal_host
from ctxboxd.network.certificates import client_context, server_context
from ctxboxd.network.http_peer import Denied, Peer
from ctxboxd.network.network_access import Traffic
from ctxboxd.network.tls_stream import TlsStream
from ctxboxd.network.tokens import ANY_USER, Header, Token, Tokens, basic_login, basic_value, echoes, with_real_tokens
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.masking import StreamReplacer

_HANDSHAKE_SECONDS = _HELPER_SECONDS = _LINGER_SECONDS = 30
_LOGIN_SECONDS = 120
_MAX_LOGINS, _MAX_MASKS = 16, 128
_MAX_UNPACKED_BYTES = 1 << 18


class Logins:
    """One job's real tokens, with those that git's credential helpers have given for it."""

    def __init__(self, tokens: Tokens, caller_env: dict[str, str], traffic: Traffic) -> None:
        self.tokens, self.caller_env, self.traffic = tokens, caller_env, traffic
        # What was sent that isn't in `tokens` as it stands, and what takes its place in an answer.
        self._masks: dict[bytes, bytes] = {}
        self._from_helpers: dict[bytes, tuple[float, tuple[bytes, bytes] | None]] = {}
        self._asking = trio.Lock()

    def mask_for(self, host: str, port: int) -> StreamReplacer:
        """Returns what takes the real tokens out of one answer of the host."""
        masks = dict(self._masks)
        for token in (token for token in self.tokens.each if token.is_for(host, port, is_encrypted=True)):
            masks |= echoes(os.fsencode(token.real), os.fsencode(token.stand_in))
        return StreamReplacer(masks)

    async def put_in(self, headers: list[Header], tokens: list[Token], url: str) -> list[Header]:
        """Returns a request's headers with the real values of these tokens."""
        swapped = []
        for (name, given), (_, value) in zip(headers, with_real_tokens(headers, tokens), strict=True):
            user, password = basic_login(value) or (b"", b"")
            is_for_helpers = any(not token.real and os.fsencode(token.stand_in) == password for token in tokens)
            if name.lower() == b"authorization" and is_for_helpers and (login := await self._ask_helpers(url, user)):
                self._masks |= echoes(login[1], password)
                value = basic_value(*login)
            if value != given and basic_login(value) and len(self._masks) < _MAX_MASKS:
                encoded = value.split()[1]
                self._masks[encoded] = b"x" * len(encoded)
            swapped.append((name, value))
        return swapped

    async def _ask_helpers(self, url: str, user: bytes) -> tuple[bytes, bytes] | None:
        parts = urlsplit(url)
        repository = re.sub(r"/(?:info/|git-\w+-pack$|HEAD$|objects/).*", "", parts.path).lstrip("/")
        fields = {
            "protocol": parts.scheme.encode(),
            "host": parts.netloc.encode(),
            "path": unquote_to_bytes(repository),
        }
        fields |= {"username": user} if user and user != ANY_USER.encode() else {}
        if any(re.search(rb"[\0-\x1f]", value) for value in fields.values()):
            return None
        question = b"".join(b"%s=%s\n" % (name.encode(), value) for name, value in fields.items())
        async with self._asking:
            expires, login = self._from_helpers.get(question, (0.0, None))
            if time.monotonic() > expires and (expires or len(self._from_helpers) < _MAX_LOGINS):
                login = await trio.to_thread.run_sync(self._run_helpers, question, abandon_on_cancel=True)
                self._from_helpers[question] = time.monotonic() + _LOGIN_SECONDS, login
        if login is None:
            self.traffic.note_refused(f"git's credential helpers have no login for {parts.netloc}", "")
        return login

    def _run_helpers(self, question: bytes) -> tuple[bytes, bytes] | None:
        with logging_failure("asking git's credential helpers"), suppress(subprocess.TimeoutExpired):
            command, env = self.tokens.git_command, self.tokens.git_env
            done = subprocess.run(
                command,
                input=question,
                env=env,
                cwd="/",
                capture_output=True,
                timeout=_HELPER_SECONDS,
                start_new_session=True,
            )
            answer = dict(re.findall(rb"(?m)^(username|password)=(.*)$", done.stdout))
            if len(answer) == 2:
                return answer[b"username"], answer[b"password"]
        return None


class TokenRelay:
    """One connection of a job to `host`, which is the name that the proxy has checked and connected to."""

    def __init__(self, logins: Logins, host: str, port: int, server: trio.SocketStream) -> None:
        self._logins, self._host, self._port, self._socket = logins, normal_host(host), port, server
        self._is_encrypted = False
        self._server = Peer(server, h11.CLIENT)

    async def serve_tls(self, stream: trio.SocketStream) -> None:
        """Answers the job's TLS as the host, and makes a connection of its own to the real one."""
        context = await trio.to_thread.run_sync(server_context, self._host)
        client = TlsStream(stream, context)
        try:
            with trio.fail_after(_HANDSHAKE_SECONDS):
                await client.handshake()
        except trio.BrokenResourceError:
            self._logins.traffic.distrusted_at = self._host
            return
        self._is_encrypted = True
        await self.serve(peer := Peer(client, h11.SERVER))
        # An answer that was cut off must not look complete.
        if peer.parser.our_state is not h11.SEND_BODY:
            await client.aclose()

    async def serve(self, client: Peer, first: h11.Request | None = None) -> None:
        """Relays requests until either side ends. With `first`, it relays only that one, which was read already."""
        try:
            request = first or await client.next_event()
            if isinstance(request, h11.Request) and self._is_encrypted:
                self._server = Peer(await self._encrypt(self._named_in(request) or self._host), h11.CLIENT)
            await self._exchange_each(client, request, is_last=first is not None)
        except Denied as denied:
            self._logins.traffic.note_refused(str(denied), "")
            await client.stream.send_all(denied.response)

    def _named_in(self, request: h11.Request) -> str | None:
        """Returns the host that a request names, if it is the one that was connected to."""
        authority = dict(request.headers).get(b"host", b"").decode("ascii", "replace")
        named = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(?::(\d{1,5}))?", authority)
        if not named or int(named[2] or (443 if self._is_encrypted else 80)) != self._port:
            return None
        return normal_host(named[1]) if AllowedHost(self._host, None).covers(named[1], self._port) else None

    async def _encrypt(self, name: str) -> TlsStream:
        try:
            context = await trio.to_thread.run_sync(
                client_context, self._logins.caller_env, self._logins.tokens.certificate_files
            )
        except OSError as error:
            raise Denied(502, f"the certificates of SSL_CERT_FILE can't be read: {error}") from None
        server = TlsStream(self._socket, context, name)
        try:
            with trio.fail_after(_HANDSHAKE_SECONDS):
                await server.handshake()
        except (trio.BrokenResourceError, trio.TooSlowError) as error:
            if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
                advice = "if it has a private authority, the user can name that in SSL_CERT_FILE"
                raise Denied(502, f"{name}'s certificate isn't trusted ({cause.verify_message}); {advice}") from None
            raise Denied(502, f"{name} didn't answer in TLS on port {self._port}") from None
        return server

    async def _exchange_each(self, client: Peer, request: object, is_last: bool) -> None:
        while isinstance(request, h11.Request):
            await self._exchange(client, request)
            states = {*client.parser.states.values(), *self._server.parser.states.values()}
            if states == {h11.SWITCHED_PROTOCOL}:
                await self._relay_other_protocol(client)
            if is_last or states != {h11.DONE}:
                return
            client.parser.start_next_cycle()
            self._server.parser.start_next_cycle()
            request = await self._next_request(client)

    async def _next_request(self, client: Peer) -> object:
        """Returns None if the server closes the idle connection first, so that the job knows to make another."""
        request = None
        async with trio.open_nursery() as nursery:

            async def notice_the_end() -> None:
                with suppress(trio.BrokenResourceError):
                    await self._server.stream.receive_some(1)
                nursery.cancel_scope.cancel()

            nursery.start_soon(notice_the_end)
            with suppress(h11.ProtocolError, trio.BrokenResourceError):
                request = await client.next_event()
            nursery.cancel_scope.cancel()
        return request

    async def _exchange(self, client: Peer, request: h11.Request) -> None:
        given = headers = [*request.headers.raw_items()]
        if b"transfer-encoding" in dict(request.headers):
            given = headers = _without(given, b"content-length")
        if request.method != b"TRACE" and (name := self._named_in(request)):
            tokens = [each for each in self._logins.tokens.each if each.is_for(name, self._port, self._is_encrypted)]
            origin = f"{'https' if self._is_encrypted else 'http'}://{dict(request.headers)[b'host'].decode()}"
            # A whole address in place of the path would overrule the Host header.
            if (path := request.target.decode().removeprefix(origin)).startswith("/"):
                headers = await self._logins.put_in(given, tokens, origin + path)
        if has_token := headers != given:
            self._logins.traffic.has_sent_token = True
            # A token that is sent back could not be found in a compressed answer.
            headers = [
                *_without(headers, b"accept-encoding", b"sec-websocket-extensions"),
                (b"Accept-Encoding", b"identity"),
            ]
        if b"host" not in dict(request.headers):  # HTTP/1.0 needs none.
            headers = [(b"Host", f"{self._host}:{self._port}".encode()), *headers]
        await self._server.send(h11.Request(method=request.method, target=request.target, headers=headers))
        failure, has_body = None, trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._send_body, client, has_body, nursery.cancel_scope)
            try:
                await self._send_response(client, has_token)
                # To close now would reset a job that is still sending, before it has read an early answer.
                with trio.move_on_after(_LINGER_SECONDS):
                    await has_body.wait()
            except Denied as denied:
                failure = denied
            except (h11.ProtocolError, zlib.error, trio.BrokenResourceError) as error:
                # The exchange is left unfinished, so the connection ends and the job sees that.
                if "CERTIFICATE_REQUIRED" in str(error.__cause__):
                    failure = Denied(
                        502, f"{self._host} wants a client certificate, which can't be used with a stand-in"
                    )
            nursery.cancel_scope.cancel()
        if failure:
            raise failure

    async def _send_body(self, client: Peer, has_body: trio.Event, exchange: trio.CancelScope) -> None:
        """Afterwards it ends the exchange if the job leaves, since a quiet stream would never show that."""
        is_heard = True
        with suppress(h11.ProtocolError, trio.BrokenResourceError):
            while not has_body.is_set():
                event = await client.next_event()
                try:
                    if is_heard:
                        await self._server.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())
                except (h11.ProtocolError, trio.BrokenResourceError):
                    is_heard = False  # A server may answer, and close, before it has read all of the request.
                if not isinstance(event, h11.Data):
                    has_body.set()
            await client.wait_for_its_end()
            # Without TLS, a program may close only its sending side, and still want the answer.
            if not self._is_encrypted:
                await self._socket.send_eof()
                await trio.sleep(_LINGER_SECONDS)
        exchange.cancel()

    async def _send_response(self, client: Peer, has_token: bool) -> None:
        masks = self._logins.mask_for(self._host, self._port)
        while True:
            head = await self._server.next_event()
            if isinstance(head, h11.ConnectionClosed):
                return
            headers = [(masks.replace(name), masks.replace(value)) for name, value in head.headers.raw_items()]
            encoding = dict(head.headers).get(b"content-encoding", b"").lower() if has_token else b""
            if is_packed := encoding in (b"gzip", b"x-gzip", b"deflate"):
                headers = _without(headers, b"content-encoding", b"content-length")
            elif re.search(rb"\b(?:br|zstd|compress|gzip|deflate)\b", encoding):
                raise Denied(502, f"{self._host} compressed its answer in a way that can't be checked for the token")
            if head.http_version < b"1.1":
                headers = [*_without(headers, b"connection"), (b"Connection", b"close")]
            reason = masks.replace(head.reason)
            await client.send(type(head)(status_code=head.status_code, headers=headers, reason=reason))
            if head.status_code == 101:
                return
            if isinstance(head, h11.Response):
                break
        unpacker = _Unpacker()
        async with aclosing(self._server.body()) as body:
            async for data in body:
                for piece in unpacker.feed(data) if is_packed else [data]:
                    await client.send(h11.Data(masks.feed(piece)))
        unpacker.check_is_whole()
        if rest := masks.flush():
            await client.send(h11.Data(rest))
        await client.send(h11.EndOfMessage())

    async def _relay_other_protocol(self, client: Peer) -> None:
        """Copies both ways after an upgrade, as to WebSocket, until either side ends."""

        async def copy(source: Peer, sink: Peer, masks: StreamReplacer) -> None:
            with suppress(trio.BrokenResourceError):
                await sink.stream.send_all(masks.replace(source.unread))
                # Nothing is held back here, as a message might never be followed by another.
                async for data in source.stream:
                    await sink.stream.send_all(masks.replace(bytes(data)))
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(copy, client, self._server, StreamReplacer({}))
            await copy(self._server, client, self._logins.mask_for(self._host, self._port))


def _without(headers: list[Header], *names: bytes) -> list[Header]:
    return [header for header in headers if header[0].lower() not in names]


class _Unpacker:
    """Unpacks gzip or deflate in pieces of a bounded size. A gzip file may be several, one after the other."""

    def __init__(self) -> None:
        self._member: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (self._member and len(piece) == _MAX_UNPACKED_BYTES):
            member = self._member or zlib.decompressobj(zlib.MAX_WBITS | 32)
            yield (piece := member.decompress(data, _MAX_UNPACKED_BYTES))
            data, self._member = (member.unused_data, None) if member.eof else (member.unconsumed_tail, member)

    def check_is_whole(self) -> None:
        if self._member:
            raise zlib.error("the answer was cut off")
