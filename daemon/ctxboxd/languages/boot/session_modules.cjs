// Unloads a session's modules when their files change, with the modules that import them, so that the next `require`
// or `import` loads the new code. Installed packages are left alone.
"use strict";
const fs = require("fs");
const Module = require("module");
const { relative } = require("path");
const { pathToFileURL } = require("url");
const { isModuleNamespaceObject } = require("util").types;
const { isBun = false } = process;

// Each loaded file's `stamp` and `digest` at that time, and the files that are its `importers`.
const loaded = new Map();
// How often each file has been unloaded.
const versions = new Map();
// The changed files that the running call hasn't yet been told of, each with whether it can be loaded again.
const changed = new Map();
// For each of the session's variables, the files that were loaded by the call that declared it.
const origins = new Map();
// The running call's code, and the files that it has loaded, each with its version.
let call = { code: "", files: new Map() };
let lookedAt = Date.now(), hook, hasImported = false;

function stampOf(file) {
  try {
    return fs.statSync(file).ctimeMs;
  } catch {
    return 0;
  }
}

function digestOf(file) {
  try {
    return require("crypto").createHash("sha256").update(fs.readFileSync(file)).digest("hex");
  } catch {
    return "";
  }
}

const isTheUsers = (file) => file.startsWith("/") && !file.includes("/node_modules/") && !file.startsWith(`${__dirname}/`);

function findNew() {
  const since = lookedAt;
  lookedAt = Date.now() + 1;
  const add = (file, importer) => {
    if (!loaded.has(file)) {
      call.files.set(file, versions.get(file));
      // A file that changed during the call may have been read before that.
      const stamp = stampOf(file), isInDoubt = since < stamp && stamp < lookedAt;
      loaded.set(file, isInDoubt ? { importers: new Set() } : { stamp, digest: digestOf(file), importers: new Set() });
    }
    if (importer) loaded.get(file).importers.add(importer);
  };
  for (let news; hook && (news = require("worker_threads").receiveMessageOnPort(hook)); ) add(...news.message);
  for (const file of Object.keys(require.cache).filter(isTheUsers)) {
    add(file);
    for (const { filename } of isBun ? [] : (require.cache[file]?.children ?? [])) {
      if (require.cache[filename] && isTheUsers(filename)) add(filename, file);
    }
  }
}

function canLoadAgain(file) {
  if (file.endsWith(".node")) return false;
  if (isBun) return true;
  return require.cache[file] ? !isModuleNamespaceObject(require.cache[file].exports) : Boolean(hook);
}

exports.unloadChanged = () => {
  findNew();
  const outdated = new Set();
  for (const [file, known] of loaded) {
    const stamp = stampOf(file);
    if (stamp !== known.stamp && digestOf(file) !== known.digest) {
      outdated.add(file);
      changed.set(file, canLoadAgain(file));
    }
    known.stamp = stamp;
  }
  for (const file of outdated) {
    // Bun doesn't say which module imports which.
    for (const importer of isBun ? loaded.keys() : (loaded.get(file)?.importers ?? [])) outdated.add(importer);
  }
  for (const file of outdated) {
    if (!file.endsWith(".node")) delete require.cache[file];
    loaded.delete(file);
    versions.set(file, (versions.get(file) ?? 0) + 1);
  }
  if (outdated.size) hook?.postMessage(versions);
};

// Starts to watch ES modules. On an older Node that takes a thread, so it waits for the first import that needs it.
exports.beforeImport = (name) => {
  if (Module.isBuiltin?.(String(name))) return;
  if (!hasImported && !isBun && Module.register) {
    const { port1, port2: port } = new (require("worker_threads").MessageChannel)();
    const file = `${__dirname}/session_versions.cjs`;
    if (Module.registerHooks) {
      require(file).initialize({ port });
      Module.registerHooks({ resolve: require(file).resolve });
    } else Module.register(pathToFileURL(file), { data: { port }, transferList: [port] });
    (hook = port1).postMessage(versions);
  }
  hasImported = true;
  exports.unloadChanged();
};

exports.beginCall = (names, code) => {
  call = { code, files: new Map() };
  for (const name of names) origins.set(name, call.files);
  exports.unloadChanged();
};

function listed(names) {
  return names.slice(0, 4).join(", ") + (names.length > 4 ? ` and ${names.length - 4} more` : "");
}

// Returns the variables that the call uses, and that may have come from a module that has been unloaded since.
function oldVariables() {
  const used = new Set(call.code.match(/(?<![.\w$])[\w$]+/g));
  const isOld = ([name, files]) => used.has(name) && [...files].some(([file, version]) => versions.get(file) !== version);
  return [...origins].filter(isOld).map(([name]) => name).filter((name) => Object(globalThis[name]) === globalThis[name]);
}

// Returns the notes for a call that has ended.
exports.endCall = (directory) => {
  findNew();
  const notes = [];
  const tell = (isMeant, rest) => {
    const names = [...changed.keys()].filter(isMeant).map((file) => relative(directory || "/", file));
    if (names.length) notes.push(`${listed(names)} ${rest}`);
  };
  tell((file) => !changed.get(file), "changed, but `require` can't load the new code. Use `import`, or a new session");
  tell((file) => changed.get(file) && loaded.has(file), "changed and was loaded again; variables from earlier calls keep the old code");
  tell((file) => changed.get(file) && !loaded.has(file), "changed, but the session's variables keep the old code. Repeat their `import` or `require`");
  const old = notes.length ? [] : oldVariables();
  if (old.length) notes.push(`${listed(old)} may hold code from before an edit. Declare or import it again`);
  changed.clear();
  call.code = "";
  return notes;
};
