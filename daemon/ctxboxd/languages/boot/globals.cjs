// Defines the globals that a script may use without declaring them. Each is loaded on first use, and can be
// redeclared.
"use strict";

exports.define = (name, load) => {
  const settle = (value) =>
    Object.defineProperty(globalThis, name, { value, writable: true, configurable: true })[name];
  Object.defineProperty(globalThis, name, { configurable: true, get: () => settle(load()), set: settle });
};

// Reports on descriptor 3 that this standby is ready, and waits there for a line. A line that isn't empty means
// that the file `lateVariables` has more variables.
function waitAsStandby(lateVariables) {
  delete process.env.CTXBOX_STANDBY;
  const fs = require("fs");
  process.stdout.write(""); // Setting up the stream and the console takes milliseconds.
  require("util").format("%o", console);
  fs.writeSync(3, "\n");
  const length = fs.readSync(3, Buffer.alloc(2));
  if (!length) process.exit();
  fs.closeSync(3);
  if (length === 1) return;
  for (const [, name, value] of fs.readFileSync(lateVariables, "utf8").matchAll(/([^=]+)=([^\0]*)\0/g)) {
    process.env[name] = value;
  }
}

function defineInput() {
  for (const name of ["FILE", "FILE_PATH", "FILE_CONTENT"]) {
    const file = process.env[`CTXBOX_${name}`];
    if (file) exports.define(name, () => require("fs").readFileSync(file, "utf8"));
  }
}

exports.awaitScript = () => {
  if (process.env.CTXBOX_STANDBY) waitAsStandby(process.env.CTXBOX_STANDBY);
  defineInput();
};

for (const name of ["fs", "path", "os", "child_process"]) exports.define(name, () => require(name));
