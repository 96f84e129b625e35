/* The parts of the library that need no daemon. */
#include "client/lib/memory/pool.h"
#include "client/lib/op/reference.h"
#include "client/lib/tensor/manifest.h"
#include "common/socket_path.h"
#include "tests/unit/client/running_daemon.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* The pool never touches what it hands out, so its regions need only addresses. */
static tensord_block *take_or_grow(struct pool *pool, size_t size, struct region *regions,
                                   size_t *count)
{
    tensord_block *block = pool_take(pool, size, NULL);
    if (block)
        return block;
    struct region *region = &regions[(*count)++];
    *region = (struct region){.pages = {(uint8_t *)(*count << 32), pool_region_size(pool, size)}};
    ck_assert(region->pages.size >= size && pool_add(pool, region, size));
    return pool_take(pool, size, region);
}

static bool is_sound(struct pool *pool, tensord_block *const *held, size_t count, size_t position)
{
    const tensord_block *block = held[position];
    struct pages pages = block->region->pages;
    uintptr_t start = (uintptr_t)block->data;
    for (size_t i = 0; i < count; i++)
        if (i != position && held[i] && held[i]->data < block->data + block->size &&
            block->data < held[i]->data + held[i]->size)
            return false;
    return start % BLOCK_ALIGNMENT == 0 && block->data >= pages.base &&
           block->data + block->size <= pages.base + pages.size &&
           pool_find(pool, start + block->size - 1, 1) == block &&
           !pool_find(pool, start, block->size + 1);
}

START_TEST(blocks_never_overlap_and_merge_back_to_whole_regions)
{
    struct pool pool = {0};
    struct region regions[100];
    size_t region_count = 0;
    tensord_block *held[64] = {0};
    uint64_t random = _i;
    for (int round = 0; round < 10000; round++) {
        size_t at = next_random(&random) % ARRAY_SIZE(held);
        if (held[at] && round % 4) {
            pool_give_back(&pool, held[at]);
            held[at] = NULL;
            continue;
        }
        uint64_t scale = next_random(&random) % 24;
        if (held[at])
            pool_shrink(&pool, held[at], 1 + next_random(&random) % held[at]->size);
        else
            held[at] = take_or_grow(&pool, 1 + next_random(&random) % (1U << scale), regions,
                                    &region_count);
        if (!is_sound(&pool, held, ARRAY_SIZE(held), at) || region_count == ARRAY_SIZE(regions))
            ck_abort_msg("seed %d fails in round %d", _i, round);
    }
    for (size_t i = 0; i < ARRAY_SIZE(held); i++)
        if (held[i])
            pool_give_back(&pool, held[i]);
    for (size_t i = 0; i < region_count; i++) {
        ck_assert_uint_eq(TAILQ_FIRST(&regions[i].blocks)->extent, regions[i].pages.size);
        pool_remove(&pool, &regions[i]);
    }
    ck_assert(!pool.taken_bytes[0] && !pool.taken_bytes[1] && ordered_is_empty(&pool.used));
}

START_TEST(many_blocks_take_few_regions_and_a_retired_one_gives_none)
{
    enum {
        COUNT = 20000
    };
    struct pool pool = {0};
    static struct region regions[200];
    static tensord_block *blocks[COUNT];
    size_t count = 0;
    for (size_t i = 0; i < COUNT && count < ARRAY_SIZE(regions); i++)
        blocks[i] = take_or_grow(&pool, MIB, regions, &count);
    ck_assert_uint_lt(count, 128);
    ck_assert_uint_lt(pool.taken_bytes[true], COUNT * MIB * 5 / 4);
    for (size_t i = 0; i < count; i++)
        pool_retire(&pool, &regions[i]);
    for (size_t i = 0; i < COUNT; i++)
        pool_give_back(&pool, blocks[i]);
    ck_assert_ptr_null(pool_take(&pool, MIB, NULL));
    for (size_t i = 0; i < count; i++)
        pool_remove(&pool, &regions[i]);
}

static bool is_inside(uint64_t element, const uint64_t *dims, size_t rank,
                      const struct tensord_slice *by_dim)
{
    for (size_t i = rank; i--; element /= dims[i])
        if (element % dims[i] < by_dim[i].start || element % dims[i] >= by_dim[i].stop)
            return false;
    return true;
}

