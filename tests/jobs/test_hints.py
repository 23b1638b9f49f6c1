"""Hints name the narrowest fix, and stay away when nothing went wrong."""

from harness import USER_WHO_SEES_OUR_PORTS, http_server


def test_a_tools_own_folder_is_named_only_if_the_run_fails(each_backend):
    box = each_backend
    box.configure({"sandbox.overlayHome": False})
    box.write(box.home / ".config/other/settings")
    script = "mkdir -p ~/.config/plotter/fonts"
    assert "sandbox:" not in box.ok("shell", f"{script}; echo drawn")
    assert f"`ctxbox allow write {box.home}/.config/plotter/`" in box.run("shell", script).stdout
    assert "sandbox:" in box.ok("shell", "echo 42 > ~/result.txt; echo saved")


def test_a_closed_port_is_named_from_what_the_job_tried(make_box):
    box = make_box("bubblewrap", USER_WHO_SEES_OUR_PORTS)
    dial = "import socket\ntry: socket.create_connection(('127.0.0.1', int(open('port').read())))\n"
    dial += "except OSError: raise SystemExit('ConnectError')"
    box.write("pdm", dial)
    with http_server(lambda _: "") as server:
        box.write("port", str(server.port))
        assert f"`ctxbox allow host localhost:{server.port}`" in box.run("python", dial).stdout
        assert "`ctxbox grant pip`" in box.run("shell", "python3 pdm add first").stdout
        quoted = f"echo 'expected ECONNREFUSED {server.url}, see https://docs.test/'; mkdir ~/a 2>&-; /bin/false"
        assert "sandbox:" not in box.run("shell", quoted).stdout


def test_a_hidden_folder_is_named_once(bubblewrapped):
    box = bubblewrapped
    box.write("vault/key", "tamarind")
    box.configure({"policy.deny": ["Read(./vault/**)"]})
    listed = box.run("python", "import os; print(os.listdir('vault'))")
    assert listed.stdout == "[]\n" and listed.stderr.count("is hidden by") == 1
    failed = box.run("python", "open('vault' + '/key')").stdout
    assert failed.count("is hidden by") == 1 and "sandbox: " in failed
