support_sources += files(
  'environment.c',
  'invent.c',
)
library_sources += files(
  'job.c',
  'pmi.c',
  'job_info.c',
  pmix.found() ? 'pmix.c' : 'pmix_absent.c',
)
