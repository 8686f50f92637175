support_sources += files(
  'environment.c',
  'first_host.c',
  'new_job.c',
)
library_sources += files(
  'bootstrap.c',
  'exchange.c',
  'hosts.c',
  'job.c',
  'job_info.c',
  'nic_trial.c',
  'pmi.c',
  'pmi2.c',
  pmix.found() ? 'pmix.c' : 'pmix_absent.c',
)
