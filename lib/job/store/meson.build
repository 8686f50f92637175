support_sources += files(
  'address.c',
  'database.c',
  'keys.c',
  'protocol.c',
  'server.c',
  'table.c',
  'waits.c',
)
library_sources += files(
  'client.c',
  'connect.c',
  'operations.c',
)
