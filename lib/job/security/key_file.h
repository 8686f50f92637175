/* Files that hold secrets. Both functions fail with EINVAL. */
#pragma once

#include <parcel/parcel.h>

enum { MAX_ACCESS_KEY = 256 };

/* If every user of the host can read or write the file, this closes it to them, or else fails. */
int key_file_keep_private(const char *path, parcel_error *error);
/* The key is all of the file's text but its outer space, as an editor or a shell saved it. */
int key_file_read(const char *path, char key[MAX_ACCESS_KEY + 1], parcel_error *error);
