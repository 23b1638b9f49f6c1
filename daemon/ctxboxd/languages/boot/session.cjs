// Runs a JavaScript session on Node or Bun: one call after another. Its arguments are the folder of their files, and
// the outbox. Each call is a generator that languages/javascript_calls.py has made of the script.
"use strict";
const EventEmitter = require("events");
const fs = require("fs");
const Module = require("module");
const { pathToFileURL } = require("url");
const vm = require("vm");
require("./globals.cjs");
const modules = require("./session_modules.cjs");
const values = require("./session_values.cjs");

const [inputs] = process.argv.splice(2);
// The daemon sends each call's name on this descriptor, and gets back the exit code and the working directory.
const CONTROL = 3;
// Making a step interruptible starts a thread, which would slow down a long loop of awaits.
const MAX_INTERRUPTIBLE_STEPS = 2000;
// A call's work is done when the event loop is empty. An open handle, such as a server, keeps it from emptying. So
// a call waits for a limited time, and for a shorter one once such a handle has been seen.
const DRAIN_MS = 1500, SHORT_DRAIN_MS = 30;
const { setTimeout, clearTimeout, setInterval, setImmediate, console } = globalThis;
const exit = process.exit.bind(process);
const turn = () => new Promise((resolve) => setImmediate(resolve));
const Immediate = setImmediate(() => {}).constructor;
const pipes = () => [1, 2].map((number) => fs.fstatSync(number).ino).join();
const ownPipes = pipes();
for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);

// The call that is running. Its `end` takes the exit code.
let call = null;
const EXIT_REQUEST = Symbol("process.exit");

