"""What a session has of a notebook: last values, pictures, top-level await, and modules that follow their files."""

import base64
import importlib.util
import sys

import pytest

from harness import unavailable

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
PRICES = """
import dataclasses, enum, functools
RATE = 1
class Status(enum.Enum):
    PAID = 1
@dataclasses.dataclass(frozen=True)
class Order:
    def label(self): return "old"
def rate(): return "old"
def removed(): pass
kind = functools.singledispatch(repr)
@kind.register
def _(value: int): return "int"
@kind.register
def _(value: str): return "str"
"""


def session_of(box, language):
    """Returns a function that makes a call over MCP, and returns its text."""
    wire = box.bridge()

    def call(code, **more):
        wire.ask_tool("ctx_execute", {"language": language, "code": code, "session": "s", **more}, 1)
        text, *call.images = wire.receive()["result"]["content"]
        return text["text"].strip()

    return call


def test_the_last_value_is_shown(box):
    python = session_of(box, "python")
    for code, shown in [
        ("x = 'é'; [x, (1,), {2: set()}]", "['é', (1,), {2: set()}]"),
        ("print(1)", "1"),
        ("('é',\n'é');  # hidden", "(no output)"),
        ("_[0]  # shown;", "'é'"),
        (
            "class Broken:\n  def __repr__(self): 1 / 0\nBroken()",
            "<Broken object, whose repr raised ZeroDivisionError: division by zero>",
        ),
        ("_ = str.upper\n1", "1"),
        ("_('a')", "'A'"),
    ]:
        assert python(code) == shown, code
    assert "the value was cut" in python("[['x' * 1000] * 10**5] * 10**5")


@pytest.mark.slow
def test_the_picture_of_a_value_comes_back_within_the_limits(box):
    box.configure({"limits.imageBytes": 1000})
    python = session_of(box, "python")
    python("class Drawn(bytes):\n  def _repr_png_(self): return bytes(self)\n  def __repr__(self): return 'drawn'")
    python(f"png = {base64.b64decode(PNG)!r}")
    assert python("Drawn(png)") == "drawn\npicture 1 · PNG, 1x1, 67 B"
    assert python.images == [{"type": "image", "mimeType": "image/png", "data": PNG}]
    for code, reason in [("png[:-12]", "unfinished"), ("png * 20", "limits.imageBytes"), ("b'text'", "not a PNG")]:
        assert reason in python(f"Drawn({code})") and not python.images
    with open(box.ok("python", "Drawn(png)", "--session", "s").rpartition(" · ")[2], "rb") as kept:
        assert kept.read() == base64.b64decode(PNG)

    private = box.write(box.home / "private.png", base64.b64decode(PNG))
    link = f"import os; os.mkdir(out := os.environ['TMPDIR'] + '/.ctxbox-outbox'); os.symlink('{private}', out + '/0.picture')"
    assert "could not be kept" in python(link) and not python.images
    assert python("1") == "1"


def test_python_awaits_on_one_loop(box):
    python = session_of(box, "python")
    python("import asyncio\nqueue = asyncio.Queue()\nasync def twice(): return 2 * await queue.get()")
    assert python("task = asyncio.create_task(twice())") == "(no output)"
    assert python("asyncio.run(asyncio.sleep(0, 'own loop'))") == "'own loop'"
    interrupted = python("try:\n  await asyncio.sleep(99)\nfinally:\n  print('cleaned')", timeout=100)
    assert all(part in interrupted for part in ("cleaned", "line 2", "KeyboardInterrupt", "keeps its state"))
    failed = python("await asyncio.sleep(0)\n1 / 0")
    assert failed.count("File ") == 1 and "line 2" in failed and "ctxbox_session" not in interrupted
    assert python("await queue.put(20)\nawait task + asyncio.run(asyncio.sleep(0, 2))") == "42"


