flow_simulator = executable(
  'flow-simulator',
  'end_test.c',
  'flow_sim_test.c',
  'frozen_test.c',
  'ports.c',
  'pipeline.c',
  'rules_test.c',
  'store.c',
  'threads.c',
  'world.c',
  '../support/replay.c',
  '../../lib/base/codes.c',
  include_directories: test_includes,
  link_with: flow_internals_library,
  dependencies: [criterion, threads],
  link_args: ['-fno-lto', '-Wl,--wrap=pthread_create,--wrap=pthread_join,--wrap=clock_gettime,--wrap=nanosleep'],
)
test('flow simulation', flow_simulator, suite: 'simulation', timeout: 0, verbose: true)
