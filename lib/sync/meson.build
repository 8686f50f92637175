library_sources += files('barrier.c', 'flush.c')
