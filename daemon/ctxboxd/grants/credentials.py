"""The credential files that are hidden from jobs unless a grant opens them."""

import os
from collections.abc import Iterable

from ctxboxd.editors.table import EDITORS
from ctxboxd.grants.grant import Grant
from ctxboxd.grants.table import PRESETS
from ctxboxd.project.caller import Caller
from ctxboxd.support.files import is_within
from ctxboxd.support.variables import locate

_USUAL = (
    *(path for preset in PRESETS.values() for path in preset.files),
    *(path for editor in EDITORS.values() for path in editor.credentials),
    *("~/.ssh", "~/.gnupg", "~/.azure", "~/.oci", "~/.docker/config.json", "~/.config/containers/auth.json"),
    *("~/.password-store", "~/.local/share/keyrings", "~/.local/share/kwalletd", "~/Library/Keychains"),
    *("~/.pgpass", "~/.my.cnf", "~/.vault-token", "~/.terraform.d/credentials.tfrc.json", "~/.s3cfg"),
    *("~/.config/op", "~/.config/rclone", "~/.config/hub", "~/.config/glab-cli", "~/.config/sops"),
    *("~/.gem/credentials", "~/.cache/huggingface/token"),
    *("~/.mozilla", "~/.config/google-chrome", "~/.config/chromium", "~/Library/Cookies"),
)


def credential_paths(known: Iterable[Grant], caller: Caller, workspace: str) -> list[str]:
    """Real paths of the usual credential files that exist, and of the files of the `known` grants."""
    entries = {*_USUAL, *(path for grant in known for path in grant.files)}
    located = sorted(set(locate(entries, caller.env, caller.home)))
    real = [os.path.realpath(path) for path in located if os.access(path, os.F_OK)]
    # A variable that points at HOME or the project doesn't make all of it a credential.
    return [path for path in real if not is_within(caller.home, path) and not is_within(workspace, path)]
