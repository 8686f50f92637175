scheduled = []
foreach function : [
  'accept4', 'bind', 'clock_gettime', 'connect', 'epoll_wait', 'eventfd_read', 'eventfd_write',
  'getsockname', 'nanosleep', 'ppoll', 'pthread_create', 'pthread_join', 'sched_yield', 'socket',
  'syscall', 'timerfd_create', 'timerfd_settime',
]
  scheduled += '-Wl,--wrap=' + function
endforeach
port_simulator = executable(
  'port-simulator',
  'liveness_test.c',
  'network.c',
  'progress_test.c',
  'scheduler.c',
  'window_test.c',
  '../support/replay.c',
  include_directories: test_includes,
  dependencies: [criterion, internals_dep],
  link_args: scheduled,
)
test('port simulation', port_simulator, suite: 'simulation', timeout: 0, verbose: true)
