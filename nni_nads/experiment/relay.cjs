// `localhost` may resolve to ::1, and one socket cannot listen on both loopback addresses.
"use strict";
const net = require("net");
const { pipeline } = require("stream");

exports.relayFromIpv6 = (port) => {
  const options = { allowHalfOpen: true, noDelay: true };
  const relay = net.createServer(options, (client) => {
    const server = net.connect({ ...options, port, host: "127.0.0.1" });
    pipeline(client, server, () => {});
    pipeline(server, client, () => {});
  });
  return relay.on("error", () => {}).listen(port, "::1"); // a machine may have no IPv6
};
