import json

from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.index.chunking import Text, chunks, extract
from ctxboxd.index.formats.base import Unreadable


def headings(content, name, size=500):
    return {chunk.heading: chunk for chunk in chunks(extract(content.encode(), name), size)}


pieces = st.sampled_from(
    [
        *("# a\n", "## b\n", "```\n", "~~~\n", "---\n", "===\n", "\n", "word ", "語", "def f():\n", ".. class:: C\n"),
        *'{}[]",:',
        '"k":',
        "1",
    ]
)
documents = st.lists(st.tuples(pieces, st.sampled_from([1, 1, 40]))).map(lambda runs: "".join(p * n for p, n in runs))
json_values = st.recursive(st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@given(
    documents | st.builds(json.dumps, json_values, indent=st.sampled_from([None, 1])),
    st.sampled_from(["markdown", "rst", "json", "code", "text"]),
    st.integers(16, 40),
)
def test_chunks_are_the_text_in_pieces_with_true_line_numbers(content, kind, size):
    found, offset = list(chunks(Text(content, kind), size)), 0
    assert "".join(chunk.text for chunk in found) == content
    for chunk in found:
        assert 0 < len(chunk.text) <= size * 4 and chunk.first_line == content.count("\n", 0, offset) + 1
        offset += len(chunk.text)


@given(st.binary() | documents.map(str.encode), st.sampled_from(["a.md", "a.json", "a.html", "a"]))
def test_any_bytes_give_valid_text_or_a_reason(data, name):
    try:
        assert extract(data, name).content.encode()
    except Unreadable as why:
        assert str(why)


def test_markdown_headings_fences_and_front_matter():
    code = "```sh\n# not a heading\n\n" + "echo line\n" * 12 + "```\n"
    content = f"---\ntitle: Guide\n---\nintro\n\n## Setup\n### Linux\n{'word ' * 30}\n{code}\nUsage\n-----\ntext\n"
    found = list(chunks(extract(content.replace("\n", "\r\n").encode("utf-16"), "a.md"), 50))
    assert list(dict.fromkeys(chunk.heading for chunk in found)) == ["Guide", "Guide > Setup > Linux", "Guide > Usage"]
    assert any(code in chunk.text for chunk in found)


def test_json_goes_by_key_path_with_its_digits_and_lines():
    content = '{\n "db": {\n  "pool": {"id": 12345678901234567890.10, "city": "\\u4e0a\\u6d77"}\n },\n "debug": true\n}'
    chunk = headings(content, "a.json")["db > pool"]
    assert "12345678901234567890.10" in chunk.text and "上海" in chunk.text and chunk.last_line >= 3
    assert "rows[0]" in headings(json.dumps({"rows": [{"n": n} for n in range(100)]}), "a.json", 50)


def test_restructured_text_and_code():
    assert list(
        headings("=====\nTitle\n=====\ntext\n\nPart\n----\nmore\n\n.. function:: f(x)\n\n   does", "a.rst")
    ) == [*("Title", "Title > Part", "Title > Part > f")]
    found = headings("import os\n\n# why\n@cached\ndef first(a):\n    pass\n\nclass Second:\n    pass\n", "a.py")
    assert found["first"].first_line == 3 and "Second" in found


def test_html_keeps_content_and_drops_navigation():
    html = """<title>Page</title><nav>menu</nav><script>x()</script><h2>Plans</h2><a href="../faq">FAQ</a>
        <table><tr><th>Plan<th>Price<tr><td>max_size<td>5</table><footer>legal</footer>"""
    text = extract(html.encode(), "", "text/html", None, "https://docs.test/a/b").content
    assert all(part in text for part in ("# Page", "## Plans", "(https://docs.test/faq)", "| max_size | 5 |"))
    assert not any(word in text for word in ("menu", "legal", "x()"))
