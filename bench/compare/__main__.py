"""Races libparcel against UCX, Open MPI, MPICH, bare libfabric and the hardware.

The contenders take turns, so that the machine's drift falls on all. A virtual machine's two
cores may be near (on one cache) or far, so a cache line is bounced before and after each run, and the
run counts only if both agree. A ratio is libparcel's median over the best rival's, in the same state.
"""

import argparse
import re
import sys
from pathlib import Path

from contenders import Field
from races import Race, all_races
from report import plot, table


def publish(page: Path, group: str, races: list[Race]) -> None:
    """Draws a sweep. Any other table replaces what follows its marker in the page, up to the next blank line."""
    if group.endswith("-sweep"):
        for race in races:
            (page.parent / "plots" / f"{group.removesuffix('-sweep')}-{race.title}.svg").write_text(plot(race))
        return
    marker = f"<!-- {group} -->\n"
    after, count = re.subn(re.escape(marker) + r"(?:.+\n)*", lambda _: marker + table(races), page.read_text())
    if count == 0:
        raise SystemExit(f"{page} has no line {marker}")
    page.write_text(after)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev compare", description=__doc__)
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("groups", nargs="*", help="which tables to make; by default all")
    parser.add_argument("--ucx", default="ucx_perftest", help="the ucx_perftest to use")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.15, help="for each figure")
    parser.add_argument("--match", default="", help="only the measures whose titles contain this")
    parser.add_argument("--write", type=Path, help="the page to put the tables in, with plots/ beside it")
    arguments = parser.parse_intermixed_args()
    entrants = Field(arguments.build.resolve(), arguments.ucx)
    races = all_races(entrants, arguments.seconds)
    known = list(dict.fromkeys(race.group for race in races))
    if arguments.turns < 1 or not set(arguments.groups) <= set(known):
        parser.error(f"--turns must be at least 1, and the groups are {', '.join(known)}")
    if arguments.match and arguments.write:
        parser.error("--write replaces whole tables, so it cannot go with --match")

    for group in arguments.groups or known:
        chosen = [race for race in races if race.group == group and arguments.match in race.title]
        for race in chosen:
            for turn in range(arguments.turns):
                race.take_turn(turn, entrants.state)
            if not all(race.states(size) for size in race.workload.sizes):
                print(f"{group}: {race.title} is left out: no state has all its figures, so take more turns", file=sys.stderr)
        print(f"{group}\n\n{table(chosen)}", flush=True)
        if arguments.write:
            publish(arguments.write, group, chosen)


main()
