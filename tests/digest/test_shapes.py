"""Output that isn't a log."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxboxd.digest.shapes.recognise import SHAPES, recognise
from ctxboxd.digest.stream import stream_of
from digest.outputs import assert_quotes_are_true, lines, quotes, reply


def diff(count):
    hunk = "@@ -{0},3 +{0},3 @@\n context\n--- old comment of part{1}\n+value_{0} = 'part{1}'\n more\n"
    header = (
        "diff --git a/src/part{0}.py b/src/part{0}.py\nindex 1..2 100644\n--- a/src/part{0}.py\n+++ b/src/part{0}.py\n"
    )
    return "".join(header.format(n) + "".join(hunk.format(at, n) for at in (1, 20, 40)) for n in range(count))


def source(count):
    function = "def step_{n}(rows):\n    if not rows:\n        raise ValueError('error {n}')\n    return rows[{n}]\n\n"
    return lines(function, count)


def records(count):
    chance = random.Random(1)
    return [
        {"id": n, "status": 200, "ms": chance.randrange(20, 90), "amount": chance.randrange(999) / 4}
        for n in range(count)
    ]


SAMPLES = {
    "Records": lambda count: "".join(json.dumps(record) + "\n" for record in records(count * 4)),
    "Diff": diff,
    "Matches": lambda count: "".join(
        lines(f"src/part{n}.py:{{n}}1:    total = settle(part{n})", 6) for n in range(count)
    ),
    "Listing": lambda count: "".join(lines(f"./src/area{n % 9}/part{n}/file{{n}}.py", 8) for n in range(count)),
    "TextTable": lambda count: "id,city,price\n" + lines("{n},Oslo,{n}.5", count * 12),
    "Text": lambda count: source(count * 2),
}


def shape_of(text):
    return type(recognise(stream_of("stdout", text.encode()))).__name__


def ok(stdout, intent="", **options):
    return reply(stdout, intent, succeeded=True, **options)


def test_each_shape_has_a_sample_that_is_recognised():
    assert {name: shape_of(make(50)) for name, make in SAMPLES.items()} == {
        kind.__name__: kind.__name__ for kind in SHAPES
    }


@pytest.mark.parametrize(
    "line",
    [
        "src/a{n}.py:{n}:1: E501 line too long",
        "tests/test_a.py::test_{n} PASSED",
        "2026-01-01 10:00:00,{n} INFO served, cached, done",
        "10:{n}:00 tick",
        "   Compiling crate{n} v1.0.{n}",
        "copied src/file{n}.txt",
        "{n}",
        "[{n}/900] Building CXX object a{n}.o",
    ],
)
def test_logs_have_no_shape(line):
    assert shape_of(lines(line, 300)) == "NoneType"


DAMAGE = [
    b"\n",
    b"\r",
    b"\xff",
    b'"',
    b"@@ -1 +1 @@\n",
    b"diff --git a b\n",
    "語".encode() * 900,
    b"{",
    b":",
    b"/",
    b",",
]


@pytest.mark.parametrize("shape", SAMPLES)
@settings(max_examples=settings().max_examples // 4)
@given(
    count=st.sampled_from([3, 60, 300]),
    damage=st.lists(st.tuples(st.floats(0, 1), st.sampled_from(DAMAGE) | st.binary(max_size=9)), max_size=3),
    kept=st.floats(0.5, 1),
    intent=st.sampled_from(["", "part7", "7 語"]),
    budget=st.sampled_from([256, 400, 1000, 8192]),
    succeeded=st.booleans(),
)
def test_any_damaged_shape_gives_a_true_reply_within_budget(shape, count, damage, kept, intent, budget, succeeded):
    data = SAMPLES[shape](count).encode()
    for where, piece in damage:
        data = data[: int(where * len(data))] + piece + data[int(where * len(data)) :]
    data, stderr = data[: int(kept * len(data))], b"" if succeeded else b"fatal: it broke\n"
    text = reply(data, intent, budget, stderr=stderr, succeeded=succeeded)
    if "more: ctx_read(" in text:
        assert_quotes_are_true(text, data, stderr)
    assert succeeded or budget < 1000 or "fatal: it broke" in text


@pytest.mark.parametrize("shape", SAMPLES)
def test_an_error_amid_a_shape_is_shown(shape):
    printed = SAMPLES[shape](200).splitlines(keepends=True)
    printed.insert(len(printed) * 3 // 4, "fatal: unable to read the rest: Input/output error\n")
    assert "fatal: unable to read the rest" in ok("".join(printed))


@given(st.sampled_from([12, 60, 400]), st.sampled_from([1000, 3000, 8192]), st.sampled_from(["", "part9"]))
@settings(max_examples=18)
def test_a_hunk_stands_under_its_own_file(count, budget, intent):
    file = None
    for _, _, text in quotes(ok(diff(count) * 3, intent, budget=budget)):
        file = match[1] if (match := re.match(r"diff --git a/src/(\w+)", text)) else file
        assert re.findall(r"part\d+", text)[:1] in ([], [file])


def test_a_real_diff_and_a_real_history(box):
    box.git_repository()
    for n in range(20):
        box.write(f"part{n % 12}.py", source(12).replace("rows", f"rows{n}"))
        box.sh(f"git add . && git commit -qm 'Change number {n}'")
    text = box.ok("shell", "git log -p -20")
    assert text.count(" Change number ") >= 20 and "diff: 20 commits, 12 files" in text and "part0.py +72 -0" in text
    box.sh("sed -i 's/rows[0-9]*\\[3\\]/None/' part*.py; sed -i 's/error/fault/' part*.py; git mv readme.txt notes.txt")
    text = box.ok("shell", "git diff HEAD")
    assert all(f"part{n}.py +13 -13" in text for n in range(12)) and "notes.txt +0 -0 from readme.txt" in text
    assert re.search(r"\n\d+  diff --git a/part0.py b/part0.py\n  … 3 lines\n\d+  @@ ", text)


def test_matches_name_every_file_and_show_hits_from_each():
    text = ok(SAMPLES["Matches"](50) + lines("src/zed.py:{n}1:settle()", 20))
    assert "320 matching lines in 51 files" in text and "src/zed.py (20)\n  01: settle()" in text
    assert all(f"src/part{n}.py (6)\n  01: total = settle(part{n})" in text for n in range(50))
    crowded = ok(SAMPLES["Matches"](400))
    named = len(re.findall(r"part\d+.py \(6\)", crowded))
    assert named > 200 and f" and {400 - named} more\n" in crowded


def test_hits_are_ranked_by_rarity_and_role_and_spread_over_places():
    text = ok(
        lines("tests/test_cart.py:{n}1:    assert total(cart) == expected_for(cart)", 300)
        + "".join(f"src/cart.py:{n}:    # The total of the lines in the cart, number {n}\n" for n in range(1, 300))
        + "src/cart.py:700:def total(cart):\n"
        + lines("src/shop.py:{n}1:    amount = total(basket_of(customer))", 300)
        + "src/shop.py:9000:    rounded = settle_up(amount)\n",
        script="rg -n 'total|settle_up'",
    )
    assert "  700: def total(cart):" in text and "  9000: rounded = settle_up(amount)" in text
    assert text.index("src/shop.py (301)") < text.index("tests/test_cart.py (300)") and "  2801: amount" in text


@pytest.mark.parametrize(
    "search", ["grep -n retryLimit", "grep -rHE -m 5 'retry[L]imit=[0-9]+'", "grep -i -e RETRYLIMIT"]
)
def test_a_hit_in_a_minified_file_shows_the_match(box, search):
    box.write("app.min.js", lines("var a{n}=f({n});", 900).replace("\n", "").replace("a450=", "retryLimit=17,a450="))
    assert "retryLimit=17" in box.ok("shell", f"{search} app.min.js")


def test_source_is_unbroken_from_its_start_then_outlined():
    text = ok(source(90))
    numbers = [number for _, number, _ in quotes(text.partition("\n--- lines")[0])]
    assert numbers == list(range(1, len(numbers) + 1)) and len(numbers) > 200
    assert "535  def step_89(rows):" in text and text.endswith(f'lines="{len(numbers) + 1}-")')
    assert "511  def step_85(rows):\n" in ok(source(400), "error 85")


def test_prose_is_outlined_by_its_titles():
    paragraph = "Some words that go on for a while.\nOthers follow, and are {n} in all.\nNone of it is an error.\n"
    paragraph += "Each line starts in its own way.\nThat is how people write.\nLogs do not, or not for long.\n"
    text = ok(
        "".join(
            f"## Chapter {n}\n\n" + paragraph.replace(".", f" {chr(97 + n % 26) * (n // 26 + 2)}.") for n in range(60)
        )
    )
    assert "1  ## Chapter 0\n2  \n3  Some words" in text and "## Chapter 59" in text


def test_a_file_in_a_batch_is_unbroken_too(box):
    box.write("pyproject.toml", lines('[tool.part{n}]\nerror = "fail {n}"\nselect = ["E{n}"]\n', 200))
    text = box.cli("batch", "cat pyproject.toml", "echo done").stdout
    assert '1  [tool.part0]\n2  error = "fail 0"\n3  select' in text and "\ndone" in text


def test_each_of_a_few_records_is_named():
    sets = [
        {"about": "It holds many things. " * 90, "owner": {"name": f"team{n}"}, "name": f"set{n}"} for n in range(8)
    ]
    text = ok(json.dumps({"sets": sets}))
    assert all(f'"set{n}"' in text and f'"team{n}"' in text for n in range(8))


def test_the_fields_beside_the_records_are_digested_in_a_small_budget():
    document = {"name": "a" * 50, "about": "b" * 50, "rows": records(500)}
    assert "JSON: " in ok(json.dumps(document), budget=400)


def test_many_records_give_their_fields_and_outliers():
    rows = records(20_000)
    for n in range(29):
        rows[600 * n + 7] |= {"status": 503, "ms": 30_000 + n}
    text = ok("".join(json.dumps(row) + "\n" for row in rows))
    assert "status: 200 ×19,971, 503 ×29" in text and "ms: 20 to 30028" in text
    assert '--- 29 records where status is 503, and ms is unusually high\nline 16808: {"id":16807,' in text
    rows = records(20_000)
    rows[12_345]["amount"] = -0.25
    assert '1 record where amount is unusually low\n$[12345] = {"id":12345' in ok(json.dumps(rows))


@pytest.mark.parametrize(
    "row", ["{},{},{}", '"{}";"{}";"{}"', "{}\t{}\t{}", "| {} | {} | {} |", "{:<12}{:<20}{}"], ids=range(5)
)
def test_a_table_gives_its_columns_and_outliers(row):
    cells = [(f"pod-{n}", "CrashLoopBackOff" if n == 700 else "Running", n % 50) for n in range(1000)]
    text = ok("".join(row.format(*each) + "\n" for each in [("NAME", "STATUS", "AGE"), *cells]))
    assert "table: 1,000 rows, 3 columns" in text and "AGE: 0 to 49" in text
    assert re.search(r"1 row where STATUS is CrashLoopBackOff\n702  .*pod-700", text) and "pod-999" in text


@pytest.mark.parametrize("command", ["find . -type f", "ls -R", "ls -lR", "du -a", "git status --short -uall"])
def test_a_listing_gives_every_folder_with_its_count(box, command):
    box.sh("git init -q --separate-git-dir ../git .")
    for folder, count in (("api", 30), ("vendor", 500), ("zeta", 3)):
        for n in range(count):
            box.write(f"{folder}/a_file_with_number_{n}.py", "a")
    text = box.ok("shell", command)
    assert all(part in text for part in ("533 .py", "api/ (30)", "vendor/ (500)", "zeta/ (3): a_file_with"))


def test_hits_are_told_from_context_whatever_their_files_are_called():
    paths = ["Makefile", "Makefile-old", "lib-1.2-3-x/a.c", "2024-01-05-post.md", "my notes.txt"]
    text = ok("".join(lines(path + ":{n}1:2024-01-02 10:00:00 needle", 60) for path in paths))
    assert "300 matching lines in 5 files\n" in text
    text = ok(lines("a.py-{n}0-see b.py:12:here\na.py:{n}1:needle\n--", 300))
    assert "300 matching lines in 1 file; the lines around" in text
    text = ok(lines("src/some/long/folder/a.py-{n}0-    above()\nsrc/some/long/folder/a.py:{n}1:    needle()\n--", 150))
    assert "  70- above()\n  71: needle()\n" in text
    counts = ok(lines("src/some/folder/part{n}.py:0", 500) + "src/hot.py:7\n")
    assert "matching" not in counts and "largest: src/hot.py 7\n" in counts


@pytest.mark.parametrize("command", ["git diff HEAD", "git diff HEAD --no-prefix", "git diff HEAD --word-diff"])
def test_a_diff_names_odd_paths_and_counts_changed_words(box, command):
    names = ["my docs/a b/x y.txt", "src/é.txt"]
    for name in [*names, "old.txt"]:
        box.write(name, lines("    line {n} of " + name, 200))
    box.git_repository()
    box.sh("git mv old.txt 'new name.txt'; sed -i 's/line/row/' src/* 'my docs/a b/'*")
    text = box.ok("shell", command)
    assert all(f"\n{name} +200 -200" in text for name in names) and "\nnew name.txt +0 -0 from old.txt" in text


@pytest.mark.parametrize(
    ("opening", "delimiter"),
    [
        ("item,2021,price\n", ","),
        ("Sales,,\n,,\nitem,qty,price\n", ","),
        ('\ufeff"Id, no",qty,price\n', ","),
        ("item\tqty\tprice\n", "\t"),
    ],
)
def test_a_table_as_spreadsheets_save_it(opening, delimiter):
    odd = {100: '"Big pipe', 300: '5" nail'}
    rows = (delimiter.join([odd.get(n, f"item{n}"), "2", "N/A" if n % 20 == 1 else str(n)]) for n in range(900))
    text = ok((opening + "\n".join(rows)).replace("\n", "\r\n"))
    assert "table: 900 rows, 3 columns" in text and "price: 0 to 899, median 450, N/A ×45" in text


def test_slashes_in_dates_and_decimal_commas():
    text = ok("day;price\n" + lines("01/02/2026;{n},5", 900))
    assert "table: 900 rows" in text and "price: 0.5 to 899.5" in text
    assert "table: 900 rows" in ok("id,day\n" + lines("{n},01/02/2026", 900))


def test_a_diff_that_fits_beside_other_output_has_no_gaps():
    text = ok(diff(2) + "x" * 9000 + "\n")
    assert [number for _, number, _ in quotes(text)][:38] == list(range(1, 39))