@pytest.mark.slow
def test_python_runs_the_new_code_of_an_edited_module(box):
    box.write("shop/__init__.py", "from .prices import rate")
    box.write("shop/prices.py", PRICES)
    box.write("derived.py", "from shop.prices import RATE\nDOUBLE = RATE * 2")
    box.write("mailer.py", "import derived\nprint('sent')\nCOPY = derived.DOUBLE")
    installed = box.write("site-packages/installed.py", "VERSION = 1")
    python = session_of(box, "python")
    python("import sys; sys.path.append('site-packages'); import derived, installed, mailer, shop")
    python("from shop.prices import *\norder, status, held = Order(), Status.PAID, [rate]")

    box.write(
        "shop/prices.py", PRICES.replace("old", "new").replace("RATE = 1", "RATE = 5").replace("removed", "added")
    )
    installed.write_text("VERSION = 2")
    value, reloaded, waiting = python("shop.rate(), held[0](), order.label(), RATE, derived.DOUBLE").splitlines()
    assert (value, reloaded) == ("('new', 'new', 'new', 5, 10)", "note: reloaded shop.prices, shop, derived")
    assert "line 2" in waiting and "`import mailer`" in waiting
    assert (
        python("order == Order(), status is Status.PAID, 'removed' in dir(), installed.VERSION")
        == "(True, True, False, 1)"
    )
    assert python("kind(1), kind('')") == "('int', 'str')"
    assert python("import mailer; mailer.COPY") == "sent\n10\nnote: reloaded mailer"

    for broken, error in [("def rate(", "SyntaxError"), ("RATE = 0; 1 / RATE", "ZeroDivisionError")]:
        box.write("shop/prices.py", broken)
        for _ in range(2):
            value, note = python("shop.prices.RATE").splitlines()
            assert value == "5" and "shop.prices has changed, but its old code" in note and error in note
        failed = python("import derived")
        assert failed.startswith("exit 1") and 'prices.py", line 1' in failed and "ctxbox_session" not in failed
    assert python(f"open('shop/prices.py', 'w').write({PRICES!r}); import derived; derived.DOUBLE").startswith("2\n")


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["node", "bun"])
def test_javascript_shows_values_and_loads_edited_modules_again(box, runtime):
    box.configure({"javascript.interpreter": box.which(runtime)})
    box.write("outer.cjs", "exports.required = require('./inner.cjs')")
    box.write("outer.mjs", "import value from './inner.mjs'; export const imported = () => value")
    javascript = session_of(box, "javascript")
    both = "const { required } = require('./outer.cjs'); import { imported } from './outer.mjs'; required + imported()"

    def edit(number):
        box.write("inner.cjs", f"module.exports = {number}")
        box.write("inner.mjs", f"export default {number}")

    edit(1)
    assert javascript(both) == "2"
    edit(2)
    value, note = javascript("imported()").splitlines()
    assert value == "1" and all(part in note for part in ("inner.cjs", "inner.mjs", "old code"))
    assert "imported may hold code from before an edit" in javascript("imported()")
    for code, shown in [
        (both, "4"),
        ("Promise.resolve(_ + 1) // shown", "5"),
        ("imported();", "(no output)"),
        ("globalThis.set = 1", "(no output)"),
        (f"Buffer.from('{PNG}', 'base64')", "picture 1 · PNG, 1x1, 67 B"),
    ]:
        assert javascript(code) == shown, code


@pytest.mark.slow
def test_matplotlib_pillow_and_pandas(box):
    for library in ("matplotlib", "pandas"):
        if not importlib.util.find_spec(library):
            unavailable(library)
    box.configure({"python.interpreter": sys.executable})
    python = session_of(box, "python")
    wide = python("import pandas as pd; pd.DataFrame({f'column_{n}': [n] for n in range(20)})")
    assert len(wide.splitlines()) == 2 and "column_10" in wide
    for code, pictures in [
        ("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show(); figure, axes = plt.subplots()", 2),
        ("pass", 0),
        ("figure", 1),
        ("plt.plot([1]); plt.gcf()", 1),
        ("from PIL import Image; Image.new('RGB', (9000, 90))", 1),
        ("for _ in range(9): Image.new('L', (1, 1)).show()", 8),
    ]:
        text = python(code)
        assert len(python.images) == pictures, (code, text)
    assert "leaves out 1 more" in text
    plain = box.run("python", "import matplotlib.pyplot as plt\nplt.plot([1])\nplt.show()")
    assert "only in a `session`" in plain.stderr
