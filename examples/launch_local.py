"""Start a script on MXNet's parameter server on this machine: launch_local.py WORKERS script.py"""

import os
import socket
import subprocess
import sys
import time


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def main():
    if len(sys.argv) < 3 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    cluster = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_INTERFACE": "lo",
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": sys.argv[1],
    }

    def start(role, *arguments):
        environment = {**os.environ, **cluster, "DMLC_ROLE": role}
        return subprocess.Popen([sys.executable, *arguments], env=environment)

    # In these two roles, importing MXNet runs the service.
    services = [start(role, "-c", "import estimator") for role in ("scheduler", "server")]
    workers = [start("worker", *sys.argv[2:]) for _ in range(int(sys.argv[1]))]
    try:
        while any(worker.poll() is None for worker in workers):
            time.sleep(0.1)
    finally:
        for process in workers + services:
            process.kill()
            process.wait()
    sys.exit(any(worker.returncode for worker in workers))


if __name__ == "__main__":
    main()
