library_sources += files(
  'connection.c',
  'liveness.c',
  'lookup.c',
  'news.c',
  'overlay.c',
  'protocol.c',
  'socket.c',
)
