support_sources += files(
  'address.c',
  'keeper.c',
  'keys.c',
  'protocol.c',
  'server.c',
  'table.c',
  'waits.c',
)
library_sources += files(
  'client.c',
  'dial.c',
  'operations.c',
)
