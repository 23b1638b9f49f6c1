// Written by `ctxbox install opencode`. It forwards events; the ctxbox daemon decides.
import { ChildProcess, execFile } from "node:child_process";

const [program, ...leading] = ["ctxbox"];

// When a command prints a lot and exits at once, opencode loses some of the output, even from the file
// that it saves. So this keeps a copy of what each shell call's pipes deliver, and changes nothing.
const MOST_COPIED = 6 << 20;
const MOST_CALLS = 50;
// This variable ties a process to its call, and is taken out again before the command starts.
const CALL = "CTXBOX_OPENCODE_CALL";
const copies = new Map();

const takeCall = (options) => {
  let call = options.env?.[CALL];
  delete options.env?.[CALL];
  for (const key of Reflect.ownKeys(options)) {
    const value = options[key];
    if (key === "envPairs") {
      call ??= value.find((pair) => pair.startsWith(`${CALL}=`))?.slice(CALL.length + 1);
      options.envPairs = value.filter((pair) => !pair.startsWith(`${CALL}=`));
    } else if (typeof key === "symbol" && value?.[CALL]) {
      delete value[CALL]; // Bun keeps the environment under a key of its own.
    }
  }
  return call;
};

const copyOutput = (child, call) => {
  const copy = { pieces: [], size: 0 };
  for (const stream of [child.stdout, child.stderr]) {
    // A listener of our own would start the flow before opencode is ready for it.
    const emit = stream.emit;
    stream.emit = function (name, data) {
      if (name === "data" && (copy.size += data.length) <= MOST_COPIED) copy.pieces.push(Buffer.from(data));
      return emit.apply(this, arguments);
    };
  }
  // A call that is cancelled has no second event to take its copy away.
  if (copies.size >= MOST_CALLS) copies.delete(copies.keys().next().value);
  copies.set(call, copy);
};

const quietly = (work) => {
  try {
    return work();
  } catch {
    return undefined; // The saved file will have to do.
  }
};

const spawn = ChildProcess.prototype.spawn;
ChildProcess.prototype.spawn = function (options) {
  const call = quietly(() => takeCall(options));
  const result = spawn.apply(this, arguments);
  if (call) quietly(() => copyOutput(this, call));
  return result;
};

const shellResponse = ({ output, metadata }, copy) => {
  const whole = copy?.size <= MOST_COPIED ? Buffer.concat(copy.pieces).toString() : "";
  return {
    output,
    exit_code: metadata?.exit,
    outputPath: metadata?.outputPath,
    size: copy?.size,
    whole: whole.length > output?.length || (whole && metadata?.truncated) ? whole : undefined,
  };
};

// Each of our tools, with the editor's permissions whose work it can do.
const SCRIPTS = ["bash", "edit", "read"];
const PERMISSIONS = {
  ctxbox_ctx_execute: SCRIPTS,
  ctxbox_ctx_execute_file: SCRIPTS,
  ctxbox_ctx_batch_execute: SCRIPTS,
  ctxbox_run_python: SCRIPTS,
  ctxbox_run_javascript: SCRIPTS,
  ctxbox_ctx_read: ["read"],
  ctxbox_ctx_index: ["read"],
  ctxbox_ctx_search: ["read"],
  ctxbox_ctx_undo: ["edit"],
  ctxbox_ctx_fetch_and_index: ["webfetch"],
};

const covers = (name, tool) => new RegExp(`^${name.replace(/[^\w*?]/g, "\\$&").replace(/[*?]/g, ".$&")}$`).test(tool);

// Where the user is asked before every command, edit, read or fetch, they are asked before our tool for it too.
const askLikewise = (own, shared) => {
  if (!own || typeof own !== "object") return;
  const rules = [shared, own].flatMap((each) => Object.entries(typeof each === "string" ? { "*": each } : (each ?? {})));
  for (const [tool, names] of Object.entries(PERMISSIONS)) {
    const isDecided = rules.some(([name, action]) => covers(name, tool) && (name !== "*" || action !== "allow"));
    if (!isDecided && names.some((name) => (own[name]?.["*"] ?? own[name]) === "ask")) own[tool] = "ask";
  }
};

