"""Shell completion scripts, made from the argument parser."""

from argparse import ArgumentParser

from ctxbox.parser import subcommands


def _words(parser: ArgumentParser) -> list[str]:
    return [str(word) for action in parser._actions for word in action.option_strings or action.choices or ()]


def completion_script(parser: ArgumentParser, shell: str) -> str:
    commands = subcommands(parser)
    if shell == "fish":
        lines = [f"complete -c ctxbox -n __fish_use_subcommand -f -a '{' '.join(commands)}'"]
        lines += [
            f"complete -c ctxbox -n '__fish_seen_subcommand_from {name}' -a '{' '.join(_words(sub))}'"
            for name, sub in commands.items()
        ]
        return "\n".join(lines)
    cases = "".join(
        f"        {name}) offered='{' '.join(_words(sub))}' ;;\n" for name, sub in commands.items()
    )
    return (
        ("autoload -U +X bashcompinit && bashcompinit\n" if shell == "zsh" else "")
        + f"_ctxbox() {{\n    local offered='{' '.join(_words(parser))}'\n"
        + f'    [ "$COMP_CWORD" -gt 1 ] && case "${{COMP_WORDS[1]}}" in\n{cases}    esac\n'
        + '    COMPREPLY=($(compgen -W "$offered" -- "${COMP_WORDS[COMP_CWORD]}"))\n}\n'
        + "complete -o default -F _ctxbox ctxbox"
    )