/* The ranges must list exactly the elements inside, in order. */
static bool slice_is_right(const uint64_t *dims, size_t rank, const struct tensord_slice *slices)
{
    struct tensord_range *ranges;
    size_t count;
    assert_ok(tensord_slice_ranges(TENSORD_INT16, dims, rank, slices, rank, NULL, &ranges, &count,
                                   &failure));
    uint64_t total = 1;
    for (size_t i = 0; i < rank; i++)
        total *= dims[i];
    uint64_t next = 0;
    bool is_right = ranges;
    for (size_t i = 0; i < count; i++) {
        for (uint64_t at = 0; at < ranges[i].count * ranges[i].length; at += 2, next++) {
            while (next < total && !is_inside(next, dims, rank, slices))
                next++;
            is_right &= next < total && 2 * next == ranges[i].offset +
                                                        at / ranges[i].length * ranges[i].stride +
                                                        at % ranges[i].length;
        }
    }
    for (; next < total; next++)
        is_right &= !is_inside(next, dims, rank, slices);
    free(ranges);
    return is_right;
}

START_TEST(slices_select_exactly_their_elements)
{
    uint64_t random = 1;
    for (int round = 0; round < 5000; round++) {
        uint64_t dims[5];
        struct tensord_slice slices[5];
        size_t rank = next_random(&random) % 6;
        for (size_t i = 0; i < rank; i++) {
            dims[i] = 1 + next_random(&random) % 4;
            slices[i] = (struct tensord_slice){i, 0, dims[i]};
            if (next_random(&random) % 2) {
                slices[i].start = next_random(&random) % dims[i];
                slices[i].stop -=
                    next_random(&random) % (dims[i] - slices[i].start + (round % 8 == 0));
            }
        }
        if (!slice_is_right(dims, rank, slices))
            ck_abort_msg("round %d fails", round);
    }
}

START_TEST(one_sliced_dimension_is_one_range_and_splits_no_byte)
{
    const uint64_t dims[] = {1000, 1000, 64, 6};
    struct tensord_range *ranges;
    size_t count;
    for (uint64_t dim = 0; dim < 4; dim++) {
        assert_ok(tensord_slice_ranges(tensord_dtype_by_name("float4_e2m1fn"), dims, 4,
                                       &(struct tensord_slice){dim, 2, 4}, 1, NULL, &ranges, &count,
                                       &failure));
        ck_assert(count == 1 &&
                  ranges->count * ranges->length == 1000ULL * 1000 * 64 * 6 / dims[dim]);
        free(ranges);
    }
    assert_fails(tensord_slice_ranges(tensord_dtype_by_name("float4_e2m1fn"), dims, 4,
                                      &(struct tensord_slice){3, 1, 3}, 1, NULL, &ranges, &count,
                                      &failure),
                 INVALID_ARGUMENT, "split a byte");
    assert_fails(tensord_slice_ranges(TENSORD_INT8, dims, 4,
                                      (struct tensord_slice[]){{1, 0, 999}, {2, 0, 9}, {3, 0, 1}},
                                      3, NULL, &ranges, &count, &failure),
                 INVALID_ARGUMENT, "fewer dimensions");
}

START_TEST(strings_are_a_tensor_proto)
{
    const struct tensord_string strings[] = {{"ab", 2}, {NULL, 0}, {"c\0d", 3}};
    const uint8_t expected[] = {0x08, 7,    0x12, 8, 0x12, 2, 0x08, 1,   0x12, 2, 0x08,
                                3,    0x22, 8,    2, 0,    3, 'a',  'b', 'c',  0, 'd'};
    uint8_t encoded[sizeof(expected)];
    const uint64_t dims[] = {1, 3};
    ck_assert_uint_eq(tensord_strings_encode(dims, 2, strings, NULL, 0), sizeof(expected));
    tensord_strings_encode(dims, 2, strings, encoded, sizeof(encoded));
    ck_assert_mem_eq(encoded, expected, sizeof(expected));

    struct tensord_string decoded[4];
    assert_ok(tensord_strings_decode(expected, sizeof(expected), decoded, 3, &failure));
    ck_assert(decoded[1].size == 0 && decoded[2].size == 3 && decoded[2].data[2] == 'd');
    for (size_t size = 0; size < sizeof(expected); size++)
        assert_fails(tensord_strings_decode(expected, size, decoded, 3, &failure), DATA_LOSS,
                     "TensorProto");
    assert_fails(tensord_strings_decode(expected, sizeof(expected), decoded, 4, &failure),
                 DATA_LOSS, "");
    assert_ok(tensord_strings_decode("\x08\x07\x42\x02hi", 6, decoded, 1, &failure));
    ck_assert_mem_eq(decoded[0].data, "hi", 2);
}

