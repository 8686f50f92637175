support_sources += files(
  'address.c',
  'database.c',
  'entries.c',
  'keys.c',
  'protocol.c',
  'server.c',
  'waits.c',
)
library_sources += files(
  'client.c',
  'connect.c',
  'operations.c',
)
