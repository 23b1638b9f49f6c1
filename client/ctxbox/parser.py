"""The commands, their flags and their help."""

import os
from argparse import ArgumentParser, RawDescriptionHelpFormatter

from ctxbox import __version__


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="ctxbox",
        description="Run scripts in a sandbox, get the lines that matter, and search documents.",
        epilog="example: ctxbox run python 'print(6 * 7)'",
    )
    parser.add_argument("--version", action="version", version=f"ctxbox {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, example: str, method: str = "", reports: bool = True
    ) -> ArgumentParser:
        added = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example:\n  ctxbox {name} {example}".rstrip(),
            formatter_class=RawDescriptionHelpFormatter,
        )
        added.set_defaults(rpc_method=method)
        if reports:
            added.add_argument("--json", action="store_true", help="print the structured result")
        return added

    run = command("run", "run a script in the sandbox; exits with its code", "python 'print(6 * 7)'")
    run.add_argument("language", help="such as shell, python or javascript")
    run.add_argument("code", nargs="?", help="the script, or - for standard input")
    run.add_argument("--timeout", type=int, metavar="MS", help="time limit in milliseconds")
    run.add_argument("--cwd", type=os.path.abspath, metavar="DIR", help="directory to run in")

    command("doctor", "check the installation, and name the fix for each problem", "", "doctor")

    daemon = command("daemon", "start, stop or inspect the daemon", "status")
    daemon.add_argument("action", choices=["start", "stop", "status"])

    command("mcp", "serve MCP on standard input and output", "", reports=False)

    call = command("call", "call a JSON-RPC method and print its result", "daemon.status")
    call.add_argument("method")
    call.add_argument("params", nargs="?", default="{}", help="a JSON object, or - for standard input")
    return parser
