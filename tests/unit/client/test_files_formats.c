#include "client/files/npy.h"
#include "client/files/safetensors.h"
#include "client/files/shard_index.h"
#include "common/dtype.h"
#include "tests/unit/suite.h"

#include <stdlib.h>

static struct error error;
static uint8_t file[4096];

/* A stream, like a pipe, has no known size. */
static struct source source_of(size_t size)
{
    struct source source;
    ck_assert(source_adopt(&source, fmemopen(file, size, "r"), NULL, &error));
    return source;
}

/* The file is `start`, the size of `text` in `width` bytes, and `text`. */
static struct source source_with_header(struct bytes start, size_t width, const char *text)
{
    size_t size = strlen(text);
    memset(file, 0, sizeof(file));
    memcpy(file, start.data, start.size);
    file[start.size] = (uint8_t)size;
    file[start.size + 1] = (uint8_t)(size >> 8);
    memcpy(file + start.size + width, text, size + 1);
    return source_of(start.size + width + size);
}

/* The tensor that a header describes, or why it does not. */
static void assert_npy_header_gives(const char *text, const char *expected)
{
    struct source source = source_with_header((struct bytes){(uint8_t *)"\x93NUMPY\1", 8}, 2, text);
    struct npy_header header;
    if (npy_read_header(&source, &header, &error))
        error_set(&error, STATUS_OK, "%s", tensor_meta_text(&header.meta).text);
    ck_assert_msg(strstr(error.message, expected), "%s gave %s", text, error.message);
    source_close(&source);
}

static const char *const npy_headers[][2] = {
    {"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }   \n", "float32[2,3]"},
    {"{\"shape\":(5,),\"descr\":\"=u2\",\"fortran_order\":True}", "uint16[5]"},
    {"{u'descr': u'|b1', 'fortran_order': False, 'shape': (2L, 1L)}\r\n", "bool[2,1]"},
    {"{'descr': 'c16', 'fortran_order': False, 'shape': ()}", "complex128[]"},
    {"{'descr': '<U3', 'fortran_order': False, 'shape': (4,)}", "string[4]"},
    {"{'descr': '|S0', 'fortran_order': False, 'shape': (999999999999,)}", "'|S0'"},
    {"{'descr': '<U9999999999', 'fortran_order': False, 'shape': (9999999999,)}", "too large"},
    {"{'descr': '<f8', 'fortran_order': False, 'shape': (4294967296, 4294967296)}", "too large"},
    {"{'descr': '<f8', 'fortran_order': False, 'shape': (0, 99999999999999999999)}", "too large"},
    {"{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}", "expected a dimension"},
    {"{'descr': '<f4', 'fortran_order': 0, 'shape': ()}", "expected True or False"},
    {"{'descr': '<f4', 'shape': ()}", "no 'fortran_order'"},
    {"{'shape': (), 'shape': ()}", "repeated key 'shape'"},
    {"{'descr': '<f4', 'fortran_order': False, 'shape': ()} x", "expected the end"},
    {"{'descr': '<f4", "expected a short string"},
    {"", "expected '{'"},
};

START_TEST(npy_headers_are_read_or_refused)
{
    assert_npy_header_gives(npy_headers[_i][0], npy_headers[_i][1]);
}
END_TEST

START_TEST(the_longest_npy_header_is_read_back)
{
    struct tensor_meta meta = {.dtype = DTYPE_UINT8, .rank = TENSOR_DIMS_MAX};
    for (size_t i = 1; i < meta.rank; i++)
        meta.dims[i] = INT64_MAX;
    struct npy_preamble preamble = npy_preamble("u1", &meta);
    ck_assert_uint_eq(preamble.size % 64, 0);
    memcpy(file, preamble.data, preamble.size);

    struct source source = source_of(preamble.size);
    struct npy_header header;
    ck_assert(npy_read_header(&source, &header, &error));
    ck_assert(tensor_meta_equal(&header.meta, &meta));
    source_close(&source);
}
END_TEST

#define ENTRY(name, dtype, shape, offsets) \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

static const char *const bad_safetensors[][2] = {
    {"{" ENTRY("a", "U8", "[2]", "[0,2]") "," ENTRY("b", "U8", "[2]", "[1,3]") "}", "overlaps"},
    {"{" ENTRY("a", "U8", "[2]", "[1,3]") "}", "follows a gap"},
    {"{" ENTRY("a", "U8", "[2]", "[0,2]") "," ENTRY("a", "U8", "[2]", "[2,4]") "}", "duplicate"},
    {"{" ENTRY("a", "F32", "[2]", "[0,4]") "}", "float32[2] has 8 bytes"},
    {"{" ENTRY("a", "F33", "[2]", "[0,4]") "}", "unknown dtype \"F33\""},
    {"{" ENTRY("a", "U8", "[-2]", "[0,2]") "}", "shape"},
    {"{" ENTRY("a", "U8", "[2]", "[2,0]") "}", "data_offsets"},
    {"{\"a\":3}", "no dtype"},
    {"{\"__metadata__\":{\"step\":3}}", "not a map of strings"},
    {"[]", "not a JSON object"},
};

START_TEST(bad_safetensors_headers_are_refused)
{
    struct source source = source_with_header(bytes_of_string(""), 8, bad_safetensors[_i][0]);
    struct safetensors_header header;
    ck_assert(!safetensors_read_header(&source, &header, &error));
    ck_assert_msg(strstr(error.message, bad_safetensors[_i][1]), "%s", error.message);
    safetensors_header_release(&header);
    source_close(&source);
}
END_TEST

START_TEST(shard_names_stay_in_their_folder)
{
    static const char *const bad[] = {"../a.safetensors",
                                      "/a.safetensors",
                                      "a/b.safetensors",
                                      "a\\b.safetensors",
                                      ".safetensors",
                                      "a\n.safetensors",
                                      "config.json",
                                      "..",
                                      ""};
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
        ck_assert_msg(!shard_name_check(bad[i], ".safetensors", &error), "%s", bad[i]);
    ck_assert(shard_name_check("modèle 1-of-2.safetensors", ".safetensors", &error));
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, npy_headers_are_read_or_refused, 0, ARRAY_SIZE(npy_headers));
    tcase_add_test(tests, the_longest_npy_header_is_read_back);
    tcase_add_loop_test(tests, bad_safetensors_headers_are_refused, 0, ARRAY_SIZE(bad_safetensors));
    tcase_add_test(tests, shard_names_stay_in_their_folder);
}
