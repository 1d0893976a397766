"""`python -m MODULE` without the seconds that importing torch and Lightning takes. Linux only.

`forkserver.py FD` imports those libraries once, and listens on the Unix socket FD.
`forkserver.py PATH MODULE` is the trial's command. A fork of the server takes over its environment,
folder, output and network, and imports NNI and our own code afresh.
"""

import os
import socket
import sys

LIBRARIES = ["pandas", "scipy.stats", "sklearn.metrics", "pytorch_lightning", "matplotlib.figure"]


def request(path, module):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        server.sendall(f"{os.getpid()} {module}".encode())
        sys.exit(int(server.recv(16) or 1))


def serve(descriptor):
    import gc
    import multiprocessing
    import runpy
    import signal
    from ctypes import CDLL
    from importlib import import_module
    from multiprocessing.connection import wait
    from pathlib import Path

    def run(client, module):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for stream in (1, 2):
            os.dup2(os.open(client / f"fd/{stream}", os.O_WRONLY | os.O_APPEND), stream)
        if not (network := client / "ns/net").samefile("/proc/self/ns/net"):
            assert CDLL(None).setns(os.open(network, os.O_RDONLY), 0) == 0
        os.environ.clear()
        variables = (client / "environ").read_text().split("\0")
        os.environ.update(variable.split("=", 1) for variable in variables if variable)
        os.chdir(client / "cwd")
        sys.path[0] = str(Path.cwd())
        runpy.run_module(module, run_name="__main__", alter_sys=True)

    def supervise(connection):
        pid, module = connection.recv(1024).decode().split()
        trial = forking.Process(target=run, args=(Path("/proc", pid), module))
        trial.start()
        if connection in wait([connection, trial.sentinel]):  # NNI has interrupted the command
            os.kill(trial.pid, signal.SIGINT)
        else:
            trial.join()
            connection.sendall(str(trial.exitcode).encode())

    gc.disable()
    for name in LIBRARIES:
        import_module(name)
    gc.freeze()
    gc.enable()
    forking, listener = multiprocessing.get_context("fork"), socket.socket(fileno=descriptor)
    while sys.stdin not in wait([listener, sys.stdin]):  # until pytest ends, even by a kill
        with listener.accept()[0] as connection:
            forking.Process(target=supervise, args=(connection,)).start()


if __name__ == "__main__":
    request(*sys.argv[1:]) if len(sys.argv) == 3 else serve(int(sys.argv[1]))
