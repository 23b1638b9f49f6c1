"""Fingerprints the features of the digest's model, so that a test can tell when the weights are stale.

fit_ranker.py stores the fingerprint in weights.json. It has a checksum of each feature's values on a made-up
log, and one of the constants, since no log has every word of their lists. Names and comments don't affect it.
A change to the log below alters it too, so make one only when fitting again.
"""

import re
import zlib
from collections.abc import Iterator

from ctxboxd.digest import severity
from ctxboxd.digest.log import features
from ctxboxd.digest.log.sampling import read_log
from ctxboxd.digest.stream import stream_of

SET_UP = """\
$ make test
Installing packages from https://example.test/simple
[INFO] Downloading ledger-1.2.3.tar.gz (340 kB)
CACHE_DIR=/home/me/.cache
The command "make deps" exited with 0.
warning: `round_half` is deprecated, please use `round`
DEBUG retry after error, level=error
warning: Error in step one
{"level":"error","msg":"no route"}
the job is Missing a key
abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ
NOTICE
  ✓ settles an invoice (12 ms)
"""
FAILURE = """\
======== FAILURES ========
FAIL: test_refund_twice (tests.Ledger)
  1) Ledger refunds twice:
\tAssertionError: expected 10 but got 77
        at refund_twice (src/ledger.js:41:9)
                                  at deeply_nested (src/ledger.js:7:1)

src/ledger.c:12:5: error: cannot find 'widht'
   12 |     return widht;
      |            ^~~~~
@@ -1 +1 @@
-total = 10
+total = 77
the socket was refused, and then a step failed

12:00:07 [ERROR] FATAL: the worker timed out and was killed.
"""
ENDING = """\
+ cat report.txt
FAILED test_refund_twice
1 failed, 40 passed, 0 errors in 3.1s
make: *** [test] Error 2
Done. Your build exited with 1.
"""


def sample_log() -> str:
    """Returns a log in which every feature varies, with lines that repeat from once to thousands of times."""
    parts = [SET_UP]
    for count in range(1, 31):
        name = chr(ord("g") + count % 15) * (5 + count // 15)
        parts += [f"{name} step {n} of part{count}\n" for n in range(count)]
        parts += [f"error: {name} lost row {n}\n" for n in range(count % 11)]
        parts.append(f"{'word ' * 2 * count}{name}_once\n")
    parts += [FAILURE, "ERROR upstream is busy\n" * 700, FAILURE.replace("refund", "settle")]
    parts += [f"cc -c part{n}.c\n" for n in range(1400)]
    return "".join([*parts, *(f"removing part{n}\n" for n in range(45)), ENDING])


def sample_features() -> features.Features:
    return features.features_of(read_log(stream_of("stdout", sample_log().encode()), [], lambda: False))


def texts_in(value: object) -> Iterator[str]:
    """Yields the strings, numbers and patterns that a constant holds."""
    if isinstance(value, str | int | float):
        yield str(value)
    elif isinstance(value, re.Pattern):
        yield f"{value.flags:d} {value.pattern}"
    elif isinstance(value, dict | tuple | list | frozenset):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def fingerprint() -> dict[str, int]:
    constants = [value for module in (features, severity) for name, value in vars(module).items() if name.isupper()]
    text = "\n".join(sorted(set(texts_in(constants))))
    checksums = {name: zlib.crc32(column) for name, column in sample_features().items()}
    return checksums | {"constants": zlib.crc32(text.encode())}
