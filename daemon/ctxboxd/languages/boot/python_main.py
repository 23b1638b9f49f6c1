"""Runs a script as __main__, as if it were saved in the working directory.

This file runs on the user's Python 3, whatever its age, so it keeps to old syntax.
"""

import os
import sys


def main() -> None:
    file = sys.argv[1]
    if os.environ.pop("CTXBOX_STANDBY", None):
        import gc

        # Done while idle, these take milliseconds off the script's start and its exit.
        compile("0", file, "exec")
        getattr(gc, "freeze", int)()
        os.write(3, b"\n")
        if not os.read(3, 1):
            return
        os.close(3)
    with open(file, "rb") as script:
        source = script.read()
    module = type(sys)("__main__")
    sys.argv[:] = [file]
    sys.path[0] = os.getcwd()
    module.__dict__.update(__file__=file, __builtins__=sys.modules["builtins"], __cached__=None)
    if b"__file__" in source and (b"dirname" in source or b".parent" in source):
        # The script looks for files beside itself. Process pools then find it by name instead.
        from importlib.machinery import PathFinder

        name = os.path.basename(file)
        sys.path.append(os.path.dirname(file))
        spec = PathFinder.find_spec(name[:-3], sys.path[-1:])
        here = os.path.join(os.getcwd(), name)
        module.__dict__.update(__file__=here, __spec__=spec, __loader__=spec and spec.loader)
    for variable in ("FILE", "FILE_PATH", "FILE_CONTENT"):
        if "CTXBOX_" + variable in os.environ:
            with open(os.environ.pop("CTXBOX_" + variable), encoding="utf-8", newline="") as held:
                module.__dict__[variable] = held.read()
    sys.modules["__ctxbox_boot__"] = sys.modules["__main__"]
    sys.modules["__main__"] = module
    try:
        exec(compile(source, file, "exec"), module.__dict__)
    except SystemExit:
        raise
    except BaseException as error:
        theirs = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(theirs), theirs)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


main()
