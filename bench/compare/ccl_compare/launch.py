"""Runs one of the programs, and reads what it prints."""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import mps
from .machine import cores
from .results import Cell
from .rows import Setup

# The programs time each stage themselves. These limits are for a launcher or an exit that hangs.
RUN_LIMIT_S = {"cpu": 1800, "cuda": 600}
STAGE_LIMIT_S = {"cpu": 60, "cuda": 30}
NEEDS = {
    "cpu": "Open MPI",
    "mpich": "MPICH",
    "intel-mpi": "Intel MPI",
    "open-mpi-5": "Open MPI 5",
    "gloo": "Gloo and Open MPI",
    **dict.fromkeys(("cuda", "cuda-bf16", "cuda-delayed"), "nvcc and a GPU"),
}
# These MPIs are not the system's. Each has a prefix of this name in the folder of --mpis.
PRIVATE_MPIS = ("intel-mpi", "open-mpi-5")
LOOPBACK = {
    "CCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Debian's MPICH goes through UCX.
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "self,sm",
    "I_MPI_FABRICS": "shm",
}
# Open MPI 5's launcher takes loopback only if there is no other interface.
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@dataclass
class Run:
    facts: dict[str, str] = field(default_factory=dict)
    # The workloads that it started on, in order.
    begun: list[str] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    failure: str = ""


def program_of(setup: Setup) -> Path:
    return Path(sys.argv[0]).resolve().parent / f"ccl-compare-{setup.program}"


def prefix_of(setup: Setup, options: argparse.Namespace) -> Path:
    return Path(options.mpis, setup.program).resolve()


def launcher_of(setup: Setup, options: argparse.Namespace) -> str | None:
    """By its own name first, since `mpirun` may belong to either MPI."""
    if setup.program in PRIVATE_MPIS:
        return shutil.which("mpiexec", path=prefix_of(setup, options) / "bin")
    if setup.program == "mpich":
        return shutil.which("mpirun.mpich") or shutil.which("mpiexec.hydra")
    return shutil.which("mpirun.openmpi") or shutil.which("mpirun")


def why_unavailable(setup: Setup, options: argparse.Namespace) -> str:
    """Why the program cannot be started, if so."""
    program = program_of(setup)
    if not program.exists():
        return f"{program.name} is not built; it needs {NEEDS[setup.program]}"
    if setup.device == "cpu" and launcher_of(setup, options) is None:
        return f"no mpirun; it needs {NEEDS[setup.program]}"
    if setup.mps and shutil.which(mps.CONTROL) is None:
        return f"no {mps.CONTROL}, which processes that share a GPU need"
    return ""


def open_mpi_flags(setup: Setup, ranks: int, bind_to: str | None) -> list[str]:
    settings = {
        "pml": "ob1",
        "btl": "self,tcp" if setup.tcp else "self,vader",
        "osc": "sm",
        "btl_tcp_if_include": "lo",
        "oob_tcp_if_include": "lo",
        # Left to itself it counts physical cores, and would yield on hardware threads.
        "mpi_yield_when_idle": str(int(ranks > (setup.cores or len(cores())))),
    }
    flags = ["--oversubscribe", "--allow-run-as-root"]
    flags += [word for name, value in settings.items() for word in ("--mca", name, value)]
    return flags + (["--bind-to", bind_to] if bind_to else [])


def command_of(setup: Setup, ranks: int, options: argparse.Namespace) -> list[str]:
    program = str(program_of(setup))
    if setup.device == "cuda":
        nodes = ranks if setup.separate_hosts else options.nodes or 1
        command = [program, "--ranks", str(ranks), "--nodes", str(nodes)]
        command += ["--processes"] if setup.processes else []
        if options.nccl:
            command += ["--nccl", str(options.nccl.resolve() / "lib/libnccl.so.2")]
        return command + (["--max-ctas", str(options.max_ctas)] if options.max_ctas else [])
    command = [str(launcher_of(setup, options)), "-np", str(ranks)]
    if setup.program in ("mpich", "intel-mpi"):
        command += ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
        return [*command, *(["-bind-to", options.bind_to] if options.bind_to else []), program]
    if setup.program == "open-mpi-5":
        command = [*ONLY_LOOPBACK, *command]
    if setup.cores:
        confined = ["taskset", "-c", ",".join(map(str, cores()[: setup.cores]))]
        return [*command, *open_mpi_flags(setup, ranks, "none"), *confined, program]
    return [*command, *open_mpi_flags(setup, ranks, options.bind_to), program]


