"""For each parser: the pieces that its input is made of, and what must hold for any input."""

import io
import json
import re
import zipfile
from contextlib import suppress
from typing import NamedTuple

import h11
import msgspec

from ctxbox.connection import LineBuffer
from ctxbox.hook import GREETING
from ctxboxd.config.schema import combine, parse_layer
from ctxboxd.digest.batch import BatchResult, compose_batch
from ctxboxd.digest.reading import ReadRequest, read_streams
from ctxboxd.digest.reply import RunReport, compose_reply
from ctxboxd.digest.stream import stream_of
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.events import EditorInstance, HookAnswer
from ctxboxd.editors.hooks.call_analysis import CallAnalysis
from ctxboxd.editors.hooks.context import parse_event
from ctxboxd.git.config import config_entries
from ctxboxd.git.ignore import compile_patterns, innermost_verdict
from ctxboxd.grants.presets import PRESETS
from ctxboxd.index.chunking import chunks, extract
from ctxboxd.index.hits import Hit, QueryHits
from ctxboxd.index.hits import QueryResult as Hits
from ctxboxd.index.hits import render as render_hits
from ctxboxd.index.query import parse_query
from ctxboxd.index.words import for_index
from ctxboxd.languages.all_languages import LANGUAGES
from ctxboxd.languages.javascript_calls import rewrite_for_session
from ctxboxd.languages.language import Script
from ctxboxd.languages.runtime import Runtime
from ctxboxd.network.addresses import allowed_hosts
from ctxboxd.network.http_peer import PIECE_BYTES, Denied, feed
from ctxboxd.network.proxy import checked_addresses, target_of
from ctxboxd.policy.decide import Policy
from ctxboxd.policy.rules import RuleList
from ctxboxd.project import parse_directory
from ctxboxd.protected.contents import commands_in, restrictions_in
from ctxboxd.rpc import server
from ctxboxd.rpc.framing import ErrorResponse, Framer, parse
from ctxboxd.rpc.mcp import root_paths
from ctxboxd.runs.pictures import picture_reply
from ctxboxd.sandbox.planner import tmp_entries
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable

HOME, PROJECT = "/nowhere/me", "/nowhere/me/project"


class Target(NamedTuple):
    """A function that checks any input, and the pieces from which inputs for it are made."""

    check: object
    pieces: list[bytes]

    def made_up(self, chance, max_pieces=25):
        return b"".join(chance.choices(self.pieces, k=chance.randint(0, max_pieces)))


TARGETS = {}
ALWAYS = [*" \n\t\r\0\\\"'a1.-/", "語", "🦉", "é", "²", "\x1b", "9" * 30]
JSON = """{ } [ ] : , "a" "a": null true 1e999 -0 \\ud83d \\u0000 \\u00e9 \\" \\\\ ¦"""


def target(pieces):
    """Registers a target. `pieces` are separated by spaces; inside one, ¦ is a space and ⏎ a line end."""

    def register(check):
        own = (piece.replace("¦", " ").replace("⏎", "\n") for piece in pieces.split())
        TARGETS[check.__name__] = Target(check, [b"\xff", *(piece.encode() for piece in (*own, *ALWAYS))])
        return check

    return register


def text_of(data):
    return data.decode(errors="replace")


def check_chunks(data, name):
    with suppress(Refusal):
        text = extract(data, name, isolates=False)
        found, line = list(chunks(text, 16)), 1
        assert "".join(chunk.text for chunk in found) == text.content
        for chunk in found:
            assert 0 < len(chunk.text) <= 64 and chunk.first_line == line and "\0" not in chunk.text
            assert chunk.heading.encode() is not None and for_index(chunk.text)[0].encode() is not None
            line += chunk.text.count("\n")


def policy(deny=(), allow=("*",)):
    return Policy([RuleList("file", "deny", tuple(deny)), RuleList("file", "allow", tuple(allow))], (PROJECT,), HOME)


DENYING = policy(["Bash(shipit *)", "Bash(curl * | sh)", "Read(.env)", "WebFetch(domain:*.b.test)"])
LISTING = policy(["Bash(git tag *)"], ["Bash(git *)", "Bash(echo *)", "Run(python)"])


