"""What each language's syntax tree calls its definitions. Each grammar is a wheel, and is loaded on first use."""

import importlib
from functools import cache
from typing import NamedTuple

from tree_sitter import Language


class Grammar(NamedTuple):
    """The sets hold node types."""

    # The wheel's module, and its function that gives the grammar.
    loader: str
    # Definitions that get a chunk each: those that are kept whole, and those whose members get chunks too.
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

    @cache  # noqa: B019 (the grammars live as long as the process)
    def load(self) -> Language:
        module, _, function = self.loader.partition(":")
        return Language(getattr(importlib.import_module(f"tree_sitter_{module}"), function or "language")())


def _grammar(loader: str, *types: str, separator: str = ".", nests: bool = False) -> Grammar:
    functions, containers, values, wrappers = (frozenset(names.split()) for names in types)
    return Grammar(loader, functions, containers, values, wrappers, separator, nests)


_PYTHON = _grammar(
    "python",
    "function_definition",
    "class_definition",
    "assignment type_alias_statement",
    "decorated_definition expression_statement",
    nests=True,
)
_JAVASCRIPT = _grammar(
    "javascript",
    """function_declaration generator_function_declaration method_definition type_alias_declaration enum_declaration
    interface_declaration function_signature""",
    "class_declaration abstract_class_declaration internal_module module",
    """variable_declarator assignment_expression pair field_definition public_field_definition method_signature
    abstract_method_signature""",
    "export_statement lexical_declaration variable_declaration expression_statement ambient_declaration",
    nests=True,
)
_GO = _grammar(
    "go",
    "function_declaration method_declaration type_spec type_alias",
    "",
    "const_spec var_spec",
    "type_declaration const_declaration var_declaration",
)
_RUST = _grammar(
    "rust",
    "function_item function_signature_item struct_item enum_item union_item macro_definition",
    "impl_item trait_item mod_item",
    "const_item static_item type_item",
    "",
    separator="::",
)
_JAVA = _grammar(
    "java",
    "method_declaration constructor_declaration compact_constructor_declaration annotation_type_declaration",
    "class_declaration interface_declaration enum_declaration record_declaration",
    "field_declaration constant_declaration enum_constant",
    "",
)
_C = _grammar(
    "c",
    "function_definition type_definition enum_specifier preproc_function_def concept_definition",
    "struct_specifier union_specifier class_specifier namespace_definition",
    "preproc_def declaration alias_declaration",
    "template_declaration",
    separator="::",
)
_CPP = _C._replace(loader="cpp")
_CSHARP = _grammar(
    "c_sharp",
    """method_declaration constructor_declaration destructor_declaration operator_declaration enum_declaration
    delegate_declaration property_declaration local_function_statement""",
    """class_declaration interface_declaration struct_declaration record_declaration namespace_declaration
    file_scoped_namespace_declaration""",
    "field_declaration event_field_declaration",
    "global_statement",
)
_RUBY = _grammar("ruby", "method singleton_method", "class module", "assignment alias", "", nests=True)
_PHP = _grammar(
    "php:language_php",
    "function_definition method_declaration",
    "class_declaration interface_declaration trait_declaration enum_declaration namespace_definition",
    "const_element enum_case",
    "const_declaration",
    separator="::",
)._replace(after_namespace="\\")

# By suffix. A `.h` may be either language, and C++'s grammar reads nearly all of C.
GRAMMARS = {
    suffix: grammar
    for suffixes, grammar in {
        "py pyi": _PYTHON,
        "js jsx mjs cjs": _JAVASCRIPT,
        "ts mts cts": _JAVASCRIPT._replace(loader="typescript:language_typescript"),
        "tsx": _JAVASCRIPT._replace(loader="typescript:language_tsx"),
        "go": _GO,
        "rs": _RUST,
        "java": _JAVA,
        "c": _C,
        "h cc cpp cxx hh hpp hxx": _CPP,
        "cs": _CSHARP,
        "rb rake": _RUBY,
        "php": _PHP,
    }.items()
    for suffix in suffixes.split()
}
