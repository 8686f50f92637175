example_hello = executable('hello', 'hello.c', dependencies: parcel_dep)
example_nqueens = executable(
  'nqueens',
  'work_stealing/nqueens.c',
  'work_stealing/runtime.c',
  dependencies: [parcel_dep, threads],
)
example_heat = executable('heat', 'heat.c', dependencies: parcel_dep)
example_pipeline = executable('pipeline', 'pipeline.c', dependencies: flow_dep)
example_kv_server = executable('kv-server', 'key_value/server.c', dependencies: parcel_dep)
example_kv_client = executable('kv-client', 'key_value/client.c', dependencies: parcel_dep)
foreach name, mpi : mpis
  executable('with-' + name, 'with_mpi.c', dependencies: [parcel_dep, mpi])
endforeach
example_cg = executable('conjugate-gradient', 'conjugate_gradient.c', dependencies: parcel_dep)
example_handover = executable('cache-handover', 'cache_handover.c', dependencies: parcel_dep)
