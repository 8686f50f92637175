library_sources += files(
  'news.c',
  'peers.c',
  'watchers.c',
)
