library_sources += files(
  'checks.c',
  'mapping.c',
  'origin.c',
  'refusals.c',
  'remote.c',
  'rma.c',
  'segments.c',
  'target.c',
  'window.c',
)