@target(JSON + ' {"jsonrpc":"2.0", "id": "method":"a" "params": "result": "error": "id":1.5')
def framing(data):
    whole, daemon, client = Framer().feed(data, 1024), Framer(), LineBuffer()
    pieces = [data[start : start + 7] for start in range(0, len(data), 7)]
    assert [line for piece in pieces for line in daemon.feed(piece, 1024)] == whole
    assert [line for piece in pieces for line in client.feed(piece)] == data.split(b"\n")[:-1]
    for line in (data, b'{"jsonrpc":"2.0","method":"a","id":%s}' % data):
        parsed = parse(line, 100)
        for item in parsed if isinstance(parsed, list) else [parsed]:
            msgspec.json.encode(item.response() if isinstance(item, ErrorResponse) else item)


@target("* ** ? [ ] [! ^ ( ) : :* ! ~ ~/ // ./ .. domain: *. python xn-- z-a && || *a **/")
def rules(data):
    text = text_of(data)
    for rule in (text, *(f"{tool}({text})" for tool in ("Bash", "Read", "Edit", "Run")), f"WebFetch(domain:{text})"):
        for lists in ({"deny": [rule]}, {"allow": [rule]}):
            with suppress(Refusal):
                made = policy(**lists)
                made.decide_path("Read", f"{PROJECT}/{'a/' * 20}{'a' * 40}").explanation  # noqa: B018
                made.decide_host("a" * 40 + ".a" * 10).explanation  # noqa: B018
                made.decide_script("shell", "a " * 20, None).explanation  # noqa: B018


@target(
    """; ;; & && | || ( ) { } $( ` ${ $(( )) [[ ]] < > >& << <<- <<< <( E⏎ <<E⏎ <<'E'⏎ # ! = += , * ~ $ $x "$x" $' \\⏎
    x= x='$x$x'; if¦ then¦ fi for¦x¦in¦ ;do¦ ;done while¦ case¦a¦in¦ esac f() function¦ eval¦ sh¦ -c¦ env¦ -S¦ xargs¦
    find¦ -exec¦ cd¦ cat¦ echo¦ export¦ alias¦ trap¦ git¦ rebase¦ -x¦ rm¦-r¦ python¦ source¦ shipit¦ fork curl¦ chmod¦"""
)
def shell(data):
    code = text_of(data)
    assert DENYING.decide_script("shell", f"shipit a\n{code}", PROJECT).effect == "deny"
    printable(LISTING.decide_script("shell", code, PROJECT).explanation)


@target(
    """( ) [ ] { } , + ; ` ${ #{ # // /* */ \"\"\" f" r#" %x( qx{ $ system( os.system( subprocess.run( execSync( cmd=
    exec.Command( Command::new( ).arg( System.cmd( import¦ from¦os¦import¦ package¦ mod¦ <?php fork while¦True: npm¦
    dirname /tmp/ =¦require( "ls" import.meta FILE var¦ R"( @" #include¦ class¦ public¦ void¦main( .exec( Process.Start("""
)
def scripts(data):
    """Checks everything that reads a script's text before it runs."""
    code = text_of(data)
    tmp_entries([], [code])
    for language in LANGUAGES:
        if language.name != "shell":
            printable(DENYING.decide_script(language.name, code, PROJECT).explanation)
        places = dict.fromkeys(("cwd", "inputs", "tmp", "cache"), PROJECT)
        runtime = Runtime(language.programs[-1], "/bin/a")
        script = Script(code=code, runtime=runtime, env={}, variables={"FILE": "/a"}, **places)
        assert language.plan_launch(script).argv


@target(".. ../ // ~ : % %2e %2f %00 %ff [ ] ? # @ workspace: tmp: pluginData: file: file:// localhost C:")
def directories(data):
    with suppress(Refusal):
        directory = parse_directory(text_of(data))
        assert ".." not in directory.relative.split("/") and not directory.relative.startswith("/")
        assert directory.base in ("workspace", "tmp", "pluginData") and "\0" not in directory.relative
    for path in root_paths({"roots": [{"uri": text_of(data)}, {"uri": f"file://{text_of(data)}"}]}):
        assert path.startswith("/") and "\0" not in path and path.encode()


