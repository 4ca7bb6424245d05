"""Sandbox runners that start in milliseconds.

NDIF gives each sandboxed request a new process, which spends seconds importing torch. Here one process does those
imports, runs no request, and forks. A request still gets a process of its own, with no weights, behind NDIF's socket.
"""

import os
import signal
import subprocess
import sys
import tempfile
import uuid

from ndif.services.ray.sandbox import host


class ForkedSandbox(host.Sandbox):
    def __init__(self, path, process_id):
        self.path, self.process_id = path, process_id

    def stop(self):
        if os.path.exists(self.path):  # NDIF stops a runner twice when a request is cancelled
            os.remove(self.path)
            os.kill(self.process_id, signal.SIGKILL)


class ForkingPool:
    """Takes the place of NDIF's pool of runners. The first sandboxed request starts the process that forks."""

    def __init__(self, model_key):
        self.model_key, self.parent = model_key, None

    def acquire(self):
        if self.parent is None:
            command = [sys.executable, __file__, self.model_key]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.parent = subprocess.Popen(command, env=host.runner_env() | {"PYTHONHASHSEED": "0"}, **pipes)
        path = os.path.join(tempfile.gettempdir(), f"sbx-{uuid.uuid4().hex[:12]}.sock")
        print(path, file=self.parent.stdin, flush=True)
        return ForkedSandbox(path, int(self.parent.stdout.readline()))

    def close(self):
        if self.parent is not None:
            self.parent.kill()


def fork_on_request(model_key):
    """For each socket path on standard input, start a runner there and print its process id."""
    import torch
    from ndif.services.ray.sandbox import nns, runner  # these patch nnsight, so the actor must not import them

    nns.load_meta_model(model_key)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    for line in sys.stdin:
        listener = runner.Runner(line.strip())
        process_id = os.fork()
        if process_id == 0:
            runner.die_with_parent()
            torch.seed()
            listener.serve()
        listener.socket.close()
        print(process_id, flush=True)


if __name__ == "__main__":
    fork_on_request(sys.argv[1])
