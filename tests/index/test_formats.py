import io
import json
import re
import zipfile
from contextlib import suppress
from html import escape
from itertools import pairwise

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.index.chunking import extract, outline
from ctxboxd.index.formats.base import Cut, Unreadable
from ctxboxd.index.formats.markdown import fenced_spans
from ctxboxd.index.formats.omissions import omissions_in, summary
from harness import http_server


def page(html):
    return extract(html.encode(), "a.html", url="https://docs.test/guide/a.html").content


def sections(content, name):
    """Returns each heading with the text that stands under it."""
    text = extract(content if isinstance(content, bytes) else content.encode(), name)
    cuts, found = [*outline(text, 2000)[0], Cut(len(text.content), "")], {}
    for cut, following in pairwise(cuts):
        found[cut.heading] = found.get(cut.heading, "") + text.content[cut.offset : following.offset]
    return found


def each_line(code, form, between=""):
    return between.join(form.format(line=escape(line), n=n) for n, line in enumerate(code.split("\n"), 1))


def numbers(code):
    return each_line(code, "{n}", "\n")


MARKUPS = {
    "sphinx": lambda code: '<div class="highlight-c notranslate"><div class="highlight"><pre><span></span>'
    + each_line(code, '<span class="linenos">{n}</span><span class="n">{line}</span>\n')
    + "</pre></div></div>",
    "material": lambda code: '<div class="language-c highlight"><table class="highlighttable"><tr><td class="linenos">'
    f'<pre>{numbers(code)}</pre><td class="code"><div><pre><button>Copy</button><code>{escape(code)}\n</code></pre></table></div>',
    "unmarked numbers": lambda code: f'<table><tr><td><pre>{numbers(code)}</pre><td><pre data-lang="c">\n{escape(code)}</pre></table>',
    "docusaurus": lambda code: '<pre class="prism-code language-c"><code class="codeBlockLinesWithNumbering_a">'
    + each_line(code, '<div class="token-line"><span class="codeLineNumber_b"></span><span>{line}</span><br></div>')
    + "</code></pre>",
    "spans and newlines": lambda code: '<pre><code class="language-c">'
    + each_line(code, '<span class="line">{line}</span>', "\n")
    + "</code></pre>",
    "spans alone": lambda code: '<pre class="lang-c">' + each_line(code, "<span data-line>{line}</span>") + "</pre>",
    "links and breaks": lambda code: '<pre class="language-c">'
    + each_line(code, '<a href="/T.html"><b>{line}</b></a>', "<br>").replace("  ", "&nbsp; ")
    + "</pre>",
}  # fmt: skip
SURROUNDINGS = [
    "{}",
    "<ol><li>First<ul><li>{}</ul></ol>",
    "<table><tr><th>Name<th>Use<tr><td>a<td>{}</table>",
    "<dl><dt>term<dd><blockquote>{}</blockquote></dl>",
    '<aside class="sidebar"><details><summary>More</summary>{}</details></aside>',
    '<div role="tabpanel" hidden>{}</div>',
]
code_lines = st.lists(st.sampled_from([*"\t *_\\|<>&#`1", "    ", "```", "[a](b)", "e\u0301"])).map("".join)


@given(st.lists(code_lines, max_size=5), st.sampled_from(list(MARKUPS)), st.sampled_from(SURROUNDINGS))
def test_code_comes_back_exactly(lines, markup, surroundings):
    code = "\n".join(["  start", *lines, "end"])
    text = page(surroundings.format(MARKUPS[markup](code)))
    ((start, end),) = fenced_spans(text)
    assert re.fullmatch(r"(`{3,})c\n(.*)\n\1\n", text[start:end], re.DOTALL)[2] == code


@pytest.mark.parametrize(
    "html",
    [
        '<div><input type="radio"><input type="radio"><div class="tabbed-labels"><label>A</label><label>B</label></div>'
        "<div><div>one</div><div>two</div></div></div>",
        '<div><input type="radio"><label>A</label><div>one</div><input type="radio"><label>B</label><div>two</div></div>',
        '<div><input type="radio"><label>A</label><input type="radio"><label>B</label><p>one</p><p>two</p></div>',
        '<ul role="tablist"><li role="tab">A<li role="tab">B</ul>'
        '<div><div role="tabpanel">one</div><div role="tabpanel" hidden>two</div></div>',
        '<div><button role="tab" aria-controls="b">B</button><button role="tab" aria-controls="a">A</button></div>'
        '<div id="a">one</div><div id="b" style="display: none">two</div>',
    ],
)
def test_tab_labels_stand_with_their_content(html):
    assert page(html) == "**A**\n\none\n\n**B**\n\ntwo\n"


