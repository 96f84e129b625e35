/* Each operation of the C API, against a real daemon. */
#include "tests/unit/client/running_daemon.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define REMOVE(op, ...) tensord_remove(writer, TENSORD_OPTIONS(key, __VA_ARGS__), op, &failure)
#define FAIL(...) tensord_fail(writer, TENSORD_OPTIONS(fail, __VA_ARGS__), NULL, &failure)

START_TEST(a_snapshot_arrives_exactly)
{
    float values[6] = {1, 2, 3, 4, 5, 6};
    assert_ok(PUBLISH(NULL, .name = "x", .step = -7, .dtype = TENSORD_FLOAT32, .rank = 2,
                      .dims = (uint64_t[]){2, 3}, .data = values, .user_data = "mine",
                      .user_data_size = 4));
    values[5] = 0;
    assert_fails(PUBLISH(NULL, .name = "x", .step = -7, BYTES(values, 1)), ALREADY_EXISTS, "");
    tensord_op *op;
    assert_ok(RECEIVE(&op, .name = "x", .step = -7));
    const struct tensord_result *result = tensord_op_result(op);
    ck_assert(result->tensor->dtype == TENSORD_FLOAT32 && result->tensor->rank == 2);
    ck_assert(result->tensor->dims[0] == 2 && result->tensor->dims[1] == 3 && result->step == -7);
    ck_assert_mem_eq(result->tensor->data, ((float[]){1, 2, 3, 4, 5, 6}), sizeof(values));
    ck_assert(result->user_data_size == 4 && memcmp(result->user_data, "mine", 4) == 0);
    tensord_op_free(op);
    assert_fails(RECEIVE(&op, .name = "x", .step = -7, .flags = TENSORD_NO_WAIT), NOT_FOUND, "");
    ck_assert_ptr_null(op);

    assert_ok(PUBLISH(NULL, .name = "dead", .flags = TENSORD_DEAD));
    assert_ok(RECEIVE(&op, .name = "dead"));
    ck_assert(tensord_op_result(op)->dead && !tensord_op_block(op));
    tensord_op_free(op);
}

/* The sizes cross each threshold of the allocator and of the copy, up and down under one name. */
START_TEST(every_size_reaches_new_and_ordinary_memory)
{
    const size_t sizes[] = {1, 4097, 0, 64 * KIB + 1, MIB + 3, 17 * MIB + 5, 63, 9 * MIB};
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        size_t size = sizes[i];
        uint8_t *memory = malloc(size + 3);
        assert_ok(PUBLISH(NULL, .name = "x", .step = i, .readers = 2, .flags = TENSORD_CHECKSUM,
                          BYTES(fill_pattern(memory + 1, size, i), size)));
        tensord_op *op;
        assert_ok(RECEIVE(&op, .name = "x", .step = i));
        ck_assert(!size || tensord_block_size(tensord_op_block(op)) == size);
        assert_pattern(op, size, i);
        memset(memory, 0xee, size + 3);
        assert_ok(RECEIVE(&op, .name = "x", .step = i, .data = memory + 1, .bytes = size + 2));
        assert_pattern(op, size, i);
        ck_assert(has_pattern(memory + 1, size, i) && memory[0] == 0xee &&
                  memory[size + 1] == 0xee);
        free(memory);
    }
}

START_TEST(a_destination_that_does_not_fit_loses_nothing)
{
    uint8_t small[10];
    tensord_op *op;
    publish_pattern("x", 0, 100, 1);
    ck_assert(tensord_receive(reader,
                              TENSORD_OPTIONS(receive, .name = "x", .data = small, .bytes = 10),
                              NULL, NULL) != TENSORD_OK);
    assert_fails(RECEIVE(NULL, .name = "x", BYTES(small, 10)), INVALID_ARGUMENT, "uint8[100]");
    assert_ok(RECEIVE(&op, .name = "x", .data = small, .bytes = 10, .flags = TENSORD_MAY_ALLOCATE));
    assert_pattern(op, 100, 1);
}

