"""What is raced against what, and the running of it."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from contenders import STATES, Bench, Entrant, Field, Timed, Workload

KIB, MIB = 1 << 10, 1 << 20
SWEEP = (8, 64, 512, 2 * KIB, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 256 * KIB, MIB, 8 * MIB, 64 * MIB)
OURS = "libparcel"


@dataclass(frozen=True)
class Unit:
    name: str
    field: str
    scale: float
    is_time: bool = False


LATENCY = Unit("µs", "latency_us", 1, True)
MEDIAN = Unit("µs", "p50_us", 1, True)
TAIL = Unit("µs", "p99_us", 1, True)
SECONDS = Unit("s", "seconds", 1, True)
RATE = Unit("M/s", "msgs_per_s", 1e-6)
BANDWIDTH = Unit("GB/s", "bytes_per_s", 1e-9)


@dataclass
class Race:
    """libparcel is judged against the best of `rivals`. Other contenders are only shown."""

    group: str
    title: str
    workload: Workload
    unit: Unit
    contenders: dict[str, list[Entrant]]
    rivals: list[str]
    samples: dict[tuple[str, int, str], dict[int, list[float]]] = field(default_factory=dict)

    def take_turn(self, turn: int, find_state: Callable[[], str]) -> None:
        order = [(name, *entry) for name, entrants in self.contenders.items() for entry in enumerate(entrants)]
        for name, setting, entrant in order if turn % 2 else reversed(order):
            state = find_state()
            results = entrant.run(self.workload)
            if find_state() != state:
                continue
            for size, figures in results.items():
                settings = self.samples.setdefault((name, size, state), {})
                settings.setdefault(setting, []).append(figures[self.unit.field] * self.unit.scale)

    def best(self, figures: list[float]) -> float:
        return min(figures) if self.unit.is_time else max(figures)

    def medians(self, size: int, state: str) -> dict[str, float]:
        """Of each contender that has figures, under its best setting."""
        return {
            name: self.best([statistics.median(figures) for figures in settings.values()])
            for name in self.contenders
            if (settings := self.samples.get((name, size, state)))
        }

    def states(self, size: int) -> list[str]:
        """Those with figures for libparcel and every rival, since a missing one might be the best."""
        return [state for state in STATES if {OURS, *self.rivals} <= self.medians(size, state).keys()]

    def ratio(self, size: int, state: str) -> float:
        medians = self.medians(size, state)
        return medians[OURS] / self.best([medians[name] for name in self.rivals])


def against_peers(entrants: Field, is_tcp: bool, seconds: float) -> list[Race]:
    group, provider = ("tcp", "tcp") if is_tcp else ("same-host", "auto")

    def race(title: str, test: str, sizes: tuple[int, ...], unit: Unit, *flags: str, ours: Bench | None = None) -> Race:
        windows = [1] if test == "pingpong" else [2, 4] if "--window" in flags else [4, 64] if flags else [1, 64]
        contenders: dict[str, list[Entrant]] = {OURS: [ours or entrants.parcel(provider)]}
        if not flags:  # ucx_perftest has no such modes
            contenders["UCX"] = entrants.ucx(is_tcp)
        contenders["Open MPI"] = entrants.open_mpi(is_tcp, windows)
        contenders["MPICH"] = entrants.mpich(is_tcp, windows)
        rivals = list(contenders)[1:]
        if not flags:
            contenders["bare libfabric"] = [entrants.bare("tcp" if is_tcp else "shm")]
        if not flags and not is_tcp and (unit == BANDWIDTH or (unit == LATENCY and sizes[0] == 8)):
            contenders["hardware"] = [entrants.limits()]
        is_sweep = len(sizes) > 1
        workload = Workload(test, sizes, seconds / 3 if is_sweep else seconds, flags)
        return Race(f"{group}-sweep" if is_sweep else group, title, workload, unit, contenders, rivals)

    return [
        race("8 B latency", "pingpong", (8,), LATENCY),
        race("4 KiB latency, written and read", "pingpong", (4 * KIB,), LATENCY, "--verify"),
        race("16 KiB latency, written and read", "pingpong", (16 * KIB,), LATENCY, "--verify"),
        race("8 B rate", "stream", (8,), RATE),
        race("8 B rate, batching off", "stream", (8,), RATE, ours=entrants.parcel(provider, batching="off")),
        race("8 B rate, an ack every 64", "stream", (8,), RATE, ours=entrants.parcel(provider, "--ack-every", "64")),
        race("16 KiB, written and read", "stream", (16 * KIB,), BANDWIDTH, "--verify"),
        race("1 MiB, written and read", "stream", (MIB,), BANDWIDTH, "--verify", "--window", "4"),
        race("latency", "pingpong", SWEEP, LATENCY),
        race("bandwidth", "stream", SWEEP, BANDWIDTH),
    ]


def one_sided(entrants: Field, is_tcp: bool, seconds: float) -> list[Race]:
    def race(title: str, test: str, sizes: tuple[int, ...], unit: Unit) -> Race:
        contenders: dict[str, list[Entrant]] = {
            OURS: [entrants.parcel("tcp" if is_tcp else "auto")],
            "Open MPI": entrants.open_mpi(is_tcp, [1]),
            "MPICH": entrants.mpich(is_tcp, [1]),
        }
        group = f"{'tcp' if is_tcp else 'same-host'}-one-sided"
        return Race(group, title, Workload(test, sizes, seconds / 3), unit, contenders, ["Open MPI", "MPICH"])

    return [
        *(race(test, test, (8, 64 * KIB, MIB), LATENCY) for test in ("put", "get", "allreduce")),
        race("fetch-add", "atomic", (8,), LATENCY),
        race("random 8 B puts", "put", (8,), RATE),
    ]


def threads_and_ranks(entrants: Field, seconds: float) -> list[Race]:
    def threads(ranks: int, count: int, lanes: int = 0) -> Bench:
        flags = ["--ranks", str(ranks), "--threads", str(count)]
        return entrants.parcel("auto", *flags, lanes=str(lanes or count))

    def race(title: str, test: str, ranks: int, count: int) -> Race:
        contenders: dict[str, list[Entrant]] = {OURS: [threads(ranks, count)], **entrants.mpis(ranks, count)}
        return Race("many", title, Workload(test, (8,), seconds), RATE, contenders, list(contenders)[1:])

    streams, sends = Workload("threads", (8,), seconds), Workload("contend", (8,), seconds)
    return [
        race("1 process of 2 threads", "threads", 1, 2),
        race("2 processes of 1 thread", "threads", 2, 1),
        race("2 processes of 4 threads", "threads", 2, 4),
        race("all-to-all, 2 ranks", "alltoall", 2, 1),
        race("all-to-all, 64 ranks", "alltoall", 64, 1),
        duel("threads", "2 threads on 2 lanes; 1 thread", streams, RATE, threads(1, 2), threads(1, 1)),
        duel("threads", "8 threads on 8 lanes; 2 on 2", streams, RATE, threads(1, 8), threads(1, 2)),
        duel("threads", "8 threads on 2 lanes; 2 on 2", streams, RATE, threads(1, 8, 2), threads(1, 2)),
        duel("threads", "p99 of a send beside a poller, on 1 lane; on 2", sends, TAIL, threads(1, 1), threads(1, 1, 2)),
    ]


def duel(group: str, title: str, workload: Workload, unit: Unit, ours: Entrant, theirs: Entrant) -> Race:
    return Race(group, title, workload, unit, {OURS: [ours], "baseline": [theirs]}, ["baseline"])


def against_bare_shm(entrants: Field, seconds: float) -> list[Race]:
    def race(title: str, test: str, size: int, unit: Unit, batching: str = "on") -> Race:
        return duel("libfabric", f"shm: {title}", Workload(test, (size,), seconds), unit,
                    entrants.parcel("shm", batching=batching), entrants.bare("shm"))

    return [
        race("8 B latency", "pingpong", 8, LATENCY),
        race("8 B rate", "stream", 8, RATE),
        race("8 B rate, batching off", "stream", 8, RATE, "off"),
        race("1 MiB", "stream", MIB, BANDWIDTH),
    ]


def against_itself(entrants: Field, seconds: float) -> list[Race]:
    ping, stream = Workload("pingpong", (8,), seconds), Workload("stream", (8,), seconds)
    local, tcp, bench = entrants.parcel("auto"), entrants.parcel("tcp"), entrants.program("parcel-bench")
    crowd = [entrants.program("parcel-run"), "-n", "64"]
    endpoints = Timed([*crowd, entrants.program("parcel-bench-bare"), "start", "--provider", "tcp"])
    return [
        *(duel("features", f"{name}: 8 B call; ping-pong", ping, LATENCY, entrants.parcel(name, test="call"), entrants.parcel(name))
          for name in ("local", "shm", "tcp")),
        duel("features", "8 B rate from 8 threads; from one", stream, RATE, entrants.parcel("auto", "--threads", "8"), local),
        duel("features", "local beside tcp; local alone", ping, MEDIAN, Bench([bench], test="mixed", provider="local beside tcp"), local),
        duel("features", "tcp under local load; tcp alone", ping, MEDIAN, Bench([bench], test="mixed", provider="tcp under local load"), tcp),
        *(duel("features", f"{name}: 1 MiB in 16 KiB pages; in one buffer", Workload("stream", (MIB,), seconds), BANDWIDTH,
               entrants.parcel(name, "--pages", "16K"), entrants.parcel(name))
          for name in ("local", "tcp")),
        duel("features", "8 B items of a flow; parcels", stream, RATE, entrants.parcel("auto", test="flow"), local),
        duel("features", "1 MiB items of a flow; parcels", Workload("stream", (MIB,), seconds), BANDWIDTH, entrants.parcel("auto", test="flow"), local),
        *(duel("start", f"64 ranks on {name}; 64 bare endpoints", ping, SECONDS, Timed([*crowd, bench, "start", "--provider", name]), endpoints)
          for name in ("auto", "tcp")),
    ]


def random_updates(entrants: Field, is_tcp: bool, seconds: float) -> list[Race]:
    link = "tcp" if is_tcp else "same host"
    return [
        Race(
            "updates", f"{link}: MPI {style}", Workload("updates", (8,), seconds), RATE,
            {
                OURS: [entrants.parcel("tcp" if is_tcp else "auto")],
                "Open MPI": entrants.open_mpi(is_tcp, [window], "parcel-updates"),
                "MPICH": entrants.mpich(is_tcp, [window], "parcel-updates"),
            },
            ["Open MPI", "MPICH"],
        )
        for style, window in (("sends each update", 1), ("is bucketed by hand", 2))
    ]


def all_races(entrants: Field, seconds: float) -> list[Race]:
    return [
        *against_peers(entrants, False, seconds),
        *against_peers(entrants, True, seconds),
        *threads_and_ranks(entrants, seconds),
        *one_sided(entrants, False, seconds),
        *one_sided(entrants, True, seconds),
        *against_bare_shm(entrants, seconds),
        *against_itself(entrants, seconds),
        *random_updates(entrants, False, seconds),
        *random_updates(entrants, True, seconds),
    ]
