// A module hook: the script's imports resolve from the working directory, then from NODE_PATH.
"use strict";
let urls;

exports.initialize = (data) => {
  urls = data;
};

exports.resolve = (specifier, context, next) => {
  if (context.parentURL?.split("?")[0] !== urls.script) return next(specifier, context);
  const asRequireWould = (error) => {
    let found;
    try {
      found = require("module").createRequire(urls.here).resolve(specifier);
    } catch {
      throw error;
    }
    return next(require("url").pathToFileURL(found).href, context);
  };
  try {
    const result = next(specifier, { ...context, parentURL: urls.here });
    return result instanceof Promise ? result.catch(asRequireWould) : result;
  } catch (error) {
    return asRequireWould(error);
  }
};
