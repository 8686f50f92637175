library_sources += files('address.c')
