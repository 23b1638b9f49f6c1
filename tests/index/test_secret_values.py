"""A folder's index keeps a settings file, and none of the secrets in it."""

import sqlite3
from contextlib import closing

import pytest

from ctxboxd.index.secret_values import mask_secrets

TOKEN = "ghp_" + "Zq7" * 12


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".mcp.json", '{"env": {"GITHUB_TOKEN": "hunter2", "kept": 1}}'),
        ("token.json", '{"refresh_token":\n  "1//hunter2", "kept": 1}'),
        ("a.json", '{"headers": {"Authorization": "Bearer hunter2"}, "kept": 1}'),
        ("a.json", '{"args": ["--api-key", "hunter2", "--token=hunter2", "kept"]}'),
        ("a.json", '{"url": "https://kept.test/?api_key=hunter2&a=b", "db": "Host=a;Password=hunter2;"}'),
        ("a.json", '{"apiKeys": ["hunter2", "hunter2"], "kept": {"key": "apiToken", "value": "hunter2"}}'),
        ("a.json", '{"kept": "hunter2Zq7xK9mP2vL8nR4tY6wB3"}'),
        ("a.yml", "db:\n  password: my hunter2 # kept\n  url: postgres://me:hunter2@db/app\n"),
        ("a.yml", "password: a,b;hunter2&c}hunter2\nkept: 1\n"),
        ("a.yml", "environment:\n  - STRIPE_KEY=hunter2\n  - name: DB_PASS\n    value: hunter2\nkept: 1\n"),
        ("a.yml", "client_secret: |\n  hunter2\n  hunter2\ntokens:\n- hunter2\nkept: 1\n"),
        ("a.yml", "kind: Secret\ndata:\n  db: hunter2\n---\ndata:\n  a: kept\n"),
        ("a.toml", '[kept]\nsecret_key_base = \'hunter2\'\ntoken = """\nhunter2\n"""\n'),
        (".toolrc", "//kept.test/:_authToken=hunter2\n"),
        ("app.properties", "kept.datasource.password = hunter2\n"),
        ("web.config", '<kept><add key="ApiKey" value="hunter2"/><password>hunter2</password></kept>'),
        ("kept/api_token.txt", "hunter2\n"),
        ("a.py", f"kept = '{TOKEN}hunter2'\n"),
    ],
)
def test_a_secret_is_masked(name, text):
    masked = mask_secrets(name, text)
    assert "hunter2" not in masked and "kept" in name + masked and masked.count("\n") == text.count("\n")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("package.json", '{"jsonwebtoken": "^9.0.0", "author": "Ada", "key": "title", "max_tokens": 4096}'),
        ("en.json", '{"password": "Password", "resetPassword": "Reset your password"}'),
        ("ci.yml", "token: ${{ secrets.TOKEN }}\nid-token: write\nsecretName: tls\ntokenizer: bert\n"),
        (
            "api.yaml",
            "password:\n  type: string\ntokenUrl: https://a.test/token\nrun: testHttp2ServerWithTls13Enabled\n",
        ),
        ("config.example.json", '{"token": "your-token"}'),
        ("auth.py", 'token = read_token()\npassword = "default"\n'),
        ("setup.md", "Set `token: abcdef` for sk-learn-compatible-estimators.\n"),
    ],
)
def test_other_text_stays(name, text):
    assert mask_secrets(name, text) == text


@pytest.mark.slow
def test_no_hit_shows_a_secret_even_from_an_older_index(box):
    text = '{"mcpServers": {"github": {"env": {"GITHUB_TOKEN": "hunter2"}}}}\n'
    box.write(".mcp.json", text)
    box.call("ctx_index", {"path": "."})
    assert box.found("github") == [".mcp.json"] and not box.found("hunter2")
    assert "hunter2" in box.cli("read", ".mcp.json").stdout
    box.cli("daemon", "stop")
    [store] = box.data.glob("projects/*/knowledge.db")
    with closing(sqlite3.connect(store)) as db, db:
        db.execute("UPDATE chunks SET text = ?", (text,))
        db.execute("UPDATE places SET recipe = '2:500::'")
        db.execute("UPDATE documents SET digest = x'00'")
    shown = box.cli("search", "github").stdout
    assert "GITHUB_TOKEN" in shown and "hunter2" not in shown
