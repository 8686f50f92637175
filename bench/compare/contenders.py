"""How to run each contender, with each of the settings that are worth trying for it."""

import itertools
import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

Figures = dict[int, dict[str, float]]  # for each size, parcel-bench's JSON fields
PATIENCE = 120  # seconds
STATES = NEAR, FAR = "near", "far"
FAR_US = 0.13  # a line takes about 0.05 µs between cores on one cache, and otherwise 0.25
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


@dataclass(frozen=True)
class Workload:
    test: str
    sizes: tuple[int, ...]
    seconds: float
    flags: tuple[str, ...] = ()


class Entrant(Protocol):
    def run(self, workload: Workload) -> Figures: ...


def output_of(command: list[str], variables: dict[str, str]) -> str:
    return subprocess.run(
        command, env={**os.environ, **variables}, check=True, text=True, timeout=PATIENCE,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
    ).stdout


def first_lines_of(command: list[str], variables: dict[str, str], count: int) -> list[str]:
    """For a command that may never exit: MPICH over tcp sometimes hangs in MPI_Finalize."""
    with subprocess.Popen(
        ["timeout", str(PATIENCE), *command], env={**os.environ, **variables}, text=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout
        lines = list(itertools.islice((line for line in process.stdout if line.startswith("{")), count))
        try:
            process.wait(1)
        except subprocess.TimeoutExpired:
            process.terminate()
            process.communicate()
    if len(lines) < count:
        raise RuntimeError(f"{command} ended early")
    return lines


@dataclass(frozen=True)
class Bench:
    """A program with parcel-bench's command line."""

    command: list[str]
    flags: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    test: str = ""  # instead of the workload's
    provider: str = ""  # if given, only the lines that name it count
    may_hang_at_exit: bool = False

    def run(self, workload: Workload) -> Figures:
        command = [
            *self.command, self.test or workload.test, "--json", "--seconds", f"{workload.seconds:.3f}",
            "--sizes", ",".join(map(str, workload.sizes)), *workload.flags, *self.flags,
        ]
        if self.may_hang_at_exit:
            lines = first_lines_of(command, self.variables, len(workload.sizes))
        else:
            lines = output_of(command, self.variables).splitlines()
        rows = [json.loads(line) for line in lines if line.startswith("{")]
        return {row["size"]: row for row in rows if self.provider in ("", row["provider"])}


@dataclass(frozen=True)
class Timed:
    """A command whose figure is how long it takes."""

    command: list[str]

    def run(self, workload: Workload) -> Figures:
        start = time.monotonic()
        output_of(self.command, {})
        return {workload.sizes[0]: {"seconds": time.monotonic() - start}}


@dataclass(frozen=True)
class Ucx:
    """ucx_perftest's active messages. It cannot stop by the clock, so it is told how many.

    -y has it deliver each message into the receiver's buffer, as all the others do.
    """

    program: str
    variables: dict[str, str]
    microseconds: float  # about what a small message takes
    PORT = 13337

    def batch(self, workload: Workload) -> str:
        is_latency = workload.test == "pingpong"
        lines = []
        for size in workload.sizes:
            each = (self.microseconds + size / 6000) * (2 if is_latency else 1)
            count = max(int(workload.seconds * 1e6 / each), 4)
            test = "ucp_am_lat" if is_latency else "ucp_am_bw"
            lines.append(f"{size} -t {test} -s {size} -n {count} -w {max(count // 4, 2)}\n")
        return "".join(lines)

    def await_listener(self, server: "subprocess.Popen[bytes]") -> None:
        while f":{self.PORT:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
            if server.poll() is not None:
                raise RuntimeError("ucx_perftest's server has ended")
            time.sleep(0.01)

    def run(self, workload: Workload) -> Figures:
        cores = sorted(os.sched_getaffinity(0))
        with tempfile.NamedTemporaryFile("w") as batch:
            batch.write(self.batch(workload))
            batch.flush()
            common = [self.program, "-b", batch.name, "-p", str(self.PORT), "-f", "-v", "-y"]
            with subprocess.Popen(
                [*common, "-c", str(cores[1])], env={**os.environ, **self.variables},
                stdout=subprocess.DEVNULL,
            ) as server:
                try:
                    self.await_listener(server)
                    output = output_of([*common, "-c", str(cores[0]), "127.0.0.1"], self.variables)
                finally:
                    server.kill()
        figures: Figures = {}
        for row in (line.split(",") for line in output.splitlines()):
            if row[0].isdigit():  # the last column is the overall rate, one way
                rate = float(row[-1])
                figures[int(row[0])] = {
                    "latency_us": 1e6 / rate, "msgs_per_s": rate, "bytes_per_s": rate * int(row[0]),
                }
        return figures


@dataclass(frozen=True)
class Field:
    """The contenders, given where their programs are."""

    build: Path
    ucx_perftest: str

    def program(self, name: str) -> str:
        return str(self.build / ("tools" if name == "parcel-run" else "bench") / name)

    def parcel(self, provider: str, *flags: str, test: str = "", **options: str) -> Bench:
        variables = {f"PARCEL_{name.upper()}": value for name, value in options.items()}
        return Bench([self.program("parcel-bench")], ["--provider", provider, *flags], variables, test)

    def bare(self, provider: str) -> Bench:
        return Bench([self.program("parcel-bench-bare")], ["--provider", provider])

    def limits(self) -> Bench:
        return Bench([self.program("parcel-bench-limits")])

    def state(self) -> str:
        """Where the host has the two cores just now."""
        bounces = self.limits().run(Workload("pingpong", (8,), 0.01, ("--iters", "3000")))
        return FAR if bounces[8]["p50_us"] > FAR_US else NEAR

    def ucx(self, is_tcp: bool) -> list[Entrant]:
        if not is_tcp:
            return [Ucx(self.ucx_perftest, {"UCX_TLS": "sm,self"}, 0.15)]
        usual = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        large = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k", "UCX_RNDV_THRESH": "inf"}
        return [Ucx(self.ucx_perftest, variables, 8) for variables in (usual, {**usual, **large})]

    def open_mpi(self, is_tcp: bool, windows: list[int], program: str = "parcel-bench") -> list[Entrant]:
        usual = {"pml": "ob1", "btl": "self,tcp" if is_tcp else "self,vader", "btl_tcp_if_include": "lo"}
        usual["osc"] = "pt2pt" if is_tcp else "sm"  # its one-sided layer would otherwise choose by itself
        other = {"btl_tcp_eager_limit": "262144"} if is_tcp else {"btl_vader_single_copy_mechanism": "none"}
        command = ["mpiexec.openmpi", "-n", "2", "--use-hwthread-cpus", "--bind-to", "hwthread"]
        return [
            Bench(
                [*command, self.program(f"{program}-openmpi")], ["--window", str(window)],
                {**AS_ROOT, **{f"OMPI_MCA_{name}": value for name, value in parameters.items()}},
            )
            for parameters in (usual, {**usual, **other})
            for window in windows
        ]

    def mpich(self, is_tcp: bool, windows: list[int], program: str = "parcel-bench") -> list[Entrant]:
        tcp = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
        command = ["mpiexec.mpich", "-n", "2", "-bind-to", "hwthread", self.program(f"{program}-mpich")]
        variables = tcp if is_tcp else {}
        return [Bench(command, ["--window", str(window)], variables, may_hang_at_exit=is_tcp) for window in windows]

    def mpis(self, ranks: int, threads: int) -> dict[str, list[Entrant]]:
        """For jobs of any shape on this host. With several threads they use MPI_THREAD_MULTIPLE."""
        fits = threads == 1 and ranks <= len(os.sched_getaffinity(0))
        binding, flags = "hwthread" if fits else "none", ["--threads", str(threads)]
        open_mpi = ["mpiexec.openmpi", "-n", str(ranks), "--use-hwthread-cpus", "--oversubscribe", "--bind-to", binding]
        variables = {**AS_ROOT, "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"}
        entrants: dict[str, list[Entrant]] = {"Open MPI": [Bench([*open_mpi, self.program("parcel-bench-openmpi")], flags, variables)]}
        if ranks <= 2:  # it never yields, so 64 of its ranks on a few cores take minutes
            mpich = ["mpiexec.mpich", "-n", str(ranks), "-bind-to", binding, self.program("parcel-bench-mpich")]
            entrants["MPICH"] = [Bench(mpich, flags)]
        return entrants
