"""Starting a loader's worker process, and exchanging JSON messages with it."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import ROOT

ENVIRONMENTS_VARIABLE = "EXTERNAL_LOADER_ENVIRONMENTS"
_VERSION_SCRIPT = "import importlib.metadata, sys; importlib.metadata.version(sys.argv[1])"
_EXIT_TIMEOUT_SECONDS = 10


class WorkerExitError(Exception):
    """A worker process exited before it responded."""


def find_interpreter(package: str) -> str | None:
    """Return the first interpreter that has `package`: this one, or one of the environments'."""
    directories = filter(None, os.environ.get(ENVIRONMENTS_VARIABLE, "").split(os.pathsep))
    candidates = (os.path.abspath(f"{directory}/bin/python") for directory in directories)
    for interpreter in sys.executable, *candidates:
        if not os.path.exists(interpreter):
            raise FileNotFoundError(
                f"{ENVIRONMENTS_VARIABLE} must list virtual environments, "
                f"but {interpreter} does not exist"
            )
        command = [interpreter, "-c", _VERSION_SCRIPT, package]
        if subprocess.run(command, capture_output=True).returncode == 0:
            return interpreter
    return None


class WorkerClient:
    """A proxy for a `worker.Worker` in a separate process."""

    def __init__(
        self,
        title: str,
        interpreter: str,
        module: str,
        package: str,
        log_directory: Path,
        worker_module: str = "benchmarks.external_loaders.worker",
    ) -> None:
        self.title, self._log_path = title, log_directory / f"{module}.log"
        command = [interpreter, "-m", worker_module, module, package]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with self._log_path.open("w") as log_file:
            self._process = subprocess.Popen(command, cwd=ROOT, stderr=log_file, **pipes)

    def read_response(self):
        line = self._process.stdout.readline()
        if not line:
            exit_status, log = self._process.wait(), self._log_path.read_text(errors="replace")
            log_tail = "\n".join(log.strip().splitlines()[-12:])
            raise WorkerExitError(f"{self.title} exited with status {exit_status}:\n{log_tail}")
        return json.loads(line)

    def call_method(self, *request):
        with contextlib.suppress(BrokenPipeError):  # `read_response` reports the cause.
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self.read_response()

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