function fail(error) {
  if (error === EXIT_REQUEST) return;
  if (error?.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED") return call?.end(130);
  if (typeof error?.stack === "string") {
    const frames = error.stack.split("\n").filter((line) => !/^\s+at .*(session\w*\.cjs|node:vm|evalmachine)/.test(line));
    Reflect.set(error, "stack", frames.join("\n"));
  }
  console.error(error);
  call?.end(1);
}
process.on("uncaughtException", fail).on("unhandledRejection", fail).on("SIGINT", () => call?.end(130));
process.exit = (code) => {
  call?.end(Number(code ?? process.exitCode ?? 0));
  globalThis.ctxbox$leave = () => {
    throw EXIT_REQUEST;
  };
  ctxbox$leave();
};
// As with a real exit, no handler may catch the request. The script's `catch` clauses begin with ctxbox$leave,
// which throws it again.
const { catch: caught } = Promise.prototype;
Promise.prototype.catch = function (handle) {
  if (typeof handle !== "function") return caught.call(this, handle);
  return caught.call(this, (error) => (error === EXIT_REQUEST ? Promise.reject(error) : handle(error)));
};

// A script may declare a name that the runtime has too, such as URL. That must not replace it for libraries, so
// such a name is declared in a nested scope.
const EVALUATOR = "(function (ctxbox$code) { return eval(ctxbox$code) })";
const builtIn = new Set(Object.getOwnPropertyNames(globalThis));
let evaluate = vm.runInThisContext(EVALUATOR);
function declare(name) {
  if (builtIn.delete(name)) evaluate = evaluate(`let ${name}; ${EVALUATOR}`);
  else if (!(name in globalThis)) globalThis[name] = undefined;
}

function importer(here) {
  if (process.versions.bun) return async (name, options) => import(Bun.resolveSync(name, process.cwd()), options);
  const beside = new Module(here);
  beside._compile("module.exports = (name, options) => import(name, options)", here);
  return (name, options) =>
    beside.exports(name, options).catch((error) => {
      if (error.code !== "ERR_MODULE_NOT_FOUND") throw error;
      return import(pathToFileURL(Module.createRequire(here).resolve(name)).href, options);
    });
}

let input;
function openInput(path) {
  input?.removeAllListeners().pause();
  input = undefined;
  try {
    fs.closeSync(0);
  } catch {
    // A script has closed it.
  }
  fs.openSync(fs.existsSync(path) ? path : "/dev/null", "r");
  const get = () => (input ??= fs.createReadStream(null, { fd: 0, autoClose: false }));
  Object.defineProperty(process, "stdin", { get, configurable: true });
}

// Sets the globals that a file would have, and returns the arguments of the call's generator.
function prepareCall(own) {
  const here = `${process.cwd()}/ctxbox_script.js`;
  const module = { exports: {}, filename: here };
  const load = Module.createRequire(here), dynamicImport = importer(here);
  const require = (name) => (Module.isBuiltin?.(name) || modules.unloadChanged(), load(name));
  Object.assign(require, { resolve: load.resolve, cache: load.cache, extensions: load.extensions, main: module });
  const asInAFile = { require, module, exports: module.exports, __filename: here, __dirname: process.cwd() };
  Object.assign(globalThis, asInAFile, { ctxbox$leave: undefined });
  const timed = (start, waits) =>
    Object.defineProperties((work, ...rest) => {
      const timer = start((...given) => (own.timeouts.delete(timer), work(...given)), ...rest);
      own.timers.add(timer);
      if (waits) own.timeouts.add(timer);
      return timer;
    }, Object.getOwnPropertyDescriptors(start));
  const helpers = {
    import: async (name, options) => (modules.beforeImport(name), dynamicImport(name, options)),
    meta: { url: pathToFileURL(here).href, filename: here, dirname: process.cwd(), main: true },
    awaited: (value) => value,
    having(names, imported) {
      const missing = names.find((name) => !(name in imported));
      if (missing) throw new SyntaxError(`The requested module has no export named '${missing}'`);
      return imported;
    },
    named: (work, value) => Object.defineProperty(work, "name", { value }),
    dropped(value) {
      const isChild = value instanceof EventEmitter && value.stdio && value.exitCode === null;
      const ending = isChild ? new Promise((resolve) => value.once("close", resolve)) : value;
      if (ending instanceof Promise) own.promises.push(ending.catch(fail));
      return value;
    },
    last(isCall, value) {
      // A call that starts a timer, a stream, a server or a process is made for that, and not for its handle.
      const isHandle = isCall && (value instanceof EventEmitter || own.timers.has(value) || value instanceof Immediate);
      if (!isHandle) own.last = { value, isCall };
    },
  };
  return [helpers, timed(setTimeout, true), timed(setInterval, false)];
}

const isWaiting = (timer) => !timer._destroyed && timer.hasRef();
const hasRequests = () => process.getActiveResourcesInfo?.().some((kind) => /Req|ConnectWrap/.test(kind));

const keepAlive = setInterval(() => {}, 1 << 30); // A promise that never settles is then a timeout.
let hasOpenHandles = false;

// Waits for a call's timeouts, and for the promises and child processes that it neither awaited nor stored.
async function settled(own) {
  while (own.promises.length) await Promise.all(own.promises.splice(0));
  let wake, isEmpty = false;
  const onEmpty = () => {
    isEmpty = true;
    keepAlive.ref();
    setImmediate(wake);
  };
  process.once("beforeExit", onEmpty);
  keepAlive.unref();
  const drainMs = hasOpenHandles ? SHORT_DRAIN_MS : DRAIN_MS;
  for (let busyAt = Date.now(); !isEmpty && call === own && Date.now() - busyAt < drainMs; ) {
    await new Promise((resolve) => setTimeout((wake = resolve), 2).unref());
    if ([...own.timeouts].some(isWaiting) || hasRequests()) busyAt = Date.now();
  }
  keepAlive.ref();
  process.off("beforeExit", onEmpty);
  if (call !== own) return;
  if (!isEmpty && !hasOpenHandles) console.error("ctxbox: something is still open or not awaited, and goes on only during later calls");
  hasOpenHandles = !isEmpty;
}

async function run(path, own) {
  if (fs.existsSync(`${path}.cwd`)) process.chdir(fs.readFileSync(`${path}.cwd`, "utf8"));
  openInput(`${path}.stdin`);
  const { names, code } = JSON.parse(fs.readFileSync(`${path}.mjs`, "utf8"));
  const filename = `call-${path.split("/").pop()}.js`;
  new vm.Script(code, { filename }); // Unlike eval, this says where a syntax error is.
  names.forEach(declare);
  modules.beginCall(names, code);
  const steps = evaluate(`${code}\n//# sourceURL=${filename}`)(...prepareCall(own));
  for (let step = {}, count = 0; !step.done && call === own; count++) {
    const next = (globalThis.ctxbox$step = () => steps.next(step.value));
    step = await (count < MAX_INTERRUPTIBLE_STEPS ? vm.runInThisContext("ctxbox$step()", { breakOnSigint: true }) : next());
  }
  if (call === own) await settled(own);
  if (call === own && own.last) {
    const { value, isCall } = own.last;
    const result = isCall && value instanceof Promise ? await value : value;
    globalThis.ctxbox$step = () => values.show(result);
    if (call === own) vm.runInThisContext("ctxbox$step()", { breakOnSigint: true });
  }
  own.end(Number(process.exitCode ?? 0));
}

function runCall(path) {
  return new Promise((resolve) => {
    const own = (call = { timers: new Set(), timeouts: new Set(), promises: [] });
    own.end = (status) => {
      if (call !== own) return;
      call = null;
      keepAlive.ref();
      // What a call that ended early had scheduled must not go on in the next.
      if (status || [...own.timeouts].some(isWaiting)) own.timers.forEach((timer) => clearTimeout(timer));
      resolve(status & 255);
    };
    run(path, own).catch((error) => call === own && fail(error));
  });
}

function hasLostOutput() {
  try {
    return pipes() !== ownPipes || process.stdout.writableEnded || process.stderr.writableEnded;
  } catch {
    return true;
  }
}

function directory() {
  try {
    return process.cwd();
  } catch {
    return "";
  }
}

function nextCall() {
  for (const buffer = Buffer.alloc(100); ; ) {
    try {
      return buffer.toString("utf8", 0, fs.readSync(CONTROL, buffer)).trim();
    } catch (error) {
      if (error.code !== "EINTR") throw error;
    }
  }
}

(async () => {
  for (let name; (name = nextCall()); ) {
    // An interrupt that came too late for the last call is received here, and dropped.
    await turn().then(turn);
    process.exitCode = 0;
    const status = await runCall(`${inputs}/${name}`);
    await turn();
    if (hasLostOutput()) exit(status);
    modules.endCall(directory()).forEach(values.addNote);
    fs.writeSync(CONTROL, `${status} ${directory()}\n\0`);
  }
  exit(0);
})();
