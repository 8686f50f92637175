library_sources += files(
  'address.c',
  'news.c',
  'peers.c',
  'watchers.c',
)
