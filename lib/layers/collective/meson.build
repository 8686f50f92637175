collective_sources = files(
  'arguments.c',
  'combiners.c',
  'operations.c',
  'ranks.c',
  'reducing.c',
  'runner.c',
  'schedule.c',
  'spreading.c',
  'team.c',
  'teams.c',
)
library_sources += collective_sources
