// Preloaded into NNI's manager, which gives a tuner ten seconds to connect. A busy machine needs
// more, so the tuner gets two minutes, unless its process ends first.
"use strict";
const processes = require("child_process");

const { spawn } = processes;
const later = globalThis.setTimeout;
let tuner;

processes.spawn = (command, args, options) => {
  const started = spawn(command, args, options);
  if (Array.isArray(args) && args.includes("--exp_params")) tuner = started;
  return started;
};

globalThis.setTimeout = Object.assign((callback, ...rest) => {
  if (!tuner || rest[0] !== 10000 || !String(callback).includes("Tuner did not connect")) {
    return later(callback, ...rest);
  }
  if (tuner.exitCode !== null) return later(callback);
  tuner.once("exit", callback);
  return later(callback, 120000).unref();
}, later);
