"""The `ctxbox` entry point. The commands that editors run skip the argument parser, which is slow to import."""

import os
import sys


def main() -> None:
    arguments = sys.argv[1:]
    if len(arguments) == 2 and arguments[0] == "hook":
        from ctxbox.hook import NO_OPINION, forward

        if arguments[1] in NO_OPINION:
            forward(arguments[1])
        elif not arguments[1].startswith("-"):
            # The parser would exit with 2, which makes an editor block the tool call.
            sys.exit(f"ctxbox: unknown editor. Use one of: {', '.join(NO_OPINION)}.")
    if arguments[:1] == ["shell"] and arguments[1:] not in (["-h"], ["--help"]):
        from ctxbox import shell

        shell.run(arguments[1:])
    if len(arguments) == 3 and arguments[0] == "--set-aside":
        # This runs after every command that fails in Claude Code, so a short output must cost no import.
        if os.fstat(1).st_size > 10_000:
            from ctxbox.set_aside import set_aside

            set_aside(*arguments[1:])
        return
    if arguments == ["mcp"] or (len(arguments) == 3 and arguments[:2] == ["mcp", "--editor"]):
        from ctxbox.bridge import serve
        from ctxbox.hook import NO_OPINION

        if all(editor in NO_OPINION for editor in arguments[2:]):
            sys.exit(serve(*arguments[2:]))
    from ctxbox.cli import run

    sys.exit(run(arguments))