def test_members_are_headings_with_their_signatures():
    sphinx = """<h1>Shop</h1><dl><dt class="sig py" id="shop.Cart">
        <em>class </em><span class="sig-name">Cart</span><a class="headerlink" href="#a">¶</a></dt><dd>
        <dl><dt class="sig py" id="shop.Cart.add"><span class="sig-name">add</span>(<em>*items</em>)<dd>Adds.</dl></dl>
        <dl><dt class="sig py"><span class="sig-name">pay</span>()<dd>Pays.</dl>"""
    found = sections(sphinx, "a.html")
    assert list(found) == ["Shop", "Shop > shop.Cart", "Shop > shop.Cart > shop.Cart.add", "Shop > pay"]
    assert "```python\nadd(*items)\n```" in found["Shop > shop.Cart > shop.Cart.add"]
    rustdoc = """<h1>Cart</h1><section><span class="rightside">1.2</span><h4 class="code-header">pub const fn <a
        href="#a">add</a>&lt;T&gt;(t: T)<div class="where">where\n    T: Item,</div></h4></section>"""
    assert "add<T>(t: T)\nwhere\n    T: Item,\n```\n\n1.2" in sections(rustdoc, "a.html")["Cart > add"]
    javadoc = """<ul><li><section><h3>total</h3><div class="member-signature">public&nbsp;<a href="Money.html"
        >Money</a>&nbsp;total&#8203;(int a,\n int b)</div><div>In <a href="Money.html" title="class in shop">Money</a>."""
    assert page(javadoc) == "### total\n\n```java\npublic Money total(int a,\n int b)\n```\n\nIn Money.\n"


def test_prose_says_what_the_page_shows():
    html = """<p>Use <code>a_b | <a href="c.html">c</a></code>, 2<sup>8</sup> times, or <a href="../faq">ask</a>.
        <p># no heading<br>``` no fence<p hidden>unseen</p><ol start="3"><li>a<li>b</ol>
        <table><tr><td rowspan="2">x<td>1<tr><td>2</table></body></html><p>late"""
    assert page(html).split("\n\n") == [
        "Use `a_b | c`, 2^8 times, or [ask](https://docs.test/faq).",
        "\\# no heading\n\\``` no fence",
        "3. a\n4. b",
        "| x | 1 |\n| --- | --- |\n| x | 2 |",
        "late\n",
    ]


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<math><mfrac><mn>3</mn><msqrt><mn>7</mn></msqrt></mfrac></math>", r"$\frac{3}{\sqrt{7}}$"),
        (
            '<span class="katex"><math><mn>2</mn><annotation encoding="application/x-tex">2^{53}</annotation></math>'
            '<span class="katex-html">253</span></span>',
            "$2^{53}$",
        ),
        (
            '<span class="mwe-math-element"><span style="display: none"><math><msup><mn>10</mn><mn>9</mn></msup></math>'
            '</span><img alt="10^9"></span>',
            "$10^{9}$",
        ),
        ('<span class="MathJax">37</span><script type="math/tex">3/7</script>', "$3/7$"),
        ("a <mjx-container><svg></svg></mjx-container>", "a [omitted: formula]"),
        ("x<sup>n+1</sup> 101<sub>2</sub> H<sub>2</sub>O 1<sup>st</sup> <code>2<sup>31</sup></code>", "x^(n+1) 101_2 H2O 1st `2^31`"),
        ('1<sup>3</sup>&frasl;<sub>7</sub>, <span class="frac"><b>1</b><b>a+b</b></span>', "1 3/7, 1/(a+b)"),
        ('<li><input type="checkbox" checked>a<li><input type="checkbox">b', "- [x] a\n- [ ] b"),
        ('<input value="Jo"><select><option>a<option selected>b</select><input type="password" value="c">', "[Jo] [b]"),
        ('<input type="checkbox" class="md-toggle"><img src="logo.png"><p><img src="a.png" alt="Plan">b', "[omitted: picture, Plan] b"),
        (
            '<table><tr><th rowspan="2"><button>Plan</button><th colspan="2">2024<tr><th>Q1<th>Q2'
            '<tr><td>a|b<td><svg aria-label="Yes"></svg><td><i class="fa fa-times"></i><tr><td>c<td><td><img alt="No"></table>',
            "| Plan | 2024 / Q1 | 2024 / Q2 |\n| --- | --- | --- |\n| a\\|b | Yes | [icon: times] |\n| c |  | No |",
        ),
    ],
)  # fmt: skip
def test_values_that_are_not_plain_text(html, text):
    assert page(html) == f"{text}\n"


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=2, max_size=4), min_size=1, max_size=5)
)
def test_a_table_keeps_every_cell_and_one_width(rows):
    html = "".join(
        "<tr>" + "".join(f"<td rowspan={down} colspan={across}>c{y}{x}" for x, (down, across) in enumerate(row))
        for y, row in enumerate(rows)
    )
    text = page(f"<table>{html}</table>")
    assert len({line.count("|") for line in text.splitlines()}) == 1
    assert len(set(re.findall(r"c\d\d", text))) == sum(map(len, rows))


