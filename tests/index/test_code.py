import re
from itertools import takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.index.chunking import Text, chunks, extract
from ctxboxd.index.grammars import GRAMMARS
from ctxboxd.index.outline import symbols_of
from ctxboxd.index.rerank import role_of

# Each has a comment above the definition, and `marker` in its body.
SAMPLES = {
    "a.py": ("Cart.total", "import os\nclass Cart:\n    # Doc é\n    @property\n    def total(self):\n        marker = 1\n"),
    "a.js": ("Cart.total", "function Cart() {}\n// Doc é\nCart.prototype.total = function () {\n  let marker\n}\n"),
    "a.ts": ("Cart.total", "export class Cart<T> {\n  // Doc é\n  total = (a: T) => {\n    let marker\n  }\n}\n"),
    "a.tsx": ("Button", "let a\n// Doc é\nexport const Button = memo(() => {\n  let marker\n  return <a />\n})\n"),
    "a.go": ("Cart.Total", "package p\n\n// Doc é\nfunc (c *Cart[T]) Total() {\n\tmarker := 1\n}\n"),
    "a.rs": ("Cart::total", "impl<T> Sum for Cart<T> {\n    /// Doc é\n    #[inline]\n    fn total() { let marker; }\n}\n"),
    "a.java": ("Shop.Cart.total", "class Shop {\n  class Cart {\n    /** Doc é */\n    int total() { int marker; }\n  }\n}\n"),
    "a.c": ("total", "#ifdef A\n/* Doc é */\nstatic int *\ntotal(void)\n{\n  struct cart marker;\n}\n#endif\n"),
    "a.cpp": ("shop::Cart::total", "namespace shop {\n// Doc é\ntemplate <class T>\nT& Cart<T>::total()\n{\n  int marker;\n}\n}\n"),
    "a.cs": ("Shop.Cart.Total", "namespace Shop {\nclass Cart {\n  /// Doc é\n  int Total()\n  {\n    int marker;\n  }\n}\n}\n"),
    "a.rb": ("Shop.Cart.total", "module Shop\n  class Cart\n    # Doc é\n    def self.total\n      marker\n    end\n  end\nend\n"),
    "a.php": ("Cart::total", "<?php\nclass Cart {\n  /** Doc é */\n  public function total() { $marker; }\n}\n"),
    "a.kt": ("Cart.total", "class Cart {\n    // Doc é\n    private fun total() { marker }\n}\n"),
    "a.swift": ("Cart.total", "extension Cart {\n  /// Doc é\n  @MainActor\n  func total() async {\n    marker()\n  }\n}\n"),
    "my-cart.vue": ("MyCart.total", '<template>é</template>\n<script setup lang="ts" generic="T extends A<B>">\n// Doc é\nconst total = async (a: T) => {\n  marker()\n}\n</script>\n<style></style>\n'),
    "Cart.svelte": ("Cart.total", "<script>\n  // Doc é\n  function total() { marker() }\n</script>\n<p>{total()}</p>\n"),
    "a.scala": ("Cart.total", "sealed trait Cart {\n  /** Doc é */\n  private[shop] def total(\n    a: Int\n  ): Int = {\n    marker\n  }\n  val after = 1\n}\n"),
    "a.dart": ("Cart.total", "class Cart {\n  /// Doc é\n  Future<List<int>> total({int? a}) async {\n    return sum(a) {\n    marker;\n  }\n}\n"),
    "a.lua": ("M.total", "local M = {}\n-- Doc é\nM.total = function(a)\n  marker()\nend\nreturn M\n"),
    "a.ex": ("Cart.total", 'defmodule Cart do\n  @doc """ Doc é\n      def example do\n  """\n  defmacro total(a) do\n    marker\n  end\nend\n'),
    "a.sh": ("total", "set -e\n# Doc é\ntotal ()\n{\n  cat <<E\nmarker\nE\n}\ntotal\n"),
}  # fmt: skip


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_definition_is_one_chunk_under_its_qualified_name(name, line_end):
    heading, code = SAMPLES[name]
    found = [*chunks(extract(code.replace("\n", line_end).encode(), name), 500)]
    [chunk] = (chunk for chunk in found if "marker" in chunk.text)
    assert (chunk.heading, chunk.names) == (heading, (re.split(r"\W", heading)[-1],))
    assert "Doc é" in chunk.text.partition("\n")[0] and "".join(each.text for each in found) == code


