"""Races libparcel against UCX, Open MPI, MPICH, bare libfabric and the hardware.

The contenders take turns, so that the machine's drift falls on all. Each ratio is the median over
the turns of libparcel's figure divided by that, in the same turn, of the rival with the best median.
"""

import argparse
import re
from pathlib import Path

from contenders import Field
from races import Race, all_races
from report import plot, table


def publish(page: Path, group: str, races: list[Race]) -> None:
    """Replaces what follows the group's marker in the page, up to the next blank line."""
    marker = f"<!-- {group} -->\n"
    after, count = re.subn(re.escape(marker) + r"(?:.+\n)*", lambda _: marker + table(races), page.read_text())
    if count == 0:
        raise SystemExit(f"{page} has no line {marker}")
    page.write_text(after)
    for race in races:
        if group.endswith("-sweep"):
            name = f"{group.removesuffix('-sweep')}-{race.title}.svg"
            (page.parent / "plots" / name).write_text(plot(race))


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
    races = all_races(Field(arguments.build.resolve(), arguments.ucx), arguments.seconds)
    known = list(dict.fromkeys(race.group for race in races))
    if arguments.turns < 2 or not set(arguments.groups) <= set(known):
        parser.error(f"--turns must be at least 2, and the groups are {', '.join(known)}")
    if arguments.match and arguments.write:
        parser.error("--write replaces whole tables, so it cannot go with --match")

    for group in arguments.groups or known:
        chosen = [race for race in races if race.group == group and arguments.match in race.title]
        for race in chosen:
            for turn in range(arguments.turns):
                race.take_turn(turn)
        print(f"{group}\n\n{table(chosen)}", flush=True)
        if arguments.write:
            publish(arguments.write, group, chosen)


main()
