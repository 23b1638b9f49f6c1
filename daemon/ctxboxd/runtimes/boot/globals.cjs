// What a script may use without declaring it. Each is loaded on first use, and can be redeclared.
"use strict";

exports.define = (name, load) => {
  const settle = (value) =>
    Object.defineProperty(globalThis, name, { value, writable: true, configurable: true })[name];
  Object.defineProperty(globalThis, name, { configurable: true, get: () => settle(load()), set: settle });
};

for (const name of ["fs", "path", "os", "child_process"]) exports.define(name, () => require(name));

for (const name of ["FILE", "FILE_PATH", "FILE_CONTENT"]) {
  const held = process.env[`CTXBOX_${name}`];
  if (held) exports.define(name, () => require("fs").readFileSync(held, "utf8"));
}
