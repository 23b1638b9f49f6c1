// Runs a script on Bun as if it were saved in the working directory.
"use strict";
const { define, awaitScript } = require("./globals.cjs");

const [file] = process.argv.splice(2);
const loader = file.endsWith(".mts") ? "ts" : "js";
const here = `${process.cwd()}/ctxbox_script.${loader}`;
const filter = /\/ctxbox_script\.[jt]s$/;
awaitScript();
const contents = require("fs").readFileSync(file, "utf8");

Bun.plugin({
  name: "ctxbox",
  setup(build) {
    build.onResolve({ filter }, () => ({ path: here }));
    build.onLoad({ filter }, () => ({ contents, loader }));
  },
});
process.argv[1] = here;
Reflect.set(Bun, "main", here);
const main = { exports: {} };
define("module", () => main);
define("exports", () => main.exports);
import(here);
