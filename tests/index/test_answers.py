"""What a search shows: a name's definition and uses, tables' headers, weak hits, and a phrase in a run."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from ctxboxd.digest.budget import size_of_lines
from ctxboxd.index.table_headers import header_of_values, numbered_lines
from ctxboxd.index.uses import Use, Uses, list_uses


def search(box, query, **params):
    return box.call("ctx_search", {"queries": query, **params})["text"]


def test_a_name_gives_its_definition_and_then_every_use(box):
    box.write("shop/dates.py", "class Clock:\n    def parse_date(self, text):\n        return os.path.join(text)\n")
    box.write("shop/other.py", "def parse_datetime():\n    return reparse_date, ''.join([])\n")
    box.write("README.md", "# Dates\n\nCall `parse_date`.\n")
    box.write("tests/test_a.py", "def test_it():\n    parse_date()\n")
    box.write("shop/page.html", '<p>\n  <a href="{{ parse_date(day) }}">Today</a>\n')
    box.write("hidden.py", "parse_date('denied')\n")
    for number in range(10):
        box.write(f"shop/m{number}.py", f"import parse_date\n\ndef send_{number}():\n    clock.parse_date({number})\n")
    box.configure({"policy.deny": ["Read(hidden.py)"]})
    search(box, "anything")

    for query in ("parse_date", "Clock.parse_date", "parse_date()"):
        definition, uses = search(box, query).split("--- 23 uses of parse_date in 13 files\n")
        assert "shop/dates.py · lines 2-3 · Clock.parse_date" in definition and definition.count("---") == 1
        assert uses.startswith("shop/m0.py\n  1  import parse_date\n  in send_0:\n    4  clock.parse_date(0)\n")
        assert re.findall(r"(?m)^\S+\.\w+$", uses)[-3:] == ["tests/test_a.py", "README.md", "shop/page.html"]
        assert '  2  <a href="{{ parse_date(day) }}">Today</a>' in uses
        assert len(uses) < 1200 and "denied" not in uses and "other.py" not in uses
    assert "--- 1 use of os.path.join in 1 file\nshop/dates.py" in search(box, "os.path.join")
    assert "--- 1 use of parse_date" in search(box, "parse_date", source="tests")

    reply = box.call("ctx_search", {"queries": "kubernetes ingress certificate rotation dates"})
    assert ": only weak matches" in reply["text"] and "· weak match" in reply["text"]
    assert all(hit["weak"] for hit in reply["results"][0]["hits"])


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 30), st.text(max_size=40)), max_size=80), st.integers(200, 3000))
def test_a_list_of_uses_fits_its_budget_and_accounts_for_each(lines, budget):
    found = [Use(f"f{file}.py", "", n, text.replace("\n", "")) for n, (file, text) in enumerate(sorted(lines), 1)]
    listed = list_uses(Uses("x", found, is_complete=True), budget)
    assert size_of_lines(listed) <= budget
    in_full = sum(line.startswith("  ") for line in listed)
    by_number = sum(line.count(",") + 1 for line in listed if re.match(r"f\d+\.py · ", line))
    counted = int(listed[-1].split()[1]) if listed[-1].startswith("…") else 0
    assert in_full + by_number + counted == len(found)


def test_a_hit_deep_in_a_table_has_the_tables_header(box):
    def rows(separator, word, at):
        return "".join(separator.join([f"P{n}", word if n == at else "bolt", str(n % 7)]) + "\n" for n in range(600))

    def table(names, word, at):
        return f"| {names} |\n|---|:-:|---|\n" + re.sub(r"(?m)^(.+)$", r"| \1 |", rows(" | ", word, at))

    box.write("parts.csv", "Stock report;;\r\n\r\nsku;name;on_hand\r\n" + rows(";", "gasket", 500))
    tables = table("sku | name | least", "washer", 90) + "\n" + table("sku | name | most", "flange", 450)
    box.write("stock.md", f"# Stock\n\n{tables}\n" + "Some words.\n" * 300 + "A rivet | is no row.\n")
    assert "3  sku;name;on_hand\n504  P500;gasket;3\n" in search(box, "gasket")
    assert "3  | sku | name | least |\n95  | P90 | washer | 6 |\n" in search(box, "washer")
    assert "| sku | name | most |\n1058  | P450 | flange | 2 |\n" in search(box, "flange")
    assert "sku" not in search(box, "rivet")


def test_the_header_of_a_csv_file_is_found_below_titles_and_comments():
    rows = "1,2,3,4\n" * 5
    for opening in ("", "sep=,\n", "# made by a tool, version 2, today\n", "Report,,,\n,,,\n"):
        assert header_of_values(numbered_lines(1, f"{opening},b,c,d\n{rows}"))[1] == ",b,c,d"


def test_the_line_with_a_querys_exact_phrase_comes_first_in_a_run(box):
    for count in (30, 60_000):
        noise = f"seq {count} | sed 's/.*/the pool & of a connection is not closed/'"
        run = box.call(
            "ctx_execute", {"language": "shell", "code": f"{noise}; echo Connection pool is closed; {noise}"}
        )
        reply = search(box, "connection pool is closed", source=run["id"])
        assert reply.split("\n")[2].startswith(f"{count + 1}  **Connection** **pool** is"), reply
