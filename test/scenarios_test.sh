#!/usr/bin/env bash
# Every scenario in ranks/ must be started by a test in jobs/, or it would never run.
set -euo pipefail
export LC_ALL=C
cd "$(dirname "$0")"

defined=$(grep -hoP '^SCENARIO\(\K\w+' ranks/*.c | sort)
# A comment or the title of a Test starts nothing, so only the two macros and strings count.
named=$(grep -hzoP '(?s)(/\*.*?\*/|//\N*)(*SKIP)(*FAIL)|(SCENARIO_TEST\(\s*\w+,\s*|\nPROCESSES_TEST\()\K\w+|"(\\.|[^"\\\n])*"' \
    jobs/*.c | tr -cs '[:alnum:]_' '\n' | sort -u)

unused=$(comm -23 - <(echo "$named") <<<"$defined")
if [[ -n $unused ]]; then
    printf 'no test in test/jobs starts these scenarios:\n%s\n' "$unused" >&2
    exit 1
fi
