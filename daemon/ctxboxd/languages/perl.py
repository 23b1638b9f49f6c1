"""Perl. It takes the working directory as the folder of a script that comes on stdin."""

from ctxboxd.languages.language import BOOT, Language
from ctxboxd.languages.syntax import BARE, Syntax


class Perl(Language):
    name = "perl"
    aliases = ("pl",)
    suffix = ".pl"
    programs = ("perl",)
    package = "Perl (perl)"
    arguments = ("-I.", f"-I{BOOT}", "-MCtxboxUnbuffered", "-")
    unbuffering_options = {"PERL5OPT": f"-I{BOOT} -MCtxboxUnbuffered"}
    passed_variables = "PERL5LIB"
    definition = "use vars '${name}'; BEGIN {{ open my $held, '<', '{file}' or die $!; local $/; ${name} = <$held> }} "
    reopening_stdin = "open STDIN, '<', '{file}' or die $!; $! = 0; "
    syntax = Syntax(
        call=rf"{BARE}(?:system|exec|readpipe)(?:\s*\(| +(?=\S))",
        interpolation=r"(?<!\\)[$@]\{?\w+\}?",
        interpreter="perl",
        code_flag="-[a-z]*[eE]",
        backticks_run=True,
    )
