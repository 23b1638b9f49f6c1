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

export const Ctxbox = async ({ directory, client }) => {
  // For each session: whether it began in this process, whether it is a subagent's, and what it was told.
  const sessions = new Map();
  const sessionOf = async (id) => {
    if (!sessions.has(id)) {
      const found = await client?.session.get({ path: { id } }).catch(() => undefined);
      if (!sessions.has(id)) sessions.set(id, { source: "resume", parent: found?.data?.parentID });
    }
    return sessions.get(id);
  };

  // Whatever goes wrong, the answer is "no opinion".
  const ask = async (name, id, rest) => {
    try {
      const agent_id = (await sessionOf(id)).parent && id;
      const event = JSON.stringify({ hook_event_name: name, session_id: id, agent_id, cwd: directory, ...rest });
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
    event: async ({ event: { type, properties } }) => {
      if (type === "session.created") sessions.set(properties.info.id, { source: "startup", parent: properties.info.parentID });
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
    "tool.execute.before": async ({ tool, sessionID }, { args }) => {
      const { deny } = await ask("PreToolUse", sessionID, { tool_name: tool, tool_input: args });
      if (deny) throw new Error(deny);
    },
    "shell.env": async ({ sessionID, callID }, { env }) => {
      if (callID) env[CALL] = `${sessionID}/${callID}`;
    },
    "tool.execute.after": async ({ tool, sessionID, callID, args }, result) => {
      const copy = copies.get(`${sessionID}/${callID}`);
      copies.delete(`${sessionID}/${callID}`);
      if (!result) return;
      const isServers = Array.isArray(result.content);
      const response = isServers ? { content: result.content, isError: result.isError } : shellResponse(result, copy);
      const answer = await ask("PostToolUse", sessionID, { tool_name: tool, tool_input: args, tool_response: response });
      if (isServers) {
        if (answer.output) result.content = [{ type: "text", text: answer.output }];
        if (answer.context) result.content.push({ type: "text", text: answer.context });
      } else if (typeof result.output === "string") {
        result.output = [answer.output ?? result.output, ...(answer.context ? [answer.context] : [])].join("\n");
      }
    },
  };
};