START_TEST(a_lender_hears_why_it_was_released)
{
    tensord_block *block = pattern_block(writer, 5000, 1);
    void *data = tensord_block_data(block);
    tensord_op *lent[5];
    for (int i = 0; i < 4; i++)
        assert_ok(PUBLISH(&lent[i], .name = "x", .step = i, .flags = TENSORD_LEND,
                          BYTES(data, 5000), .ttl_ns = i == 3 ? MILLISECOND : 0));
    assert_ok(
        PUBLISH(&lent[4], .name = "x", .flags = TENSORD_LEND | TENSORD_ASYNC, BYTES(data, 1)));
    ck_assert_uint_eq(memory_of(writer).used_bytes, 5000);
    tensord_block_free(block);

    tensord_op *op;
    assert_ok(RECEIVE(NULL, .name = "x", .mode = TENSORD_STAT));
    assert_ok(RECEIVE(NULL, .name = "x", .mode = TENSORD_RENEW, .ttl_ns = PATIENCE));
    assert_ok(RECEIVE(&op, .name = "x", .mode = TENSORD_PEEK));
    assert_pattern(op, 5000, 1);
    ck_assert_int_eq(tensord_wait_released(lent[0], MILLISECOND), TENSORD_TIMED_OUT);
    assert_fails(outcome(lent[4]), ALREADY_EXISTS, "");
    assert_ok(RECEIVE(NULL, .name = "x"));
    assert_ok(RECEIVE(NULL, .name = "x", .step = 1, .mode = TENSORD_DECLINE));
    assert_ok(REMOVE(NULL, .name = "x", .step = 2));

    const tensord_release reasons[] = {TENSORD_RELEASE_READ, TENSORD_RELEASE_DECLINED,
                                       TENSORD_RELEASE_DROPPED, TENSORD_RELEASE_EXPIRED,
                                       TENSORD_RELEASE_FAILED};
    for (size_t i = 0; i < ARRAY_SIZE(reasons); i++) {
        ck_assert_int_eq(wait_for_release(lent[i]), reasons[i]);
        tensord_op_free(lent[i]);
    }
    ck_assert_uint_eq(memory_of(writer).used_bytes, 0);
}

START_TEST(a_checksum_catches_a_change_to_lent_memory)
{
    tensord_block *block = pattern_block(writer, 999, 1);
    uint8_t *data = tensord_block_data(block);
    assert_ok(
        PUBLISH(NULL, .name = "x", .flags = TENSORD_LEND | TENSORD_CHECKSUM, BYTES(data, 999)));
    data[500] ^= 1;
    assert_fails(RECEIVE(NULL, .name = "x"), DATA_LOSS, "checksum");
    tensord_block_free(block);
}

/* Pages 5, 1 and 3 of the source are published; the reader selects the first and last of those, and
 * scatters them to pages 2 and 0. Each side is shared memory in turn. */
START_TEST(pages_are_gathered_selected_and_scattered)
{
    enum {
        PAGE = 100,
        SIZE = 8 * PAGE
    };
    uint8_t ordinary[2][SIZE];
    tensord_block *blocks[] = {pattern_block(writer, SIZE, 0), pattern_block(reader, SIZE, 0)};
    uint8_t *source = _i & 1 ? tensord_block_data(blocks[0]) : ordinary[0];
    uint8_t *target = _i & 2 ? tensord_block_data(blocks[1]) : ordinary[1];
    fill_pattern(source, SIZE, 9);
    memset(target, 0, SIZE);
    struct tensord_range from = {source, 0, PAGE, 3, PAGE, (uint32_t[]){5, 1, 3}};
    assert_ok(PUBLISH(NULL, .name = "kv", .flags = TENSORD_CHECKSUM | (_i & 1 ? TENSORD_LEND : 0),
                      .readers = 2, BYTES(NULL, 3 * PAGE), .ranges = &from, .range_count = 1));
    assert_ok(RECEIVE(NULL, .name = "kv"));

    uint32_t places[] = {2, 0};
    struct tensord_range chosen = {.length = PAGE, .count = 2, .stride = 2 * PAGE};
    struct tensord_range to = {target, 0, PAGE, 2, PAGE, places};
    tensord_op *op;
    assert_ok(RECEIVE(&op, .name = "kv", .flags = TENSORD_ASYNC, .selection = &chosen,
                      .selection_count = 1, .ranges = &to, .range_count = 1));
    places[0] = places[1] = 7;
    assert_ok(outcome(op));
    uint8_t expected[SIZE] = {0};
    memcpy(expected + 2 * PAGE, source + 5 * PAGE, PAGE);
    memcpy(expected, source + 3 * PAGE, PAGE);
    ck_assert_mem_eq(target, expected, SIZE);
    tensord_op_free(op);
    tensord_block_free(blocks[0]);
    tensord_block_free(blocks[1]);
}

