// Runs a script on Node as if it were saved in the working directory.
// Arguments: the script, then "any", "module", "tsx", or the folder of ts-node.
"use strict";
const fs = require("fs");
const path = require("path");
const Module = require("module");
const { define, awaitScript } = require("./globals.cjs");

const [file, style] = process.argv.splice(2);
const here = path.join(process.cwd(), path.basename(file).replace(".m", "."));
process.argv[1] = here;

// Node queues what a full pipe won't take, and process.exit() then drops it.
for (const name of ["stdout", "stderr"]) {
  const { get } = Object.getOwnPropertyDescriptor(process, name);
  const blocking = () => {
    const stream = get.call(process);
    stream._handle?.setBlocking?.(true);
    return stream;
  };
  Object.defineProperty(process, name, { get: blocking, configurable: true, enumerable: true });
}

const main = new Module(".");
main.filename = here;
main.path = process.cwd();
main.paths = Module._nodeModulePaths(process.cwd());
process.mainModule = main;

// Returns the source as the body of a CommonJS module, or null if it isn't valid as one.
function asCommonJs(source) {
  const code = source.replace(/^#!/, "//");
  const body = /\bawait\b/.test(code) ? `(async()=>{${code}\n})()` : code;
  try {
    require("vm").compileFunction(body, ["exports", "require", "module", "__filename", "__dirname"]);
    return body;
  } catch {
    return null; // Either a module, or broken: the module loader reports that properly.
  }
}

function importsFromProject(source) {
  const specifiers = source.matchAll(/\b(?:from|import)\s*["']([^"'\n]*)|\bimport\s*[(./]/g);
  return [...specifiers].some(([, name]) => !name || !Module.isBuiltin?.(name));
}

function runAsModule(source) {
  const { pathToFileURL } = require("url");
  let target = file;
  if (path.isAbsolute(style)) {
    const compilerOptions = { module: "esnext", target: "es2022", moduleResolution: "node" };
    const options = { transpileOnly: true, skipProject: true };
    const tsNode = require(style);
    tsNode.register({ ...options, compilerOptions: { ...compilerOptions, module: "commonjs" } });
    target = path.join(process.env.TMPDIR, "ctxbox_script.mjs");
    fs.writeFileSync(target, tsNode.create({ ...options, compilerOptions }).compile(source, here));
  }
  const data = { script: pathToFileURL(target).href, here: pathToFileURL(here).href };
  if (importsFromProject(source)) {
    if (Module.registerHooks) {
      const hooks = require("./resolve.cjs");
      hooks.initialize(data);
      Module.registerHooks({ resolve: hooks.resolve });
    } else {
      Module.register?.(pathToFileURL(path.join(__dirname, "resolve.cjs")), { data });
    }
  }
  define("require", () => Object.assign(Module.createRequire(here), { main }));
  define("module", () => main);
  define("exports", () => main.exports);
  define("__filename", () => here);
  define("__dirname", () => process.cwd());
  // As Node does for a top-level await that never settles.
  const unsettled = () => (process.exitCode ??= 13);
  process.once("beforeExit", unsettled);
  import(data.script).then(() => process.off("beforeExit", unsettled));
}

// Returns the source as tsx compiles it to CommonJS, or null if it must run as a module. Outside a "type": "module"
// package, tsx loads the project's files as CommonJS, and a module could not import their names.
function compiledByTsx(source) {
  for (let folder = process.cwd(), last; folder !== last; last = folder, folder = path.dirname(folder)) {
    const manifest = path.join(folder, "package.json");
    if (!fs.existsSync(manifest)) continue;
    if (/"type"\s*:\s*"module"/.test(fs.readFileSync(manifest, "utf8"))) return null;
    break;
  }
  const copy = path.join(process.env.TMPDIR, "ctxbox_script.ts");
  let compiled = null;
  try {
    fs.writeFileSync(copy, source);
    Module._extensions[".ts"](Object.assign(new Module(copy), { _compile: (code) => (compiled = code) }), copy);
  } catch {
    // Top-level await, or broken: either way it is for the module loader.
  }
  fs.rmSync(copy, { force: true });
  return compiled;
}

// Each of these takes a millisecond the first time, so a standby does them while it waits.
if (process.env.CTXBOX_STANDBY) {
  fs.readFileSync(__filename, "utf8");
  new Module(".")._compile(asCommonJs(""), __filename);
  const nowhere = new (require("stream").Writable)({ write: (_text, _encoding, done) => done() });
  new console.Console(nowhere).log(0);
}
awaitScript();
const source = fs.readFileSync(file, "utf8");
const commonJs = style === "any" ? asCommonJs(source) : style === "tsx" ? compiledByTsx(source) : null;
if (commonJs === null) runAsModule(source);
else main._compile(commonJs, here);
