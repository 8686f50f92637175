#!/usr/bin/env python3
"""Checks that the library's directories include each other in one direction only."""
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
JOB = ["job/security", "job/store", "job/boot", "job/peers", "job/liveness"]

# What each directory may include, besides itself, lib/base and the public headers.
MAY_INCLUDE: dict[str, list[str]] = {
    "base": [],
    "link.h": [],
    "wire": ["link.h"],
    "endpoint": ["link.h"],
    "self": ["link.h"],
    "local": ["link.h"],
    "packets": ["link.h"],
    "rails": ["link.h"],
    "encrypted": ["link.h", "packets", "job/security"],
    "ofi": ["link.h", "rails"],
    "job/security": [],
    "job/store": ["job/security"],
    "job/boot": ["job/security", "job/store"],
    "job/peers": ["wire"],
    "core": ["link.h", "wire", "endpoint", "self", "job/peers"],
    "sync": ["core"],
    "job/liveness": ["job/security", "job/peers", "core"],
    "port": [*JOB, "core", "sync", "local", "packets", "encrypted", "ofi"],
    "layers/rma": ["core", "port"],
    "layers/collective": [],
    "layers/flow": [],
}


def directory_of(path: str) -> str:
    return path.rpartition("/")[0] or path


def main() -> int:
    faults = []
    for top in [ROOT / "lib", ROOT / "providers"]:
        for file in sorted(top.rglob("*.[ch]")):
            path = str(file.relative_to(top))
            allowed = ["base", directory_of(path), *MAY_INCLUDE[directory_of(path)]]
            faults += [
                f"{path}: includes {included}, which is not below it"
                for included in re.findall(r'^#include "(.*)"', file.read_text(), re.MULTILINE)
                if directory_of(included) not in allowed
            ]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
