/* State dicts as one publication, against a real daemon. */
#include "client/lib/tensor/manifest.h"
#include "tests/unit/client/running_daemon.h"

#include <stdlib.h>

enum {
    ROWS = 6,
    COLUMNS = 10,
    MATRIX = ROWS * COLUMNS,
    LARGE = 200001
};

static const uint64_t matrix_dims[] = {ROWS, COLUMNS};

/* "embed" and "head" are tied. Each tensor's seed is its size. */
static void publish_model(int64_t step, uint64_t flags, uint32_t readers)
{
    tensord_block *matrix = pattern_block(writer, MATRIX, MATRIX);
    tensord_block *large = pattern_block(writer, LARGE, LARGE);
    uint8_t scalar[4];
    const struct tensord_item items[] = {
        {"embed", TENSORD_UINT8, 2, matrix_dims, .data = tensord_block_data(matrix)},
        {"count", TENSORD_INT32, .data = fill_pattern(scalar, 4, 4), .copy = true},
        {"empty", BYTES(NULL, 0)},
        {"large", BYTES(tensord_block_data(large), LARGE)},
        {"head", TENSORD_UINT8, 2, matrix_dims, .data = tensord_block_data(matrix)},
    };
    assert_ok(PUBLISH(NULL, .name = "model", .step = step,
                      .flags = TENSORD_GROUP | TENSORD_CHECKSUM | flags, .readers = readers,
                      .items = items, .item_count = ARRAY_SIZE(items), .metadata = "{}",
                      .metadata_size = 2, .user_data = "u", .user_data_size = 1));
    tensord_block_free(matrix);
    tensord_block_free(large);
}

static tensord_group *open_model(uint64_t flags)
{
    tensord_op *op;
    tensord_group *group;
    assert_ok(RECEIVE(&op, .name = "model", .mode = TENSORD_OPEN, .flags = flags));
    const struct tensord_result *result = tensord_op_result(op);
    ck_assert(result->is_group && result->user_data_size == 1 && *(char *)result->user_data == 'u');
    assert_ok(tensord_op_group(op, &group, &failure));
    tensord_op_free(op);
    return group;
}

static void assert_all_taken(void)
{
    assert_fails(RECEIVE(NULL, .name = "model", .flags = TENSORD_NO_WAIT), NOT_FOUND, "");
}

START_TEST(a_group_is_received_mapped_or_read_whole)
{
    publish_model(0, _i ? TENSORD_LEND : 0, 3);
    tensord_op *op;
    tensord_group *group;
    assert_ok(RECEIVE(&op, .name = "model"));
    assert_ok(tensord_op_group(op, &group, &failure));
    const struct tensord_tensor *payload = tensord_op_result(op)->tensor;
    ck_assert_uint_eq(tensord_group_count(group), 5);
    for (size_t i = 0; i < 5; i++) {
        const struct tensord_tensor *tensor = tensord_group_at(group, i);
        ck_assert(
            has_pattern((uint8_t *)payload->data + tensor->offset, tensor->bytes, tensor->bytes));
    }
    ck_assert_uint_eq(tensord_group_find(group, "head")->offset,
                      tensord_group_at(group, 0)->offset);
    size_t size;
    ck_assert(memcmp(tensord_group_metadata(group, &size), "{}", 2) == 0 && size == 2);
    tensord_group_free(group);
    tensord_op_free(op);

    tensord_close(reader);
    reader = daemon_connect(&home);
    assert_ok(RECEIVE(&op, .name = "model", .mode = TENSORD_MAP));
    assert_ok(tensord_op_group(op, &group, &failure));
    tensord_op_free(op);

    assert_ok(RECEIVE(&op, .group = group));
    tensord_group_free(group);
    for (size_t i = 0; i < 5; i++) {
        const struct tensord_tensor *tensor = tensord_op_part(op, i);
        ck_assert(has_pattern(tensor->data, tensor->bytes, tensor->bytes));
        ck_assert_uint_eq((uintptr_t)tensor->data % 64, 0);
    }
    ck_assert_str_eq(tensord_op_part(op, 4)->name, "head");
    ck_assert_ptr_null(tensord_op_part(op, 5));
    tensord_op_free(op);
    assert_all_taken();
}

START_TEST(chosen_parts_move_once_and_count_as_one_reader)
{
    publish_model(0, _i ? TENSORD_HAND_OVER : 0, 1);
    tensord_group *group = open_model(0);
    tensord_block *shared = pattern_block(reader, MATRIX, 0);
    uint8_t ordinary[MATRIX];
    uint8_t *large = malloc(LARGE);
    struct tensord_slice columns = {1, 3, 7};
    const struct tensord_part parts[] = {
        {"head", .data = ordinary, .bytes = MATRIX},
        {"embed", .data = tensord_block_data(shared), .bytes = MATRIX},
        {"embed", .slices = &columns, .slice_count = 1},
        {"head", .slices = &columns, .slice_count = 1},
        {.name = "empty"},
        {"large", .data = large, .bytes = LARGE},
        {.name = "count"},
    };
    tensord_op *op;
    assert_ok(RECEIVE(&op, .group = group, .parts = parts, .part_count = ARRAY_SIZE(parts)));
    ck_assert_uint_eq(tensord_op_result(op)->received, MATRIX + ROWS * 4 + LARGE + 4);
    ck_assert(has_pattern(ordinary, MATRIX, MATRIX) && has_pattern(large, LARGE, LARGE));
    ck_assert(has_pattern(tensord_block_data(shared), MATRIX, MATRIX));
    ck_assert(has_pattern(tensord_op_part(op, 6)->data, 4, 4));
    const struct tensord_tensor *slice = tensord_op_part(op, 2);
    ck_assert(slice->dims[0] == ROWS && slice->dims[1] == 4 && slice->bytes == (size_t)ROWS * 4);
    for (size_t row = 0; row < ROWS; row++)
        ck_assert_mem_eq((uint8_t *)slice->data + row * 4, ordinary + row * COLUMNS + 3, 4);
    ck_assert_ptr_eq(tensord_op_part(op, 3)->data, slice->data);
    assert_all_taken();
    tensord_op_free(op);
    tensord_group_free(group);
    tensord_block_free(shared);
    free(large);
}