export const Ctxbox = async ({ directory, client }) => {
  // For each session: whether it began in this process, whether it is a subagent's, and what it was told.
  const sessions = new Map();
  const agentNames = new Map();
  let shell;
  const sessionOf = async (id) => {
    if (!sessions.has(id)) {
      const found = await client?.session.get({ path: { id } }).catch(() => undefined);
      if (!sessions.has(id)) sessions.set(id, { source: "resume", parent: found?.data?.parentID });
    }
    return sessions.get(id);
  };

  // The rules of the session's agent, as the editor has merged them. Without them the daemon reads the settings files.
  const permissionsOf = async (id) => {
    try {
      const [agents, session] = await Promise.all([client.app.agents(), client.session.get({ path: { id } })]);
      const agent = agents.data.find(({ name }) => name === agentNames.get(id));
      return [...agent.permission, ...(session.data.permission ?? [])];
    } catch {
      return undefined;
    }
  };

  // Whatever goes wrong, the answer is "no opinion".
  const ask = async (name, id, rest) => {
    try {
      const agent_id = (await sessionOf(id)).parent && id;
      const event = JSON.stringify({ hook_event_name: name, session_id: id, agent_id, cwd: directory, shell, ...rest });
      const printed = await new Promise((resolve) => {
        const options = { cwd: directory, timeout: 10000 };
        const child = execFile(program, [...leading, "hook", "opencode"], options, (_error, out) => resolve(out));
        child.stdin.on("error", () => {});
        child.stdin.end(event);
      });
      return JSON.parse(printed);
    } catch {
      return {};
    }
  };

  return {
    config: async (config) => {
      shell = config.shell;
      for (const agent of Object.values(config.agent ?? {})) askLikewise(agent?.permission, config.permission);
      askLikewise(config.permission);
    },
    "chat.params": async ({ sessionID, agent }) => {
      const name = agent?.name ?? agent;
      // These agents work beside the session's own, and call no tools.
      if (!["title", "summary", "compaction"].includes(name)) agentNames.set(sessionID, name);
    },
    event: async ({ event: { type, properties } }) => {
      if (type === "session.created") sessions.set(properties.info.id, { source: "startup", parent: properties.info.parentID });
      if (type === "session.deleted") await ask("SessionEnd", properties.info.id, {});
      if (type === "session.compacted") {
        const session = sessions.get(properties.sessionID);
        if (session) Object.assign(session, { source: "compact", opening: undefined });
      }
    },
    "experimental.chat.system.transform": async ({ sessionID }, { system }) => {
      const session = sessionID && (await sessionOf(sessionID));
      // A subagent may not have our tools.
      if (!session || session.parent) return;
      session.opening ??= ask("SessionStart", sessionID, { source: session.source });
      const { context } = await session.opening;
      if (context) system.push(context);
    },
    "chat.message": async ({ sessionID }) => {
      await ask("UserPromptSubmit", sessionID, {});
    },
    "tool.execute.before": async ({ tool, sessionID, callID }, { args }) => {
      const permissions = tool in PERMISSIONS ? await permissionsOf(sessionID) : undefined;
      const call = { tool_name: tool, tool_input: args, tool_use_id: callID, permissions };
      const { deny } = await ask("PreToolUse", sessionID, call);
      if (deny) throw new Error(deny);
    },
    "shell.env": async ({ sessionID, callID }, { env }) => {
      if (callID) env[CALL] = `${sessionID}/${callID}`;
      if (!sessionID || !/\/ctxbox(-\w{8})?\/(ba|z)sh$/.test(shell)) return;
      // A subagent's commands share the sandbox of the conversation that started it.
      let conversation = sessionID;
      for (let parent; (parent = (await sessionOf(conversation)).parent); ) conversation = parent;
      Object.assign(env, { CTXBOX_CONVERSATION: conversation, CTXBOX_PROJECT: directory });
    },
    "tool.execute.after": async ({ tool, sessionID, callID, args }, result) => {
      const copy = copies.get(`${sessionID}/${callID}`);
      copies.delete(`${sessionID}/${callID}`);
      if (!result) return;
      const isServers = Array.isArray(result.content);
      const response = isServers ? { content: result.content, isError: result.isError } : shellResponse(result, copy);
      const call = { tool_name: tool, tool_input: args, tool_use_id: callID };
      const answer = await ask("PostToolUse", sessionID, { ...call, tool_response: response });
      if (isServers) {
        if (answer.output) result.content = [{ type: "text", text: answer.output }];
        if (answer.context) result.content.push({ type: "text", text: answer.context });
      } else if (typeof result.output === "string") {
        result.output = [answer.output ?? result.output, ...(answer.context ? [answer.context] : [])].join("\n");
      }
    },
  };
};
