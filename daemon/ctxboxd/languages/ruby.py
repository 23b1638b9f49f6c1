"""Ruby."""

from ctxboxd.languages.language import BOOT, Language, Launch, Script
from ctxboxd.languages.search import Runtime, Search
from ctxboxd.languages.syntax import BARE, Syntax


class Ruby(Language):
    name, aliases, suffix = "ruby", ("rb",), ".rb"
    programs, package, pins = ("ruby",), "Ruby (ruby)", (".ruby-version",)
    passed_variables = "GEM_HOME GEM_PATH RUBYLIB RBENV_ROOT RBENV_VERSION"
    definition, own_definition = "{name} = File.read('{file}', encoding: 'UTF-8'); ", r"{name}\s*=[^=~]"
    syntax = Syntax(
        call=rf"(?:(?:{BARE}|\b(?:Kernel|Process|PTY)\.)(?:system|exec|spawn)|\bIO\.popen|\bOpen3\.\w+)"
        r"(?:\s*\(| +(?=\S))",
        interpolation=r"#\{[^}]{0,500}\}",
        interpreter="ruby",
        code_flag="-[a-z]*e",
        backticks_run=True,
        arguments_end_with_line=True,
    )

    def examine(self, search: Search, kind: str, program: str) -> Runtime | None:
        return search.identify(
            kind, program, ["-rjson", "-e", "puts JSON.dump([RbConfig.ruby,RUBY_VERSION,ENV.to_h])"]
        )

    def selected_by(self, search: Search) -> list[str]:
        return [search.in_home("RBENV_ROOT", ".rbenv", "version")]

    def launch(self, script: Script) -> Launch:
        """Ruby takes the working directory as the folder of a script that comes on stdin."""
        file = script.file(self.suffix)
        return Launch(
            [script.runtime.program, "-I.", f"-r{BOOT}/unbuffered.rb", "-"], {file: script.code}, file
        )
