#!/usr/bin/env bash
# The manual must show the example that is compiled, code that compiles, and the options and
# counters that exist.
set -euo pipefail
source=$1 info=$2

diff <(awk '/^```/ { shown = /^```c$/; next } shown' "$source/README.md") "$source/examples/hello.c"

# Each C block is compiled alone, after these headers. Errors name its page and line.
blocks=$(mktemp -d)
trap 'rm -rf "$blocks"' EXIT
printf '#include <%s.h>\n' parcel/{parcel,store,flow,rma,collective} inttypes stdatomic stdio stdlib string \
    >"$blocks/headers"
(cd "$source" && BLOCKS=$blocks awk '
    FNR == 1 { block = "" }
    /^ *```c *$/ { block = ENVIRON["BLOCKS"] "/" ++count ".c"
                   printf "#line %d \"%s\"\n", FNR + 1, FILENAME >block; next }
    /^ *```/ { block = "" }
    block { print >block }' docs/*.md)
if [[ ! -e $blocks/1.c ]]; then
    echo "docs/ has no C block" >&2
    exit 1
fi
cc -std=c11 -fsyntax-only -Wall -Werror -Wno-unused-function -I "$source/include" \
    -include "$blocks/headers" "$blocks"/*.c

described() {
    env -i "$info" options | awk '/^  [a-z]/ { name = $1; sub(/.*default /, ""); sub(/\)$/, "")
        fallback = $0; getline; sub(/^ +/, ""); print name " | " fallback " | " $0 }'
    env -i "$info" counters | sed -nE 's/^  ([a-z_]+) +0  /\1 | /p'
}
diff <(described) \
    <(tr -d '\140' <"$source/docs/options.md" | sed -nE 's/^\| (.*) \|$/\1/p' | grep -v meaning$)