def test_link_targets_do_not_swamp_the_text():
    text = page("".join(f'<p>See the <a href="/topics/{n}.html">page on topic {n}</a>.' for n in range(2000)))
    assert 0 < sum(map(len, re.findall(r"\(https[^)]*\)", text))) < len(text) / 7


def test_hostile_pages_are_read_or_explained():
    for opening in ("<div>", "<font>", "<table><tr><td>", "<ul><li>", "<section>", "<blockquote>"):
        for depth in (60, 195, 5000):
            assert "lantern" in page(f"{opening * depth}lantern")
    for html in ("<pre>" * 5000, f"<p {' '.join(f'a{n}=1' for n in range(50_000))}>text"):
        with pytest.raises(Unreadable, match="save it as text"):
            page(html)


ASCIIDOC = """= Handbook
:product: Shop

[TIP]
====
== Not a section
====

[[quotas]]
== Quotas in {product}

.Turning them on
[source,shell]
----
== nor this

admin enable
----

Older title
~~~~~~~~~~~
****

== Last
"""


def test_asciidoc_goes_by_section():
    found, text = sections(ASCIIDOC, "a.adoc"), extract(ASCIIDOC.encode(), "a.adoc")
    quotas = "Handbook > Quotas in Shop"
    assert list(found) == ["Handbook", quotas, f"{quotas} > Older title", "Handbook > Last"]
    assert found[quotas].startswith("[[quotas]]") and text.content == ASCIIDOC
    ((start, end),) = outline(text, 2000)[1]
    assert ASCIIDOC[start:end].startswith(".Turning") and ASCIIDOC[start:end].endswith("enable\n----\n")


API = {
    "openapi": "3.1.0",
    "info": {"title": "Pets 🐕", "description": "paths:\n  /no:\n    get: text\n"},
    "paths": {"/pets/{id}": {"get": {"summary": "finds"}, "parameters": [], "delete": {"summary": "removes"}}},
    "components": {"schemas": {"Pet": {"title": "animal"}, "Tag": {"title": "label"}}},
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", yaml.safe_dump(API, allow_unicode=True)),
        ("a.yml", yaml.safe_dump(API, sort_keys=False) + "broken: [}\n"),
        ("api-docs", yaml.safe_dump(API, sort_keys=False, indent=4)),
        ("a.json", json.dumps(API, indent="\t", ensure_ascii=False)),
        ("a.json", "// Made by a tool.\n" + json.dumps(API, ensure_ascii=False)),
        ("a.yaml", "```yaml\n" + yaml.safe_dump(API, indent=4).replace("    ", "\t") + "```\n"),
        ("api-docs", json.dumps(API, ensure_ascii=False)),
    ],
)
def test_openapi_goes_by_operation_and_schema(name, content):
    found = sections(content, name)
    assert "".join(found.values()).count("finds") == 1 and extract(content.encode(), name).content == content
    assert "finds" in found["GET /pets/{id}"] and "removes" in found["DELETE /pets/{id}"]
    assert "animal" in found["components > schemas > Pet"] and "GET /no" not in found


def test_what_only_mentions_openapi_is_not_cut_as_it():
    assert extract(b"tools:\n  openapi: 3.0.0\n", "a.yaml").format == "code"
    assert extract(b"# Notes\n\n```\nopenapi: 3.0.0\n```\n", "README").format == "markdown"
    assert "tools" in sections(json.dumps({"tools": {"swagger": "2.0.1", "paths": {}}}), "a.json")


