// Written by `ctxbox install opencode`. It forwards events; the ctxbox daemon decides.
import { execFile } from "node:child_process";

const [program, ...leading] = ["ctxbox"];

export const Ctxbox = async ({ directory }) => {
  // Whatever goes wrong, the answer is "no opinion".
  const ask = (name, session, rest = {}) =>
    new Promise((resolve) => {
      const options = { cwd: directory, timeout: 10000 };
      const child = execFile(program, [...leading, "hook", "opencode"], options, (_error, stdout) => {
        try {
          resolve(JSON.parse(stdout));
        } catch {
          resolve({});
        }
      });
      child.stdin.on("error", () => {});
      child.stdin.end(JSON.stringify({ hook_event_name: name, session_id: session, cwd: directory, ...rest }));
    });
  const openings = new Map();

  return {
    "tool.execute.before": async ({ tool, sessionID }, { args }) => {
      const { deny } = await ask("PreToolUse", sessionID, { tool_name: tool, tool_input: args });
      if (deny) throw new Error(deny);
    },
    "tool.execute.after": async ({ tool, sessionID, args }, result) => {
      const response = { output: result.output, exit_code: result.metadata?.exit };
      const answer = await ask("PostToolUse", sessionID, { tool_name: tool, tool_input: args, tool_response: response });
      if (answer.output) result.output = answer.output;
      if (answer.context && typeof result.output === "string") result.output += `\n${answer.context}`;
    },
    "experimental.chat.system.transform": async ({ sessionID }, { system }) => {
      if (!openings.get(sessionID)) openings.set(sessionID, (await ask("SessionStart", sessionID)).context);
      if (openings.get(sessionID)) system.push(openings.get(sessionID));
    },
    "experimental.session.compacting": async ({ sessionID }, output) => {
      const { context } = await ask("SessionStart", sessionID, { source: "compact" });
      if (context) output.context.push(context);
    },
  };
};