START_TEST(a_mapping_holds_the_publisher_even_after_a_close)
{
    tensord_block *block = pattern_block(writer, 3 * MIB, 4);
    tensord_op *lent;
    tensord_op *op;
    assert_ok(PUBLISH(&lent, .name = "x", .flags = TENSORD_LEND,
                      BYTES(tensord_block_data(block), 3 * MIB)));
    assert_ok(RECEIVE(&op, .name = "x", .mode = TENSORD_MAP));
    tensord_block *mapped = tensord_block_ref(tensord_op_block(op));
    assert_pattern(op, 3 * MIB, 4);
    ck_assert_uint_eq(memory_of(reader).regions_made, 0);
    tensord_close(reader);
    reader = NULL;
    ck_assert_int_eq(tensord_wait_released(lent, 20 * MILLISECOND), TENSORD_TIMED_OUT);
    ck_assert(has_pattern(tensord_block_data(mapped), tensord_block_size(mapped), 4));
    tensord_block_free(mapped);
    ck_assert_int_eq(wait_for_release(lent), TENSORD_RELEASE_READ);
    tensord_op_free(lent);
    tensord_block_free(block);
}

START_TEST(a_callers_memfd_is_lent_in_place)
{
    int fd = memfd_create("mine", MFD_ALLOW_SEALING);
    ck_assert_int_eq(ftruncate(fd, 8192), 0);
    uint8_t *mine =
        fill_pattern(mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), 8192, 2);
    tensord_block *block;
    assert_fails(tensord_attach(writer, fd, mine, &block, &failure), INVALID_ARGUMENT, "sealed");
    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK);
    assert_ok(tensord_attach(writer, fd, _i ? mine : NULL, &block, &failure));
    close(fd);
    ck_assert(tensord_is_shared(writer, mine, 8192) == _i &&
              !tensord_is_shared(writer, mine, 8193));
    tensord_op *lent;
    tensord_op *op;
    assert_ok(
        PUBLISH(&lent, .name = "x", .flags = TENSORD_LEND, BYTES(tensord_block_data(block), 8192)));
    tensord_block_free(block);
    assert_ok(RECEIVE(&op, .name = "x"));
    assert_pattern(op, 8192, 2);
    wait_for_release(lent);
    tensord_op_free(lent);
    ck_assert(memory_of(writer).regions == 0 && has_pattern(mine, 8192, 2));
    munmap(mine, 8192);
}

START_TEST(an_unconfirmed_delivery_goes_to_the_next_reader)
{
    tensord_op *op;
    publish_pattern("x", 0, 10, 1);
    assert_ok(RECEIVE(&op, .name = "x", .flags = TENSORD_CONFIRM_LATER));
    tensord_op_free(op);
    assert_ok(RECEIVE(&op, .name = "x", .flags = TENSORD_CONFIRM_LATER));
    assert_ok(tensord_finish(op, TENSORD_OPTIONS(fail, .code = TENSORD_DATA_LOSS), NULL, &failure));
    tensord_op_free(op);
    assert_ok(RECEIVE(&op, .name = "x", .flags = TENSORD_CONFIRM_LATER));
    assert_ok(tensord_finish(op, NULL, NULL, &failure));
    assert_fails(tensord_finish(op, NULL, NULL, &failure), FAILED_PRECONDITION, "no delivery");
    assert_pattern(op, 10, 1);
    assert_fails(RECEIVE(NULL, .name = "x", .flags = TENSORD_NO_WAIT), NOT_FOUND, "");
}

START_TEST(failures_aborts_and_promises_reach_readers)
{
    assert_ok(FAIL(.name = "a", .code = TENSORD_OUT_OF_RANGE, .message = "too far"));
    assert_fails(RECEIVE(NULL, .name = "a"), OUT_OF_RANGE, "too far");
    assert_ok(FAIL(.name = "job/", .step = 1, .flags = TENSORD_PREFIX, .code = TENSORD_ABORTED,
                   .message = "rolled back"));
    assert_fails(RECEIVE(NULL, .name = "job/w", .step = 1), ABORTED, "rolled back");
    assert_ok(REMOVE(NULL, .flags = TENSORD_PREFIX));
    assert_fails(RECEIVE(NULL, .name = "a", .timeout_ns = MILLISECOND), DEADLINE_EXCEEDED, "");

    tensord_op *promises[3];
    for (int i = 0; i < 3; i++)
        assert_ok(tensord_promise(writer, TENSORD_OPTIONS(key, .name = "p/", .step = i),
                                  &promises[i], &failure));
    assert_ok(tensord_finish(promises[0], NULL, NULL, &failure));
    assert_ok(tensord_finish(promises[1],
                             TENSORD_OPTIONS(fail, .code = TENSORD_INTERNAL, .message = "broke"),
                             NULL, &failure));
    for (int i = 0; i < 3; i++)
        tensord_op_free(promises[i]);
    assert_fails(RECEIVE(NULL, .name = "p/x", .step = 2), ABORTED, "gave up");
    assert_fails(RECEIVE(NULL, .name = "p/x", .step = 1), INTERNAL, "broke");
    assert_fails(RECEIVE(NULL, .name = "p/x", .flags = TENSORD_NO_WAIT), NOT_FOUND, "");
}