def notebook():
    picture = "iVBOR" + "Ab1+" * 100
    outputs = [
        {"output_type": "stream", "text": [f"\x1b[1mrow {n}\n" for n in range(500)]},
        {"output_type": "display_data", "data": {"image/png": picture, "text/plain": "<Figure size 1x1>"}},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["# Sales\n", f"![](data:image/png;base64,{picture})\n", "```\nopen"]},
        {"cell_type": "markdown", "source": "## Load"},
        {"cell_type": "code", "source": ["# reads\n", "load()"], "outputs": outputs},
        {"cell_type": "code", "source": "1/0", "outputs": [{"ename": "ZeroDivisionError", "evalue": "by zero"}]},
    ]
    return json.dumps({"cells": cells, "metadata": {"kernelspec": {"language": "python"}}, "nbformat": 4}, indent=1)


def test_a_notebook_is_its_cells_and_short_outputs():
    found = sections(notebook(), "a.ipynb")
    assert list(found) == ["Sales", "Sales > Load"] and found == sections(notebook(), "download")
    assert "```python\n# reads\nload()\n```\n\n```output\nrow 0\n" in found["Sales > Load"]
    assert "500 lines" in found["Sales > Load"] and "ZeroDivisionError: by zero" in found["Sales > Load"]
    assert not re.search("iVBOR|row 20|Figure", "".join(found.values()))
    assert summary(omissions_in("".join(found.values()))) == "2 pictures, 1 output ending"
    with pytest.raises(Unreadable, match="merge conflict"):
        sections(notebook().replace("\n", "\n<<<<<<< HEAD\n", 1), "a.ipynb")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(encoding):
    samples = {"a.adoc": ASCIIDOC, "a.yaml": yaml.safe_dump(API), "a.ipynb": notebook(), "a.html": "<pre>é\n b</pre>"}
    for name, content in samples.items():
        assert sections(content.replace("\n", "\r\n").encode(encoding), name) == sections(content, name)


WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
STYLES = {
    "H": '<w:name w:val="heading 1"/><w:pPr><w:outlineLvl w:val="0"/></w:pPr>',
    "Sub": '<w:name w:val="Our subhead"/><w:pPr><w:outlineLvl w:val="1"/></w:pPr>',
    "Own": '<w:name w:val="Jo\'s subhead"/><w:basedOn w:val="Sub"/>',
    "Item": '<w:name w:val="List Bullet"/>',
    "Code": '<w:name w:val="Source Code"/>',
}


def paragraph(text, style=""):
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'


def word_file(body, prologue=""):
    saved = io.BytesIO()
    styles = "".join(
        f'<w:style w:type="paragraph" w:styleId="{key}">{style}</w:style>' for key, style in STYLES.items()
    )
    with zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", f"{prologue}<w:document {WORD}><w:body>{body}</w:body></w:document>")
        archive.writestr("word/styles.xml", f"<w:styles {WORD}>{styles}</w:styles>")
    return saved.getvalue()


def test_a_word_file_goes_by_its_headings(box):
    row = f"<w:tr><w:tc>{paragraph('Gold')}</w:tc><w:tc>{paragraph('ninety')}</w:tc></w:tr>"
    styled = [("Terms", "H"), ("Refunds", "Own"), ("a", "Item"), ("b", "Item"), ("if x:", "Code"), ("  y", "Code")]
    data = word_file("".join(paragraph(*each) for each in styled) + f"<w:tbl>{row}</w:tbl>")
    refunds = sections(data, "a.docx")["Terms > Refunds"]
    assert "- a\n- b\n\n```\nif x:\n  y\n```\n\n| Gold | ninety |" in refunds
    with http_server(lambda _: (200, {"Content-Type": "application/octet-stream"}, data)) as server:
        assert "| Gold | ninety |" in box.call("ctx_fetch_and_index", {"url": server.url, "queries": "gold"})["text"]


