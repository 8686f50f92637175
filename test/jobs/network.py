#!/usr/bin/env python3
"""An eavesdropper and a meddling relay, for the networks that test/hosts makes.

capture TEXTS COMMAND...        runs the command, and says which of the texts crossed the hosts' wires
relay PORT FAULT WAY NTH COMMAND...
                                runs it while it relays 10.88.0.254:PORT to 10.88.0.1:PORT, and does
                                FAULT to the NTH piece that goes up (to the server) or down
"""
import os
import select
import socket
import struct
import subprocess
import sys
import threading

ETH_P_ALL, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 3, 33, 263, 6
SKIPPED, FABRIC_PORT = 77, 7001


def capture(texts: list[str], command: list[str]) -> int:
    try:
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 256 << 20)
    except PermissionError:
        print("a capture that misses nothing needs root")
        return SKIPPED
    status = subprocess.run(command, check=False).returncode
    frames = []
    while select.select([tap], [], [], 0)[0]:
        frames.append(tap.recv(1 << 20))
    _, missed = struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
    seen = b"".join(frames)
    assert missed == 0 and len(seen) > 3 << 20, f"{len(seen)} bytes, and {missed} frames missed"
    print(f"seen: [{' '.join(text for text in texts if text.encode() in seen)}]")
    return status


def carry(source: socket.socket, sink: socket.socket, fault: str, nth: int, least: int) -> None:
    held, count = b"", 0
    try:
        while piece := source.recv(1 << 20):
            is_counted = len(piece) >= least
            count += is_counted
            piece, held = piece + held, b""
            if is_counted and count == nth:
                print(f"relay: {fault}", flush=True)
                # The provider's header is at the front, and ends of large pieces may be other packets.
                at = len(piece) // 2 if len(piece) > 4096 else max(len(piece) - 40, 0)
                held = piece if fault == "reorder" else b""
                piece = {
                    "alter": piece[:at] + bytes([piece[at] ^ 1]) + piece[at + 1 :],
                    "replay": piece + piece,
                    "reorder": b"",
                    "truncate": piece[:-9],
                }[fault]
            sink.sendall(piece)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        sink.close()


def relay(listener: socket.socket, fault: str, way: str, nth: int) -> None:
    port = listener.getsockname()[1]
    # Probes and credit come when they like, so only pieces with a chunk in them are counted.
    least = min(int(os.environ.get("TEST_CHUNK", 64)) + 56, 8192) if port == FABRIC_PORT else 0
    while True:
        client, _ = listener.accept()
        server = socket.socket()
        if server.connect_ex(("10.88.0.1", port)) != 0:
            client.close()
            continue
        for name, source, sink in [("up", client, server), ("down", server, client)]:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            arguments = (source, sink, fault, nth if name == way else 0, least)
            threading.Thread(target=carry, args=arguments, daemon=True).start()
        nth = 0  # a second connection is left alone


def main(mode: str, *words: str) -> int:
    if mode == "capture":
        return capture(words[0].split(), list(words[1:]))
    listener = socket.create_server(("10.88.0.254", int(words[0])))
    arguments = (listener, words[1], words[2], int(words[3]))
    threading.Thread(target=relay, args=arguments, daemon=True).start()
    return subprocess.run(words[4:], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
