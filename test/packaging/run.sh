#!/usr/bin/env bash
# Uses the project as others will: from a release tarball, by pkg-config and CMake, and as a Meson
# subproject. The tarball is built by clang with no PMIx, MPI or Criterion.
set -euo pipefail
source=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

quietly() { "$@" >log 2>&1 || { cat log >&2 && return 1; }; }
says() {
    local expected=$1 output
    shift
    output=$(timeout 100 "$@")
    [[ $output == *"$expected"* ]] || { echo "$* said: $output" >&2 && return 1; }
}
lean=(-Dtests=disabled -Dpmix=disabled -Dmpi=disabled)

# A repository of its own, so that uncommitted changes are tested too.
mkdir repository
tar -C "$source" --exclude='./build*' --exclude=./.git -c . | tar -C repository -x --no-same-owner
git -C repository init -q
git -C repository add -A
git -C repository -c user.name=test -c user.email=test@localhost commit -qm snapshot

quietly meson setup dist repository "${lean[@]}"
quietly meson dist -C dist --no-tests --formats gztar
tar -xf dist/meson-dist/libparcel-*.tar.gz
release=$(echo "$PWD"/libparcel-*)
CC=clang quietly meson setup built "$release" "${lean[@]}" -Doptimization=0 --prefix "$PWD/prefix" --libdir lib
quietly meson install -C built
[[ $(find prefix/share/man -name 'parcel-*.1' | wc -l) == 6 ]]
(
    export PKG_CONFIG_PATH=$PWD/prefix/lib/pkgconfig PATH=$PWD/prefix/bin:$PATH
    read -ra flags <<<"$(pkg-config --cflags --libs parcel-flow) -pthread -Wl,-rpath,$PWD/prefix/lib"
    for example in hello heat cache_handover conjugate_gradient pipeline key_value/server key_value/client; do
        cc -Wall -Werror -O1 "$release/examples/$example.c" -o "${example#*/}" "${flags[@]}"
    done
    cc -Wall -Werror -O1 "$release"/examples/work_stealing/*.c -o nqueens "${flags[@]}"
    says "rank 1 says hello" parcel-run -n 2 ./hello
    serial=$(./heat 100 5)
    says "${serial:?}" parcel-run -n 2 ./heat 100 5
    says "9 queens: 352 solutions" parcel-run -n 2 ./nqueens 9

    quietly cmake -S "$release/test/packaging" -B cmake -G Ninja -DCMAKE_PREFIX_PATH="$PWD/prefix"
    quietly cmake --build cmake
    says $'C++\nC++' parcel-run -n 2 cmake/consumer
)
echo "the tarball works by pkg-config and by CMake"

mkdir -p parent/subprojects
cp "$release/examples/hello.c" parent
cat >parent/subprojects/libparcel.wrap <<WRAP
[wrap-git]
url = file://$PWD/repository
revision = head

[provide]
dependency_names = parcel, parcel-flow
WRAP
cat >parent/meson.build <<'BUILD'
project('parent', 'c')
executable('hello', 'hello.c', dependencies: dependency('parcel'))
BUILD
quietly meson setup parent/build parent --force-fallback-for=libparcel -Doptimization=0
quietly ninja -C parent/build hello
says "rank 1 says hello" prefix/bin/parcel-run -n 2 parent/build/hello
echo "the repository works as a subproject"
