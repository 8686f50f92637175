/* Key files as people save them, and who may reach them. */
#include "base/util.h"
#include "job/security/credentials.h"

#include <criterion/criterion.h>
#include <string.h>
#include <sys/stat.h>
#include <uchar.h>
#include <unistd.h>

static char directory[] = "/tmp/parcel-keys-XXXXXX";
static char path[64], key[MAX_ACCESS_KEY + 1];
static parcel_error error;

static void make_directory(void)
{
    cr_assert_not_null(mkdtemp(directory));
    snprintf(path, sizeof path, "%s/key", directory);
}

static void remove_directory(void)
{
    unlink(path);
    rmdir(directory);
}

TestSuite(key_files, .init = make_directory, .fini = remove_directory);

static int save_and_read(const void *bytes, size_t size, mode_t mode)
{
    FILE *file = fopen(path, "we");
    cr_assert(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0 &&
              chmod(path, mode) == 0);
    return key_file_read(path, key, &error);
}

static mode_t mode_now(void)
{
    struct stat file;
    cr_assert_eq(stat(path, &file), 0);
    return file.st_mode & 0777;
}

Test(key_files, count_whole_or_are_refused)
{
    static const char16_t wide[] = u"\uFEFFa key\r\n";
    static const char big_endian[] = {'\xfe', '\xff', 0, 'k', 0, 'e', 0, 'y'};
    char spaced[5000];
    cr_assert(save_and_read(wide, sizeof wide - 2, 0600) == 0 && strcmp(key, "a key") == 0);
    cr_assert(save_and_read(big_endian, sizeof big_endian, 0600) == 0 && strcmp(key, "key") == 0);
    cr_assert_eq(save_and_read(u"\uFEFFk\u0141", 6, 0600), PARCEL_EINVAL);
    cr_assert(save_and_read("k\0y", 3, 0600) == PARCEL_EINVAL && strstr(error.text, "zero byte"));
    memset(spaced, ' ', sizeof spaced);
    spaced[0] = 'k';
    for (size_t size = 2000; size <= sizeof spaced; size += 3000) {
        spaced[size - 1] = 'y';
        cr_assert_eq(save_and_read(spaced, size, 0600), PARCEL_EINVAL);
        spaced[size - 1] = ' ';
    }
}

Test(key_files, are_not_left_open_to_every_user)
{
    cr_assert(save_and_read("key", 3, 0644) == 0 && mode_now() == 0644, "its directory hides it");
    cr_assert_eq(chmod(directory, 0755), 0);
    cr_assert(save_and_read("key", 3, 0640) == 0 && mode_now() == 0640);
    cr_assert(save_and_read("key", 3, 0644) == 0 && mode_now() == 0600);
    cr_assert(save_and_read("key", 3, 0666) == PARCEL_EINVAL && strstr(error.text, "can change"));
}

Test(key_files, of_another_owner_are_refused_if_all_can_read_them)
{
    cr_assert(save_and_read("key", 3, 0644) == 0 && chmod(directory, 0755) == 0);
    if (geteuid() != 0 || chown(path, 1, 1) != 0)
        cr_skip_test("only root can give a file away");
    cr_assert(key_file_read(path, key, &error) == PARCEL_EINVAL && strstr(error.text, "can read"));
}