START_TEST(references_are_printable_and_read_back)
{
    struct op_key key = {"[::1]:7470", "team/a", "kv/0 ?%\x1b\xc3\xa9", -5, 0xabc, 17};
    char *text = reference_format(&key);
    ck_assert_str_eq(text,
                     "tensord://[::1]:7470/team%2Fa/kv/0%20%3F%25%1B%C3%A9?step=-5&id=abc.11");
    char pasted[200];
    snprintf(pasted, sizeof(pasted), " %s\r\n", text);
    struct tensord_reference read;
    assert_ok(tensord_reference_parse(pasted, &read, &failure));
    ck_assert(!strcmp(read.address, key.peer) && !strcmp(read.space, key.space) &&
              !strcmp(read.name, key.name));
    ck_assert(read.step == -5 && read.boot == 0xabc && read.publication == 17);
    for (size_t size = strlen(text) - 2; size; size--) {
        text[size] = '\0';
        assert_fails(tensord_reference_parse(text, &read, &failure), INVALID_ARGUMENT, "reference");
    }
    free(text);
}

START_TEST(a_manifest_stays_within_its_payload)
{
    struct tensord_tensor tensor = {"w", TENSORD_FLOAT32, 1, (uint64_t[]){4}, 16, NULL, 64};
    uint8_t bytes[64];
    const struct manifest_draft draft = {&tensor, .count = 1};
    size_t size = manifest_size(&draft);
    manifest_write(&draft, bytes);
    struct error error;
    struct manifest *manifest = manifest_parse((struct bytes){bytes, size}, 80, &error);
    ck_assert(manifest && manifest_find(manifest, "w")->dims[0] == 4 &&
              !manifest_find(manifest, "v"));
    manifest_unref(manifest);
    ck_assert_ptr_null(manifest_parse((struct bytes){bytes, size}, 79, &error));
    while (size--)
        ck_assert_ptr_null(manifest_parse((struct bytes){bytes, size}, 80, &error));
}

START_TEST(the_default_socket_is_in_a_private_folder)
{
    char runtime[] = "/tmp/tensord-test-XXXXXX";
    char folder[64];
    snprintf(folder, sizeof(folder), "%s/tensord", mkdtemp(runtime));
    struct socket_path path;
    struct error error;
    unsetenv("TENSORD_SOCKET");
    setenv("XDG_RUNTIME_DIR", runtime, true);
    ck_assert(socket_path_default(&path, true, &error) && strstr(path.text, folder) == path.text);
    chmod(folder, 0777);
    ck_assert(!socket_path_default(&path, true, &error) && strstr(error.message, "not a private"));

    setenv("TENSORD_SOCKET", path.text, true);
    tensord_client *client;
    assert_fails(tensord_connect(NULL, &client, &failure), UNAVAILABLE, path.text);
    unsetenv("TENSORD_SOCKET");

    ck_assert(rmdir(folder) == 0 && rmdir(runtime) == 0);
    snprintf(folder, sizeof(folder), "/tmp/tensord-%u/tensord.sock", (unsigned)geteuid());
    ck_assert(socket_path_default(&path, false, &error));
    ck_assert_str_eq(path.text, folder);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, blocks_never_overlap_and_merge_back_to_whole_regions, 0, 4);
    tcase_add_test(tests, many_blocks_take_few_regions_and_a_retired_one_gives_none);
    tcase_add_test(tests, slices_select_exactly_their_elements);
    tcase_add_test(tests, one_sliced_dimension_is_one_range_and_splits_no_byte);
    tcase_add_test(tests, strings_are_a_tensor_proto);
    tcase_add_test(tests, references_are_printable_and_read_back);
    tcase_add_test(tests, a_manifest_stays_within_its_payload);
    tcase_add_test(tests, the_default_socket_is_in_a_private_folder);
}
