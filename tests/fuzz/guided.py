"""Coverage-guided fuzzing of each target. Needs atheris. A failing input is printed, and saved in the temporary folder.

python -m fuzz.guided [SECONDS_EACH [TARGET...]]
"""

import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def fuzz(name, seconds, folder):
    import atheris

    with atheris.instrument_imports(include=["ctxbox", "ctxboxd"]):
        from fuzz.targets import TARGETS
    target, chance = TARGETS[name], random.Random()
    corpus, words = Path(folder, "corpus"), Path(folder, "words")
    corpus.mkdir()
    for number in range(300):
        (corpus / str(number)).write_bytes(target.made_up(chance))
    words.write_text("".join('"' + "".join(f"\\x{byte:02x}" for byte in piece) + '"\n' for piece in target.pieces))
    options = {"max_total_time": seconds, "dict": words, "max_len": 1500, "timeout": 20, "print_final_stats": 1}
    flags = [f"-{flag}={value}" for flag, value in options.items()]
    atheris.Setup([name, *flags, f"-artifact_prefix={tempfile.gettempdir()}/{name}-", str(corpus)], target.check)
    atheris.Fuzz()


def main(seconds="120", *names):
    from fuzz.targets import TARGETS

    failed = False
    for name in names or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            code = f"from fuzz.guided import fuzz; fuzz({name!r}, {int(seconds)}, {folder!r})"
            done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, errors="replace")
        tried = re.search(r"executed_units: (\d+)", done.stderr)
        print(f"{name}: {int(tried[1]) if tried else 0:,} inputs, {'FAILED' if done.returncode else 'ok'}", flush=True)
        if done.returncode:
            failed = True
            print(done.stdout[-1500:], done.stderr[-700:], sep="\n", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
