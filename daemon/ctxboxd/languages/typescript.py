"""TypeScript, on Bun, or on Node with tsx, ts-node or its own removal of types."""

import os
from collections.abc import Iterator
from urllib.parse import quote

from ctxboxd.languages.javascript import NODE_PROBE, NodeOrBunLanguage
from ctxboxd.languages.language import BOOT, Launch, Script
from ctxboxd.languages.runtime import Runtime, RuntimeSearch
from ctxboxd.support.files import programs_on

# For each loader, a path inside its package by which the package's folder is recognised.
_LOADERS = {"tsx": "dist/loader.mjs", "ts-node": "dist/transpilers"}


class TypeScript(NodeOrBunLanguage):
    name = "typescript"
    aliases = ("ts",)
    suffix = ".mts"
    programs = ("bun", "tsx", "ts-node", "node")
    package = "Bun, tsx (npm install -g tsx) or Node.js 22.6 or later"

    def candidates(self, search: RuntimeSearch) -> Iterator[tuple[str, str]]:
        for name in self.programs:
            own = search.upwards("node_modules/.bin") if name in _LOADERS else []
            yield from ((name, found) for found in programs_on(":".join([*own, search.env["PATH"]]), name))

    def examine(self, search: RuntimeSearch, kind: str, program: str) -> Runtime | None:
        if kind == "node":
            return search.identify(kind, program, NODE_PROBE, at_least=(22, 6), needs_version=True)
        if kind not in _LOADERS:
            return Runtime(kind, program)
        # The tsx command needs a Unix socket of its own; Node with its loader does not.
        folders = (f"{os.path.dirname(program)}/../{kind}", f"{os.path.realpath(program)}/../..")
        packages = [folder for folder in folders if os.path.exists(os.path.normpath(f"{folder}/{_LOADERS[kind]}"))]
        if not packages:
            return Runtime("command", program)
        for candidate in programs_on(search.env["PATH"], "node"):
            if node := search.identify("node", candidate, NODE_PROBE):
                return Runtime(kind, node.program, node.env, os.path.realpath(os.path.normpath(packages[0])))
        search.rejected.append(f"{kind} needs node")
        return None

    def launch_on_node(self, script: Script, file: str, code: str) -> Launch:
        runtime = script.runtime
        flags = []
        # node.cjs loads the script as a "module", through "tsx", or with the ts-node at this path.
        style = "module"
        if runtime.kind == "tsx":
            flags = ["--import", f"file://{quote(runtime.loader)}/dist/loader.mjs"]
            style = "module" if "import.meta" in code else "tsx"
            code += "\nexport {};"  # Else a mention of `module` makes esbuild wrap it as CommonJS.
        elif runtime.kind == "ts-node":
            flags = ["--enable-source-maps"]
            style = runtime.loader
        elif runtime.kind == "node":
            action = "transform" if (22, 7) <= runtime.version < (26,) else "strip"
            flags = [f"--experimental-{action}-types", "--disable-warning=ExperimentalWarning"]
        return Launch([runtime.program, *flags, f"{BOOT}/node.cjs", file, style], {file: code})
