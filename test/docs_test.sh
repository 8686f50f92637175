#!/usr/bin/env bash
# The manual must show the example that is compiled, and the options and counters that exist.
set -euo pipefail
source=$1 info=$2

diff <(awk '/^```/ { shown = /^```c$/; next } shown' "$source/README.md") "$source/examples/hello.c"

described() {
    env -i "$info" options | awk '/^  [a-z]/ { name = $1; sub(/.*default /, ""); sub(/\)$/, "")
        fallback = $0; getline; sub(/^ +/, ""); print name " | " fallback " | " $0 }'
    env -i "$info" counters | sed -nE 's/^  ([a-z_]+) +0  /\1 | /p'
}
diff <(described) <(tr -d '\140' <"$source/docs/options.md" | sed -nE 's/^\| (.*) \|$/\1/p' | grep -v meaning$)