def environment_of(setup: Setup, options: argparse.Namespace) -> dict[str, str]:
    environment = {**os.environ, **LOOPBACK, **dict(setup.environment)}
    if setup.program in PRIVATE_MPIS:
        prefix = prefix_of(setup, options)
        environment |= {"LD_LIBRARY_PATH": str(prefix / "lib"), "I_MPI_ROOT": str(prefix)}
    return environment


def read_output(text: str, ranks: int) -> Run:
    run = Run()
    for line in text.splitlines():
        try:
            record = json.loads(line) if line.startswith('{"') else {}
        except ValueError:
            record = {}
        if "fact" in record:
            run.facts[record["fact"]] = record["value"]
        elif "begin" in record:
            run.begun.append(record["begin"])
        elif "samples" in record:
            run.cells.append(Cell(ranks=ranks, workload=run.begun[-1], **record))
        else:
            print(line, file=sys.stderr)
    return run


def cause_of(status: int, errors: str) -> str:
    for prefix in ("benchmark failed: ", "ccl-compare-"):
        for line in errors.splitlines():
            if line.startswith(prefix):
                return line.partition(": ")[2]
    return "timed out" if status == 124 else f"exit status {status}"


class Launcher(contextlib.ExitStack):
    """Runs the programs. The runs that need MPS share a daemon, which is slow to start."""

    daemon: dict[str, str] | None = None

    def __call__(
        self, setup: Setup, ranks: int, flags: list[str], options: argparse.Namespace
    ) -> Run:
        if not setup.mps:
            self.stop_daemon()
            return launch(setup, ranks, flags, options)
        self.daemon = self.daemon or self.enter_context(mps.own_daemon())
        # The daemon's clients share the GPU's hardware queues.
        queues = {"CUDA_DEVICE_MAX_CONNECTIONS": str(max(32 // ranks, 1))}
        variables = (*setup.environment, *(self.daemon | queues).items())
        run = launch(replace(setup, environment=variables), ranks, flags, options)
        if run.failure:
            # A client that ends while its kernels run can leave the daemon unusable.
            self.stop_daemon()
        return run

    def stop_daemon(self) -> None:
        self.daemon = None
        self.close()


def launch(setup: Setup, ranks: int, flags: list[str], options: argparse.Namespace) -> Run:
    """Fails a run in which NCCL took another path than the one that the row is about."""
    if not setup.nccl_transport:
        return run_program(setup, ranks, flags, options)
    with tempfile.TemporaryDirectory() as logs:
        variables = {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT",
            "NCCL_DEBUG_FILE": f"{logs}/%p",
            # ccl would write to the same files.
            "CCL_DEBUG_FILE": os.devnull,
        }
        logged = replace(setup, environment=(*setup.environment, *variables.items()))
        run = run_program(logged, ranks, flags, options)
        log = "".join(path.read_text(errors="replace") for path in Path(logs).iterdir())
    used = sorted(set(re.findall(r" via (P2P|SHM|NET)/", log)))
    if "nccl" in run.facts and not run.failure and used != [setup.nccl_transport]:
        run.cells = []
        run.failure = f"NCCL connected by {used}, and not by {setup.nccl_transport}"
    return run


def run_program(setup: Setup, ranks: int, flags: list[str], options: argparse.Namespace) -> Run:
    limit = ["timeout", "--foreground", "--kill-after=5", str(RUN_LIMIT_S[setup.device])]
    stage_limit = ["--timeout", str(options.timeout or STAGE_LIMIT_S[setup.device])]
    # Files, since a stray rank would hold a pipe open.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as error_output:
        status = subprocess.run(
            [*limit, *command_of(setup, ranks, options), *flags, *stage_limit],
            env=environment_of(setup, options),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=error_output,
            check=False,
        ).returncode
        output.seek(0)
        error_output.seek(0)
        run, errors = read_output(output.read(), ranks), error_output.read()
    # The programs set these variables for NCCL.
    sys.stderr.write(re.sub(r".* ccl does not read these settings of NCCL: .*\n", "", errors))
    if status != 0:
        run.failure = cause_of(status, errors)
    return run
