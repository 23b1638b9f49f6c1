"""Ruby. It takes the working directory as the folder of a script that comes on stdin."""

from ctxboxd.languages.language import BOOT, Language, UserPin
from ctxboxd.languages.runtime import Runtime, RuntimeSearch
from ctxboxd.languages.syntax import BARE, Syntax


class Ruby(Language):
    name = "ruby"
    aliases = ("rb",)
    suffix = ".rb"
    programs = ("ruby",)
    package = "Ruby (ruby)"
    pins = (".ruby-version",)
    user_pins = (UserPin("RBENV_ROOT", ".rbenv", "version"),)
    arguments = ("-I.", f"-r{BOOT}/unbuffered.rb", "-")
    unbuffering_options = {"RUBYOPT": f"-r{BOOT}/unbuffered.rb"}
    passed_variables = "GEM_PATH BUNDLE_PATH RUBYLIB RBENV_ROOT RBENV_VERSION"
    definition = "{name} = File.read('{file}', encoding: 'UTF-8'); "
    own_definition = r"{name}\s*=[^=~]"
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

    def examine(self, search: RuntimeSearch, kind: str, program: str) -> Runtime | None:
        probe = "puts JSON.dump([RbConfig.ruby,RUBY_VERSION,ENV.to_h])"
        return search.identify(kind, program, ["-rjson", "-e", probe])