START_TEST(the_newest_steps_are_kept_listed_and_removed)
{
    for (uint8_t step = 0; step < 5; step++)
        assert_ok(PUBLISH(NULL, .name = "weights", .step = step, .flags = TENSORD_KEEP,
                          .keep_last = 2, BYTES(&step, 1)));
    tensord_op *op;
    assert_ok(RECEIVE(&op, .name = "weights", .step = 1, .flags = TENSORD_NEWEST));
    ck_assert(tensord_op_result(op)->step == 4 &&
              *(uint8_t *)tensord_op_result(op)->tensor->data == 4);
    assert_ok(RECEIVE(NULL, .reference = tensord_op_reference(op)));
    tensord_op_free(op);
    assert_ok(
        tensord_query(reader, TENSORD_OPTIONS(query, .topic = "list", .name = "w"), &op, &failure));
    ck_assert_ptr_nonnull(strstr(tensord_op_result(op)->json, "\"weights\""));
    tensord_op_free(op);
    assert_ok(REMOVE(&op, .name = "weights", .flags = TENSORD_ALL_STEPS));
    ck_assert_uint_eq(tensord_op_result(op)->count, 2);
    tensord_op_free(op);
}

START_TEST(a_reference_names_one_publication_from_any_host)
{
    struct running_daemon other = {0};
    if (_i) {
        daemon_start(&other, NULL);
        tensord_close(reader);
        reader = daemon_connect(&other);
    }
    const char *name = "a/b c?%\n\xc3\xa9";
    uint8_t data[100];
    tensord_op *published;
    tensord_op *op;
    assert_ok(PUBLISH(&published, .name = name, .step = INT64_MIN,
                      BYTES(fill_pattern(data, 100, 1), 100)));
    const char *reference = tensord_op_reference(published);
    assert_ok(RECEIVE(&op, .reference = reference, .flags = TENSORD_FAIL_FAST));
    assert_pattern(op, 100, 1);
    publish_pattern(name, INT64_MIN, 100, 2);
    assert_fails(RECEIVE(NULL, .reference = reference), NOT_FOUND, "");
    tensord_op_free(published);
    if (_i)
        daemon_remove(&other);
}

static int fail_in_helper(void)
{
    assert_ok(FAIL(.name = "x", .code = TENSORD_INTERNAL, .message = "oh"));
    return __LINE__ - 1;
}

START_TEST(reports_show_call_sites_scopes_and_interned_stacks)
{
    assert_ok(tensord_scope_push(writer, "layers.3", "Block", &failure));
    assert_ok(tensord_scope_push(writer, "attn", "Attention", &failure));
    char expected[128];
    snprintf(expected, sizeof(expected), "line %d, in fail_in_helper", fail_in_helper());
    tensord_scope_pop(writer);
    tensord_scope_pop(writer);
    assert_fails(RECEIVE(NULL, .name = "x"), INTERNAL, expected);
    assert_fails(RECEIVE(NULL, .name = "x"), INTERNAL, "layers.3(Block).attn(Attention)");

    struct tensord_frame frames[] = {{"main.py", "<module>", "step()", .line = 3},
                                     {"decode.py", "step", "y = get(x)", .line = 88}};
    struct tensord_site sites[3];
    for (int i = 0; i < 3; i++) {
        frames[0].line += i == 2;
        assert_ok(tensord_intern_stack(reader, frames, 2, &sites[i], &failure));
    }
    ck_assert(sites[0].table == sites[1].table && sites[0].table != sites[2].table);
    ck_assert_int_eq(RECEIVE(NULL, .name = "x", .site = sites[0]), TENSORD_INTERNAL);
    ck_assert_ptr_nonnull(strstr(tensord_error_report(failure), "\"decode.py\", line 88, in step"));
    ck_assert_ptr_nonnull(strstr(tensord_error_json(failure), "y = get(x)"));

    uint32_t table;
    ck_assert(tensord_add_archive(writer, -1, "no zip", 6, &table, NULL) != TENSORD_OK && !table);
}

