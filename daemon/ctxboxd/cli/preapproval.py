"""`ctxbox install --approve`: the question, and the record by which the daemon knows that an approval stands."""

from collections.abc import Collection

from msgspec.structs import replace

from ctxbox.paths import Paths
from ctxboxd.cli.terminal import confirm
from ctxboxd.config.approvals import EVERYWHERE, Approval, read_approvals, update_approval
from ctxboxd.config.store import ConfigStore
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Surroundings
from ctxboxd.editors.installer import approving
from ctxboxd.editors.registration import APPROVED_TOOLS, Registration
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import Workspace


def ask(editor: Editor, place: str, caller: Caller, workspace: Workspace, paths: Paths) -> None:
    settings = ConfigStore(paths).for_workspace(workspace, caller, workspace.root).settings
    around = Surroundings(caller.env, caller.home, workspace.root, paths.data)
    rules = editor.bypassed_rules(around, settings.policy.inherit)
    network = (
        "the whole network" if settings.sandbox.network == "allow" else "the hosts that you allow or grant"
    )
    lines = [
        f"{editor.name} will call these without asking, in {'every project' if place == EVERYWHERE else place}:",
        f"  {', '.join(APPROVED_TOOLS)}",
        f"They run any script that ctxbox's rules allow, in its sandbox. It can change the project, read most of "
        f"your files and reach {network}.",
        "This doesn't approve fetching or undo. A run with no sandbox, or with the grant `all`, will be refused.",
        f"These rules of {editor.name} won't apply to them:",
        *(
            f"  {rule}"
            for rule in ["its prompt before a command or an edit, and any flag that forbids one", *rules]
        ),
        f"To deny a command or a path to scripts, add it to policy.deny in {paths.config_file}.",
    ]
    confirm("\n".join(lines), "Approve them?", "lets an agent run scripts without asking")


def record(config_dir: str, place: str, items: list[Registration], installation: str) -> None:
    added = dict.fromkeys((item.file for item in approving(items)), installation)
    update_approval(config_dir, place, lambda old: replace(old, preapproved=old.preapproved | added))


def recorded_places(config_dir: str) -> list[str]:
    return [place for place, approval in read_approvals(config_dir).items() if approval.preapproved]


def forget(config_dir: str, places: Collection[str], items: list[Registration]) -> None:
    files = {item.file for item in approving(items)}

    def without(old: Approval) -> Approval:
        return replace(
            old, preapproved={file: name for file, name in old.preapproved.items() if file not in files}
        )

    for place in set(places) & set(recorded_places(config_dir)):
        update_approval(config_dir, place, without)