def test_word_formulas_fields_and_pictures():
    math = 'xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"'
    three, seven = (f"<m:r><m:t>{digit}</m:t></m:r>" for digit in "37")
    raised = '<w:r><w:rPr>{}<w:vertAlign w:val="superscript"/></w:rPr><w:t>{}</w:t></w:r>'
    body = f"""<w:p><m:oMath {math}><m:f><m:num>{three}</m:num><m:den>{seven}</m:den></m:f></m:oMath></w:p>
        <w:p><w:r><w:t>2</w:t></w:r>{raised.format("", "-")}{raised.format("<w:i/>", "n")}</w:p>
        <w:p><w:fldSimple><w:r><w:t>Acme</w:t></w:r></w:fldSimple><w:r><w:drawing><docPr descr="Map"/><blip/></w:drawing></w:r></w:p>
        <w:tbl><w:tr><w:tc>{paragraph("Min")}</w:tc><w:tc>{paragraph("Max")}</w:tc></w:tr>
        <w:tr><w:trPr><w:gridBefore w:val="1"/></w:trPr><w:tc>{paragraph("5")}</w:tc></w:tr></w:tbl>"""
    assert extract(word_file(body), "a.docx", isolates=False).content.split("\n\n") == [
        r"$\frac{3}{7}$",
        "2^-n",
        "Acme [omitted: picture, Map]",
        "| Min | Max |\n| --- | --- |\n|  | 5 |\n",
    ]


def test_word_files_that_cannot_be_read_are_explained():
    for data, cause in (
        (word_file(" " * 51_000_000), "unpacks to over"),
        (word_file("<w:p/>" * 1_100_000), "unpacks to over"),
        (word_file(paragraph("&a;"), '<!DOCTYPE d [<!ENTITY a "b">]>'), "DOCTYPE"),
        (word_file("<w:sdt><w:sdtContent>" * 3000 + "</w:sdtContent></w:sdt>" * 3000), "damaged"),
        (word_file(paragraph("a"))[:-30], "damaged"),
        (word_file(""), "without text"),
        (b"\xd0\xcf\x11\xe0" + bytes(100), "password"),
    ):
        with pytest.raises(Unreadable, match=cause):
            extract(data, "a.docx", isolates=False)


PIECES = {
    "a.html": """<pre>|</pre>|<table>|<tr>|<td rowspan=2>|<th>|<h2>|</h2>|<li>|<ol start=²>|<code>|<br>|<a href="//[">|&#1;|x|1|\x0b|
        |<label>|<b role=tab>|</b>|<div>|</div>|<dt class=sig>|<dd>|<h4 class=code-header>|<sup>|&#xd800;|&#0;|`|<base href=x>
        |<math>|<mfrac>|<sub>|<img alt=&#1;>|<svg>|<select>|<input value=&#1;>|<b class=frac>|<td title=a>|<embed>""",
    "a.adoc": "== a\n|====\n|----\n|--\n|[a]\n|.b\n|\n|text\n|```\n|:a: b\n|{a}|////\n|=",
    "a.yaml": 'paths:\n| /a:\n|  get:\n|components:\n|- |[|]|{|}|? |: |&a |*a|"\\ud800"|"\\0"|\n|---\n|\x85|é|\t',
    "a.ipynb": '{"cell_type":"code",|"source":"\\ud800"|"source":[1]|"outputs":[{"data":{"text/plain":|1|"a"|}|]|,',
}
STARTS = {"a.yaml": "openapi: 3.0.0\n", "a.ipynb": '{"cells":['}


@pytest.mark.parametrize("name", PIECES)
@given(data=st.data())
def test_any_input_gives_ordered_cuts_or_a_reason(name, data):
    content = STARTS.get(name, "") + "".join(data.draw(st.lists(st.sampled_from(PIECES[name].split("|")), max_size=40)))
    with suppress(Unreadable):
        text = extract(content.encode(), name, url="https://docs.test/")
        cuts, spans = outline(text, 100)
        edges = [edge for span in spans for edge in span]
        for offsets in ([cut.offset for cut in cuts], edges):
            assert [0, *offsets, len(text.content)] == sorted([0, *offsets, len(text.content)])
        assert b"\0" not in "".join([text.content, *(cut.heading for cut in cuts)]).encode()


@given(st.integers(0, 500), st.binary(min_size=1, max_size=4))
def test_a_damaged_word_file_gives_text_or_a_reason(offset, damage):
    data = word_file(paragraph("Terms", "H"))
    with suppress(Unreadable):
        assert extract(data[:offset] + damage + data[offset + len(damage) :], "a.docx", isolates=False).content
