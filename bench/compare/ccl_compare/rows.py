"""What is measured, against which peer, and the target of each."""

from dataclasses import dataclass, replace
from enum import Enum

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SIZES = {
    "cpu": (8, KIB, 32 * KIB, 256 * KIB, MIB, 16 * MIB, 64 * MIB),
    "cuda": (8, KIB, 32 * KIB, 256 * KIB, MIB, 16 * MIB, 256 * MIB),
}
MIN_ROUNDS = 7
FLOORS = ("latency", "copy", "gemm", "default")
ALGORITHMS = ("direct", "ring", "tree")
DELAYED_PROGRAM = "cuda-delayed"


class Kind(Enum):
    SPEED = "speed"
    START_UP = "start-up"
    MEMORY = "memory"
    CLIFFS = "cliffs"
    DELAY = "delay"


@dataclass(frozen=True)
class Setup:
    """How the ranks are started. Rows that have the same one can share their processes."""

    # The end of the program's name.
    program: str
    # The peer as the program calls it, and as people do.
    peer: str = ""
    peer_name: str = ""
    floors: tuple[str, ...] = ("latency", "copy")
    tcp: bool = False
    # All ranks are confined to this many cores.
    cores: int | None = None
    # Fewer than the program's own limit, where calls are slow.
    max_calls: int | None = None
    round_bytes: int | None = None
    environment: tuple[tuple[str, str], ...] = ()
    # On a GPU, a rank is a thread unless this is set.
    processes: bool = False
    # The processes share a GPU, under a daemon of their own.
    mps: bool = False
    # Each rank pretends to be on a host of its own.
    separate_hosts: bool = False
    # NCCL's log must show that all of its connections are of this kind.
    nccl_transport: str = ""

    @property
    def device(self) -> str:
        return "cuda" if self.program.startswith("cuda") else "cpu"


@dataclass(frozen=True)
class Goal:
    """The least ratio, or for memory, cliffs and delay the most that is allowed."""

    bound: float
    # It holds for every cell, not for their geometric mean.
    every_cell: bool = False
    # It is about the cells of this many ranks.
    ranks: int | None = None
    size: int | None = None
    workload: str | None = None
    # A floor that takes the peer's place.
    against: str | None = None


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    setup: Setup
    goals: tuple[Goal, ...]
    workloads: tuple[str, ...] = ("all_reduce",)
    kind: Kind = Kind.SPEED
    # Unless the machine decides.
    ranks: int | None = None
    # Unless the device's usual ones.
    sizes: tuple[int, ...] = ()

    @property
    def programs(self) -> tuple[str, ...]:
        return (self.setup.program, *([DELAYED_PROGRAM] if self.kind is Kind.DELAY else []))


NO_CELL_BEHIND = Goal(1.0, every_cell=True)
NO_CLIFF = Goal(1.3)
OVER_TCP = (("CCL_SHM_DISABLE", "1"),)

OPEN_MPI = Setup("cpu", "mpi", "Open MPI")
OPEN_MPI_TCP = replace(OPEN_MPI, floors=("copy",), tcp=True, max_calls=500, environment=OVER_TCP)
GLOO = replace(OPEN_MPI_TCP, program="gloo", peer="gloo", peer_name="Gloo", max_calls=200)
HOST_ALONE = Setup("cpu", floors=())
NCCL = Setup("cuda", "nccl", "NCCL")
GPU_ALONE = Setup("cuda", floors=())

GRAPH = ("all_reduce+graph",)
GPU_COLLECTIVES = ("all_gather", "reduce_scatter", "broadcast", "all_to_all", "sendrecv")
HOST_COLLECTIVES = (
    *("reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"),
    *("gather", "scatter", "sendrecv", "barrier"),
)


def forced(algorithm: str) -> Row:
    variables = (("CCL_ALGO", algorithm), ("NCCL_ALGO", algorithm.title()))
    title = f"GPU, forced {algorithm} against NCCL's {algorithm}"
    return Row(f"gpu-{algorithm}", title, replace(NCCL, environment=variables), (Goal(1.2),), GRAPH)


PROCESSES = replace(NCCL, floors=("latency", "gemm"), processes=True)
PROCESSES_ALONE = replace(GPU_ALONE, processes=True)
STEPS_OF_16 = tuple(256 << 4 * step for step in range(6))
LARGE = (16 * MIB, 256 * MIB)
MAIN_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
FEW_BLOCKS = tuple(f"all_reduce+{blocks}blocks" for blocks in (4, 8, 16))


