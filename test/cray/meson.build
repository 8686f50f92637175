pmi2_library = shared_library('pmi2', 'pmi2_library.c', soversion: 0)
