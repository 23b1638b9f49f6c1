import json
import plistlib
import re
import socket
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxbox.paths import Paths
from ctxboxd.cli.service import launch_agent
from ctxboxd.editors import jsonc
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.installer import apply_edits, plan_edits, registrations_for
from ctxboxd.editors.settings import parse_settings
from harness import CTXBOX, wait_until

THEIRS = '\ufeff// mine\r\n{\r\n\t"theme": "dark", /* why */\r\n\t"mcpServers": {},\r\n\t"hooks": {"PreToolUse": [{"command": "a"}]}, // end\r\n}\r\n'


def tree(box):
    return {path: path.is_file() and path.read_bytes() for top in (box.home, box.project) for path in top.rglob("*")}


@pytest.mark.slow
def test_vs_codes_remote_server_is_told_too(box):
    remote = box.home / ".vscode-server/data/User/mcp.json"
    assert box.cli("install", "vscode").returncode == 0 and not (box.home / ".vscode-server").exists()
    box.write(remote, '{"servers": {"mine": {}}}')
    assert box.cli("install", "vscode").returncode == 0
    assert json.loads(remote.read_text())["servers"].keys() == {"mine", "ctxbox"}
    assert box.cli("uninstall", "vscode").returncode == 0 and remote.read_text() == '{"servers": {"mine": {}}}'


@pytest.mark.slow
@pytest.mark.parametrize("editor", EDITORS)
def test_install_can_be_repeated_and_undone(box, editor):
    for scope, existing in (([], False), (["--project"], False), ([], True)):
        for item in registrations_for(editor, None, box.env, str(box.home)) if existing else ():
            if not item.script:
                box.write(
                    item.file, '# mine\nmodel = "a"\n[mcp_servers.b]\ncommand = "b"' if "toml" in item.file else THEIRS
                )
        before = tree(box)
        assert "ctxbox" in box.cli("install", editor, "--dry-run", *scope).stdout and tree(box) == before
        assert box.cli("install", editor, *scope).returncode == 0
        installed = tree(box)
        assert "wrote" not in box.cli("install", editor, *scope).stdout and tree(box) == installed != before
        assert box.cli("uninstall", editor, *scope).returncode == 0
        assert tree(box) == before


def test_a_file_that_cannot_be_parsed_leaves_all_untouched(box):
    box.write(box.home / ".claude/settings.json", '{"a": ')
    before = tree(box)
    done = box.cli("install", "claude-code")
    assert done.returncode == 1 and "settings.json" in done.stderr and tree(box) == before


def test_the_installed_hook_command_works_and_doctor_sees_it(box):
    box.cli("install", "claude-code")
    settings = json.loads((box.home / ".claude/settings.json").read_text())
    command = settings["hooks"]["SessionStart"][0]["hooks"][0]["command"]
    assert (
        "ctx_execute" in box.sh(command, input='{"hook_event_name": "SessionStart"}') and "permissions" not in settings
    )
    assert "editors     claude-code: hook last fired 2" in box.cli("doctor").stdout
    assert "claude-code --project" not in box.call("doctor", {"runtimes": False}, cwd=box.home)["text"]
    assert box.sh(command.replace("__main__.py", "deleted.py")) == ""


@pytest.mark.slow
def test_installing_again_keeps_the_order_of_hooks_and_the_users_limits_on_the_server(box):
    box.cli("install", "codex")
    file, settings = box.home / ".codex/hooks.json", box.home / ".codex/config.toml"
    hooks = json.loads(file.read_text())
    hooks["hooks"]["PreToolUse"].append({"hooks": [{"type": "command", "command": "mine"}]})
    file.write_text(json.dumps(hooks).replace("hook codex", "hook gemini"))
    settings.write_text(settings.read_text().replace("command =", 'disabled_tools = ["ctx_undo"]\ncommand ='))
    box.approve("codex")
    assert json.loads(file.read_text()) == hooks and 'disabled_tools = ["ctx_undo"]' in settings.read_text()
    assert "trusted again" in box.cli("uninstall", "codex").stdout


def test_the_step_that_is_left_is_named(box):
    assert "trust the new hooks" in box.cli("install", "codex").stdout.splitlines()[-1]
    report = box.call("doctor", {"runtimes": False})["text"]
    assert "codex: hook never fired" in report and "trust the new hooks" in report


def test_the_opencode_plugin(box):
    box.configure({"policy.deny": ["Bash(shipit *)"]})
    box.cli("install", "opencode")
    box.write("plugin.mjs", (box.home / ".config/opencode/plugins/ctxbox.js").read_text())
    script = """const hooks = await (await import("./plugin.mjs")).Ctxbox({directory: process.cwd()});
const call = {tool: "bash", sessionID: "s", args: {command: "shipit a"}}, result = {output: "line\\n".repeat(9000)};
await hooks["tool.execute.before"](call, call).catch(error => console.log(error.message));
await hooks["tool.execute.after"](call, result); console.log(result.output)"""
    printed = box.command(box.which("node"), box.write("test.mjs", script)).stdout
    assert "Bash(shipit *)" in printed and "run:1" in printed


