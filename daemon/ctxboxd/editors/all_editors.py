"""Every editor, by name. The names are listed in the client, whose hook must work without the daemon."""

import importlib

from ctxbox.hook import NO_OPINION
from ctxboxd.editors.editor import Editor

EDITORS: dict[str, Editor] = {
    name: importlib.import_module(f"ctxboxd.editors.{name.replace('-', '_')}").EDITOR for name in NO_OPINION
}
