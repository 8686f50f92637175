library_sources += files(
  'checks.c',
  'keys.c',
  'mapping.c',
  'native.c',
  'origin.c',
  'refusals.c',
  'remote.c',
  'rma.c',
  'segments.c',
  'target.c',
  'window.c',
)
