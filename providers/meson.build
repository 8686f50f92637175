shm_files_source = files('ofi/shm_files.c')
provider_sources = shm_files_source + files(
  'local/connections.c',
  'local/serving.c',
  'local/local.c',
  'local/reads.c',
  'local/rings.c',
  'local/selection.c',
  'ofi/addresses.c',
  'ofi/choose.c',
  'ofi/endpoint.c',
  'ofi/library.c',
  'ofi/memory.c',
  'ofi/profile.c',
  'ofi/report.c',
  'ofi/transfer.c',
  'self/self.c',
)
