#!/usr/bin/env bash
# Installs into a scratch directory, then builds and runs programs against that copy alone.
set -euo pipefail
source=$1 build=$2

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
meson install -C "$build" --no-rebuild --quiet --destdir "$scratch/root"
package=$(find "$scratch/root" -name parcel.pc)
libdir=$(dirname "$(dirname "$package")")
prefix=$(dirname "$(dirname "$(find "$scratch/root" -name parcel-run)")")
export PKG_CONFIG_PATH=$libdir/pkgconfig PATH=$prefix/bin:$PATH
cp "$source/examples/hello.c" "$scratch"
cd "$scratch"

flags() { pkg-config --define-variable=prefix="$prefix" "$@" parcel; }
read -ra shared <<<"$(flags --cflags --libs)"
read -ra static <<<"$(flags --cflags) $libdir/libparcel.a $(pkg-config --libs hwloc) -pthread -ldl"
cc -std=c11 -Wall -Wextra -pedantic -Werror hello.c -o shared "${shared[@]}" -Wl,-rpath,"$libdir"
cc -std=c11 hello.c -o static "${static[@]}"
c++ -Wall -Wextra -pedantic -Werror "$source/test/packaging/consumer.cpp" -o consumer \
    "${shared[@]}" -lparcel-flow -Wl,-rpath,"$libdir"

[[ $(./consumer) == C++ ]]
for program in shared static; do
    [[ $(parcel-run -n 2 "./$program" | sort) == $'rank 0 says hello\nrank 1 says hello' ]]
done
parcel-info >/dev/null
parcel-bench pingpong --sizes 8 --iters 10 --verify >/dev/null

for library in "$libdir"/libparcel{,-flow}.{a,so}; do
    names=$(nm --defined-only --extern-only "$library")
    [[ $names == *" parcel_"* ]]
    if awk 'NF == 3 && $3 !~ /^(parcel_|PARCEL_)|[.]c[.]/' <<<"$names" | grep .; then
        echo "$library exports names that are not the API's" >&2
        exit 1
    fi
done