@pytest.mark.slow
def test_the_official_typescript_client(box):
    sdk = Path(box.which("tsx")).resolve().parents[2] / "@modelcontextprotocol/sdk/dist/esm"
    script = f"""import {{Client}} from "{sdk}/client/index.js"; import {{StdioClientTransport}} from "{sdk}/client/stdio.js";
const client = new Client({{name: "test", version: "1"}}); let beats = 0;
await client.connect(new StdioClientTransport({{command: "{CTXBOX}", args: ["mcp"], env: process.env}}));
const call = {{name: "ctx_execute", arguments: {{language: "sh", code: "sleep 1; echo 42"}}}};
const result = await client.callTool(call, undefined, {{onprogress: () => beats++}});
console.log((await client.listTools()).tools.length, result.content[0].text.trim(), beats > 0); await client.close()"""
    if not sdk.exists():
        box.which("@modelcontextprotocol/sdk, beside tsx,")
    done = box.command("node", box.write("client.mjs", script))
    assert done.stdout == "10 42 true\n", done.stderr


@pytest.mark.slow
def test_systemd_units_verify_and_socket_activation_works(box):
    box.which("systemd-analyze")
    box.stub("systemctl", 'echo "$@" >> ~/asked')
    box.env["CTXBOX_HOME"] = str(box.root / 'a b%"c')
    assert box.cli("service", "install").returncode == 0 and "enable --now" in (box.home / "asked").read_text()
    units = list((box.home / ".config/systemd/user").iterdir())
    checked = box.command("systemd-analyze", "--user", "verify", *units, env={"XDG_RUNTIME_DIR": str(box.root)})
    assert checked.returncode == 0 and "ctxbox.s" not in checked.stderr, checked.stderr
    path = Paths(box.env).socket
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(box.root / "notify"))
        passed = ["-E", "CTXBOX_HOME", "-E", "HOME", "-E", f"NOTIFY_SOCKET={box.root}/notify"]
        service = box.start("-l", path, *passed, sys.executable, "-m", "ctxboxd", program="systemd-socket-activate")
        wait_until(Path(path).exists)
        assert box.ok("shell", "echo ok") == "ok" and box.pid == service.pid and manager.recv(99) == b"READY=1"
    service.terminate()
    assert service.wait(20) == 0 and Path(path).exists()
    box.cli("service", "uninstall")
    assert not any(unit.exists() for unit in units)


def test_uninstalling_the_service_names_only_the_files_that_were_there(box):
    for manager in ("systemctl", "launchctl"):
        box.stub(manager, 'echo "$@" >> ~/asked')
    assert box.cli("service", "uninstall").stdout == "The service was not installed.\n"
    assert not (box.home / "asked").exists()
    unit, *_ = json.loads(box.cli("service", "install", "--dry-run", "--json").stdout)["files"]
    box.write(unit, "a unit")
    result = json.loads(box.cli("service", "uninstall", "--json").stdout)
    assert (result["text"], result["files"]) == (f"removed {unit}", [unit]) and not Path(unit).exists()


def test_the_launch_agent_parses():
    agent = plistlib.loads(launch_agent("/a <b>/python", "/s & t", "/log", {})["ctxbox.plist"].encode())
    assert agent["ProgramArguments"][0] == "/a <b>/python"
    assert agent["Sockets"]["Listener"] == {"SockPathName": "/s & t", "SockPathMode": 0o600}


def test_completion(box):
    script = 'eval "$(ctxbox completion bash)"; COMP_WORDS=(ctxbox install cl); COMP_CWORD=2; _ctxbox; echo $COMPREPLY'
    assert box.command("bash", "-c", script).stdout == "claude-code\n"


@given(st.dictionaries(st.text("ab/", max_size=2), st.integers() | st.text('/*",}')), st.sampled_from([None, 2, "\t"]))
def test_adding_then_removing_gives_the_same_text(members, indent):
    text = f"// note\n{json.dumps(members, indent=indent)} /* end */"
    added = jsonc.add(text, [], "ours", {"a": [1]})
    assert jsonc.get(added, []) == members | {"ours": {"a": [1]}} and jsonc.remove(added, ["ours"]) == text
    for key in members:
        assert key not in jsonc.get(jsonc.remove(added, [key]), [])


@pytest.mark.parametrize("editor", EDITORS)
@pytest.mark.parametrize("installing", [False, True])
def test_comments_that_were_written_after_installing_stay(tmp_path, editor, installing):
    def apply(items, installing):
        apply_edits(plan_edits(items, str(tmp_path), installing), str(tmp_path), installing)

    items = registrations_for(editor, None, {}, str(tmp_path), ("", "/project"))
    apply(items, installing=True)
    comments = {}
    for file in (Path(item.file) for item in items if item.script is None):
        mark = "#" if file.suffix == ".toml" else "//"
        lines = file.read_text().splitlines()
        file.write_text("".join(f'{line} {mark} <{at}a>\n{mark} "<{at}b>": {{}},\n' for at, line in enumerate(lines)))
        comments[file] = re.findall(r"<\d+[ab]>", file.read_text())
    apply(
        registrations_for(editor, None, {"CTXBOX_HOME": "/moved"}, str(tmp_path)) if installing else items, installing
    )
    for file, written in comments.items():
        assert sorted(re.findall(r"<\d+[ab]>", file.read_text())) == sorted(written)
        assert ("ctxbox" in str(parse_settings(file.name, file.read_text()))) == installing
