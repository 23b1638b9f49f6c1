import gzip
import io
import zlib

import pytest
from pypdf import PdfWriter

from ctxboxd.index.fetch import checked_route
from ctxboxd.support.errors import Refusal
from harness import http_server

HTML = {"Content-Type": "text/html"}


def one_page_pdf(text):
    content = f"BT /F1 12 Tf 20 100 Td ({text}) Tj ET"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Contents 4 0 R/Resources<</Font<</F1 5 0 R>>>>>>",
        f"<</Length {len(content)}>>\nstream\n{content}\nendstream",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    body, table = "%PDF-1.4\n", "xref\n0 6\n0000000000 65535 f \n"
    for number, item in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{item}\nendobj\n"
    return f"{body}{table}trailer\n<</Size 6/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n".encode()


def fetch(box, url, **params):
    return box.call("ctx_fetch_and_index", {"url": url, **params})


def refusal(box, url, **params):
    return box.call_error("ctx_fetch_and_index", {"url": url, **params})


def test_the_cache_and_conditional_requests(box):
    def answer(request):
        page = "<h1>手册</h1><p>灯笼 lantern</p>".encode("gbk")
        headers = {"Content-Type": "text/html; charset=gb2312", "ETag": '"v1"', "Content-Encoding": "gzip"}
        return (304, {}, "") if request.headers["If-None-Match"] == '"v1"' else (200, headers, gzip.compress(page))

    with http_server(answer) as server:
        assert "灯笼 lantern" in fetch(box, server.url, queries="灯笼")["text"]
        assert fetch(box, server.url)["cached"] and len(server.requests) == 1
        assert "unchanged" in fetch(box, server.url, ttl=0)["text"]
        assert not fetch(box, server.url, force=True)["cached"] and len(server.requests) == 3
    assert "Can't fetch" in refusal(box, server.url, force=True)
    assert "lantern" in box.cli("search", "lantern").stdout
    box.configure({"policy.deny": ["WebFetch(domain:127.0.0.1)"]})
    assert "denied" in refusal(box, server.url)


def test_redirects(box):
    with http_server(lambda _: "closed") as denied:
        moves = {
            "/guide": "guide/",
            "/loop": "/loop",
            "/away": f"http://localhost:{denied.port}/",
            "/file": "file:///a",
        }
        with http_server(
            lambda request: (302, {"Location": moves[request.path]}, "") if request.path in moves else "text"
        ) as server:
            box.configure({"policy.deny": ["WebFetch(domain:localhost)"]})
            assert fetch(box, f"{server.url}/guide")["text"].startswith(f"{server.url}/guide/ ")
            assert "limits.redirects" in refusal(box, f"{server.url}/loop") and len(server.requests) == 2 + 11
            assert "WebFetch(domain:localhost)" in refusal(box, f"{server.url}/away") and not denied.requests
            assert "not an http" in refusal(box, f"{server.url}/file")


def test_the_callers_proxy(box):
    with http_server(lambda _: "a wiki page") as proxy:
        env = {"HTTP_PROXY": proxy.url}
        box.configure({"policy.deny": ["WebFetch(domain:closed.test)"]})
        assert box.cli("fetch", "http://wiki.test/a", env=env).returncode == 0
        assert "denied" in box.cli("fetch", "http://closed.test/", env=env).stderr
        with http_server(lambda _: "direct") as direct:
            url = f"http://docs.localhost:{direct.port}/"
            assert box.cli("fetch", url, env=env | {"NO_PROXY": "docs.localhost"}).returncode == 0
        assert [request.path for request in proxy.requests] == ["http://wiki.test/a"]