START_TEST(an_opened_group_is_one_publication)
{
    publish_model(3, 0, 1);
    publish_model(4, 0, 1);
    tensord_group *newest = open_model(TENSORD_NEWEST);
    assert_ok(RECEIVE(NULL, .group = newest, .parts = &(struct tensord_part){0}));
    publish_model(4, 0, 1);
    assert_fails(RECEIVE(NULL, .group = newest), NOT_FOUND, "");

    tensord_group *again = open_model(TENSORD_NEWEST);
    ck_assert_msg(tensord_group_at(again, 0) == tensord_group_at(newest, 0),
                  "the manifest is shared");
    assert_ok(RECEIVE(NULL, .group = again, .mode = TENSORD_DECLINE));
    tensord_op *op;
    assert_ok(RECEIVE(&op, .name = "model", .mode = TENSORD_STAT, .flags = TENSORD_NEWEST));
    ck_assert_int_eq(tensord_op_result(op)->step, 3);
    tensord_op_free(op);
    tensord_group_free(newest);
    tensord_group_free(again);
}

#define READ_PART(...) \
    RECEIVE(NULL, .group = group, .parts = &(struct tensord_part){__VA_ARGS__}, .part_count = 1)

START_TEST(mistakes_name_the_tensor_and_lose_nothing)
{
    uint8_t data[8] = {0};
    const struct tensord_item twice[] = {{"a", BYTES(data, 8)}, {"a", BYTES(data, 4)}};
    assert_fails(
        PUBLISH(NULL, .name = "g", .flags = TENSORD_GROUP, .items = twice, .item_count = 2),
        INVALID_ARGUMENT, "\"a\" is there twice");
    assert_fails(PUBLISH(NULL, .name = "g", .flags = TENSORD_GROUP | TENSORD_LEND, .items = twice,
                         .item_count = 1),
                 INVALID_ARGUMENT, "\"a\": only");

    publish_model(0, 0, 1);
    tensord_group *group = open_model(0);
    assert_fails(READ_PART(.name = "tail"), NOT_FOUND, "\"tail\"");
    assert_fails(READ_PART("head", .data = data, .bytes = 8), INVALID_ARGUMENT, "has 60 bytes");
    assert_fails(READ_PART("head", &(struct tensord_slice){1, 0, 11}, .slice_count = 1),
                 OUT_OF_RANGE, "0:11");
    assert_ok(READ_PART(.name = "head"));
    tensord_group_free(group);
}

START_TEST(only_a_sound_group_opens)
{
    uint8_t junk[100];
    struct group_mark mark = group_mark_of((struct bytes){fill_pattern(junk, 100, 1), 100});
    tensord_op *op;
    tensord_group *group;
    publish_pattern("plain", 0, 100, 1);
    assert_ok(RECEIVE(&op, .name = "plain", .mode = TENSORD_OPEN));
    assert_fails(tensord_op_group(op, &group, &failure), FAILED_PRECONDITION, "group");
    tensord_op_free(op);

    assert_ok(PUBLISH(NULL, .name = "short", BYTES(junk, 99), .user_data = &mark,
                      .user_data_size = sizeof(mark)));
    assert_fails(RECEIVE(NULL, .name = "short", .mode = TENSORD_OPEN), DATA_LOSS,
                 "impossible size");

    uint8_t empty[16];
    manifest_write(&(struct manifest_draft){0}, empty);
    mark.manifest_size = sizeof(empty);
    assert_ok(PUBLISH(NULL, .name = "changed", BYTES(empty, 16), .user_data = &mark,
                      .user_data_size = sizeof(mark)));
    assert_fails(RECEIVE(NULL, .name = "changed", .mode = TENSORD_OPEN), DATA_LOSS, "hash");

    assert_ok(PUBLISH(NULL, .name = "nothing", .flags = TENSORD_GROUP));
    assert_ok(RECEIVE(&op, .name = "nothing", .mode = TENSORD_OPEN));
    assert_ok(tensord_op_group(op, &group, &failure));
    ck_assert_uint_eq(tensord_group_count(group), 0);
    tensord_group_free(group);
    tensord_op_free(op);
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_loop_test(tests, a_group_is_received_mapped_or_read_whole, 0, 2);
    tcase_add_loop_test(tests, chosen_parts_move_once_and_count_as_one_reader, 0, 2);
    tcase_add_test(tests, an_opened_group_is_one_publication);
    tcase_add_test(tests, mistakes_name_the_tensor_and_lose_nothing);
    tcase_add_test(tests, only_a_sound_group_opens);
}
