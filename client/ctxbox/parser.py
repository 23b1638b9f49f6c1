"""The commands, their flags and their help, and the shell completion that is made from them."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter, _SubParsersAction
from collections.abc import Callable

from ctxbox import __version__
from ctxbox.hook import NO_OPINION


def _directory(text: str) -> str:
    return text if text.startswith(("workspace:", "tmp:", "pluginData:")) else os.path.abspath(text)


def _ports(text: str) -> list[int]:
    try:
        return [int(port) for port in text.split(",")]
    except ValueError:
        raise ArgumentTypeError("give numbers, such as 5173 or 5173,8000") from None


def subcommands(parser: ArgumentParser) -> dict[str, ArgumentParser]:
    return next(action for action in parser._actions if isinstance(action, _SubParsersAction)).choices


def parse(arguments: list[str]) -> Namespace:
    """Parses a command line, in which flags may stand between operands."""
    parser = build_parser()
    # argparse allows such intermixing only in a parser that has no subcommands.
    if arguments and "--" not in arguments and (command := subcommands(parser).get(arguments[0])):
        return command.parse_intermixed_args(arguments[1:], Namespace(command=arguments[0]))
    return parser.parse_args(arguments)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="ctxbox",
        description="Run scripts in a sandbox, get the lines that matter, and search documents.",
        epilog="example: ctxbox run python 'print(6 * 7)'",
    )
    parser.add_argument("--version", action="version", version=f"ctxbox {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str, method: str = "", has_json: bool = True) -> ArgumentParser:
        """Adds a command. With a `method`, its options are passed to that RPC method as they are."""
        added = commands.add_parser(
            name, help=summary, description=summary, formatter_class=RawDescriptionHelpFormatter
        )
        added.epilog = f"example:\n  ctxbox {name} {example}".rstrip()
        added.set_defaults(rpc_method=method)
        if has_json:
            added.add_argument("--json", action="store_true", help="print the structured result")
        return added

    for add_group in (
        _add_run_commands,
        _add_history_commands,
        _add_index_commands,
        _add_rule_commands,
        _add_setup_commands,
    ):
        add_group(command)
    return parser


def _add_budget(parser: ArgumentParser) -> None:
    parser.add_argument("--budget", type=int, metavar="BYTES", help="most bytes to reply with")


def _add_run_commands(command: Callable[..., ArgumentParser]) -> None:
    run = command("run", "run a script in the sandbox; exits with its code", "python 'print(6 * 7)'")
    run.add_argument("language", help="such as shell, python or javascript")
    run.add_argument("code", nargs="?", help="the script, or - for standard input")
    run.add_argument("--file", dest="path", type=os.path.abspath, help="a file for the script, as $FILE")
    run.add_argument("--encoding", metavar="NAME", help="of that file, for FILE_CONTENT; default: detected")
    run.add_argument("--intent", help="what to look for if the output is long")
    run.add_argument("--stdin", action="store_true", help="pass standard input on to the script")
    run.add_argument("--session", metavar="NAME", help="keep variables and directory for later runs of this name")
    run.add_argument("--until", metavar="REGEX", help="with --background, first wait for this output")
    ports_help = "with --background, let the project's other runs reach these"
    run.add_argument("--ports", "--port", type=_ports, action="extend", metavar="N,N", help=ports_help)
    output = run.add_mutually_exclusive_group()
    output.add_argument("--background", action="store_true", help="print the run's id at once")
    output.add_argument("--raw", action="store_true", help="print the whole output, byte for byte")

    shell = command("shell", "run a command as `bash -c` does, in the sandbox", "-c 'make test'", has_json=False)
    shell.add_argument("-c", dest="script", metavar="COMMAND", required=True, help="bash's other options work too")

    batch = command("batch", "run several commands and report on each", "'git status' 'make test' --query failed")
    batch.add_argument("commands", nargs="*", help="shell commands; without any, a JSON list on standard input")
    batch.add_argument("--query", dest="queries", action="append", help="show the lines that match; repeatable")
    batch.add_argument("--concurrency", type=int, metavar="N", help="how many run at once")

    for runner in (run, batch):
        runner.add_argument("--timeout", type=int, metavar="MS", help="time limit in milliseconds")
        runner.add_argument("--cwd", type=_directory, metavar="DIR", help="directory to run in")

    read = command("read", "read a kept run, a source, a file or a folder", "run:17 --lines 120-180", "ctx_read")
    read.add_argument("id", help="run:17, log, a source, a path, PATH:LINE or PATH::NAME")
    read.add_argument("--lines", metavar="RANGE", help="120-180, 120, 120-, or --lines=-50 for the last 50")
    read.add_argument("--grep", metavar="REGEX", help="only the lines that match, with their context")
    read.add_argument("--context", type=int, metavar="N", help="lines around each match")
    read.add_argument("--column", type=int, metavar="N", help="start this far into a very long line")
    read.add_argument(
        "--stream", choices=["stdout", "stderr", "changes", "script"], help="one stream, the diff or the script"
    )
    read.add_argument("--encoding", metavar="NAME", help="of text that isn't UTF-8, such as gbk")
    read.add_argument("--wait", type=int, metavar="MS", help="wait for the job's end, and show only new output")
    read.add_argument("--until", metavar="REGEX", help="wait for this output too")
    read.add_argument("--stop", action="store_true", help="end a background job or a session first")
    for replier in (run, batch, read):
        _add_budget(replier)

    jobs = command("jobs", "list this project's running jobs, sessions and shells", "--all", "jobs")
    jobs.add_argument("--all", action="store_true", help="also list the runs that have ended")
    stop_help = "end this background job, session:NAME or shell:N; without an id, every shell"
    jobs.add_argument("--stop", metavar="ID", nargs="?", const="shell", help=stop_help)


def _add_history_commands(command: Callable[..., ArgumentParser]) -> None:
    log = command("log", "list what ran, changed and was refused in this project", "--since 2h", "log")
    log.add_argument("--since", metavar="TIME", help="such as 30m, 2h, 3d, today or 2026-05-31")
    log.add_argument("--all", action="store_true", help="in every project")
    log.add_argument("--refused", action="store_true", help="only the refusals")
    log.add_argument("--limit", type=int, metavar="N", help="how many to show; default 50, or all with --since")

    diff = command("diff", "show what a step changed", "run:17")
    undo = command("undo", "take back what a step changed; each call goes one further back", "--turn")
    redo = command("redo", "take back the last undo", "")
    for chooser in (diff, undo):
        chooser.add_argument("id", nargs="?", help="default: the last step that reported changes and is still in place")
        chooser.add_argument("--through", metavar="ID", help="that step and every later one")
        chooser.add_argument("--turn", action="store_true", help="every step since your last prompt")
    for each in (diff, undo, redo):
        each.add_argument("paths", nargs="*", help="only these files, folders or globs")
        each.add_argument("--path", "--paths", dest="more", action="append", metavar="PATH", help="the same")
    for writer in (undo, redo):
        writer.add_argument("--dry-run", action="store_true", help="list what would happen, and change nothing")
        writer.add_argument("--force", action="store_true", help="also overwrite what has changed since")
    undo.add_argument("--yes", "-y", action="store_true", help="don't ask, even if some changes may be yours")


def _add_index_commands(command: Callable[..., ArgumentParser]) -> None:
    index = command("index", "index a file, a folder or standard input", "docs --include '*.md'")
    index.add_argument("path", help="a file or folder, or - for standard input")
    index.add_argument("--encoding", metavar="NAME", help="of the files, such as cp1251; default: detected")
    index.add_argument("--include", action="append", metavar="GLOB", help="only these files; repeatable")
    index.add_argument("--exclude", action="append", metavar="GLOB", help="not these files; repeatable")
    index.add_argument("--wait", action="store_true", help="with search.model set, return once all is embedded")

    fetch = command("fetch", "fetch a page and index it", "https://example.org --query pricing", "ctx_fetch_and_index")
    fetch.add_argument("url")
    fetch.add_argument("--query", dest="queries", action="append", help="search the page; repeatable")
    fetch.add_argument("--force", action="store_true", help="ignore the cache")
    fetch.add_argument("--ttl", type=int, metavar="MS", help="the oldest copy to use; default 24 hours")

    for indexer in (index, fetch):
        indexer.add_argument("--source", metavar="NAME", help="a name to find it by")
        indexer.add_argument("--chunk-size", type=int, metavar="TOKENS", help="default 500")

    search = command("search", "search what this project has indexed", "'retry policy' useEff", "ctx_search")
    search.add_argument("queries", nargs="+", metavar="QUERY")
    search.add_argument("--limit", type=int, metavar="N", help="hits for each query; default 5")
    search.add_argument("--source", metavar="NAME", help="only this source, or a run such as run:17")
    _add_budget(search)

    command("sources", "list this project's indexed sources", "", "sources")

    purge = command("purge", "remove an indexed source, kept runs or caches", "docs", "purge")
    purge.add_argument("source", nargs="?", help="a source's name, or a run such as run:17")
    purge.add_argument("--runs", action="store_true", help="all of this project's kept runs, its log and its history")
    purge.add_argument("--caches", action="store_true", help="what this project's jobs wrote to tools' folders")
    purge.add_argument("--all", action="store_true", help="all of this project's sources and runs")
    gone_help = "all data of a project that is no longer at that path"
    purge.add_argument("--project", type=os.path.abspath, metavar="PATH", help=gone_help)


def _add_rule_commands(command: Callable[..., ArgumentParser]) -> None:
    check = command("check", "show what the rules decide for a command, and why", "'git push origin main'")
    check.add_argument("script", metavar="COMMAND")
    check.add_argument("--language", help="judge a script in this language instead")

    allow = command("allow", "open one thing to this project's scripts", "host example.org", has_json=False)
    kinds = ["host", "read", "write", "socket", "env", "device", "command", "loopback"]
    allow.add_argument("kind", nargs="?", choices=kinds, help="without it, choose from what was blocked lately")
    value_help = "HOST[:PORT], a path, a variable's name, gpu, or a command such as 'docker compose *'"
    allow.add_argument("value", nargs="?", help=value_help)
    allow.add_argument("--user", action="store_true", help="for every project")
    allow.add_argument("--list", action="store_true", help="show what is allowed here")

    grant = command("grant", "give this project's scripts one tool's credentials and hosts", "gh", has_json=False)
    grant.add_argument("name", nargs="?", help="a preset, your own, or all; without it, they are listed")
    grant.add_argument("--user", action="store_true", help="for every project")
    grant.add_argument("--host", dest="hosts", action="append", metavar="HOST", help="open this host too; repeatable")
    trust = command("trust", "let this project's own settings count, as they are now", "", has_json=False)
    for consent in (allow, grant, trust):
        consent.add_argument("--revoke", action="store_true", help="take it back")


def _add_setup_commands(command: Callable[..., ArgumentParser]) -> None:
    doctor = command("doctor", "check the installation, and name the fix for each problem", "--full")
    doctor.add_argument("--full", action="store_true", help="try each promise for real; the report is safe to paste")

    config = command("config", "show each setting with its file, or set one", "sandbox.hideHome false")
    config.add_argument("words", nargs="*", metavar="KEY [VALUE]", help="a value is TOML, or plain text")
    config.add_argument("--project", action="store_true", help="change .ctxbox.toml, not your own file")
    config.add_argument("--unset", action="store_true", help="take the key out of the file")

    stats = command("stats", "show how many bytes ctxbox saved or added", "--days 7", "stats")
    stats.add_argument("--days", type=int, metavar="N", help="how many days of use; default 14")
    stats.set_defaults(bars=os.isatty(1))

    install = command("install", "register ctxbox's MCP server and hooks in an editor", "claude-code")
    uninstall = command("uninstall", "remove ctxbox from an editor's settings", "claude-code")
    for installer in (install, uninstall):
        installer.add_argument("editor", choices=NO_OPINION)
        installer.add_argument("--project", action="store_true", help="in this project's settings, not the user's")
    install.add_argument(
        "--approve", action="store_true", help="let sandboxed runs, reads and searches go without a prompt"
    )
    install.add_argument("--shell", action="store_true", help="run the editor's own shell in the sandbox")
    uninstall.add_argument("--shell", action="store_true", help="only give the editor its own shell back")
    service = command("service", "let systemd or launchd start the daemon", "install")
    service.add_argument("action", choices=["install", "uninstall"])
    for installer in (install, uninstall, service):
        installer.add_argument("--dry-run", action="store_true", help="show the changes and make none")

    hook = command(
        "hook", "answer an editor's hook event from standard input", "claude-code < event.json", has_json=False
    )
    hook.add_argument("editor", choices=NO_OPINION)

    completion = command("completion", "print a shell's completion script", "bash >> ~/.bashrc", has_json=False)
    completion.add_argument("shell", choices=["bash", "zsh", "fish"])

    daemon = command("daemon", "start, stop or inspect the daemon", "status")
    daemon.add_argument("action", choices=["start", "stop", "status"])

    mcp = command("mcp", "serve MCP on standard input and output", "", has_json=False)
    mcp.add_argument("--editor", choices=NO_OPINION, help="keep the list of tools short for this editor")

    call = command("call", "call a JSON-RPC method and print its result", "daemon.status")
    call.add_argument("method")
    call.add_argument("params", nargs="?", default="{}", help="a JSON object, or - for standard input")


def _completions(parser: ArgumentParser) -> str:
    """Returns a parser's flags and choices, separated by spaces."""
    return " ".join(str(word) for action in parser._actions for word in action.option_strings or action.choices or ())


def completion_script(shell: str) -> str:
    parser = build_parser()
    commands = subcommands(parser)
    if shell == "fish":
        lines = [f"complete -c ctxbox -n __fish_use_subcommand -f -a '{' '.join(commands)}'"]
        lines += [
            f"complete -c ctxbox -n '__fish_seen_subcommand_from {name}' -a '{_completions(command)}'"
            for name, command in commands.items()
        ]
        return "\n".join(lines)
    lines = [
        "_ctxbox() {",
        f"    local offered='{_completions(parser)}'",
        '    [ "$COMP_CWORD" -gt 1 ] && case "${COMP_WORDS[1]}" in',
        *(f"        {name}) offered='{_completions(command)}' ;;" for name, command in commands.items()),
        "    esac",
        '    COMPREPLY=($(compgen -W "$offered" -- "${COMP_WORDS[COMP_CWORD]}"))',
        "}",
        "complete -o default -F _ctxbox ctxbox",
    ]
    if shell == "zsh":
        lines.insert(0, "autoload -U +X bashcompinit && bashcompinit")
    return "\n".join(lines)
