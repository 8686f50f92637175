example_hello = executable('hello', 'hello.c', dependencies: parcel_dep)
example_nqueens = executable(
  'nqueens',
  'work_stealing/nqueens.c',
  'work_stealing/runtime.c',
  dependencies: [parcel_dep, threads],
)