# Without NVLink, NCCL gives a peer 2 blocks, and no setting raises that.
EQUAL_TRANSFERS = ("sendrecv+2blocks", "all_to_all+4blocks")
NO_P2P = (("CCL_P2P_DISABLE", "1"), ("NCCL_P2P_DISABLE", "1"))
THROUGH_HOST = replace(PROCESSES, floors=(), round_bytes=16 * MIB)
# How NCCL's users get the same bits at every size. The program also gives it a single channel.
PINNED = Setup(
    "cuda",
    "pinned",
    "NCCL, pinned",
    floors=("default",),
    round_bytes=64 * MIB,
    environment=(("NCCL_ALGO", "allreduce:tree"), ("NCCL_PROTO", "Simple"), ("CCL_ALGO", "auto")),
    processes=True,
)
BATCHES = (8 * KIB, 128 * KIB, 2 * MIB, 32 * MIB)

PROCESS_ROWS = (
    Row(
        "processes",
        "GPU processes against NCCL",
        PROCESSES,
        (Goal(1.9), Goal(1.25, size=256 * MIB), NO_CELL_BEHIND),
        MAIN_COLLECTIVES,
        sizes=STEPS_OF_16,
    ),
    Row(
        "processes-few-blocks",
        "GPU processes with few blocks against NCCL",
        PROCESSES,
        (Goal(1.25), Goal(0.95, every_cell=True)),
        FEW_BLOCKS,
        sizes=LARGE,
    ),
    Row(
        "processes-transfers",
        "GPU processes, transfers with equal blocks, against NCCL",
        PROCESSES,
        tuple(Goal(1.2, workload=workload) for workload in EQUAL_TRANSFERS),
        EQUAL_TRANSFERS,
        sizes=LARGE,
    ),
    Row(
        "processes-transfers-default",
        "GPU processes, transfers with each library's own choice of blocks, against NCCL",
        PROCESSES,
        (Goal(1.2, workload="sendrecv"), Goal(1.2, workload="all_to_all")),
        ("sendrecv", "all_to_all"),
        sizes=LARGE,
    ),
    Row(
        "processes-gemm",
        "GPU processes beside a GEMM against NCCL",
        PROCESSES,
        (NO_CELL_BEHIND,),
        ("all_reduce+gemm",),
        ranks=2,
        sizes=(16 * MIB, 64 * MIB, 256 * MIB),
    ),
    Row(
        "processes-reproducible",
        "GPU processes, reproducible, against pinned NCCL",
        PINNED,
        (Goal(10.2), Goal(0.9, against="default")),
        ("all_reduce+rank", "all_reduce+pairwise"),
        ranks=4,
        sizes=BATCHES,
    ),
    Row(
        "processes-device-counts",
        "GPU processes, all_to_all_v with counts on the device, against NCCL",
        replace(PROCESSES, floors=(), round_bytes=64 * MIB),
        (NO_CELL_BEHIND,),
        ("all_to_all_v+device",),
        ranks=4,
        sizes=BATCHES,
    ),
    Row(
        "processes-norm",
        "GPU processes, all_reduce_rms_norm in graphs, against NCCL and a norm kernel",
        replace(PROCESSES, program="cuda-bf16", floors=(), max_calls=50),
        (Goal(2.5),),
        tuple(f"all_reduce+graph+bf16+{length}norm" for length in (4096, 8192)),
        sizes=(16 * KIB, 64 * KIB, 512 * KIB, 2 * MIB),
    ),
    Row(
        "processes-shm",
        "GPU processes without peer access, over shared memory, against NCCL",
        replace(THROUGH_HOST, environment=NO_P2P, nccl_transport="SHM"),
        (Goal(1.2),),
        sizes=STEPS_OF_16[:-1],
    ),
    Row(
        "processes-sockets",
        "GPU processes over sockets against NCCL",
        replace(THROUGH_HOST, separate_hosts=True, nccl_transport="NET"),
        (Goal(1.2),),
        sizes=STEPS_OF_16[:-1],
    ),
    Row(
        "processes-delay",
        "GPU processes with every flag delayed by 2.5 µs",
        PROCESSES_ALONE,
        (Goal(1.15, every_cell=True),),
        ("all_reduce", *FEW_BLOCKS),
        Kind.DELAY,
        sizes=LARGE,
    ),
    Row(
        "processes-memory",
        "GPU memory a process",
        PROCESSES_ALONE,
        (Goal(32, workload="all_reduce"), Goal(64)),
        ("all_reduce", *GPU_COLLECTIVES),
        Kind.MEMORY,
        ranks=8,
    ),
)

