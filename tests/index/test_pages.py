import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.digest.reading import ReadRequest, Target, split_targets
from ctxboxd.index.folder_outline import Folder, folder_page
from ctxboxd.index.pages import PageRequest, file_page
from ctxboxd.policy.decide import Policy
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.support.errors import Refusal

FILES = {
    "a.py": """import os

class Cart:
    limit = 3

    # The sum é
    @cache
    def total(self):
        def twice(a): return 2 * a
        return twice(1)

    def long(self):
"""
    + "        step()\n" * 700
    + "class Bag:\n    def total(self):\n        pass\n    def long(self): pass\n",
    "a.java": "class A {\n  int f(int a) { return 1; }\n  int g;\n  int f() { return 2; }\n}\n",
    "a.md": "# Guide\n\n## Set up v1.2\n\n```\n# no heading\n```\n\n### Linux\n\napt\n\n## Use\n\nRun it.\n",
    "a.test.js": "describe('cart', () => {\n  it('adds up', () => {\n    check()\n  })\n})\n",
    "tool": "# Not a heading\nbuild() {\n  make\n}\n",
}


def page(id, budget=8192, saved=str.encode):
    name, target = next(each for each in split_targets(id) if each[0] in FILES)
    return file_page(PageRequest(name, target, ReadRequest(), budget), f"/p/{name}", False, True, saved(FILES[name]))


def numbers(text):
    return [int(number) for number in re.findall(r"(?m)^(\d+)  ", text)]


@pytest.mark.parametrize(
    ("ids", "first", "last"),
    [
        ("a.py:6|a.py:9|a.py:10:4: error: no|a.py(9,2)|a.py#L8|a.py:8:in `total'|File \"a.py\", line 9, in twice", 6, 10),
        ("a.py::Cart.total|a.py::Cart::total[a::b:1] - assert 1|a.py::cart#Total()|a.py:Cart.total", 6, 10),
        ("a.py:3-4|a.py#L3-L4", 3, 4),
        ("a.py::limit", 4, 4),
        ("a.py:1", 1, 21),
        ("a.py:300", 280, 320),
        ("a.md:6|a.md::Set up v1.2|a.md::## set up v1.2|a.md#set-up-v12|a.md::Guide > Set up v1.2", 3, 12),
        ("a.test.js:3|a.test.js::adds up|a.test.js::cart > adds up", 2, 4),
        ("tool:3|tool::build|tool:", 1, 4),
    ],
    ids=lambda value: str(value)[:12],
)  # fmt: skip
def test_a_target_gives_its_lines_however_the_file_was_saved(ids, first, last):
    for id in ids.split("|"):
        for saved in (str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-16")):
            assert numbers(page(id, saved=saved)) == [*range(first, last + 1)], id


def test_several_matches_are_shown_or_listed_and_a_miss_names_the_nearest():
    assert numbers(page("a.java::f")) == [2, 4]
    assert "\nCart.long, lines 12-712: def long(self):\nBag.long, line 716: " in page("a.py::long")
    assert "No such lines" in page("a.py:9999")
    with pytest.raises(Refusal, match=r"nearest are Cart\.total, Bag\.total"):
        page("a.py::totl")


def test_a_first_page_ends_with_an_outline_of_the_rest():
    text = page("a.py")
    assert "\noutline of the rest:\n  Cart:3\n    long:12\n  Bag:713\n    total:714\n    long:716\nmore: " in text
    assert text.endswith(f'lines="{numbers(text)[-1] + 1}-716")') and len(text.encode()) > 7900


def test_a_port_is_no_line():
    assert split_targets("http://host:8000") == [("http://host:8000", None)]
    assert split_targets("http://host:8000/a:7")[1] == ("http://host:8000/a", Target(line=7))


@given(
    st.sampled_from(sorted(FILES)),
    st.lists(
        st.sampled_from([":", "::", "total", "Cart", "f", "12", "0", "-", "[", "#", "語", "\x1b", " "]), max_size=5
    ),
    st.integers(256, 3000),
)
def test_any_target_gives_true_lines_within_the_budget(name, pieces, budget):
    try:
        text = page(f"{name}:{''.join(pieces)}", budget)
    except Refusal:
        return
    assert len(text.encode()) <= budget and "\x1b" not in text
    lines = FILES[name].split("\n")
    assert all(lines[int(n) - 1].startswith(line) for n, line in re.findall(r"(?m)^(\d+)  ([^…\n]*)", text))


def test_a_folder_leads_with_what_is_imported_and_counts_the_rest(tmp_path):
    for n in range(40):
        for folder in ("src", "tests"):
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / f"part{n}.py").write_text(f"from src.store import Store\ndef use{n}(): pass\n")
    (tmp_path / "src/store.py").write_text("class Store:\n    def put(self): pass\n")
    folder = Folder(".", str(tmp_path), ReadGate(Policy([], (str(tmp_path),), "/none"), ()), str(tmp_path / "home"), {})
    for budget in (400, 1000):
        text = folder_page(folder, "tool", budget)
        _, *rows, left_out, _ = text.split("\n")
        assert len(text.encode()) <= budget and "src/store.py: Store, .put" in rows
        assert left_out == f"left out, {81 - len(rows)} files: src/ {41 - len(rows)}, tests/ 40"