def test_a_long_function_keeps_its_name_and_its_inner_ones_get_theirs():
    filler = "    step()\n" * 30
    code = f"LIMIT = 3\ndef outer():\n{filler}    def inner():\n        local = 1\n{filler}"
    found = [*chunks(extract(code.encode(), "a.py"), 50)]
    assert [*dict.fromkeys(chunk.heading for chunk in found)] == ["", "outer", "outer.inner"]
    assert found[-1].heading == "outer" and [name for each in found for name in each.names] == [
        "LIMIT",
        "outer",
        "inner",
    ]


def test_a_component_defines_its_own_name_and_an_extension_does_not():
    def names(name, code):
        return [name for chunk in chunks(extract(code.encode(), name), 500) for name in chunk.names]

    assert names("src/date-picker/index.vue", "<template><p/></template>\n") == ["DatePicker"]
    assert names("a.swift", "extension Cart {\n  init() {}\n  var size: Int { 1 }\n}\n") == ["init", "size"]


lines = sorted({line for _, code in SAMPLES.values() for line in code.splitlines(keepends=True)})

suffixes = sorted({*GRAMMARS, *(name.partition(".")[2] for name in SAMPLES)})


@given(st.lists(st.sampled_from([*lines, "(", '"', "語"])), st.sampled_from(suffixes), st.integers(16, 40))
def test_any_code_is_divided_without_loss(pieces, suffix, size):
    content, offset = "".join(pieces), 0
    for chunk in chunks(Text(content, "code", suffix), size):
        assert chunk.text and content.startswith(chunk.text, offset)
        assert chunk.first_line == content.count("\n", 0, offset) + 1
        offset += len(chunk.text)
    assert offset == len(content)
    for symbol in symbols_of(Text(content, "code", suffix)):
        assert 1 <= symbol.first <= symbol.line <= symbol.last <= content.count("\n") + 1


def test_what_files_are_for():
    roles = {
        "source": "src/app.py pkg/test/client.py src/main/java/org/examples/Latest.java lib/contest.rb",
        "test": "tests/models.py test/a.js src/test/java/A.java a_test.go a.spec.ts ParserTest.java App.Tests/A.cs",
        "example": "examples/a.rs packages/core/demo/a.js",
        "generated": "dist/a.js a.min.js api.pb.go vendor/a/b.go",
        "docs": "docs/conf.py",
    }
    assert {
        role: " ".join(n for n in names.split() if role_of(n, True) == role) for role, names in roles.items()
    } == roles


@pytest.fixture
def project(box):
    uses = "".join(
        f"def test_{n}():\n    assert parse_date('{n}') and parse_date('timezone offset')\n" for n in range(9)
    )
    body = "".join(f"        step_{n} = {n}\n" for n in range(40))
    for name, text in {
        "shop/dates.py": f'class Clock:\n\n    def parse_date(self, text):\n        """Reads a timezone offset."""\n\n{body}',
        "shop/orders.py": "def ship(order):\n    return parse_date(order.day) or parse_date(order.sent)\nclock = 1\n",
        # BM25 gives no weight to a word that is in half of all chunks.
        "shop/stock.py": "".join(f"def count_{n}(shelf):\n{body}\n" for n in range(20)),
        "shop/compare.rb": "def sort(a, b)\n  a <=> b\nend\n",
        "tests/test_dates.py": uses,
        "docs/dates.md": "# Dates\n\nparse_date reads a timezone offset.\n",
        "docs/sharp.md": "Bindings for C# are separate.\n",
        "docs/plus.md": "Bindings for C++ are separate.\n",
        "docs/plain.md": "Bindings for C are separate. C is C.\n",
    }.items():
        box.write(name, text)
    box.call("ctx_index", {"path": "."})
    return box


def test_code_is_ranked_as_code(project):
    first = {
        "parse_date": "shop/dates.py",
        "parseDate": "shop/dates.py",
        "Clock": "shop/dates.py",
        "clock": "shop/orders.py",
        "wrong timezone offset when parsing a date": "shop/dates.py",
        "tests for parse_date": "tests/test_dates.py",
        "documentation of the timezone offset": "docs/dates.md",
        "parse_date is slow in orders.py": "shop/orders.py",
        "C#": "docs/sharp.md",
        "C++ bindings": "docs/plus.md",
        "<=>": "shop/compare.rb",
    }
    results = project.call("ctx_search", {"queries": [*first]})["results"]
    assert {result["query"]: result["hits"][0]["source"] for result in results} == first
    assert len(set(project.found("parse_date timezone", limit=4))) == 4
    for glob, names in {
        "*.md": {"docs/dates.md"},
        "shop/**": {"shop/dates.py", "shop/orders.py"},
        "**/test_*.{py,rb}": {"tests/test_dates.py"},
        "tests/": {"tests/test_dates.py"},
    }.items():
        assert set(project.found("parse_date", source=glob)) == names
    assert "No indexed source matches" in project.call_error("ctx_search", {"queries": "a", "source": "*.go"})


