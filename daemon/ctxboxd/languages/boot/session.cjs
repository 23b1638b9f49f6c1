// Runs one call after another on Node or Bun. Its argument is the folder of their files.
// Each call is a generator that languages/javascript_calls.py has made of the script.
"use strict";
const fs = require("fs");
const Module = require("module");
const { pathToFileURL } = require("url");
const vm = require("vm");
require("./globals.cjs");

const [inputs] = process.argv.splice(2);
const GATE = 3;
// Watching a step for an interrupt starts a thread, which a long loop of awaits would feel.
const MOST_WATCHED_STEPS = 2000;
const { setTimeout, clearTimeout, setInterval, setImmediate, console } = globalThis;
const exit = process.exit.bind(process);
const turn = () => new Promise((resolve) => setImmediate(resolve));
const pipes = () => [1, 2].map((number) => fs.fstatSync(number).ino).join();
const ownPipes = pipes();
for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);

// The call that is running: `end` gives it its exit code.
let call = null;
const LEAVING = Symbol("process.exit");

function fail(error) {
  if (error === LEAVING) return;
  if (error?.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED") return call?.end(130);
  if (typeof error?.stack === "string") {
    const theirs = error.stack.split("\n").filter((line) => !/^\s+at .*(session\.cjs|node:vm|evalmachine)/.test(line));
    Reflect.set(error, "stack", theirs.join("\n"));
  }
  console.error(error);
  call?.end(1);
}
process.on("uncaughtException", fail).on("unhandledRejection", fail).on("SIGINT", () => call?.end(130));
process.exit = (code) => {
  call?.end(Number(code ?? process.exitCode ?? 0));
  throw LEAVING;
};

// A script's name for something that the runtime has too, such as URL, must not replace it for libraries.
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

function openInput(path) {
  try {
    fs.closeSync(0);
  } catch {
    // A script has closed it.
  }
  fs.openSync(fs.existsSync(path) ? path : "/dev/null", "r");
  let stream;
  const get = () => (stream ??= fs.createReadStream(null, { fd: 0, autoClose: false }));
  Object.defineProperty(process, "stdin", { get, configurable: true });
}

// A call lasts until its timeouts have fired and the promises and children that it kept no hold of have ended.
function surroundings(own) {
  const here = `${process.cwd()}/ctxbox_script.js`;
  Object.assign(globalThis, { require: Module.createRequire(here), __filename: here, __dirname: process.cwd() });
  const timed = (start, waits) =>
    Object.defineProperties((work, ...rest) => {
      const timer = start((...given) => (own.timeouts.delete(timer), work(...given)), ...rest);
      own.timers.add(timer);
      if (waits) own.timeouts.add(timer);
      return timer;
    }, Object.getOwnPropertyDescriptors(start));
  const helpers = {
    import: importer(here),
    meta: { url: pathToFileURL(here).href, filename: here, dirname: process.cwd(), main: true },
    awaited: (value) => value,
    named: (work, value) => Object.defineProperty(work, "name", { value }),
    dropped(value) {
      const isChild = value?.stdio && value.once && value.exitCode === null;
      const ending = isChild ? new Promise((resolve) => value.once("close", resolve)) : value;
      if (ending instanceof Promise) own.promises.push(ending.catch(fail));
    },
  };
  return [helpers, timed(setTimeout, true), timed(setInterval, false)];
}

const isWaiting = (timer) => !timer._destroyed && timer.hasRef();
const hasRequests = () => process.getActiveResourcesInfo?.().some((kind) => /Req|ConnectWrap/.test(kind));

async function run(path, own) {
  if (fs.existsSync(`${path}.cwd`)) process.chdir(fs.readFileSync(`${path}.cwd`, "utf8"));
  openInput(`${path}.stdin`);
  const { names, code } = JSON.parse(fs.readFileSync(`${path}.mjs`, "utf8"));
  const filename = `call-${path.split("/").pop()}.js`;
  new vm.Script(code, { filename }); // Unlike eval, this says where a syntax error is.
  names.forEach(declare);
  const steps = evaluate(`${code}\n//# sourceURL=${filename}`)(...surroundings(own));
  for (let step = {}, count = 0; !step.done && call === own; count++) {
    const next = (globalThis.ctxbox$step = () => steps.next(step.value));
    step = await (count < MOST_WATCHED_STEPS ? vm.runInThisContext("ctxbox$step()", { breakOnSigint: true }) : next());
  }
  await Promise.all(own.promises);
  for (let quiet = 0; quiet < 2 && call === own; ) {
    const isBusy = [...own.timeouts].some(isWaiting) || hasRequests();
    quiet = isBusy ? 0 : quiet + 1;
    await (isBusy ? new Promise((resolve) => setTimeout(resolve, 2)) : turn());
  }
  own.end(Number(process.exitCode ?? 0));
}

function statusOf(path) {
  return new Promise((resolve) => {
    const own = (call = { timers: new Set(), timeouts: new Set(), promises: [] });
    own.end = (status) => {
      if (call !== own) return;
      call = null;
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
  for (const heard = Buffer.alloc(100); ; ) {
    try {
      return heard.toString("utf8", 0, fs.readSync(GATE, heard)).trim();
    } catch (error) {
      if (error.code !== "EINTR") throw error;
    }
  }
}

(async () => {
  setInterval(() => {}, 1 << 30); // A promise that never settles is then a timeout, not the session's end.
  for (let name; (name = nextCall()); ) {
    // An interrupt that came too late for the last call is heard here, and dropped.
    await turn().then(turn);
    process.exitCode = 0;
    const status = await statusOf(`${inputs}/${name}`);
    await turn();
    if (hasLostOutput()) exit(status);
    fs.writeSync(GATE, `${status} ${directory()}\n\0`);
  }
  exit(0);
})();
