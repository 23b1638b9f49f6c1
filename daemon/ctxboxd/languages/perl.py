"""Perl."""

from ctxboxd.languages.language import BOOT, Language, Launch, Script
from ctxboxd.languages.syntax import BARE, Syntax


class Perl(Language):
    name, aliases, suffix = "perl", ("pl",), ".pl"
    programs, package = ("perl",), "Perl (perl)"
    passed_variables = "PERL5LIB"
    definition = (
        "use vars '${name}'; BEGIN {{ open my $held, '<', '{file}' or die $!; local $/; ${name} = <$held> }} "
    )
    syntax = Syntax(
        call=rf"{BARE}(?:system|exec|readpipe)(?:\s*\(| +(?=\S))",
        interpolation=r"(?<!\\)[$@]\{?\w+\}?",
        interpreter="perl",
        code_flag="-[a-z]*[eE]",
        backticks_run=True,
    )

    def launch(self, script: Script) -> Launch:
        """Perl takes the working directory as the folder of a script that comes on stdin."""
        file, flags = script.file(self.suffix), ["-I.", f"-I{BOOT}", "-MCtxboxUnbuffered"]
        return Launch([script.runtime.program, *flags, "-"], {file: script.code}, file)
