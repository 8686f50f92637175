#!/usr/bin/env bash
# Counts the instructions of each hot path, both ends together, and fails above its limit.
# The counts do not depend on the machine's load. The limits are for GCC 12 on x86-64.
set -euo pipefail
program=$1
profile=$(mktemp)
trap 'rm -f "$profile"' EXIT

status=0
while read -r path limit; do
    operations=$(timeout 120 valgrind -q --tool=callgrind --toggle-collect='measured*' \
        --callgrind-out-file="$profile" "$program" "$path")
    count=$(($(sed -n 's/^summary: //p' "$profile") / operations))
    printf '%-18s %5d instructions, of at most %d\n' "$path" "$count" "$limit"
    ((count > 0 && count <= limit)) || status=1
done <"$(dirname "$0")/limits"
exit $status
