#include "common/dtype.h"
#include "common/text.h"
#include "common/wire.h"
#include "tests/unit/suite.h"

#include <glob.h>
#include <jansson.h>
#include <stdlib.h>

static uint8_t encoded[16 * KIB];
static struct wire_storage storage;
static struct error error;

static struct tensor_meta meta_of(uint32_t dtype, size_t rank, const uint64_t *dims)
{
    struct tensor_meta meta;
    ck_assert_msg(tensor_meta_init(&meta, dtype, dims, rank, 22, &error), "%s", error.message);
    return meta;
}

static struct bytes encode(const struct wire_message *message)
{
    size_t size = wire_encode(message, encoded, sizeof(encoded));
    ck_assert_uint_le(size, sizeof(encoded));
    ck_assert_uint_eq(wire_encode(message, NULL, 0), size);
    return (struct bytes){encoded, size};
}

static struct wire_message round_trip(const struct wire_message *message)
{
    struct wire_message decoded;
    ck_assert_msg(wire_decode(encode(message), &decoded, &storage, &error), "%s", error.message);
    return decoded;
}

static void assert_refused(struct bytes input, const char *phrase)
{
    struct wire_message message;
    ck_assert(!wire_decode(input, &message, &storage, &error));
    ck_assert_msg(strstr(error.message, phrase), "%s", error.message);
    wire_storage_release(&storage);
}

START_TEST(request_has_tensorflows_layout)
{
    struct tensor_meta meta = meta_of(19, 2, (uint64_t[]){3, 0x0102});
    encode(&(struct wire_message){
        .type = WIRE_TENSOR_REQUEST,
        .request_index = 0x0A0B,
        .key = {.name = bytes_of_string("kv"), .step = -2},
        .meta = &meta,
        .target = {.remote_addr = 0x1122334455, .rkey = 0x66778899},
    });
    uint8_t expected[WIRE_FIXED_SIZE] = {2, 0, 0, 0, 2, 0, 'k', 'v'};
    static const struct {
        size_t at;
        uint8_t bytes[8];
    } fields[] = {
        {518, {0xFE, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF}},
        {526, {0x0B, 0x0A}},
        {534, {0x55, 0x44, 0x33, 0x22, 0x11}},
        {542, {0x99, 0x88, 0x77, 0x66, 0, 19}},
        {551, {3, 0, 2, 1}},
        {564, {19, 2, 0}},
        {567, {0x06, 0x03}},
        {575, {0x0C, 0x06}},
    };
    for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
        memcpy(expected + fields[i].at, fields[i].bytes, 8);
    ck_assert_mem_eq(encoded, expected, WIRE_FIXED_SIZE);
}
END_TEST

static const struct {
    uint8_t tag;
    size_t rank;
    uint64_t dims[TENSOR_DIMS_MAX];
} shapes[] = {
    {0, 0, {0}},
    {0, 6, {1, 2, 3, 4, 5, 65533}},
    {1, 1, {65534}},
    {1, 3, {2, 1, 4294967293}},
    {2, 1, {4294967294}},
    {2, 4, {1, 8, 131072, 128}},
    {2, 7, {1, 1, 1, 1, 1, 1, 1}},
    {2, 32, {7}},
};

START_TEST(shape_takes_the_first_tag_that_fits_and_survives)
{
    for (const struct dtype *type = dtype_at(0); type; type = dtype_at(type - dtype_at(0) + 1)) {
        struct tensor_meta meta = meta_of(type->id, shapes[_i].rank, shapes[_i].dims);
        for (enum wire_type kind = WIRE_META_DATA_UPDATE; kind <= WIRE_TENSOR_REQUEST; kind++) {
            struct wire_message back = round_trip(&(struct wire_message){kind, .meta = &meta});
            ck_assert_uint_eq(encoded[566], shapes[_i].tag);
            ck_assert(back.meta && tensor_meta_equal(back.meta, &meta));
            wire_storage_release(&storage);
        }
    }
}
END_TEST

START_TEST(long_status_is_shortened_between_characters)
{
    char text[6001] = "";
    for (size_t at = 0; at < 6000; at += 3)
        memcpy(text + at, "\xE2\x82\xAC", 4);
    static const uint8_t stack[3000] = {1};
    struct wire_message back = round_trip(&(struct wire_message){
        .type = WIRE_ERROR_STATUS,
        .code = STATUS_ABORTED,
        .text = bytes_of_string(text),
        .stack = {stack, sizeof(stack) - (size_t)_i},
    });
    ck_assert_uint_le(encoded[583] | encoded[584] << 8, WIRE_STATUS_MAX);
    ck_assert_uint_eq(back.stack.size, sizeof(stack) - (size_t)_i);
    ck_assert_uint_gt(back.text.size, 1000);
    ck_assert(utf8_is_valid(back.text));
    wire_storage_release(&storage);
}
END_TEST

START_TEST(frame_size_is_known_from_any_prefix_or_not_yet)
{
    static const enum wire_type types[] = {WIRE_TENSOR_REQUEST, WIRE_ERROR_STATUS, WIRE_SETTLE};
    struct bytes whole =
        encode(&(struct wire_message){types[_i], .number = 9, .text = bytes_of_string("why")});
    for (size_t have = 0; have <= whole.size; have++) {
        size_t size;
        ck_assert(wire_frame_size((struct bytes){encoded, have}, &size, &error));
        ck_assert(size == whole.size || (size == 0 && have < whole.size));
    }
}
END_TEST