THREAD_ROWS = (
    Row("gpu", "GPU threads against NCCL", NCCL, (Goal(2.6), NO_CELL_BEHIND), GRAPH),
    Row(
        "gpu-windows",
        "GPU threads against NCCL windows",
        Setup("cuda", "windows", "NCCL windows"),
        (Goal(1.6), NO_CELL_BEHIND),
        GRAPH,
    ),
    Row("gpu-plain", "GPU, plain launches, against NCCL", NCCL, (Goal(1.5),)),
    Row(
        "gpu-staged",
        "GPU with `CCL_ZERO_COPY=0` against NCCL",
        replace(NCCL, environment=(("CCL_ZERO_COPY", "0"),)),
        (Goal(1.5),),
        GRAPH,
    ),
    forced("ring"),
    forced("tree"),
    Row(
        "gpu-bf16",
        "GPU bf16 all_reduce against NCCL",
        replace(NCCL, program="cuda-bf16"),
        (Goal(1.5),),
        ("all_reduce+graph+bf16",),
    ),
    *(
        Row(f"gpu-{name}", f"GPU {name} against NCCL", NCCL, (Goal(1.5),), (f"{name}+graph",))
        for name in GPU_COLLECTIVES
    ),
    Row(
        "gpu-start",
        "GPU start-up against NCCL",
        replace(NCCL, floors=()),
        (Goal(10),),
        ("start-up",),
        Kind.START_UP,
        ranks=8,
    ),
    Row(
        "gpu-memory",
        "GPU memory a rank",
        GPU_ALONE,
        (Goal(64),),
        ("all_reduce", *GPU_COLLECTIVES),
        Kind.MEMORY,
    ),
    Row(
        "gpu-cliffs",
        "GPU cliffs",
        replace(GPU_ALONE, max_calls=50),
        (NO_CLIFF,),
        GRAPH,
        Kind.CLIFFS,
    ),
)

HOST_ROWS = (
    Row(
        "host",
        "Host shared memory against Open MPI",
        OPEN_MPI,
        (Goal(2.0, ranks=2), Goal(2.5, ranks=8), NO_CELL_BEHIND),
    ),
    Row(
        "host-intel-mpi",
        "Host shared memory against Intel MPI",
        Setup("intel-mpi", "mpi", "Intel MPI"),
        (Goal(1.7), NO_CELL_BEHIND),
    ),
    Row(
        "host-open-mpi-5",
        "Host shared memory against Open MPI 5",
        Setup("open-mpi-5", "mpi", "Open MPI"),
        (Goal(2.6),),
    ),
    Row(
        "host-sendrecv-mpi-5",
        "Host sendrecv against Open MPI 5",
        Setup("open-mpi-5", "mpi", "Open MPI"),
        (Goal(1.3),),
        ("sendrecv",),
    ),
    Row(
        "host-mpich",
        "Host shared memory against MPICH",
        Setup("mpich", "mpi", "MPICH"),
        (Goal(1.0),),
    ),
    *(
        Row(f"host-{name}", f"Host {name} against Open MPI", OPEN_MPI, (Goal(1.3),), (name,))
        for name in HOST_COLLECTIVES
    ),
    Row(
        "host-async",
        "Host asynchronous exchange against Open MPI",
        OPEN_MPI,
        (Goal(1.0),),
        ("sendrecv+async",),
    ),
    Row("host-tcp", "Host TCP against Open MPI's TCP", OPEN_MPI_TCP, (Goal(1.2),)),
    Row("host-gloo", "Host TCP against Gloo", GLOO, (Goal(5.0),)),
    Row(
        "host-crowded",
        "8 ranks on 2 cores against Open MPI, yielding",
        replace(OPEN_MPI, floors=("copy",), cores=2, max_calls=1000),
        (Goal(1.0),),
        ranks=8,
    ),
    *(
        Row(name, title, setup, (Goal(32),), ("all_reduce", *HOST_COLLECTIVES), Kind.MEMORY)
        for name, title, setup in (
            ("host-memory", "Host memory a rank", replace(HOST_ALONE, max_calls=200)),
            (
                "host-tcp-memory",
                "Host memory a rank, over TCP",
                replace(HOST_ALONE, max_calls=200, environment=OVER_TCP),
            ),
        )
    ),
    Row(
        "host-cliffs",
        "Host cliffs",
        replace(HOST_ALONE, max_calls=1000),
        (NO_CLIFF,),
        kind=Kind.CLIFFS,
    ),
)

ROWS = {row.name: row for row in (*PROCESS_ROWS, *THREAD_ROWS, *HOST_ROWS)}
