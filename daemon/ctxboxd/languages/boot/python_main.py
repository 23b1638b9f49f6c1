"""Runs a script as __main__, as if it were saved in the working directory.

This file runs on the user's Python 3, whatever its age, so it keeps to old syntax.
"""

import os
import sys


def main() -> None:
    file = sys.argv[1]
    late_variables = os.environ.pop("CTXBOX_STANDBY", None)
    if late_variables:
        import gc

        # Done while idle, these take milliseconds off the script's start and its exit.
        compile("0", file, "exec")
        getattr(gc, "freeze", int)()
        # Report that this standby is ready, and wait. A line that isn't empty announces more variables.
        os.write(3, b"\n")
        line = os.read(3, 2)
        if not line:
            return
        os.close(3)
        if line.strip():
            with open(late_variables, "rb") as entries:
                for entry in entries.read().split(b"\0")[:-1]:
                    name, _, value = entry.partition(b"=")
                    os.environb[name] = value
    with open(file, "rb") as script:
        source = script.read()
    module = type(sys)("__main__")
    sys.argv[:] = [file]
    sys.path[0] = os.getcwd()
    module.__dict__.update(__file__=file, __builtins__=sys.modules["builtins"], __cached__=None)
    if b"__file__" in source and (b"dirname" in source or b".parent" in source):
        # The script looks for files beside itself. Process pools then find it by name instead.
        from importlib.machinery import PathFinder

        base = os.path.basename(file)
        sys.path.append(os.path.dirname(file))
        spec = PathFinder.find_spec(base[:-3], sys.path[-1:])
        here = os.path.join(os.getcwd(), base)
        module.__dict__.update(__file__=here, __spec__=spec, __loader__=spec and spec.loader)
    for variable in ("FILE", "FILE_PATH", "FILE_CONTENT"):
        if "CTXBOX_" + variable in os.environ:
            with open(os.environ.pop("CTXBOX_" + variable), encoding="utf-8", newline="") as value_file:
                module.__dict__[variable] = value_file.read()
    sys.modules["__ctxbox_boot__"] = sys.modules["__main__"]
    sys.modules["__main__"] = module
    try:
        exec(compile(source, file, "exec"), module.__dict__)
    except SystemExit:
        raise
    except BaseException as error:
        # Leave this file's frame out of the traceback.
        traceback = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


main()