START_TEST(bad_calls_are_refused_with_their_cause)
{
    uint8_t data[8] = {0};
    tensord_block *block = pattern_block(writer, 8, 0);
    struct tensord_range huge = {data, 0, 8, UINT64_MAX, 8, NULL};
    struct tensord_range half = {data, .length = 4};
    assert_fails(PUBLISH(NULL, BYTES(data, 8)), INVALID_ARGUMENT, "name is empty");
    assert_fails(PUBLISH(NULL, .name = "\xff", BYTES(data, 8)), INVALID_ARGUMENT, "UTF-8");
    assert_fails(PUBLISH(NULL, .name = "x", .data = data), INVALID_ARGUMENT, "dtype");
    assert_fails(PUBLISH(NULL, .name = "x", BYTES(NULL, 8)), INVALID_ARGUMENT, "NULL");
    assert_fails(PUBLISH(NULL, .name = "x", BYTES(data, 8), .bytes = 7), INVALID_ARGUMENT, "not 7");
    assert_fails(PUBLISH(NULL, .name = "x", BYTES(data, 8), .flags = TENSORD_LEND),
                 INVALID_ARGUMENT, "shared memory");
    assert_fails(PUBLISH(NULL, .name = "x", BYTES(data, 8), .flags = TENSORD_NEWEST),
                 INVALID_ARGUMENT, "flags");
    assert_fails(PUBLISH(NULL, .name = "x", BYTES(tensord_block_data(block), 9)), OUT_OF_RANGE,
                 "end of its block");
    assert_fails(PUBLISH(NULL, .name = "x", BYTES(NULL, 8), .ranges = &huge, .range_count = 1),
                 OUT_OF_RANGE, "overflow");
    assert_fails(PUBLISH(NULL, .name = "x", BYTES(NULL, 8), .ranges = &half, .range_count = 1),
                 INVALID_ARGUMENT, "hold 4 bytes");
    assert_fails(RECEIVE(NULL, .name = "x", .data = data), INVALID_ARGUMENT, "size");
    assert_fails(RECEIVE(NULL, .reference = "x"), INVALID_ARGUMENT, "not a reference");
    assert_fails(FAIL(.name = "x"), INVALID_ARGUMENT, "code");
    tensord_block_free(block);
    assert_fails(tensord_alloc(writer, SIZE_MAX, &block, &failure), RESOURCE_EXHAUSTED, "host");
    ck_assert_uint_eq(memory_of(writer).used_bytes, 0);

    struct {
        struct tensord_key_options known;
        uint64_t future;
    } newer = {{.size = sizeof(newer), .flags = TENSORD_PREFIX}, 0};
    assert_ok(tensord_remove(writer, &newer.known, NULL, &failure));
    newer.future = 1;
    assert_fails(tensord_remove(writer, &newer.known, NULL, &failure), UNIMPLEMENTED, "option");
    newer.known.size = 0;
    assert_fails(tensord_remove(writer, &newer.known, NULL, &failure), INVALID_ARGUMENT, "sizeof");
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_test(tests, a_snapshot_arrives_exactly);
    tcase_add_test(tests, every_size_reaches_new_and_ordinary_memory);
    tcase_add_test(tests, a_destination_that_does_not_fit_loses_nothing);
    tcase_add_test(tests, a_lender_hears_why_it_was_released);
    tcase_add_test(tests, a_checksum_catches_a_change_to_lent_memory);
    tcase_add_loop_test(tests, pages_are_gathered_selected_and_scattered, 0, 4);
    tcase_add_test(tests, a_mapping_holds_the_publisher_even_after_a_close);
    tcase_add_loop_test(tests, a_callers_memfd_is_lent_in_place, 0, 2);
    tcase_add_test(tests, an_unconfirmed_delivery_goes_to_the_next_reader);
    tcase_add_test(tests, failures_aborts_and_promises_reach_readers);
    tcase_add_test(tests, the_newest_steps_are_kept_listed_and_removed);
    tcase_add_loop_test(tests, a_reference_names_one_publication_from_any_host, 0, 2);
    tcase_add_test(tests, reports_show_call_sites_scopes_and_interned_stacks);
    tcase_add_test(tests, bad_calls_are_refused_with_their_cause);
}
