"""More cases, from other tools.

The answers are model-labelled: each was chosen from the tool's raw output before ctxbox's reply was seen.
"""

from bench.digest_cases import NAMES, Case, each, files

PHP_IMPORT = """<?php
function share($row) { return intdiv($row["total"], $row["seats"]); }
for ($n = 0; $n < 300; $n++) {
    $row = ["total" => 100 + $n, "seats" => $n == 187 ? 0 : 4];
    $label = $row["label"];
    echo "imported row $n: share ", share($row), "\\n";
}
"""
R_FITS = """options(warn = 1)
set.seed(1)
for (site in 1:40) {
  d <- data.frame(dose = rnorm(30), arm = factor(if (site == 14) "a" else c("a", "b")), y = rnorm(30))
  cat("Site", site, "\\n")
  try(print(summary(lm(y ~ dose + arm, d))))
}
"""
MIX = """defmodule Demo.MixProject do
  use Mix.Project
  def project, do: [app: :demo, version: "0.1.0"]
end
"""
PAGES = {f"site/{name}.html": "<p>ok</p>\n" for index, name in enumerate(NAMES[:40]) if index != 26}
CRAWL = """php -S 127.0.0.1:8471 -t site 2>/dev/null & server=$!
sleep 1
for name in $(cat names); do curl -sv --noproxy '*' "http://127.0.0.1:8471/$name.html" 2>&1; done
kill $server"""

CASES = [
    Case("minitest-nil", "ruby", {"all_test.rb": "require 'minitest/autorun'\nclass AllTest < Minitest::Test\n" + each("  def test_NAME; assert true; end", 77, "  def test_NAME; assert_equal 'EUR', {}[:currency].upcase; end", 300) + "end\n"},
         "ruby all_test.rb -v --seed 1", [f"test_{NAMES[77]}", "undefined method `upcase' for nil", "all_test.rb:80"]),
    Case("prove-deeply", "prove", {"t/all.t": "use Test::More;\n" + each("ok(1, 'NAME');", 352, "is_deeply({rate => 19}, {rate => 21}, 'NAME');") + "done_testing;\n"},
         "prove -v t 2>&1", [NAMES[352], "t/all.t line 354", "$got->{rate} = '19'", "$expected->{rate} = '21'"]),
    Case("php-fatal", "php", {"import.php": PHP_IMPORT, "report.php": '<?php for ($n = 0; $n < 250; $n++) echo "report page $n written\\n";'},
         "php -d display_errors=1 -d log_errors=0 import.php; php report.php", ["DivisionByZeroError", "import.php:2", "imported row 187"]),
    Case("r-models", "Rscript", {"fit.R": R_FITS}, "Rscript fit.R 2>&1", ["Site 14", "contrasts can be applied only to factors with 2 or more levels"]),
    Case("mix-test", "mix", {"mix.exs": MIX, "test/test_helper.exs": "ExUnit.start()\n", "test/all_test.exs": "defmodule AllTest do\nuse ExUnit.Case\n" + each('test "NAME", do: assert(true)', 44, 'test "NAME", do: assert(Enum.sort([3, 1, 2]) == [3, 2, 1])', 160) + "end\n"},
         "mix test --trace --seed 0", [NAMES[44], "test/all_test.exs:47", "left:  [1, 2, 3]", "160 tests, 1 failure"]),
    Case("javac-symbol", "javac", files("src/NAME.java", "class NAME { java.util.List rows = new java.util.ArrayList(); }\n", 31, 'class Totals { int size = "abc".lenght(); }\n', 45),
         "javac -Xlint:all -d out src/*.java", [f"{NAMES[31]}.java:2", "cannot find symbol", "lenght"]),
    Case("gxx-template", "g++", {"main.cpp": "#include <algorithm>\n#include <vector>\nstruct Order { int id; };\nint main() {\n  std::vector<Order> orders(3);\n  std::sort(orders.begin(), orders.end());\n}\n"},
         "g++ -fsyntax-only main.cpp", ["main.cpp:6", "no match for", "operator<"]),
    Case("bun-test", "bun", {"a.test.ts": "import { test, expect } from 'bun:test'\n" + each("test('NAME', () => { console.log('seeded NAME') })", 260, "test('NAME', () => { expect({ city: 'Oslo', zip: 150 }).toEqual({ city: 'Oslo', zip: '0150' }) })", 400)},
         "bun test 2>&1", [NAMES[260], '"zip": "0150"', '"zip": 150,']),
    Case("valgrind-write", "valgrind", {"main.c": "#include <stdlib.h>\n" + each("void NAME(void) { char *p = malloc(24); p[0] = 1; }", 38, "void NAME(void) { char *p = malloc(24); free(p); p[3] = 1; }", 60) + "int main(void) {\n" + each("NAME();", count=60) + "}\n"},
         "valgrind --leak-check=full ./main", ["Invalid write of size 1", f"{NAMES[38]} (main.c:40)", "block of size 24 free'd"], setup="gcc -g -O0 -w main.c -o main"),
    Case("tar-missing", "tar", {**files("data/NAME.csv", "1\n", None, "", 480), "manifest": each("data/NAME.csv", 135, "data/rates_2024.csv")},
         "tar cvf backup.tar -T manifest 2>&1", ["data/rates_2024.csv: Cannot stat"]),
    Case("curl-crawl", "curl", {**PAGES, "names": each("NAME", count=40)}, CRAWL, [f"/{NAMES[26]}.html", "404 Not Found"], intent="which page is missing"),
    Case("cmake-cache", "cmake", {"CMakeLists.txt": "cmake_minimum_required(VERSION 3.16)\nproject(demo NONE)\n" + each('option(WITH_NAME "Build NAME" ON)', 190, 'set(TLS_BACKEND mbedtls CACHE STRING "Library for encrypted connections")', 300) + each('option(ENABLE_NAME "Turn on NAME" OFF)', count=120)},
         "cmake -S . -B build -LAH", ["TLS_BACKEND:STRING=mbedtls"], intent="which TLS library is used"),
]  # fmt: skip
