#include "common/cluster_key.h"
#include "tests/unit/suite.h"

#include <ftw.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define EIGHT(digits) digits digits digits digits digits digits digits digits
#define KEY(byte) EIGHT(byte) EIGHT(byte) EIGHT(byte) EIGHT(byte)

static char folder[] = "/tmp/tensord-keys-XXXXXX";
static struct cluster_keys keys;
static struct error error;

static void enter_folder(void)
{
    ck_assert(mkdtemp(folder) && chdir(folder) == 0);
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *walk)
{
    (void)file;
    (void)kind;
    (void)walk;
    return remove(path);
}

static void remove_folder(void)
{
    ck_assert_int_eq(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

static void write_key_file(const char *text, mode_t mode)
{
    FILE *file = fopen("key", "w");
    ck_assert(file && fputs(text, file) >= 0 && fclose(file) == 0 && chmod("key", mode) == 0);
}

static void assert_refused(const char *path, const char *phrase)
{
    ck_assert(!cluster_keys_read(path, &keys, &error));
    ck_assert_msg(strstr(error.message, phrase), "%s", error.message);
}

START_TEST(a_new_key_is_private_random_and_never_replaced)
{
    umask(0);
    struct cluster_keys other;
    ck_assert(cluster_key_generate("key", &error) && cluster_keys_read("key", &keys, &error));
    ck_assert(cluster_key_generate("other", &error) && cluster_keys_read("other", &other, &error));
    ck_assert_mem_ne(keys.secrets[0], other.secrets[0], CLUSTER_KEY_SIZE);

    ck_assert(!cluster_key_generate("key", &error));
    ck_assert_int_eq(error.status, STATUS_ALREADY_EXISTS);
    ck_assert(cluster_keys_read("key", &other, &error));
    ck_assert_mem_eq(keys.secrets[0], other.secrets[0], CLUSTER_KEY_SIZE);
}

static void *start_daemon(void *result)
{
    struct error failure;
    return cluster_keys_read_or_generate("new/folders/key", result, &failure) ? result : NULL;
}

START_TEST(daemons_that_start_together_get_one_key)
{
    struct cluster_keys results[8];
    pthread_t threads[ARRAY_SIZE(results)];
    for (size_t i = 0; i < ARRAY_SIZE(results); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, start_daemon, &results[i]), 0);
    for (size_t i = 0; i < ARRAY_SIZE(results); i++) {
        void *result;
        ck_assert(pthread_join(threads[i], &result) == 0 && result);
        ck_assert_mem_eq(results[i].secrets[0], results[0].secrets[0], CLUSTER_KEY_SIZE);
    }
    ck_assert_msg(unlink("new/folders/key") == 0 && rmdir("new/folders") == 0, "a draft was left");
}

START_TEST(a_file_from_an_editor_reads_like_a_clean_one)
{
    write_key_file("\xEF\xBB\xBF# new\r\n\r\n  " KEY("aB") " \t; since May\r\n" KEY("01"), 0400);
    ck_assert(cluster_keys_read("key", &keys, &error));
    ck_assert_uint_eq(keys.count, 2);
    ck_assert_uint_eq(keys.secrets[0][0], 0xAB);
    ck_assert_uint_eq(keys.secrets[1][CLUSTER_KEY_SIZE - 1], 1);
}

static const struct {
    const char *text;
    mode_t mode;
    const char *phrase;
} flawed[] = {
    {KEY("ab"), 0640, "can read"},
    {KEY("ab"), 0604, "chmod 600"},
    {KEY("ab"), 0620, "can write"},
    {"# nothing\n", 0600, "holds no key"},
    {KEY("ab") "\n" KEY("ab") "0\n", 0600, "key:2: "},
    {KEY("xy"), 0600, "64 hexadecimal digits"},
    {"secret", 0600, "64 hexadecimal digits"},
    {EIGHT(KEY("ab") "\n") KEY("ab"), 0600, "more than 8 keys"},
};

START_TEST(a_flawed_file_is_explained_and_not_quoted)
{
    write_key_file(flawed[_i].text, flawed[_i].mode);
    assert_refused("key", flawed[_i].phrase);
    ck_assert(!strstr(error.message, "abab") && !strstr(error.message, "secret"));
}

START_TEST(other_things_than_key_files_are_refused)
{
    assert_refused("missing", "No such file");
    ck_assert_int_eq(mkfifo("pipe", 0600), 0);
    assert_refused("pipe", "not a regular file");
    write_key_file(KEY("ab"), 0600);
    ck_assert_int_eq(truncate("key", GIB), 0);
    assert_refused("key", "not a key file");
}

START_TEST(a_credential_may_show_the_mask_of_its_acl)
{
    char path[sizeof(folder) + sizeof("/key")];
    snprintf(path, sizeof(path), "%s/key", folder);
    write_key_file(KEY("ab"), 0440);
    setenv("CREDENTIALS_DIRECTORY", "/tmp", 1);
    assert_refused(path, "can read");
    setenv("CREDENTIALS_DIRECTORY", folder, 1);
    ck_assert(cluster_keys_read(path, &keys, &error));
    ck_assert_int_eq(chmod("key", 0444), 0);
    assert_refused(path, "can read");
}

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, enter_folder, remove_folder);
    tcase_add_test(tests, a_new_key_is_private_random_and_never_replaced);
    tcase_add_test(tests, daemons_that_start_together_get_one_key);
    tcase_add_test(tests, a_file_from_an_editor_reads_like_a_clean_one);
    tcase_add_loop_test(tests, a_flawed_file_is_explained_and_not_quoted, 0, ARRAY_SIZE(flawed));
    tcase_add_test(tests, other_things_than_key_files_are_refused);
    tcase_add_test(tests, a_credential_may_show_the_mask_of_its_acl);
}
