"""A real Triton server on loopback, from NVIDIA's nvidia-pytriton wheel. It has the Python backend only.

As a script, it installs one: python tests/triton_server.py FOLDER
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent


def install(home, requirements=("numpy<2",)):
    """The server, and an environment for it with the deploy package."""
    subprocess.run([sys.executable, "-m", "venv", home / "env"], check=True)
    pip = [home / "env" / "bin" / "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-compile", ROOT / "deploy", *requirements], check=True)
    subprocess.run([*pip, "download", "--no-deps", "--dest", home, "nvidia-pytriton==0.7.0"], check=True)
    with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
        wheel.extractall(home)
    server = home / "pytriton" / "tritonserver"
    stub = server / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    for program in (Path(shutil.copy(stub, server / "backends" / "python")), server / "bin" / "tritonserver"):
        program.chmod(0o755)
    return home


class Server:
    def __init__(self, process, port, log):
        self.process, self.address, self.log = process, f"127.0.0.1:{port}", log

    def get(self, path):
        with urllib.request.urlopen(f"http://{self.address}/v2/{path}", timeout=60) as answer:
            return json.loads(answer.read() or "null")

    def megabytes(self):
        """Resident, of the server and each model's process."""
        children = "".join(path.read_text() for path in Path(f"/proc/{self.process.pid}/task").glob("*/children"))
        pages = sum(
            int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in [self.process.pid, *children.split()]
        )
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def serving(home, *arguments):
    """`arguments` are those of the tritonserver command."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    root, log = home / "pytriton" / "tritonserver", home / f"{port}.log"
    environment = os.environ | {
        "PATH": f"{home / 'env' / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{home / 'nvidia_pytriton.libs'}",
    }
    # It listens everywhere by default.
    loopback = ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    command = [root / "bin" / "tritonserver", *arguments, f"--backend-directory={root / 'backends'}", *loopback]
    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process:
        try:
            yield _once_ready(Server(process, port, log))
        finally:
            process.terminate()


def _once_ready(server):
    deadline = time.monotonic() + 300
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            server.get("health/ready")
            return server
        time.sleep(0.2)
    raise RuntimeError(server.log.read_text()[-4000:])


if __name__ == "__main__":
    install(Path(sys.argv[1]))
