"""The `ctxbox` entry point. Editors' commands skip the argument parser, which is slow to import."""

import sys


def main() -> None:
    arguments = sys.argv[1:]
    if len(arguments) == 2 and arguments[0] == "hook":
        from ctxbox.hook import HOSTS, forward

        if arguments[1] in HOSTS:
            forward(arguments[1])
        elif not arguments[1].startswith("-"):
            # Not the parser's code 2, which would make an editor block the call.
            sys.exit(f"ctxbox: unknown host. Use one of: {', '.join(HOSTS)}.")
    if arguments == ["mcp"]:
        from ctxbox.bridge import serve

        sys.exit(serve())
    from ctxbox.cli import run

    sys.exit(run(arguments))
