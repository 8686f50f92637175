/* Tells AddressSanitizer which pool memory is free. In other builds these do nothing. */
#pragma once

#include <stddef.h>

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define POISON_FREE_MEMORY
#endif
#endif

#if defined(__SANITIZE_ADDRESS__) || defined(POISON_FREE_MEMORY)
#include <sanitizer/asan_interface.h>
#define poison(address, size) __asan_poison_memory_region(address, size)
#define unpoison(address, size) __asan_unpoison_memory_region(address, size)
#else
#define poison(address, size) ((void)(address), (void)(size))
#define unpoison(address, size) ((void)(address), (void)(size))
#endif
