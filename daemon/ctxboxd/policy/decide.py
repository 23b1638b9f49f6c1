"""Decides whether a script, a path or a host is allowed. A deny rule wins, then an ask rule, then an allow rule."""

import copy
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

from ctxboxd.languages.all_languages import SHELL, language_named
from ctxboxd.languages.language import Language
from ctxboxd.network.addresses import domain_matches
from ctxboxd.policy.built_in_rules import UserFolders, first_danger
from ctxboxd.policy.paths import PathRule, path_rules
from ctxboxd.policy.rules import CommandRules, Effect, NoEffect, Rule, RuleList, likely_mistake, parse_rule
from ctxboxd.policy.shell import Analysis, Command, analyse
from ctxboxd.policy.words import UNKNOWN
from ctxboxd.policy.wrappers import program_name
from ctxboxd.support.errors import Refusal

_GIT_OPTIONS_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
_RESTRICTING: tuple[Effect, ...] = ("deny", "ask")
# These only control the script's flow, so an allowlist doesn't have to name them.
_CONTROL_BUILTINS = frozenset(": true false cd pushd popd set shift exit return break continue wait test [".split())
_TOO_COMPLEX = (
    "the script can't be checked: it nests too deeply, has very many syntax errors, or has a huge line in an "
    "unquoted heredoc; split it up"
)
_UNRESOLVABLE = "what it would run can't be told from the text, and policy.allow is an allowlist; spell it out"
# Under an allowlist, these may be set before a command without a rule that names them.
_HARMLESS_VARIABLE = re.compile(
    r"NO_COLOR|FORCE_COLOR|CLICOLOR(_FORCE)?|CI|DEBUG|VERBOSE|TZ|TERM|COLUMNS|LINES|LANG|LC_\w+|(NODE|RAILS|RACK|MIX)_ENV"
    r"|RUST_(LOG|BACKTRACE)|GOOS|GOARCH|CGO_ENABLED|PYTHON(UNBUFFERED|DONTWRITEBYTECODE|HASHSEED)"
)
# These are usually exported already, so merely assigning one changes what later commands do.
_INFLUENTIAL_VARIABLE = re.compile(r"\w*PATH|LD_\w+|BASH\w*|ENV|HOME|IFS|PS4|\w+_OPTIONS|\w+(LIB|_HOME|_ROOT)")


class RuleApproval(NamedTuple):
    """The user's yes to one `ask` rule, for one script, path or host."""

    rule: str
    subject: str


class NeedsApproval(Refusal):
    """The refusal under an `ask` rule. The call may be tried again once the user has given `approval`."""

    def __init__(self, message: str, approval: RuleApproval) -> None:
        super().__init__(message, approval)
        self.approval = approval

    def __str__(self) -> str:
        return str(self.args[0])


class Decision(NamedTuple):
    """The verdict on one script, path or host, with the rule or reason behind it."""

    effect: Effect
    # What was judged: a command, a path, a host or a language.
    subject: str = ""
    rule: Rule | None = None
    reason: str = ""
    # What a command does depends on its input and its directory too, so the user is asked about its whole script.
    script: str = ""

    @property
    def approval(self) -> RuleApproval:
        return RuleApproval(str(self.rule), self.script or self.subject)

    @property
    def explanation(self) -> str:
        subject = f"`{' '.join(self.subject.replace(UNKNOWN, '…').split())[:200]}`"
        if self.rule is None:
            return f"{subject}: {self.reason}" if self.subject else self.reason
        verb = {"deny": "is denied by", "ask": "needs the user's approval under", "allow": "is allowed by"}
        return f"{subject} {verb[self.effect]} {self.rule}"

    def enforce(self) -> None:
        if self.effect == "ask":
            advice = "ctxbox has had no yes from them, so use the editor's own tool, which can ask."
            raise NeedsApproval(f"Refused: {self.explanation}. {advice}", self.approval)
        if self.effect != "allow":
            raise Refusal(f"Refused: {self.explanation}.")


def _denied(subject: str, reason: str) -> Decision:
    return Decision("deny", subject, reason=reason)


