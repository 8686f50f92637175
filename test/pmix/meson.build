shared_library('pmix', 'silent_library.c', soversion: 2)
