library_sources += files(
  'connection.c',
  'guest_links.c',
  'liveness.c',
  'lookup.c',
  'news.c',
  'overlay.c',
  'protocol.c',
  'socket.c',
)