def test_what_is_not_text_is_explained_and_not_cached(box):
    pages = {
        "/pdf": (200, {}, one_page_pdf("lantern")),
        "/png": (200, HTML, b"\x89PNG\r\n\x1a\n\0\0"),
        "/app": (200, HTML, '<title>App</title><div id="root"></div><script src="a.js"></script>'),
        "/gone": (404, HTML, "<p>nothing</p>"),
        "/cut": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"a lantern " * 99)[:-9]),
        "/part": (206, {"Content-Range": "bytes 0-3/9"}, "part"),
        "/bomb": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"a" * 30_000_000)),
    }
    with http_server(lambda request: pages[request.path]) as server:
        assert "lantern" in fetch(box, f"{server.url}/pdf", queries="lantern")["results"][0]["hits"][0]["snippet"]
        for path, cause in {
            "png": "unsupported",
            "app": "JavaScript",
            "gone": "404",
            "cut": "ended early",
            "part": "ended early",
            "bomb": "fetchedBodyBytes",
        }.items():
            assert cause in refusal(box, f"{server.url}/{path}")
    assert len(box.call("sources")["sources"]) == 1


def locked_pdf(password):
    writer, saved = PdfWriter(clone_from=io.BytesIO(one_page_pdf("lantern"))), io.BytesIO()
    writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(saved)
    return saved.getvalue()


def test_pages_are_read_as_they_are_served(box):
    text = "Returns Vec<String> for a lantern."
    pages = {
        "/a.html": (200, {"Content-Type": "text/markdown"}, text),
        "/b.html": (200, {"Content-Type": "text/plain; charset=no-such"}, text),
        "/wrong": (200, {"Content-Type": "text/plain; charset=utf-16"}, text),
        "/raw": (200, {"Content-Encoding": "deflate"}, zlib.compress(text.encode(), wbits=-15)),
        "/zlib": (200, {"Content-Encoding": "deflate"}, zlib.compress(text.encode())),
        "/members": (
            200,
            {"Content-Encoding": "gzip"},
            gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
        ),
        "/aes": (200, {}, locked_pdf("")),
        "/locked": (200, {}, locked_pdf("secret")),
    }
    with http_server(lambda request: pages[request.path]) as server:
        for path in list(pages)[:-1]:
            hits = fetch(box, server.url + path, source="page", queries="lantern")["results"][0]["hits"]
            assert ("lantern" if path == "/aes" else text) in hits[0]["snippet"]
        assert "needs a password" in refusal(box, f"{server.url}/locked")


def test_a_busy_server_says_how_long_to_wait(box):
    pages = {
        "/seconds": (429, {"Retry-After": "120"}, ""),
        "/date": (503, {"Retry-After": "Wed, 21 Oct 2037 07:28:00 GMT"}, ""),
        "/words": (429, {"Retry-After": "whenever you like"}, ""),
    }
    with http_server(lambda request: pages[request.path]) as server:
        assert "in 120 s" in refusal(box, f"{server.url}/seconds")
        assert "after Wed, 21 Oct 2037 07:28:00" in refusal(box, f"{server.url}/date")
        assert "whenever" not in refusal(box, f"{server.url}/words")


@pytest.mark.parametrize(
    ("host", "addresses", "came_from", "allowed"),
    [
        ("docs.test", ["127.0.0.1"], None, True),
        ("docs.test", ["10.0.0.1"], "loopback", True),
        ("docs.test", ["93.184.216.34"], "public", True),
        ("docs.test", ["93.184.216.34", "10.0.0.1"], "public", False),
        ("docs.test", ["127.0.0.1"], "public", False),
        ("docs.test", ["169.254.169.254"], None, False),
        ("docs.test", ["fd00:ec2::254"], None, False),
        ("169.254.169.254", None, None, False),
        ("localhost", None, "public", False),
    ],
)
async def test_address_rules(anyio_backend, host, addresses, came_from, allowed):
    """No addresses means through a proxy."""

    async def stub_resolver(*_):
        return addresses

    try:
        dialled, _ = await checked_route(host, 80, addresses is None, came_from, stub_resolver)
    except Refusal:
        dialled = None
    assert dialled == (addresses if allowed else None)
