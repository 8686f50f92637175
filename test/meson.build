criterion = dependency('criterion', required: get_option('tests'), include_type: 'system')

test_includes = [include_directories('.'), bench_includes, private_includes]
cargo_source = files('support/cargo.c')

# A cross build has no Criterion. Its scenarios are started by a native build's tests.
scenarios = executable(
  'scenarios',
  'ranks/admission.c',
  'ranks/calls.c',
  'ranks/costs.c',
  'ranks/delivery.c',
  'ranks/failure.c',
  'ranks/flow_ends.c',
  'ranks/flow_runs.c',
  'ranks/flow_support.c',
  'ranks/flows.c',
  'ranks/guests.c',
  'ranks/hangs.c',
  'ranks/hosts.c',
  'ranks/inspection.c',
  'ranks/lifetime.c',
  'ranks/local.c',
  'ranks/many.c',
  'ranks/mid_copy.c',
  'ranks/native.c',
  'ranks/network.c',
  'ranks/one_chunk.c',
  'ranks/pages.c',
  'ranks/pinning.c',
  'ranks/pressure.c',
  'ranks/rails.c',
  'ranks/rank.c',
  'ranks/receiving.c',
  'ranks/security.c',
  'ranks/sending.c',
  'ranks/service.c',
  'ranks/stalls.c',
  'ranks/starting.c',
  'ranks/team_troubles.c',
  'ranks/teams.c',
  'ranks/threads.c',
  'ranks/waiting.c',
  'ranks/windows.c',
  'support/collectives.c',
  cargo_source,
  '../lib/base/text.c',
  include_directories: test_includes,
  dependencies: [flow_dep, threads],
  build_by_default: criterion.found(),
)

if not criterion.found()
  subdir_done()
endif

unit = executable(
  'unit-tests',
  'unit/budget_test.c',
  'unit/cipher_test.c',
  'unit/encrypted_test.c',
  'unit/hash_table_test.c',
  'unit/key_file_test.c',
  'unit/lock_test.c',
  'unit/nics_test.c',
  'unit/options_test.c',
  'unit/pool_test.c',
  'unit/pusher_test.c',
  'unit/ring_test.c',
  'unit/security_test.c',
  'unit/snooping_test.c',
  'unit/store_test.c',
  'unit/topology_test.c',
  'unit/unmaps_test.c',
  'unit/users_test.c',
  'unit/wire_test.c',
  cargo_source,
  include_directories: test_includes,
  c_args: '-DSOURCE_DIRECTORY="@0@"'.format(meson.current_source_dir()),
  dependencies: [criterion, internals_dep],
)
test('unit', unit, suite: 'unit', timeout: 300, verbose: true)

wrapped = []
foreach function : ['malloc', 'calloc', 'realloc', 'aligned_alloc', 'strdup', 'free']
  wrapped += '-Wl,--wrap=' + function
endforeach
simulator = executable(
  'simulator',
  'sim/ledger.c',
  'sim/link.c',
  'sim/memory.c',
  'sim/scale_test.c',
  'sim/sim_test.c',
  'sim/traffic.c',
  'sim/world.c',
  'support/replay.c',
  cargo_source,
  include_directories: test_includes,
  dependencies: [criterion, internals_dep],
  c_args: '-fno-builtin-malloc',
  link_args: wrapped,
)
test('simulation', simulator, suite: 'simulation', timeout: 0, verbose: true)

subdir('flow_sim')
subdir('mix')

add_languages('cpp', native: false)
hpx_transport = executable(
  'hpx-transport',
  'hpx/transport_test.cpp',
  '../integrations/hpx/transport.cpp',
  include_directories: '../integrations/hpx',
  override_options: 'cpp_std=c++17',
  dependencies: [parcel_dep, threads],
)

programs = [
  hpx_transport,
  mix,
  scenarios,
  tools['parcel-flow'],
  tools['parcel-gateway'],
  tools['parcel-info'],
  tools['parcel-run'],
  tools['parcel-store'],
  parcel_bench,
  parcel_bench_bare,
  example_cg,
  example_handover,
  example_heat,
  example_hello,
  example_kv_client,
  example_kv_server,
  example_nqueens,
  example_pipeline,
]
runner_dep = declare_dependency(
  sources: 'jobs/run.c',
  compile_args: [
    '-DBUILD_DIRECTORY="@0@"'.format(meson.project_build_root()),
    '-DSOURCE_DIRECTORY="@0@"'.format(meson.project_source_root()),
  ],
  include_directories: test_includes,
  dependencies: criterion,
)

