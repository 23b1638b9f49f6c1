"""The `ctxbox` entry point. Editors' commands skip the argument parser, which is slow to import."""

import sys


def main() -> None:
    arguments = sys.argv[1:]
    if len(arguments) == 2 and arguments[0] == "hook":
        from ctxbox.hook import NO_OPINION, forward

        if arguments[1] in NO_OPINION:
            forward(arguments[1])
        elif not arguments[1].startswith("-"):
            # Not the parser's code 2, which would make an editor block the call.
            sys.exit(f"ctxbox: unknown editor. Use one of: {', '.join(NO_OPINION)}.")
    if arguments == ["mcp"]:
        from ctxbox.bridge import serve

        sys.exit(serve())
    from ctxbox.cli import run

    sys.exit(run(arguments))
