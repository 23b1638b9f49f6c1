"""Lists the node types that are definitions in each language's syntax tree, and prepares files for their parsers.

Each grammar is a tree-sitter wheel, which is imported on first use.
"""

import importlib
import re
from functools import cache
from typing import NamedTuple

from tree_sitter import Language


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


class Grammar(NamedTuple):
    """One language's grammar. The sets hold node types."""

    # The wheel's module less `tree_sitter_`, and after a colon its function, if that isn't `language`.
    loader: str
    # Definitions that get a chunk each. A function is kept whole, and a container's members get chunks too.
    functions: frozenset[str]
    containers: frozenset[str]
    # Small definitions, such as constants. Their names count, and they stay with the text around them.
    values: frozenset[str]
    # Nodes that stand for the one definition inside them, as `export` does.
    wrappers: frozenset[str] = frozenset()
    separator: str = "."
    # Whether a long function is likely to hold definitions of its own.
    nests: bool = False
    # What follows a namespace's name, where that isn't `separator`.
    after_namespace: str = ""
    # Whether every definition begins with a keyword, so that patterns can stand in for a parse that fails.
    has_keywords: bool = False

    @cache  # noqa: B019 (the grammars live as long as the process)
    def load(self) -> Language:
        module, _, function = self.loader.partition(":")
        return Language(getattr(importlib.import_module(f"tree_sitter_{module}"), function or "language")())


_PYTHON = Grammar(
    "python",
    functions=_types("function_definition"),
    containers=_types("class_definition"),
    values=_types("assignment type_alias_statement"),
    wrappers=_types("decorated_definition expression_statement"),
    nests=True,
)
_JAVASCRIPT = Grammar(
    "javascript",
    functions=_types(
        """function_declaration generator_function_declaration method_definition type_alias_declaration
        enum_declaration interface_declaration function_signature"""
    ),
    containers=_types("class_declaration abstract_class_declaration internal_module module"),
    values=_types(
        """variable_declarator assignment_expression pair field_definition public_field_definition
        method_signature abstract_method_signature"""
    ),
    wrappers=_types(
        "export_statement lexical_declaration variable_declaration expression_statement ambient_declaration"
    ),
    nests=True,
)
_GO = Grammar(
    "go",
    functions=_types("function_declaration method_declaration type_spec type_alias"),
    containers=_types(""),
    values=_types("const_spec var_spec"),
    wrappers=_types("type_declaration const_declaration var_declaration"),
)
_RUST = Grammar(
    "rust",
    functions=_types("function_item function_signature_item struct_item enum_item union_item macro_definition"),
    containers=_types("impl_item trait_item mod_item"),
    values=_types("const_item static_item type_item"),
    separator="::",
)
_JAVA = Grammar(
    "java",
    functions=_types(
        """method_declaration constructor_declaration compact_constructor_declaration
        annotation_type_declaration"""
    ),
    containers=_types("class_declaration interface_declaration enum_declaration record_declaration"),
    values=_types("field_declaration constant_declaration enum_constant"),
)
_C = Grammar(
    "c",
    functions=_types("function_definition type_definition enum_specifier preproc_function_def concept_definition"),
    containers=_types("struct_specifier union_specifier class_specifier namespace_definition"),
    values=_types("preproc_def declaration alias_declaration"),
    wrappers=_types("template_declaration"),
    separator="::",
)
_CSHARP = Grammar(
    "c_sharp",
    functions=_types(
        """method_declaration constructor_declaration destructor_declaration operator_declaration
        enum_declaration delegate_declaration property_declaration local_function_statement"""
    ),
    containers=_types(
        """class_declaration interface_declaration struct_declaration record_declaration
        namespace_declaration file_scoped_namespace_declaration"""
    ),
    values=_types("field_declaration event_field_declaration"),
    wrappers=_types("global_statement"),
)
_RUBY = Grammar(
    "ruby",
    functions=_types("method singleton_method"),
    containers=_types("class module"),
    values=_types("assignment alias"),
    nests=True,
)
_PHP = Grammar(
    "php:language_php",
    functions=_types("function_definition method_declaration"),
    containers=_types(
        "class_declaration interface_declaration trait_declaration enum_declaration namespace_definition"
    ),
    values=_types("const_element enum_case"),
    wrappers=_types("const_declaration"),
    separator="::",
    after_namespace="\\",
)
_SWIFT = Grammar(
    "swift",
    functions=_types(
        """function_declaration protocol_function_declaration init_declaration deinit_declaration
        subscript_declaration macro_declaration"""
    ),
    # A struct, an enum, an actor and an extension are all a `class_declaration`.
    containers=_types("class_declaration protocol_declaration"),
    values=_types(
        "property_declaration protocol_property_declaration typealias_declaration associatedtype_declaration enum_entry"
    ),
    has_keywords=True,
)
_KOTLIN = Grammar(
    "kotlin",
    functions=_types("function_declaration secondary_constructor anonymous_initializer"),
    containers=_types("class_declaration object_declaration"),
    values=_types("property_declaration type_alias enum_entry"),
    has_keywords=True,
    nests=True,
)
# The suffixes of the files that are one component each, with its code in `<script>` blocks.
COMPONENTS = ("vue", "svelte")