@target(
    JSON
    + """ "hook_event_name":"PreToolUse", "tool_name":"Bash", "tool_name":"Edit", "tool_name":"WebFetch", "tool_input":
    "command": "files": "url": "replacements": "tool_response": "stdout": "content": "text": "cwd": cat¦ curl¦ > ~ $x
    http:// ***¦Add¦File:¦ CTXBOX_HOME git¦log¦ docker¦ -o .env"""
)
def hooks(data):
    header = b"claude-code\x001\0/\0A=1"
    start = GREETING + len(header).to_bytes(4, "big") + header
    server.parse_hook_request(GREETING + data)
    payloads = [whole[2] for body in (data, b"{%s}" % data) if (whole := server.parse_hook_request(start + body))]
    given = dict.fromkeys(("command", "file_path", "prompt"), text_of(data))
    for tool in ("Bash", "Read", "apply_patch", "WebFetch"):
        payloads.append({"tool_name": tool, "tool_input": given, "tool_response": text_of(data)})
    for event in (parse_event(payload) for payload in payloads if isinstance(payload, dict)):
        judge = CallAnalysis(event, DENYING, PROJECT, HOME)
        judge.widening(f"{HOME}/.config/ctxbox"), judge.denial(), judge.flood(), judge.printed_file_bytes()
        assert all(text.encode() is not None for text in (*event.paths, *event.urls))
        around = EditorInstance({}, HOME, PROJECT, HOME)
        for editor in EDITORS.values():
            adapted = editor.adapted(event)
            if output := editor.output(adapted, around):
                output.stdout.encode(), editor.delivery(adapted, output, around)
            json.dumps(editor.render(adapted, HookAnswer(context="c", output="o"), around))


@target(
    """GET¦ CONNECT¦ http:// https:// : :80 :443 :0 @ [ ] :: # ? % _ 0x a.test b.test .c.test 127.0.0.1 2130706433
    localhost ¦HTTP/1.1 Host:¦ \r⏎ xn-- fe80 ffff"""
)
def proxy(data):
    async def resolver(_host, _port):
        return ["127.0.0.1"]

    def destination(request):
        parser = h11.Connection(h11.SERVER)
        for start in range(0, len(request), PIECE_BYTES):
            feed(parser, request[start : start + PIECE_BYTES])
            if isinstance(event := parser.next_event(), h11.Request):
                wanted = target_of(event)
                assert re.fullmatch(r"[\w.:-]+", wanted.host) and 0 < wanted.port < 65536
                with suppress(StopIteration):
                    checked_addresses(wanted, allowed_hosts(["a.test:80", "*.c.test"]), resolver, False).send(None)
                return wanted.host.rstrip("."), wanted.port
        raise Denied(400, "unfinished")

    for form in (
        b"%s",
        b"GET %s HTTP/1.1\r\nHost: b",
        b"CONNECT %s HTTP/1.1\r\nHost: a",
        b"GET / HTTP/1.1\r\nHost: %s",
    ):
        with suppress(Denied, h11.RemoteProtocolError):
            host, port = destination(form % data + b"\r\n\r\n")
            assert (host, port) == ("a.test", 80) or host.endswith(".c.test")


@target(
    JSON
    + """ ⏎⏎ FATAL¦ error: Error warning ¦¦at¦f¦(a.js:1) ¦¦File¦" ok PASSED diff¦--git¦ commit¦0123abc ===¦ \x1b[31m \x1b]
    \x08 :: 0x deadbeef = ` 0¦errors status=500 A … needle @@¦-1¦+1¦@@ +++¦ ---¦ a.py:1: FAIL:¦ _¦ ●¦ 1)¦ E¦¦ -->¦ a,b,c a/b {"a":1} 12:00:00¦ ├──¦"""
)
def digest(data):
    stdout, stderr = stream_of("stdout", data), stream_of("stderr", data[::-1][:50])
    report, intent = (RunReport("run:1", "exit 1 · 0.1 s", False, stdout, stderr, []), text_of(data[:12]) + " needle")
    for budget in (256, 2000):
        failure = compose_reply(report, intent, budget, lambda: False)
        assert failure.startswith("exit 1") and "failed to digest" not in failure
        success = compose_reply(report._replace(succeeded=True, script=f"grep {intent}"), intent, budget, lambda: False)
        assert "failed to digest" not in success
        for text in (
            failure,
            success,
            compose_batch([BatchResult(intent, report), BatchResult("", "refused")], [intent], budget, lambda: False),
            read_streams("run:1", "exit 1", [stdout, stderr], ReadRequest("2-", column=len(data) % 3), budget).text,
            read_streams("run:1", "exit 1", [stdout, stderr], ReadRequest(grep="a|1"), budget).text,
        ):
            assert len(text.encode()) <= budget and printable(text) == text


