#!/usr/bin/env bash
# Lists the cache lines that one thread writes and another uses, between a send and its handler.
# A lock is such a line too. Two lanes must have none; one lane must have some, or this is blind.
set -euo pipefail
program=$1

# A line's name is its address with the last two digits replaced by their quarter.
shared_lines() {
    timeout 300 valgrind --tool=lackey --trace-mem=yes --log-fd=1 "$program" "$1" | awk -F '[ ,]+' '
        $1 == "mark" { marks[$3] = $2; next }
        $1 == "I" { code = $2; next }
        $2 == "S" && $3 in marks { thread = marks[$3]; turns += thread > 0; next }
        thread > 0 && $2 ~ /^[LSM]$/ {
            last = length($3)
            quarter = int((index("0123456789abcdef", substr($3, last - 1, 1)) - 1) / 4)
            line = substr($3, 1, last - 2) "/" quarter
            used[line, thread] = 1
            if ($2 != "L") writer[line] = code
        }
        END {
            for (line in writer)
                if ((line, 1) in used && (line, 2) in used) print line, "written by the code at", writer[line]
            exit turns != 8
        }'
}

on_one=$(shared_lines 1)
on_two=$(shared_lines 2)
echo "two threads share $(grep -c . <<<"$on_one") written lines on one lane," \
    "and $(grep -c . <<<"$on_two" || true) on two"
[[ -z $on_two ]] || echo "$on_two"
[[ -n $on_one && -z $on_two ]]
