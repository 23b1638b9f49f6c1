"""A real Vite dev server and a real browser, through the official MCP client."""

import base64
import os
import signal
import socket
import struct
import subprocess
import zlib

import pytest

from harness import http_server, wait_until

pytestmark = pytest.mark.slow

BROWSER = "chromium-headless-shell"
# The page says what it shows, and how often this script has run since the page was loaded.
MAIN = """
document.documentElement.style.background = "COLOUR"
window.runs = (window.runs ?? 0) + 1
if (location.hash) fetch(`${location.hash.slice(1)}/COLOUR/${window.runs}`, { mode: "no-cors" })
import.meta.hot.accept()
"""


def first_pixel(png):
    """Every filter leaves a picture's first pixel as it is."""
    data, at = b"", 8
    while at < len(png):
        size, kind = struct.unpack_from(">I4s", png, at)
        data += png[at + 8 : at + 8 + size] if kind == b"IDAT" else b""
        at += size + 12
    return tuple(zlib.decompress(data)[1:4])


async def test_start_look_and_hot_reload(make_box_with_proxy, anyio_backend):
    box = make_box_with_proxy(all_in_home=True)
    box.which("vite")
    box.which(BROWSER)
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    box.configure({"sandbox.publishPorts": [port]})
    box.write("index.html", '<script type="module" src="/main.js"></script>')
    box.write("main.js", MAIN.replace("COLOUR", "lime"))
    box.git_repository()
    async with box.mcp() as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            assert not result.is_error, result.content[0].text
            return result.content

        server = {"code": f"vite --port {port}", "background": True, "ports": [port], "until": "Local:"}
        assert "matched" in (await call("ctx_execute", language="shell", **server))[0].text
        shot = f"{BROWSER} --no-sandbox --screenshot=page.png --window-size=320,200 http://localhost:{port}"
        await call("ctx_execute", language="shell", code=shot)
        text, image = await call("ctx_read", id="page.png")
        assert "320x200" in text.text and first_pixel(base64.b64decode(image.data)) == (0, 255, 0)

        with http_server(lambda _: "") as reports:
            flags = (
                "--no-sandbox",
                "--remote-debugging-port=0",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost",
            )
            page = f"http://localhost:{port}/#http://localhost:{reports.port}"
            browser = subprocess.Popen([BROWSER, *flags, page], start_new_session=True, **box.as_user())
            try:
                wait_until(lambda: "/lime/1" in [request.path for request in reports.requests], 60)
                await call("ctx_execute", language="shell", code="sed -i s/lime/navy/g main.js")
                assert "matched" in (await call("ctx_read", id="run:1", until="hmr update"))[0].text
                wait_until(lambda: "/navy/2" in [request.path for request in reports.requests], 60)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                browser.wait()
