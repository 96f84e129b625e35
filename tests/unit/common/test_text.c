#include "common/error.h"
#include "common/json.h"
#include "common/text.h"
#include "tests/unit/suite.h"

#include <stdlib.h>

#define REPLACEMENT "\xEF\xBF\xBD"

static const struct {
    const char *input;
    const char *repaired;
    const char *escaped;
} samples[] = {
    {"na\xC3\xAFve \xF0\x9F\x99\x82", "na\xC3\xAFve \xF0\x9F\x99\x82",
     "na\xC3\xAFve \xF0\x9F\x99\x82"},
    {"a\n\x1B[2J", "a\n\x1B[2J", "a\\n\\x1b[2J"},
    {"\xC2\x9B", "\xC2\x9B", "\\u009b"},
    {"\xE2\x82", REPLACEMENT REPLACEMENT, "\\xe2\\x82"},
    {"\xC0\xAF", REPLACEMENT REPLACEMENT, "\\xc0\\xaf"},
    {"\xED\xA0\x80", REPLACEMENT REPLACEMENT REPLACEMENT, "\\xed\\xa0\\x80"},
};

START_TEST(text_is_repaired_and_escaped)
{
    struct bytes input = bytes_of_string(samples[_i].input);
    char *text = utf8_repair(input, NULL);
    ck_assert_str_eq(text, samples[_i].repaired);
    free(text);
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    text_print_escaped(stream, input);
    fclose(stream);
    ck_assert_str_eq(text, samples[_i].escaped);
    free(text);
}
END_TEST

START_TEST(long_error_is_cut_between_characters)
{
    struct error error = {0};
    for (int i = 0; i < ERROR_MESSAGE_SIZE; i++)
        error_set(&error, STATUS_UNKNOWN, "%s\xE2\x82\xAC", error.message);
    error_prefix(&error, "%.*s", _i, "abc");
    ck_assert(utf8_is_valid(bytes_of_string(error.message)));
    const char *gap = strstr(error.message, "[... ");
    ck_assert_ptr_nonnull(gap);
    size_t left_out = strtoul(gap + strlen("[... "), NULL, 10);
    size_t kept = (size_t)(gap - error.message) + strlen(strchr(gap, ']') + 1);
    ck_assert_uint_gt(kept, ERROR_MESSAGE_SIZE - 64);
    ck_assert_uint_eq(kept + left_out, 3 * ERROR_MESSAGE_SIZE + (size_t)_i + strlen(": "));
}
END_TEST

START_TEST(shortening_keeps_both_ends_and_counts_every_cut)
{
    char text[1000], once[200], twice[100];
    memset(text, 'm', sizeof(text));
    text[0] = 'a';
    text[sizeof(text) - 1] = 'z';
    struct bytes whole = {(uint8_t *)text, sizeof(text)};
    ck_assert_ptr_eq(text_shorten(whole, sizeof(text), NULL).data, text);
    struct bytes cut = text_shorten(text_shorten(whole, sizeof(once), once), sizeof(twice), twice);
    ck_assert(bytes_equal(cut, bytes_of_string("ammmmmmmmmmmmmmmmmmmmmmmmmmmmmm[... 938 bytes left "
                                               "out ...]mmmmmmmmmmmmmmmmmmmmmmmmmmmmmmz")));
}
END_TEST

static const struct {
    const char *a;
    const char *b;
    unsigned distance;
} pairs[] = {
    {"weights", "weights", 0}, {"weights", "wieghts", 1}, {"weights", "weight", 1},
    {"weights", "xweigts", 2}, {"weights", "biases", 3},  {"", "ab", 2},
};

START_TEST(distance_counts_edits_up_to_the_limit)
{
    struct bytes a = bytes_of_string(pairs[_i].a);
    struct bytes b = bytes_of_string(pairs[_i].b);
    ck_assert_uint_eq(text_distance(a, b, 2), pairs[_i].distance);
    ck_assert_uint_eq(text_distance(b, a, 2), pairs[_i].distance);
}
END_TEST

START_TEST(json_escapes_what_a_terminal_acts_on_and_keeps_its_meaning)
{
    json_t *value = json_pack("{ss}", "\x7f", "\xc2\x9b[2J\x1b\u00e9\u2028\xe2\x80\x8f\\\x7fz");
    char *text = json_to_text(value, JSON_COMPACT);
    ck_assert_str_eq(text, "{\"\\u007f\":\"\\u009b[2J\\u001B\u00e9\\u2028\\u200f\\\\\\u007fz\"}");
    json_t *read_back = json_loads(text, 0, NULL);
    ck_assert(json_equal(value, read_back));
    json_decref(read_back);
    json_decref(value);
    free(text);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, json_escapes_what_a_terminal_acts_on_and_keeps_its_meaning);
    tcase_add_loop_test(tests, text_is_repaired_and_escaped, 0, ARRAY_SIZE(samples));
    tcase_add_loop_test(tests, long_error_is_cut_between_characters, 0, 3);
    tcase_add_test(tests, shortening_keeps_both_ends_and_counts_every_cut);
    tcase_add_loop_test(tests, distance_counts_edits_up_to_the_limit, 0, ARRAY_SIZE(pairs));
}
