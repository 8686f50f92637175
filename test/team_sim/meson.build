team_simulator = executable(
  'team-simulator',
  'ports.c',
  'team_sim_test.c',
  '../support/collectives.c',
  '../support/replay.c',
  '../../lib/base/codes.c',
  '../../lib/base/error.c',
  '../../lib/base/hash_table.c',
  '../../lib/base/lock.c',
  '../../lib/base/overlap.c',
  '../../lib/base/text.c',
  collective_sources,
  include_directories: test_includes,
  dependencies: [criterion, threads],
)
test('team simulation', team_simulator, suite: 'simulation', timeout: 0, verbose: true)