# A `.h` may be either language, and C++'s grammar reads nearly all of C.
GRAMMARS = {
    suffix: grammar
    for suffixes, grammar in {
        "py pyi": _PYTHON,
        "js jsx mjs cjs": _JAVASCRIPT,
        "ts mts cts vue svelte": _JAVASCRIPT._replace(loader="typescript:language_typescript"),
        "tsx": _JAVASCRIPT._replace(loader="typescript:language_tsx"),
        "go": _GO,
        "rs": _RUST,
        "java": _JAVA,
        "c": _C,
        "h cc cpp cxx hh hpp hxx": _C._replace(loader="cpp"),
        "cs": _CSHARP,
        "rb rake": _RUBY,
        "php": _PHP,
        "swift": _SWIFT,
        "kt kts": _KOTLIN,
    }.items()
    for suffix in suffixes.split()
}


_MACRO = rb"[A-Z][A-Z0-9]*+_[A-Z0-9_]*+(?:\((?:[^()]|\([^()]{0,200}\)){0,400}+\))?"
_MISLEADING_MACRO = re.compile(
    # A macro that has a line to itself, as those do that open a namespace or stand for a template's header.
    rb"(?m)(?<!\\\n)^[ \t]*+(%s)[ \t]*+(?=(?://.*)?\n(?!\s*+[{:,)|]))" % _MACRO
    # One that stands for `public:` or `private:`.
    + rb"|^[ \t]*+([A-Z]++_[A-Z_]++:)$"
    # One that marks a class as exported.
    + rb"|\b(?:class|struct) (%s|[A-Z]{3,}+)(?=\s+(?!final\b)\w+\s*+(?:final\s*+)?[:{<])" % _MACRO
    # One before a declaration's type.
    + rb"|^[ \t]*+(?:(?:static|inline|friend|template ?<[^\n]{0,200}>) )*+(%s)(?= \w[\w:<>]*+[ *&]++[\w~])" % _MACRO
    # One between a function's parameters and its body.
    + rb"|\)(?: const)? (%s)(?=\s*+[{;:])" % _MACRO
)
_NOT_A_LINE_END = re.compile(rb"[^\n]")


def _blanked(match: re.Match[bytes]) -> bytes:
    start, end = (offset - match.start() for offset in match.span(match.lastindex or 0))
    return match[0][:start] + _NOT_A_LINE_END.sub(b" ", match[0][start:end]) + match[0][end:]


def without_macros(source: bytes) -> bytes:
    """Replaces with spaces the macros that would mislead the C++ parser. All offsets stay as they were."""
    return _MISLEADING_MACRO.sub(_blanked, source)


# An attribute's value may hold a `>`, as in `generic="T extends List<U>"`.
_SCRIPT = re.compile(
    rb"""(?ms)^[ \t]*+<script\b((?:[^<>"']|"[^"]{0,2000}+"|'[^']{0,2000}+')*)>(.*?)(?:</script\s*>|\Z)"""
)


def only_scripts(source: bytes) -> tuple[bytes, Grammar]:
    """Replaces with spaces all of a component but its scripts, and returns their grammar. All offsets stay."""
    kept = bytearray(_NOT_A_LINE_END.sub(b" ", source))
    has_jsx = False
    for script in _SCRIPT.finditer(source):
        kept[script.start(2) : script.end(2)] = script[2]
        has_jsx |= bool(re.search(rb"lang=.?[jt]sx", script[1]))
    return bytes(kept), GRAMMARS["tsx" if has_jsx else "ts"]
