"""Ruby. It takes the working directory as the folder of a script that comes on stdin."""

from ctxboxd.languages.language import BOOT, Language
from ctxboxd.languages.search import Runtime, Search
from ctxboxd.languages.syntax import BARE, Syntax


class Ruby(Language):
    name, aliases, suffix = "ruby", ("rb",), ".rb"
    programs, package, pins = ("ruby",), "Ruby (ruby)", (".ruby-version",)
    user_pins = (("RBENV_ROOT", ".rbenv", "version"),)
    arguments = ("-I.", f"-r{BOOT}/unbuffered.rb", "-")
    passed_variables = "GEM_PATH BUNDLE_PATH RUBYLIB RBENV_ROOT RBENV_VERSION"
    definition, own_definition = "{name} = File.read('{file}', encoding: 'UTF-8'); ", r"{name}\s*=[^=~]"
    reopening_stdin = "STDIN.reopen('{file}'); "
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
        question = "puts JSON.dump([RbConfig.ruby,RUBY_VERSION,ENV.to_h])"
        return search.identify(kind, program, ["-rjson", "-e", question])