@target(
    JSON
    + """ ⏎⏎ #¦ ###¦ # ```⏎ ~~~ ---⏎ ===⏎ +++⏎ title: > *¦ ]( {# ..¦function::¦ def¦ class¦ export¦ @ // /* */ ( \\u
    aB _ <html> <div> </div> <table> <td> <a¦href=" <script> <title> <meta¦charset= &amp; < \ufeff \x1a \x1b$"""
)
def chunking(data):
    for name in ("a.md", "a.rst", "a.json", "a.py", "a.html", "a.log"):
        check_chunks(data, name)


@target(
    """( ) { } [ ] < > ; , = => :: # @ ` ${ // /* */ ⏎¦¦ class¦ struct¦ impl¦ fn¦ func¦ def¦ end¦ function¦ namespace¦ module¦
    interface¦ const¦ let¦ var¦ await¦ import¦ from¦ export¦ public¦ void¦f() template<T> #define¦ #if¦ macro_rules! <?php ..."""
)
def code(data):
    for suffix in ("js", "tsx", "go", "rs", "java", "c", "cpp", "cs", "rb", "php"):
        check_chunks(data, f"a.{suffix}")
    rewrite_for_session(text_of(data)).encode()


@target(
    JSON
    + """ ==¦ ====⏎ ----⏎ [source,a]⏎ :a:¦ {a} ////⏎ paths:⏎ ¦/a:⏎ ¦¦get:⏎ components:⏎ -¦ &a *a ?¦ "cell_type":"code", "source":
    "outputs": "data": "text/plain": <w:p> </w:p> <w:p><w:r><w:t>a</w:t></w:r></w:p> <w:tbl><w:tr><w:tc> </w:tc></w:tr></w:tbl>
    <pre> </pre> <td¦rowspan=9> <dt¦class=sig> <b¦role=tab> <ol> <li> <h2> <code> <table><tr> <td¦colspan=9> <sup> </sup> <sub>
    <math> <mfrac> </math> <b¦class=katex> <b¦class=frac> </b> <img¦alt=a> <svg> <input¦value=a> <select> <w:drawing/>"""
)
def documents(data):
    word, markup = io.BytesIO(), b'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    with zipfile.ZipFile(word, "w") as archive:
        archive.writestr("word/document.xml", b"<w:document %s><w:body>%s</w:body></w:document>" % (markup, data))
    for name, content in {
        "a.adoc": data,
        "a.html": data,
        "a.yaml": b"openapi: 3.0.0\n" + data,
        "a.json": b'{"openapi":"3.0.0","paths":{' + data,
        "a.ipynb": b'{"cells":[{%s}],"nbformat":4}' % data,
        "a.docx": word.getvalue(),
    }.items():
        check_chunks(content, name)


@target("IHDR IEND VP8¦ VP8L VP8X Exif II* MM \x01 \x00\x00 \x00\x10 \x2a")
def pictures(data):
    starts = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff", "gif": b"GIF89a", "webp": b"RIFF\4\0\0\0WEBP"}
    for kind, start in starts.items():
        with suppress(Refusal):
            assert picture_reply("a", kind, start + data + b"IEND\xff\xd9")[1][0] == f"image/{kind}"


@target('" * ^ ( ) : :: _ + AND NEAR aB ⏎⏎ ٣ ﬁ İ ค 한 needle')
def queries(data):
    text = text_of(data)
    query = parse_query(text)
    hits = Hits(text, [Hit("a", text[:500], 1, 2, 1.0, text[:32_000])])
    assert len(render_hits([QueryHits(hits, [*query.words, *query.unspaced], passages={0: None})], 400).encode()) <= 400


@target(
    JSON
    + """ = [[ ]] # ; [core] [remote¦" hooksPath sandbox policy limits grant deny hide standbys enabled python grants
    * ** ! ? [! registry= https:// @ : <settings> </settings> <mirror> </mirror> <url> </url> sandbox.allowHosts= "command": permissions \"\"\""""
)
def settings(data):
    config_entries(text_of(data))
    innermost_verdict(((PROJECT, compile_patterns(tuple(text_of(data).split("\n")))),), f"{PROJECT}/a/a.a", False)
    for redact in {redact for preset in PRESETS.values() for redact in preset.stand_ins.values()}:
        redact(text_of(data))
    for name in (".git/config", ".claude/settings.json", ".ctxbox.toml"):
        commands_in(f"{PROJECT}/{name}", data), restrictions_in(f"{PROJECT}/{name}", data)
    with suppress(Refusal):
        layer = parse_layer(data, "file")
        combine(layer, layer, trusted=True), combine({}, layer, trusted=False)
