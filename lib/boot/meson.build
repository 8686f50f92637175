support_sources += files(
  'credentials.c',
  'environment.c',
)
library_sources += files(
  'exchange.c',
    'hosts.c',
  'job.c',
  'job_info.c',
  'pmi.c',
  pmix.found() ? 'pmix.c' : 'pmix_absent.c',
)