# Each job is several busy processes, so the tests of a suite run one at a time.
provider_tests = executable('provider-tests', 'jobs/mix_test.c', 'jobs/provider_test.c', dependencies: runner_dep)
foreach provider : ['local', 'shm', 'tcp']
  test(
    provider,
    provider_tests,
    args: '--jobs=1',
    env: {'PARCEL_PROVIDER': provider},
    depends: programs,
    suite: provider,
    timeout: 0,
    verbose: true,
  )
endforeach

test(
  'mixed',
  find_program('hosts'),
  args: ['2', provider_tests, '--jobs=1'],
  env: {'PARCEL_PROVIDER': 'auto'},
  depends: programs,
  suite: 'mixed',
  timeout: 0,
  verbose: true,
)

strict = shared_module(
  'strict-fi',
  'strict/domain.c',
  'strict/pages.c',
  'strict/personas.c',
  'strict/provider.c',
  'strict/transfer.c',
  include_directories: test_includes,
  dependencies: [libfabric, threads],
)
test(
  'strict',
  provider_tests,
  # Its tiny packets make it slow, so it leaves out the suites that only test the core.
  args: ['--jobs=1', '--filter', '@(calls|delivery|lifetime|network|programs|receiving|sending|teams|windows)/*'],
  env: {
    'FI_PROVIDER_PATH': meson.current_build_dir(),
    'PARCEL_POOL_MAX': '512M',
    'PARCEL_PROVIDER': 'strict',
    'TEST_MOST_RANKS': '4',
    'TEST_NO_GATHER': '1',
    'TEST_NO_INJECT': '1',
    'TEST_SLOW': '1',
  },
  depends: [programs, strict],
  suite: 'strict',
  priority: 1, # it is the longest
  timeout: 0,
  verbose: true,
)

executable('instruction-paths', 'instructions/paths.c', dependencies: parcel_dep)

executable('lane-sharing', 'instructions/sharing.c', dependencies: [parcel_dep, threads])
executable('security-tests', 'jobs/security_test.c', dependencies: runner_dep)
executable('verbs-tests', 'jobs/verbs_test.c', dependencies: runner_dep)

foreach target : ['handshake', 'layers', 'liveness', 'receive', 'store']
  source = 'fuzz' / target + '_fuzz.c'
  if get_option('fuzzer')
    executable(target + '-fuzz', source, include_directories: test_includes, dependencies: internals_dep, link_args: '-fsanitize=fuzzer')
  else
    # Compiled all the same, so that it cannot rot and is linted.
    static_library(target + '-fuzz', source, include_directories: test_includes, dependencies: internals_dep)
  endif
endforeach

subdir('port_sim')
subdir('team_sim')

subdir('cray')
shared_module('pauses', 'pauses.c', include_directories: public_includes, dependencies: dl)

subdir('pmix')
start_tests = executable('start-tests', 'jobs/launchers_test.c', 'jobs/start_test.c', dependencies: runner_dep)
# The stand-in for PMIx is not in `depends`, which would put it before the real one in every test.
test('start', start_tests, args: '--jobs=1', depends: [programs, pmi2_library], suite: 'start', timeout: 0, verbose: true)

tools_tests = executable(
  'tools-tests',
  'jobs/fabrics_test.c',
  'jobs/flow_test.c',
  'jobs/hosts_test.c',
  'jobs/inspection_test.c',
  'jobs/local_test.c',
  'jobs/tools_test.c',
  dependencies: runner_dep,
)
test('tools', tools_tests, args: '--jobs=1', depends: [programs, strict], suite: 'tools', timeout: 0, verbose: true)
test('scenario names', find_program('scenarios_test.sh'), suite: 'tools')

if get_option('b_sanitize') == 'none' and not get_option('b_coverage') and not meson.is_subproject()
  test('docs', find_program('docs_test.sh'), args: [meson.project_source_root(), tools['parcel-info']], suite: 'tools')
  test(
    'install',
    find_program('install_test.sh'),
    args: [meson.project_source_root(), meson.project_build_root()],
    suite: 'tools',
    is_parallel: false,
    timeout: 300,
  )
endif
