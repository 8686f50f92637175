bench_includes = include_directories('.')
bench_common = static_library('bench-common', 'results.c', 'settings.c', dependencies: tool_dep)

parcel_bench = executable(
  'parcel-bench',
  'alltoall.c',
  'bench.c',
  'call.c',
  'flow.c',
  'idle.c',
  'main.c',
  'mixed.c',
  'one_sided.c',
  'pair.c',
  'soak.c',
  'threads.c',
  'updates.c',
  link_with: bench_common,
  dependencies: [tool_dep, flow_dep],
  install: true,
  install_rpath: tool_rpath,
)

parcel_bench_bare = executable(
  'parcel-bench-bare',
  'bare.c',
  link_with: bench_common,
  dependencies: [tool_dep, libfabric],
  install: true,
)

executable('parcel-bench-limits', 'limits.c', link_with: bench_common, dependencies: tool_dep)
executable('parcel-bench-objects', 'objects.c', dependencies: [tool_dep, parcel_dep])
executable('parcel-bench-wiring', 'wiring.c', dependencies: [tool_dep, flow_dep])
executable('parcel-bench-encrypted-limit', 'encrypted_limit.c', link_with: bench_common, dependencies: tool_dep)
foreach name, mpi : mpis
  executable('parcel-bench-' + name, 'mpi.c', 'mpi_many.c', 'mpi_one_sided.c', link_with: bench_common, dependencies: [tool_dep, mpi])
  executable('parcel-updates-' + name, 'mpi_updates.c', link_with: bench_common, dependencies: [tool_dep, mpi])
endforeach
