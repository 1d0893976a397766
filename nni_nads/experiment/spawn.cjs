// Preloaded into NNI's manager, which starts TensorBoard on every interface, and hands paths to a
// shell unquoted.
"use strict";
const processes = require("child_process");
const { relayFromIpv6 } = require("./relay.cjs");

const python = process.argv[process.argv.indexOf("--python-interpreter") + 1];
const { spawn, execSync } = processes;

processes.spawn = (command, args, options) => {
  if (command === python) return spawn(command, args, { ...options, shell: false });
  if (command !== "tensorboard") return spawn(command, args, options);
  const [folders, port] = args; // "--bind_all --logdir_spec=...", "--port=..."
  const closed = ["--host=127.0.0.1", folders.replace("--bind_all ", ""), port];
  const relay = relayFromIpv6(Number(port.split("=")[1]));
  return spawn(command, closed, { ...options, shell: false }).on("close", () => relay.close());
};

// The manager asks for TensorBoard's version this way.
processes.execSync = (command, options) => {
  const quoted = `"${python}"${command.slice(python.length)}`;
  return execSync(command.startsWith(`${python} `) ? quoted : command, options);
};
