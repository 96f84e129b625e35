#include "common/units.h"
#include "tests/unit/suite.h"

#include <stdlib.h>

struct sample {
    const char *text;
    int64_t value;
};

static const struct sample sizes[] = {
    {"0", 0},
    {"4096", 4096},
    {"64G", 64 * GIB},
    {" 64 GiB ", 64 * GIB},
    {"64gi", 64 * GIB},
    {"64 GB", 64000000000},
    {"1.5k", 1536},
    {".5M", 512 * KIB},
    {"1_048_576 bytes", MIB},
    {"010", 10},
    {"9223372036854775807", INT64_MAX},
};

static const struct sample durations[] = {
    {"5", 5 * SECOND},      {"0.1", 100 * MILLISECOND},  {"500 MS", 500 * MILLISECOND},
    {"10m", 600 * SECOND},  {"2 minutes", 120 * SECOND}, {"1h 30m", 5400 * SECOND},
    {"1m30s", 90 * SECOND}, {"7\xC2\xB5s", 7000},        {"1d", 86400 * SECOND},
};

static const struct sample counts[] = {
    {"16", 16}, {"+16", 16}, {"16.0", 16}, {"4M", 4000000}, {"64Ki", 65536}, {"0x60", 96},
};

static const char *const nonsense[] = {
    "",
    " ",
    ".",
    "-1",
    "1,5",
    "1 000",
    "5 5",
    "1e3",
    "nan",
    "inf",
    "G",
    "1..2",
    "1_",
    "0x",
    "0x-1",
    "5 parsecs",
    "1m 5",
    "9223372036854775808",
    "99999999999999999999999999999999999999999999.9",
};

static struct error error;

START_TEST(reads_sizes)
{
    uint64_t size;
    ck_assert_msg(units_parse_size(sizes[_i].text, &size, &error), "%s", error.message);
    ck_assert_uint_eq(size, sizes[_i].value);
}
END_TEST

START_TEST(reads_durations)
{
    int64_t duration;
    ck_assert_msg(units_parse_duration(durations[_i].text, &duration, &error), "%s", error.message);
    ck_assert_int_eq(duration, durations[_i].value);
}
END_TEST

START_TEST(reads_counts)
{
    int64_t count;
    ck_assert_msg(units_parse_count(counts[_i].text, &count, &error), "%s", error.message);
    ck_assert_int_eq(count, counts[_i].value);
}
END_TEST

START_TEST(refuses_nonsense)
{
    int64_t value;
    for (size_t i = 0; i < ARRAY_SIZE(nonsense); i++) {
        ck_assert_msg(!units_parse_size(nonsense[i], (uint64_t *)&value, &error) &&
                          !units_parse_duration(nonsense[i], &value, &error) &&
                          !units_parse_count(nonsense[i], &value, &error),
                      "took \"%s\"", nonsense[i]);
        ck_assert_ptr_nonnull(strstr(error.message, nonsense[i]));
    }
    ck_assert(!units_parse_count("1.5", &value, &error));
    ck_assert(!units_parse_size("8192P", (uint64_t *)&value, &error));
    ck_assert(!units_parse_duration("3651d", &value, &error));
    ck_assert_str_eq(error.message, "\"3651d\" is too large");
}
END_TEST

START_TEST(reads_back_what_it_writes)
{
    ck_assert_str_eq(units_format_size(64 * GIB).text, "64G");
    ck_assert_str_eq(units_format_duration(90 * SECOND).text, "90s");
    unsigned seed = 1;
    for (int i = 0; i < 2000; i++) {
        uint64_t size, written_size = (uint64_t)(rand_r(&seed) % 4096) << rand_r(&seed) % 51;
        ck_assert(units_parse_size(units_format_size(written_size).text, &size, &error));
        ck_assert_uint_eq(size, written_size);

        int64_t duration, written = rand_r(&seed) % 4096;
        for (int zeros = rand_r(&seed) % 14; zeros > 0; zeros--)
            written *= 10;
        ck_assert(units_parse_duration(units_format_duration(written).text, &duration, &error));
        ck_assert_int_eq(duration, written);
    }
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, reads_sizes, 0, ARRAY_SIZE(sizes));
    tcase_add_loop_test(tests, reads_durations, 0, ARRAY_SIZE(durations));
    tcase_add_loop_test(tests, reads_counts, 0, ARRAY_SIZE(counts));
    tcase_add_test(tests, refuses_nonsense);
    tcase_add_test(tests, reads_back_what_it_writes);
}
