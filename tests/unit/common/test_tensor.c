#include "common/dtype.h"
#include "common/tensor.h"
#include "tests/unit/suite.h"

static struct error error;

START_TEST(a_bad_byte_is_found_anywhere_in_a_name)
{
    uint8_t name[] = "layers.17.attention";
    struct tensor_key key = {.name = {name, sizeof(name) - 1}};
    ck_assert(tensor_key_check(&key, false, &error));
    name[_i] = 0;
    ck_assert(!tensor_key_check(&key, false, &error) && strstr(error.message, "NUL"));
    name[_i] = 0x80;
    ck_assert(!tensor_key_check(&key, false, &error) && strstr(error.message, "UTF-8"));
}
END_TEST

START_TEST(sizes_follow_from_shapes)
{
    struct tensor_meta meta;
    uint32_t packed = dtype_by_name("float4_e2m1fn")->id;
    ck_assert(tensor_meta_init(&meta, packed, (uint64_t[]){3, 3}, 2, 0, &error));
    ck_assert_uint_eq(meta.bytes, 5);
    ck_assert(tensor_meta_init(&meta, 1, (uint64_t[]){1ULL << 62, 1ULL << 62, 0}, 3, 0, &error));
    ck_assert_uint_eq(meta.bytes, 0);
    ck_assert(!tensor_meta_init(&meta, 1, (uint64_t[]){1ULL << 32, 1ULL << 32}, 2, 0, &error));
    ck_assert(tensor_meta_init(&meta, DTYPE_STRING, (uint64_t[]){3}, 1, 22, &error));
    ck_assert_uint_eq(meta.bytes, 22);
    ck_assert_str_eq(tensor_meta_text(&meta).text, "string[3]");
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_bad_byte_is_found_anywhere_in_a_name, 0, 19);
    tcase_add_test(tests, sizes_follow_from_shapes);
}