START_TEST(a_notice_survives_with_a_number_of_any_length_in_a_buffer_of_any_size)
{
    for (int bits = 0; bits <= 64; bits++) {
        struct wire_message notice = {WIRE_SETTLE, .number = bits ? UINT64_MAX >> (64 - bits) : 0,
                                      .posted = (uint64_t)_i};
        struct wire_message decoded = round_trip(&notice);
        ck_assert(decoded.number == notice.number && decoded.posted == notice.posted);
        size_t size = wire_encode(&notice, NULL, 0);
        for (size_t capacity = 0; capacity < 128; capacity++) {
            encoded[capacity] = 0xEE;
            ck_assert(wire_encode(&notice, encoded, capacity) == size && encoded[capacity] == 0xEE);
        }
    }
    struct bytes unfinished = encode(&(struct wire_message){WIRE_SETTLE, .number = 1});
    encoded[unfinished.size - 1] |= 0x80;
    assert_refused(unfinished, "not a valid Notice");
}
END_TEST

START_TEST(damaged_messages_are_refused_by_cause)
{
    static const struct {
        size_t at;
        uint8_t value;
        const char *phrase;
    } damages[] = {
        {0, 9, "unknown message type"}, {5, 3, "name_size"},     {547, 99, "unknown dtype"},
        {565, 0xFF, "dimensions"},      {566, 2, "out of line"}, {567, 5, "number of elements"},
        {575, 5, "has 16 bytes"},       {586, 0x7F, "limit"},
    };
    struct tensor_meta meta = meta_of(1, 1, (uint64_t[]){4});
    const struct wire_message message = {WIRE_TENSOR_REQUEST, .meta = &meta};
    for (size_t i = 0; i < ARRAY_SIZE(damages); i++) {
        struct bytes input = encode(&message);
        encoded[damages[i].at] = damages[i].value;
        assert_refused(input, damages[i].phrase);
    }
    encode(&message);
    assert_refused((struct bytes){encoded, WIRE_FIXED_SIZE - 1}, "cut short");
}
END_TEST

static glob_t vectors;

static uint64_t number_in(const json_t *fields, const char *name)
{
    return (uint64_t)json_integer_value(json_object_get(fields, name));
}

static struct bytes text_in(const json_t *fields, const char *name)
{
    const json_t *text = json_object_get(fields, name);
    return (struct bytes){(const uint8_t *)json_string_value(text), json_string_length(text)};
}

static void assert_same_where_written(const json_t *fields, struct bytes original)
{
    struct tensor_meta meta = {
        .dtype = (uint32_t)number_in(fields, "data_type"),
        .dead = json_is_true(json_object_get(fields, "is_dead")),
        .bytes = number_in(fields, "tensor_bytes"),
    };
    size_t i;
    const json_t *item;
    json_array_foreach (json_object_get(fields, "shape"), i, item)
        meta.dims[meta.rank++] = (uint64_t)json_integer_value(item);
    struct bytes ours = encode(&(struct wire_message){
        .type = original.data[0],
        .request_index = number_in(fields, "request_index"),
        .key = {.name = text_in(fields, "name"), .step = (int64_t)number_in(fields, "step_id")},
        .meta = meta.dtype ? &meta : NULL,
        .target = {.remote_addr = number_in(fields, "remote_addr"),
                   .rkey = (uint32_t)number_in(fields, "rkey")},
        .code = (int32_t)number_in(fields, "error_code"),
        .text = text_in(fields, "error_message"),
        .stack = text_in(fields, "error_details"),
    });
    /* The trailer's size comes just where TensorFlow's message ends. */
    ck_assert_uint_eq(original.size + 4 + encoded[original.size], ours.size);
    json_array_foreach (json_object_get(fields, "written"), i, item) {
        size_t start = (size_t)json_integer_value(json_array_get(item, 0));
        size_t end = (size_t)json_integer_value(json_array_get(item, 1));
        ck_assert_mem_eq(encoded + start, original.data + start, end - start);
    }
}

START_TEST(tensorflows_own_messages_agree)
{
    char *path = vectors.gl_pathv[_i];
    json_t *fields = json_load_file(path, 0, NULL);
    memcpy(strrchr(path, '.'), ".bin", 5);
    static uint8_t original[8 * KIB];
    FILE *file = fopen(path, "rb");
    ck_assert(fields && file);
    struct bytes input = {original, fread(original, 1, sizeof(original), file)};
    fclose(file);

    struct wire_message message;
    bool is_refused = json_object_get(fields, "refused") != NULL;
    ck_assert_msg(wire_decode(input, &message, &storage, &error) != is_refused, "%s", path);
    wire_storage_release(&storage);
    if (!is_refused)
        assert_same_where_written(fields, input);
    json_decref(fields);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, request_has_tensorflows_layout);
    tcase_add_loop_test(tests, shape_takes_the_first_tag_that_fits_and_survives, 0,
                        ARRAY_SIZE(shapes));
    tcase_add_loop_test(tests, long_status_is_shortened_between_characters, 0, 3);
    tcase_add_loop_test(tests, frame_size_is_known_from_any_prefix_or_not_yet, 0, 3);
    tcase_add_loop_test(
        tests, a_notice_survives_with_a_number_of_any_length_in_a_buffer_of_any_size, 0, 2);
    tcase_add_test(tests, damaged_messages_are_refused_by_cause);
    if (glob("../shared/vectors/*.json", 0, NULL, &vectors) == 0)
        tcase_add_loop_test(tests, tensorflows_own_messages_agree, 0, (int)vectors.gl_pathc);
}
