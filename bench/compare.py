#!/usr/bin/env python3
"""Races parcel-bench against bare libfabric, and prints the table for docs/performance.md.

The two take turns, so that the machine's drift falls on both. Each ratio is the median over the
turns of libparcel's figure divided by the bare figure measured next to it.
"""

import argparse
import json
import os
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Measure:
    title: str
    test: str
    size: str
    field: str
    scale: float
    batching: str = "on"
    baseline: tuple[str, str] | None = None  # a program and its test; else the same test, bare


MEASURES = {
    "latency": Measure("8 B latency, µs", "pingpong", "8", "latency_us", 1),
    "rate": Measure("8 B rate, M/s", "stream", "8", "msgs_per_s", 1e-6),
    "unbatched": Measure("8 B rate, batching off, M/s", "stream", "8", "msgs_per_s", 1e-6, "off"),
    "latency-4k": Measure("4 KiB latency, µs", "pingpong", "4K", "latency_us", 1),
    "latency-64k": Measure("64 KiB latency, µs", "pingpong", "64K", "latency_us", 1),
    "call": Measure(
        "8 B call, against our ping-pong, µs", "call", "8", "latency_us", 1, "on",
        ("parcel-bench", "pingpong"),
    ),
    "bandwidth": Measure("1 MiB bandwidth, GB/s", "stream", "1M", "bytes_per_s", 1e-9),
}


def run(program: Path, test: str, provider: str, measure: Measure) -> float:
    command = [str(program), test, "--provider", provider, "--sizes", measure.size, "--json"]
    environment = {**os.environ, "PARCEL_BATCHING": measure.batching}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return float(json.loads(output)[measure.field]) * measure.scale


def race(directory: Path, provider: str, measure: Measure, turns: int) -> str:
    programs = [
        ("parcel-bench", measure.test),
        measure.baseline or ("parcel-bench-bare", measure.test),
    ]
    ours: list[float] = []
    bare: list[float] = []
    for turn in range(turns):
        order = list(zip(programs, (ours, bare)))
        for (program, test), figures in order if turn % 2 else reversed(order):
            figures.append(run(directory / program, test, provider, measure))
    ratios = [mine / theirs for mine, theirs in zip(ours, bare)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return (
        f"| {provider} | {measure.title} | {statistics.median(ours):.3g} "
        f"| {statistics.median(bare):.3g} | {median:.2f} | {low:.2f}–{high:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where the two programs are")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--providers", nargs="+", default=["shm", "tcp"])
    parser.add_argument("--measures", nargs="+", default=list(MEASURES), choices=list(MEASURES))
    arguments = parser.parse_args()
    if arguments.turns < 2:
        parser.error("--turns must be at least 2")

    print("| provider | measure | libparcel | baseline | ratio | its quartiles |")
    print("|---|---|---|---|---|---|")
    for provider in arguments.providers:
        for name in arguments.measures:
            print(race(arguments.directory, provider, MEASURES[name], arguments.turns), flush=True)


if __name__ == "__main__":
    main()
