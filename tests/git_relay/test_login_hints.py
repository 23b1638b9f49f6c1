"""A git failure over HTTP names the grant that has the user's login."""

import pytest

from harness import USER_WHO_SEES_OUR_PORTS, http_server


@pytest.mark.slow
def test_a_missing_login_names_its_grant(make_box):
    box = make_box(user=USER_WHO_SEES_OUR_PORTS)
    with http_server(lambda _: (401, {"WWW-Authenticate": 'Basic realm="git"'}, "")) as server:
        script, host = f"git ls-remote {server.url}/app", f"127.0.0.1:{server.port}"
        assert "ctxbox grant" not in box.run("shell", script).stdout
        stored = box.write(box.home / ".git-credentials", f"http://me:secret@127.0.0.1%3a{server.port}\n")
        assert "the user can run `ctxbox grant git`" in box.run("shell", script).stdout
        box.configure({"sandbox.network": "allow"})
        assert "no login here; the user can run `ctxbox grant git`" in box.run("shell", script).stdout
        stored.unlink()
        box.write(box.home / ".config/gh/hosts.yml", f"{host}:\n    user: me\n")
        assert "no login here; the user can run `ctxbox grant gh`" in box.run("shell", script).stdout
