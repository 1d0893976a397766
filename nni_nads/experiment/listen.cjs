// Preloaded into NNI's manager, which names no host and so would listen on every interface.
"use strict";
const net = require("net");
const { relayFromIpv6 } = require("./relay.cjs");

const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port, ...rest) {
  if (typeof port !== "number" || typeof rest[0] === "string") {
    return listen.call(this, port, ...rest);
  }
  this.once("listening", () => {
    const relay = relayFromIpv6(this.address().port);
    this.once("close", () => relay.close());
  });
  return listen.call(this, port, "127.0.0.1", ...rest.filter((given) => given != null));
};
