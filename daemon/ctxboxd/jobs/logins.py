"""For each preset grant, the login and the hosts that the user's own tool and settings name."""

import glob
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_URL_HOST = r"https?://(?:[^/@\s]*@)?([\w.-]+(?::\d+)?)"


class Outside(NamedTuple):
    """The user's side of the sandbox."""

    env: dict[str, str]
    home: str
    # Gives a program's output, or "" if it is missing or fails.
    ask: Callable[..., str]
    # The text of the preset's files, but for those that a script could have written.
    settings: Callable[..., str]
    code: str


# Variables, and hosts.
Found = tuple[dict[str, str], list[str]]


def _gh(outside: Outside) -> Found:
    host = outside.env.get("GH_HOST", "github.com")
    is_public = host in ("github.com", "github.localhost")
    names = ("GH_TOKEN", "GITHUB_TOKEN") if is_public else ("GH_ENTERPRISE_TOKEN",)
    if any(map(outside.env.get, names)):
        return {}, [host]
    token = outside.ask("gh", "auth", "token", "--hostname", host).strip()
    return {names[0]: token} if token else {}, [host]


def _aws(outside: Outside) -> Found:
    names = {
        "AccessKeyId": "AWS_ACCESS_KEY_ID",
        "SecretAccessKey": "AWS_SECRET_ACCESS_KEY",
        "SessionToken": "AWS_SESSION_TOKEN",
    }
    if "AWS_ACCESS_KEY_ID" not in outside.env:
        with suppress(ValueError, AttributeError):
            answer = json.loads(outside.ask("aws", "configure", "export-credentials"))
            return {name: str(answer[key]) for key, name in names.items() if answer.get(key)}, []
    return {}, []


def _gcloud(outside: Outside) -> Found:
    token = outside.ask("gcloud", "auth", "print-access-token").strip()
    return {"CLOUDSDK_AUTH_ACCESS_TOKEN": token} if token else {}, []


def _kubectl(outside: Outside) -> Found:
    return {}, re.findall(
        rf"""server"?:\s*['"]?{_URL_HOST}""", outside.settings("~/.kube/config", "$KUBECONFIG")
    )


def _git(outside: Outside) -> Found:
    return {}, re.findall(_URL_HOST, outside.settings("~/.git-credentials", "~/.config/git/credentials"))


def _npm(outside: Outside) -> Found:
    scoped = re.findall(
        r"(?m)^[^#;\n]*registry\s*=.*", outside.settings("~/.npmrc", "$NPM_CONFIG_USERCONFIG")
    )
    return {}, re.findall(_URL_HOST, "\n".join([outside.ask("npm", "config", "get", "registry"), *scoped]))


def _pip(outside: Outside) -> Found:
    """An index may serve its files from another host, which only its own pages name."""
    if not re.search(r"\b(pip3?|uvx?|poetry|pdm|pipx|tox|twine)\b", outside.code):
        return {}, []
    pages = outside.ask(
        "pip3", "index", "versions", "pip", "-vv", "--no-input", "--disable-pip-version-check"
    )
    return {}, re.findall(rf"(?m)^\s*(?:Found link|Fetched page|Getting page) {_URL_HOST}", pages)


def _cargo(outside: Outside) -> Found:
    folder = outside.env.get("CARGO_HOME", f"{outside.home}/.cargo")
    indexes = glob.glob(f"{glob.escape(folder)}/registry/index/*-*/config.json")
    used = [os.path.basename(os.path.dirname(index)).rpartition("-")[0] for index in indexes]
    return {}, [*used, *re.findall(_URL_HOST, outside.settings(f"{folder}/config.toml", *indexes))]


DISCOVERIES = {
    "gh": _gh,
    "aws": _aws,
    "gcloud": _gcloud,
    "kubectl": _kubectl,
    "git": _git,
    "npm": _npm,
    "pip": _pip,
    "cargo": _cargo,
}
