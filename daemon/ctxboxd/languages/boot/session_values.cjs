// Shows the value of a call's last expression, and leaves notes and pictures for the daemon.
"use strict";
const fs = require("fs");
const { inspect } = require("util");

const outbox = process.argv.pop();
const MAX_CHARS = 50000;
const PICTURE = /^(\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP)/s;
const { log, warn } = console;
let count = 0, kept;

function put(suffix, content) {
  fs.mkdirSync(outbox, { recursive: true });
  fs.writeFileSync(`${outbox}/${String(count++).padStart(9, "0")}.${suffix}`, content);
}

exports.addNote = (text) => {
  try {
    put("note", text);
  } catch {
    warn(`ctxbox: ${text}`); // The disk may be full.
  }
};

function textOf(value) {
  try {
    const text = inspect(value, { depth: 4, breakLength: 120, maxStringLength: MAX_CHARS / 2 });
    if (text.length <= MAX_CHARS) return text;
    exports.addNote(`the value was cut at ${MAX_CHARS.toLocaleString("en")} characters; \`_\` holds all of it`);
    return `${text.slice(0, MAX_CHARS)}...`;
  } catch (error) {
    return `[a value whose inspection threw ${error?.name}: ${error?.message}]`;
  }
}

// Prints the value, and keeps it as `_` unless that is a function of the script's, such as lodash.
exports.show = (value) => {
  if (value === undefined) return;
  if (globalThis._ === kept || typeof globalThis._ !== "function") globalThis._ = kept = value;
  const start = value instanceof Uint8Array ? String.fromCharCode(...value.subarray(0, 12)) : "";
  if (PICTURE.test(start)) put("picture", value);
  else log("%s", textOf(value));
};
