"""Installs and starts the tools that ctxbox is measured against."""

import os
import subprocess
import sys
from pathlib import Path

from harness import Wire

CONTEXT_MODE, SRT = "context-mode@1.0.169", "@anthropic-ai/sandbox-runtime@0.0.84"


def install(box, *packages):
    """Their node_modules. CTXBOX_PEERS names a folder to keep it in between runs."""
    version = subprocess.run(["node", "-p", "process.versions.node"], capture_output=True, text=True).stdout
    packages = packages or (CONTEXT_MODE, SRT)
    if CONTEXT_MODE in packages and [int(part) for part in version.split(".")[:2]] < [22, 5]:
        sys.exit("context-mode needs Node 22.5 or later, first on PATH")
    folder = Path(os.environ.get("CTXBOX_PEERS", box.root / "peers"))
    if not all((folder / "node_modules" / package.rpartition("@")[0]).exists() for package in packages):
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, *packages], check=True)
    return folder / "node_modules"


def shake_hands(wire):
    client = {"name": "bench", "version": "1"}
    wire.request("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client})
    wire.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
    assert wire.request("tools/list")["result"]["tools"]
    return wire


def context_mode(box, modules):
    """It checks for updates and edits settings as it starts, so it gets no network and a home of its own."""
    home = box.root / "peer-home"
    home.mkdir(exist_ok=True)
    env = {"HOME": str(home), "CLAUDE_PROJECT_DIR": str(box.project)}
    server = modules / "context-mode/server.bundle.mjs"
    process = box.start("--map-current-user", "--net", "node", server, program="unshare", env=env)
    return shake_hands(Wire(process.stdout, process.stdin, process))
