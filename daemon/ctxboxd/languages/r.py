"""R, run with Rscript."""

from ctxboxd.languages.language import Language
from ctxboxd.languages.syntax import Syntax


class R(Language):
    name = "r"
    aliases = ("rscript",)
    suffix = ".R"
    programs = ("Rscript",)
    package = "R (r-base-core)"
    passed_variables = "R_HOME R_LIBS R_LIBS_USER R_LIBS_SITE"
    definition = "{name} <- rawToChar(readBin('{file}', 'raw', file.size('{file}'))); Encoding({name}) <- 'UTF-8'; "
    syntax = Syntax(
        call=r"(?<![\w.])(?:system2?|shell|pipe)\s*\(",
        between_arguments=r"\bc\(",
        script_call="pipe",
        interpreter="Rscript",
        joins_arguments=True,
    )
