#!/usr/bin/env python3
"""Checks that the library's layers go one way, and that none reaches into another's state."""
import graphlib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENGINE = ["peers", "lane", "reliable", "transfer", "am", "sync", "engine"]

# What each directory may include, besides itself, lib/base and the public headers.
MAY_INCLUDE: dict[str, list[str]] = {
    "base": [],
    "wire": [],
    "memory": [],
    "security": [],
    "link": [],
    "self": ["link"],
    "local": ["link"],
    "rails": ["link"],
    "encrypted": ["link", "security", "wire"],
    "ofi": ["link", "rails"],
    **{
        layer: ["wire", "memory", "link", "self", *ENGINE[:index]]
        for index, layer in enumerate(ENGINE)
    },
    "inspect": ENGINE,
    "progress": ["lane", "engine"],
    "liveness": ["wire", "security", "peers", "lane", "engine"],
    "store": ["security"],
    "boot": ["security", "store"],
    "port": [
        *["wire", "security", "inspect", "progress", "liveness", "boot", "store"],
        *["local", "ofi", "encrypted", *ENGINE],
    ],
    "rma": ["port", "progress", "lane", "reliable", "transfer", "am"],
    "collective": [],
    "flow": [],
}

# Inline functions need these structs in a header. Other layers may name only the fields listed.
OPEN_FIELDS: dict[str, list[str]] = {"lane": ["context", "reliable", "transfer", "am", "sync"], "endpoint": []}


def layer_of(path: str) -> str:
    return path.split("/")[0].removesuffix(".h")


def module_of(path: str) -> str:
    return path[:-2]


def faults_in(path: str, text: str, includes: list[str]) -> list[str]:
    layer = layer_of(path)
    faults = []
    for included in includes:
        if layer_of(included) == layer:
            continue
        if layer_of(included) not in ["base", *MAY_INCLUDE[layer]]:
            faults.append(f"includes {included}, which is not below it")
        if included.endswith("/state.h"):
            faults.append(f"includes {included}, which is private")
    if layer not in ["lane", "ofi"]:
        for name, field in re.findall(r"\b(lane|endpoint)(?:s?->|s\[[^]]*\]\.)(\w+)", text):
            if field not in OPEN_FIELDS[name]:
                faults.append(f"names {name}->{field}, which is private")
    return [f"{path}: {fault}" for fault in faults]


def main() -> int:
    faults = []
    uses: dict[str, set[str]] = {}
    for top in [ROOT / "lib", ROOT / "providers"]:
        for file in sorted(top.rglob("*.[ch]")):
            path, text = str(file.relative_to(top)), file.read_text()
            includes = re.findall(r'^#include "(.*)"', text, re.MULTILINE)
            faults += faults_in(path, text, includes)
            others = {module_of(included) for included in includes} - {module_of(path)}
            uses.setdefault(module_of(path), set()).update(others)
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as cycle:
        faults.append("these include each other in a cycle: " + ", ".join(cycle.args[1]))
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
