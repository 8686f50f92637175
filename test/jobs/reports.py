"""Checks what the scenario known_traffic_is_reported has written to the working directory."""
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

MIB = 1 << 20


def load(name: str) -> Any:
    return json.loads(Path(name).read_text())


def counters() -> None:
    report = load("counters.json")
    peers = {peer["peer"]: peer for peer in report["peers"]}
    assert report["rank"] == 0 and report["counters"]["parcels_sent"] == 104, report
    assert (peers[1]["parcels_sent"], peers[1]["parcels_received"]) == (103, 1), peers
    assert (peers[2]["parcels_sent"], peers[2]["parcels_received"]) == (1, 103), peers
    assert (peers[1]["bytes_read"], peers[2]["bytes_read"]) == (0, MIB), peers
    assert 2700 < peers[1]["bytes_sent"] < 20000 and 2700 < peers[2]["bytes_received"] < 20000, peers
    sizes = {size["up_to"]: size["parcels"] for size in report["sizes"]}
    assert sizes == {64: 101, 128: 1, 1024: 1, MIB: 1}, sizes


def trace() -> None:
    events = load("trace.json")
    sends = {event["bind_id"]: event for event in events if event.get("flow_out")}
    handlers = {event["bind_id"]: event for event in events if event.get("flow_in")}
    assert len(sends) == 3 * 104 and sends.keys() == handlers.keys(), (len(sends), len(handlers))
    for arrow, send in sends.items():
        handler = handlers[arrow]
        assert send["args"]["peer"] + 1 == handler["pid"], (send, handler)
        assert send["name"].split()[1] == handler["name"].split()[1], (send, handler)
    names = Counter(event["name"] for event in events if event["ph"] in "Xb")
    assert all(names[name] >= 3 for name in ["send in flight", "call", "read", "drain"]), names


def bounded() -> None:
    events = load("trace.json")
    assert 3 * 1000 < sum(event["ph"] in "Xb" for event in events) <= 3 * 65536 // 56, len(events)
    assert sum(event["name"] == "process_labels" for event in events) == 3
    assert sum(event["name"] == "drain" for event in events) >= 3


{"counters": counters, "trace": trace, "bounded": bounded}[sys.argv[1]]()
print("as expected")