def test_a_hit_has_the_files_own_lines_and_is_short_for_a_name(project):
    on_disk = (project.project / "shop/dates.py").read_text().split("\n")
    for query, most_lines in (("parse_date", 6), ("reads the timezone offset of a text", 50)):
        reply = project.call("ctx_search", {"queries": query, "limit": 1, "source": "shop"})["text"]
        _, label, *rest = reply.split("\n")
        shown = list(takewhile(lambda line: line[0].isdigit(), rest))
        assert label.endswith("Clock.parse_date") and 3 <= len(shown) <= most_lines
        assert shown == [f"{number}  {on_disk[number - 1]}" for number in range(3, 3 + len(shown))]


@pytest.mark.parametrize(
    ("name", "code", "heading"),
    [
        ("a.hpp", "LIB_BEGIN\nnamespace n {\nclass LIB_API W {\n LIB_PRIVATE:\n  LIB_FAST int f() LIB_NOTHROW {\n  marker; }\n};\n}\n", "n::W::f"),
        ("a.php", "<?php\nnamespace A\\B;\n\nclass C {\n  function f() { marker(); }\n}\n", "A\\B\\C::f"),
        ("a.cs", "namespace A.B;\n\nclass C {\n  void F() { marker(); }\n}\n", "A.B.C.F"),
        ("a.ts", "function f(a: 1): 1;\nfunction f(a: 2): 2;\nfunction f(a) { marker; }\n", "f"),
        ("a.py", "@overload\ndef f(a: int): ...\ndef f(a):\n    marker\n", "f"),
        ("bin/tool", "#!/usr/bin/env python3\n# About this\nclass A:\n    def f(self):\n        marker\n", "A.f"),
    ],
)  # fmt: skip
def test_macros_namespaces_and_overloads_mislead_no_heading(name, code, heading):
    own = re.split(r"\W", heading)[-1]
    [chunk] = (each for each in chunks(extract(code.encode(), name), 500) if own in each.names)
    assert chunk.heading == heading and "marker" in chunk.text


def test_a_query_that_spells_a_heading_finds_it_first(box):
    operation = "    {}:\n      summary: {} one pet by its id\n"
    for name, text in {
        "tree/other.js": "class Other {\n  eval() { return Rule.eval(Rule.eval(new Rule())) }\n}\n",
        "tree/node.js": "function Rule() {}\nRule.prototype.eval = function () {\n  return 1\n}\n",
        "cache/a.go": "package cache\n\nfunc New() {}\n",
        "lru/a.go": "package lru\n\n// New makes a new cache.\nfunc New() { cache.New() }\n",
        "request.rb": "class Request\n  def get\n    get\n  end\n  def get?\n    1\n  end\nend\n",
        "api.md": "# Option\n\n## sum\n\nTakes an Option: option takes, take.\n\n## take\n\nLeaves nothing.\n",
        "api.yaml": "openapi: 3.0.0\npaths:\n  /pets/{id}:\n"
        + operation.format("delete", "Of all pets, drop")
        + operation.format("get", "Fetch"),
    }.items():
        box.write(name, text)
    box.call("ctx_index", {"path": "."})
    wanted = {
        "Rule.eval": ("tree/node.js", "Rule.eval"),
        "cache.New": ("cache/a.go", "New"),
        "get?": ("request.rb", "Request.get?"),
        "Option::take": ("api.md", "Option > take"),
        "GET /pets/{id}": ("api.yaml", "GET /pets/{id}"),
    }
    results = box.call("ctx_search", {"queries": [*wanted]})["results"]
    assert {each["query"]: (each["hits"][0]["source"], each["hits"][0]["heading"]) for each in results} == wanted
    for glob in ("{cache,none}/*.{go,md}", f"{box.project}/cache/*.go", "!{lru,tree}/**"):
        assert set(box.found("New", source=glob)) == {"cache/a.go"}
