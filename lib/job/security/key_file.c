/* Checks who can reach a key file, and reads it whole. */
#include "base/error.h"
#include "base/text.h"
#include "job/security/credentials.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_BYTES = 4096 };

static bool is_behind_private_directory(const char *path)
{
    char real[PATH_MAX];
    struct stat directory;
    if (!realpath(path, real))
        return true; /* it has no name, so only a descriptor leads to it */
    for (char *slash; (slash = strrchr(real, '/')) != real;) {
        *slash = '\0';
        if (stat(real, &directory) == 0 && !(directory.st_mode & S_IXOTH))
            return true;
    }
    return false;
}

/* The usual umask makes every new file readable by all, so that is mended, and not just refused. */
int key_file_keep_private(const char *path, parcel_error *error)
{
    struct stat file;
    if (stat(path, &file) != 0 || !S_ISREG(file.st_mode) || !(file.st_mode & (S_IROTH | S_IWOTH)) ||
        is_behind_private_directory(path))
        return 0;
    if (!(file.st_mode & S_IWOTH) && file.st_uid == geteuid() &&
        chmod(path, file.st_mode & S_IRWXU) == 0)
        return 0;
    return fail(error, PARCEL_EINVAL,
                "every user of this host can %s the key in %s: make a new one, in a file of mode "
                "600, or 640 for a group",
                file.st_mode & S_IWOTH ? "change" : "read", path);
}

/* Windows PowerShell's `>` writes UTF-16. Returns the new size. What is not ASCII becomes a zero.
 */
static size_t narrow(unsigned char *text, size_t size)
{
    bool is_little_endian = text[0] == 0xff && text[1] == 0xfe;
    if (size % 2 != 0 || !(is_little_endian || (text[0] == 0xfe && text[1] == 0xff)))
        return size;
    for (size_t at = 2; at < size; at += 2) {
        unsigned char low = text[at + !is_little_endian];
        text[at / 2 - 1] = text[at + is_little_endian] == 0 && low < 0x80 ? low : 0;
    }
    text[size / 2 - 1] = '\0';
    return size / 2 - 1;
}

static bool take_key(char *text, size_t size, char key[MAX_ACCESS_KEY + 1])
{
    size = narrow((unsigned char *)text, size);
    const char *after_mark = text_after(text, "\xef\xbb\xbf");
    return strlen(text) == size &&
           text_trim(after_mark ? after_mark : text, key, MAX_ACCESS_KEY + 1) && key[0] != '\0';
}

int key_file_read(const char *path, char key[MAX_ACCESS_KEY + 1], parcel_error *error)
{
    char text[MOST_BYTES + 1] = "";
    parcel_error doing;
    fail(&doing, 0, "cannot read a key from %s", path);
    FILE *file = fopen(path, "re");
    if (!file)
        return fail_errno(error, PARCEL_EINVAL, doing.text);
    setvbuf(file, NULL, _IONBF, 0); /* which would be another copy */
    size_t size = fread(text, 1, MOST_BYTES, file);
    int status = 0;
    if (ferror(file))
        status = fail_errno(error, PARCEL_EINVAL, doing.text);
    else if (size == MOST_BYTES || !take_key(text, size, key))
        status = fail(error, PARCEL_EINVAL,
                      "%.300s: it must hold 1 to %d characters and no zero byte, as "
                      "`parcel-store key` prints",
                      doing.text, MAX_ACCESS_KEY);
    fclose(file);
    explicit_bzero(text, sizeof text);
    return status < 0 ? status : key_file_keep_private(path, error);
}
