"""The `ctxbox` entry point. Editors' commands skip the argument parser, which is slow to import."""

import sys


def main() -> None:
    arguments = sys.argv[1:]
    if arguments == ["mcp"]:
        from ctxbox.bridge import serve

        sys.exit(serve())
    from ctxbox.cli import run

    sys.exit(run(arguments))