def _not_allowed(subject: str, rule: str) -> Decision:
    return _denied(subject, f"no rule allows it; the user can add {rule} to policy.allow")


class SkippedRule(NamedTuple):
    """A rule that has no effect, or probably has none."""

    tool: str
    message: str


class Policy:
    """The rules in force for a workspace. It judges scripts, paths and hosts, and does no I/O."""

    def __init__(
        self, sources: Iterable[RuleList], workspaces: tuple[str, ...], home: str, ignores_case: bool = False
    ) -> None:
        """`workspaces` are the checkouts in which relative paths apply, with the current one first.

        `ignores_case` is for a disk on which `.ENV` opens `.env`, and `GIT` runs git.
        """
        self._folders = UserFolders(home, workspaces[0])
        self.ignores_case = ignores_case
        self.rules: list[Rule] = []
        self.paths: list[PathRule] = []
        # A message for each rule that can't be parsed. Nothing may run while there is one.
        self.problems: list[str] = []
        # The same for an editor's allow rules. Dropping one of those is safe, so runs go on.
        self.warnings: list[str] = []
        self.skipped: list[SkippedRule] = []
        self.approved: frozenset[RuleApproval] = frozenset()
        for source in sources:
            parsed = list(self._parse(source))
            self.rules += parsed
            for rule in parsed:
                if mistake := likely_mistake(rule):
                    self.skipped.append(SkippedRule(rule.tool, f"{rule} may have no effect: {mistake}"))
            about_paths = (rule for rule in parsed if rule.tool in ("Read", "Edit"))
            roots = (*workspaces, source.extra_root) if source.extra_root else workspaces
            self.paths += path_rules(about_paths, source.anchor, roots, home, ignores_case)
        self._commands = {effect: CommandRules(self._rules_for(effect, "Bash")) for effect in (*_RESTRICTING, "allow")}
        # The allow rule `*`. Without it, the allow rules are an allowlist.
        self._allow_all = next(iter(self._rules_for("allow", "*")), None)
        # The rules that cover a whole tool or a whole language.
        self._blanket_rules = [rule for rule in self.rules if rule.tool in ("Run", "*") or rule.argument is None]

    def _parse(self, source: RuleList) -> Iterator[Rule]:
        for text in source.texts:
            try:
                yield from parse_rule(text, source)
            except NoEffect as why:
                message = f"{text[:100]} in {source.file} has no effect: {why}"
                self.skipped.append(SkippedRule(text.partition("(")[0], message))
            except ValueError as error:
                problem = f"{source.file}: can't read the {source.effect} rule {text[:100]!r}: {error}"
                if source.effect != "allow" or not source.from_editor:
                    self.problems.append(f"{problem}.")
                else:
                    self.warnings.append(problem)

    def _rules_for(self, effect: Effect, tool: str) -> list[Rule]:
        return [rule for rule in self.rules if rule.effect == effect and rule.tool == tool]

    def analyse(self, language: Language, code: str, cwd: str | None, stdin: str = "") -> Analysis:
        return analyse(language.syntax, code, cwd, self._folders.home, stdin)

    def runs_its_input(self, name: str, code: str) -> bool:
        """Returns whether a script in the language `name` may run its standard input as code."""
        return self.analyse(language_named(name), code, None).runs_its_input

    @property
    def deciding_rules(self) -> list[Rule]:
        """The rules that can affect a decision. Where `*` allows everything, no other allow rule can."""
        return [rule for rule in self.rules if rule.effect != "allow" or not self._allow_all]

    def decide_script(
        self, name: str, code: str, cwd: str | None, background: bool = False, stdin: str = "", was_asked: bool = False
    ) -> Decision:
        """Judges a script in the language `name`, with each command that it would run.

        With `was_asked`, an editor has applied the `ask` rules itself, as it does before it calls its shell.
        That takes the place of no allow rule, since the rule may be another editor's, about which nobody was asked.
        """
        language = language_named(name)
        is_shell = language.syntax is None
        analysis = self.analyse(language, code, cwd, stdin)
        if danger := first_danger(analysis, code, self._folders):
            excerpt, reason = danger
            return _denied(excerpt, f"{reason} (ctxbox's built-in rules)")
        if analysis.too_complex:
            return _denied("", _TOO_COMPLEX)
        approved: set[str] = set()
        place = [] if cwd == self._folders.workspace else [f"(in {cwd or 'a folder outside the project'})"]
        script = "\n".join([*place, code.strip(), *([f"(with the input)\n{stdin}"] if stdin else [])])
        for effect in _RESTRICTING:
            rule = self._language_rule(effect, language)
            blanket = [Decision(effect, name, rule, script=script)] if rule else []
            for decision in chain(blanket, self._matches(effect, analysis, background, script)):
                if self._is_approved(decision):
                    approved.add(decision.subject)
                elif not (was_asked and effect == "ask"):
                    return decision
        if rule := self._allow_all or self._language_rule("allow", language if is_shell else None):
            return Decision("allow", code if is_shell else name, rule)
        rule = self._language_rule("allow", language)
        if not is_shell and not rule:
            return _not_allowed(name, f"Run({name})")
        if self._language_rule("allow", SHELL):
            return Decision("allow", name, rule)
        return self._by_allowlist(analysis, Decision("allow", name, rule, "it runs no command"), approved)

    def _language_rule(self, effect: Effect, language: Language | None) -> Rule | None:
        """Returns the rule that covers a whole language or, for None, every language."""

        def covers(rule: Rule) -> bool:
            if rule.tool == "Bash":
                return language is SHELL
            return rule.tool in ("Run", "*") and rule.argument in (None, language and language.name)

        return next((rule for rule in self._blanket_rules if rule.effect == effect and covers(rule)), None)

    def decide_commands(self, effect: Effect, analysis: Analysis) -> Decision | None:
        """Returns the decision of the first Bash rule with this effect that matches a command or a pipeline."""
        return next(self._matches(effect, analysis, background=False, script=""), None)

    def _matches(self, effect: Effect, analysis: Analysis, background: bool, script: str) -> Iterator[Decision]:
        rules = self._commands[effect]
        if background and rules.for_background:
            yield Decision(effect, "background", rules.for_background, script=script)
        for command in analysis.commands:
            first_match = partial(rules.first_match, as_written=" ".join(word.text for word in command.words))
            if rule := next(filter(None, map(first_match, _spellings(command, self.ignores_case))), None):
                yield Decision(effect, command.text, rule, script=script)
        for pipeline in analysis.pipelines:
            # A rule with exceptions is about single commands, and each of those has been judged.
            if (rule := rules.first_match(pipeline)) and not rule.exceptions:
                yield Decision(effect, pipeline, rule, script=script)

    def _is_approved(self, decision: Decision) -> bool:
        return decision.effect == "ask" and decision.approval in self.approved

    def _by_allowlist(self, analysis: Analysis, allowed: Decision, approved: set[str]) -> Decision:
        """Each command must be `approved` or match an allow rule. `allowed` is returned if there is none."""
        if analysis.unresolved:
            return _denied(analysis.unresolved[0], _UNRESOLVABLE)
        for name in analysis.assigned:
            if _INFLUENTIAL_VARIABLE.fullmatch(name):
                return _denied(f"{name}=", "it changes what later commands do, and no rule allows that")
        for command in analysis.commands:
            words = [word.text if word.exact else UNKNOWN for word in command.words]
            names = ((item, item.partition("=")[0]) for item in command.assignments)
            risky = [item for item, name in names if not _HARMLESS_VARIABLE.fullmatch(name)]
            if not command.needs_allow or ((words[0] in _CONTROL_BUILTINS or command.text in approved) and not risky):
                continue
            text = " ".join([*risky, *words])
            if words[0] == UNKNOWN or self._could_be_restricted(text):
                return _denied(command.text, _UNRESOLVABLE)
            # A rule for all of `find` is meant for finding, so deleting needs a rule with the exact text.
            deletes = program_name(command.words[0]) == "find" and "-delete" in words
            if (rule := self._commands["allow"].first_match(text, must_be_exact=deletes)) is None:
                return _not_allowed(text.removesuffix(" :"), "one")
            allowed = Decision("allow", text, rule)
        return allowed

    def _could_be_restricted(self, command: str) -> bool:
        """Returns whether the part of a command that isn't known yet could make it match a deny or an ask."""
        known, unknown, _ = command.partition(UNKNOWN)
        patterns = (pattern for effect in _RESTRICTING for pattern in self._commands[effect].candidates(known))
        return bool(unknown) and any(pattern.could_begin_with(known) for pattern in patterns)

    def restricted_paths(self, tool: str) -> list[PathRule]:
        """Returns the deny and ask rules of Read or of Edit."""
        return [item for item in self.paths if item.rule.tool == tool and item.rule.effect != "allow"]

    def approved_under(self, rule: Rule) -> list[str]:
        """Returns what the user has said yes to under that rule."""
        return sorted(subject for name, subject in self.approved if name == str(rule) and rule.effect == "ask")

    def _path_rules(self, effect: Effect, *tools: str) -> list[PathRule]:
        return [item for item in self.paths if item.rule.effect == effect and item.rule.tool in tools]

    def decide_path(self, tool: str, *spellings: str) -> Decision:
        """Judges a Read or an Edit of a path. A rule that restricts reading restricts editing too.

        `spellings` are the path as given and with its links resolved. A deny on either one wins.
        """
        for effect in _RESTRICTING:
            for item in self._path_rules(effect, tool, "Read"):
                if item.rule.argument is None or any(map(item.covers, spellings)):
                    # The user is asked about the file itself, whatever link led to it.
                    decision = Decision(effect, spellings[-1 if effect == "ask" else 0], item.rule)
                    if not self._is_approved(decision):
                        return decision
        allows = self._path_rules("allow", "Read") if tool == "Read" and not self._allow_all else []
        if not allows or all(any(item.covers(path) for item in allows) for path in spellings):
            return Decision("allow", spellings[0])
        return _denied(spellings[0], "policy.allow lists what may be read, and this is not in it")

    def decide_host(self, host: str) -> Decision:
        """Judges a host. An allowlist restricts hosts only if it has a WebFetch rule."""
        for effect in (*_RESTRICTING, "allow"):
            for rule in self._rules_for(effect, "WebFetch"):
                if domain_matches(rule.argument or "*", host):
                    decision = Decision(effect, host, rule)
                    if not self._is_approved(decision):
                        return decision
        is_approved = any(host in self.approved_under(rule) for rule in self._rules_for("ask", "WebFetch"))
        if self._allow_all or is_approved or not self._rules_for("allow", "WebFetch"):
            return Decision("allow", host)
        return _not_allowed(host, f"WebFetch(domain:{host})")


