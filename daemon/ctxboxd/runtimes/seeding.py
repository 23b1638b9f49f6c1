"""Lends the user's package caches to a project's own, for tools that can't use a read-only one."""

import os
import re

from ctxboxd.launcher.command import isolated_python

_NPM_FETCHES = re.compile(r"\bnpx\b|\bnpm\b.{0,60}\b(i|install|ci|add|update|exec|pack|view|cache)\b")


def seeding_commands(
    language: str, code: str, caller_env: dict[str, str], job_env: dict[str, str]
) -> list[list[str]]:
    """They run in the sandbox, because scripts can plant links in the project's cache."""
    home, pairs = job_env["HOME"], []
    if "np" in code and _NPM_FETCHES.search(code):
        theirs = caller_env.get("npm_config_cache") or caller_env.get("NPM_CONFIG_CACHE") or f"{home}/.npm"
        pairs.append(
            (f"{theirs}/_cacache", f"{job_env['npm_config_cache']}/_cacache", "content-v2", "index-v5")
        )
    theirs = caller_env.get("CARGO_HOME", f"{home}/.cargo")
    if "cargo" in code and job_env.get("CARGO_HOME", theirs) != theirs:
        shared = "bin,config.toml,credentials.toml,registry/cache"
        pairs.append((theirs, job_env["CARGO_HOME"], shared, "registry/index"))
    theirs = caller_env.get("GOMODCACHE") or caller_env.get("GOPATH", f"{home}/go").split(":")[0] + "/pkg/mod"
    if job_env.get("GOMODCACHE", theirs) != theirs and (
        language == "go" or re.search(r"\b(go|make)\b", code)
    ):
        pairs.append((theirs, job_env["GOMODCACHE"], "cache/download", ""))
    return [[*isolated_python("ctxboxd.launcher.mirror"), *pair] for pair in pairs if os.path.isdir(pair[0])]
