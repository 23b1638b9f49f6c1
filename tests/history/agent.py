"""An agent that uses an editor's own tools, and sends the hook events that Claude Code would."""

import json
from contextlib import contextmanager
from itertools import count


class Agent:
    _ids = count(1)

    def __init__(self, box, session="s", cwd=None, env=None, **fields):
        """`fields` go into each event, as a subagent's `agent_id` does."""
        self.box, self.cwd, self.env = box, cwd or box.project, env
        self.fields = {"session_id": session, "cwd": str(self.cwd), **fields}
        # What the model was told after the last call.
        self.told = ""

    def event(self, name, **fields):
        payload = json.dumps({"hook_event_name": name, **self.fields, **fields})
        answer = self.box.cli("hook", "claude-code", input=payload, cwd=self.cwd, env=self.env).stdout
        return json.loads(answer)["hookSpecificOutput"].get("additionalContext", "") if answer.strip() else ""

    def prompt(self):
        self.event("UserPromptSubmit", prompt="go")

    def begin(self, tool, **arguments):
        call = {"tool_name": tool, "tool_input": arguments, "tool_use_id": f"call{next(self._ids)}"}
        self.event("PreToolUse", **call)
        return call

    def end(self, call, **fields):
        self.told = self.event("PostToolUse", **call, **{"tool_response": {"stdout": "", "stderr": ""}, **fields})
        return self.told

    @contextmanager
    def calling(self, tool, **arguments):
        call = self.begin(tool, **arguments)
        yield
        self.end(call)

    def shell(self, command):
        """Runs a command outside the sandbox, and returns what the model is told."""
        with self.calling("Bash", command=command):
            self.box.sh(command, cwd=self.cwd)
        return self.told

    def write(self, name, content, tool="Write"):
        with self.calling(tool, file_path=str(self.cwd / name)):
            self.box.write(self.cwd / name, content)
        return self.told