@lru_cache(64)
def approving(policy: Policy, approved: frozenset[RuleApproval]) -> Policy:
    """Returns the policy with those approvals. It is cached, since a standby fits only the very same policy."""
    if not approved:
        return policy
    changed = copy.copy(policy)
    changed.approved = approved
    return changed


def _spellings(command: Command, ignores_case: bool) -> Iterator[str]:
    """Yields the command as written, without its folder, and without the options before a subcommand."""
    words = [word.text for word in command.words]
    if words[-1] == UNKNOWN and len(words) > 1:
        yield " ".join(words[:-1])
    yield " ".join(words)
    program = program_name(command.words[0])
    rest = words[1:]
    if ignores_case and program != program.lower():
        yield " ".join([program, *rest])
        program = program.lower()
    if program != words[0]:
        yield " ".join([program, *rest])
    after_option = False
    for index, word in enumerate(rest[:20]):
        if word.startswith(("-", "+")):
            after_option = "=" not in word
            continue
        # After an option, a word may be its value or the subcommand. Git's options that take a value are known.
        is_gits_value = program == "git" and after_option and rest[index - 1] in _GIT_OPTIONS_WITH_VALUE
        if index and not is_gits_value:
            yield " ".join([program, *rest[index:]])
        if not after_option or (program == "git" and not is_gits_value):
            break
        after_option = False
