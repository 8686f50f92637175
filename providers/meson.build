provider_sources = files(
  'ofi/choose.c',
  'ofi/endpoint.c',
  'ofi/library.c',
  'ofi/memory.c',
  'ofi/profile.c',
  'ofi/report.c',
  'ofi/shm_files.c',
  'ofi/transfer.c',
  'self/self.c',
)
