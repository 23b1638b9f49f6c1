"""JavaScript, on Bun or Node."""

import json
import os
import re
from collections.abc import Iterator
from urllib.parse import quote

from ctxboxd.languages.language import BOOT, Language, Launch, Script, UserPin
from ctxboxd.languages.runtime import Runtime, RuntimeSearch
from ctxboxd.languages.syntax import BACKTICK, BARE, ONE_LINE, SLASHES, Syntax

NODE_PROBE = ["-p", "JSON.stringify([process.execPath,process.versions.node,process.env])"]
# Bun would otherwise download what a script imports, and read .env into its variables.
_BUN_FLAGS = ("--no-install", "--env-file=/dev/null")
_CHILD_PROCESS = re.compile(r"\b(\w++) (?:= require\(|from )['\"](?:node:)?child_process")
_READ_AT_START = {
    "node": ("node_modules", "package.json"),
    "tsx": ("node_modules", "package.json", "tsconfig.json"),
    # Bun also lists the directory.
    "bun": ("node_modules", "package.json", "tsconfig.json", "bunfig.toml", "."),
}


def _imported_calls(code: str) -> Iterator[str]:
    """Yields patterns for calls through the script's own names for child_process."""
    for alias in _CHILD_PROCESS.findall(code)[:3]:
        yield rf"\b{alias}\.(?:exec|spawn)\s*\("


class NodeOrBunLanguage(Language):
    """What JavaScript and TypeScript share."""

    pins = (".node-version", ".nvmrc")
    project_folders = ("node_modules/.bin",)
    user_pins = (
        UserPin("NODENV_ROOT", ".nodenv", "version"),
        UserPin("VOLTA_HOME", ".volta", "tools/user/platform.json"),
    )
    syntax = Syntax(
        call=r"(?:\b(?:execSync|execFileSync|spawnSync|execFile|execAsync|execa(?:Sync|Command)?)"
        rf"|(?:\b(?:child_process|childProcess|cp|Bun)\.|{BARE})(?:exec|spawn)"
        r"""|\brequire\(['"](?:node:)?child_process['"]\)\.(?:exec|spawn))\s*\(|(?<![\w'"])\$(?=`)""",
        comment=SLASHES,
        string=f"{ONE_LINE}|{BACKTICK}",
        interpolation=r"\$\{[^}]{0,500}\}",
        interpolating="`",
        interpreter="node|bun|tsx|deno",
        code_flag="-e|-p|--eval|--print|eval",
        imported_calls=_imported_calls,
    )

    def examine(self, search: RuntimeSearch, kind: str, program: str) -> Runtime | None:
        return search.identify(kind, program, NODE_PROBE) if kind == "node" else Runtime(kind, program)

    def launch(self, script: Script) -> Launch:
        file = script.file(self.suffix)
        code = script.code
        if script.runtime.kind == "bun":
            return Launch([script.runtime.program, *_BUN_FLAGS, f"{BOOT}/bun.cjs", file], {file: code})
        if "import.meta" in code:
            here = f"{script.cwd}/{os.path.basename(file)}"
            meta = {"url": f"file://{quote(here)}", "filename": here, "dirname": script.cwd, "main": True}
            code = f"Object.assign(import.meta,{json.dumps(meta)});{re.sub('^#!', '//', code)}"
        return self.launch_on_node(script, file, code)

    def launch_on_node(self, script: Script, file: str, code: str) -> Launch:
        style = "module" if script.is_plain else "any"
        return Launch([script.runtime.program, f"{BOOT}/node.cjs", file, style], {file: code})

    def standby_variables(self, runtime: Runtime, env: dict[str, str]) -> dict[str, str] | None:
        return {} if runtime.kind in _READ_AT_START else None

    def read_at_start(self, runtime: Runtime, env: dict[str, str], cwd: str) -> list[str]:
        return [f"{cwd}/{name}" for name in _READ_AT_START[runtime.kind]]


class JavaScript(NodeOrBunLanguage):
    name = "javascript"
    aliases = ("js", "node")
    suffix = ".mjs"
    programs = ("bun", "node")
    package = "Node.js (nodejs) or Bun"
    package_grant = "npm"
    has_sessions = True
    passed_variables = "NODE_PATH NODE_EXTRA_CA_CERTS NVM_DIR VOLTA_HOME FNM_DIR BUN_INSTALL NODENV_ROOT NODENV_VERSION"
    tool_variables = {"npm_config_update_notifier": "false"}
    offline_variables = {"npm_config_offline": "true", "pnpm_config_offline": "true"}

    def launch_session(self, script: Script) -> Launch:
        flags = _BUN_FLAGS if script.runtime.kind == "bun" else ()
        return Launch([script.runtime.program, *flags, f"{BOOT}/session.cjs", script.inputs, script.outbox], {})

    def session_code(self, code: str) -> str:
        from ctxboxd.languages.javascript_calls import rewrite_for_session

        return rewrite_for_session(code)

    def statements_to_remember(self, code: str) -> dict[str, str]:
        return {alias: f'{alias} = require("child_process")' for alias in _CHILD_PROCESS.findall(code)}

    def project_tools(self, search: RuntimeSearch) -> list[str]:
        return search.upwards("node_modules/.bin")

    def proxy_variables(self, env: dict[str, str]) -> dict[str, str]:
        boot = BOOT.replace("\\", "\\\\").replace('"', '\\"')
        options = f'--require "{boot}/proxy.cjs" {env.get("NODE_OPTIONS", "")}'
        return {"NODE_USE_ENV_PROXY": "1", "NODE_OPTIONS": options.strip()}
