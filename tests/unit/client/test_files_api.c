/* libtensord-files from C, against a real daemon. tensorctl's tests cover the formats. */
#include "client/files/tensord_files.h"
#include "tests/unit/client/running_daemon.h"

#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    ROWS = 4,
    COLUMNS = 250,
    SIZE = ROWS * COLUMNS,
};

static char path[PATH_MAX];

static struct tensord_file_options *file_named(const char *name)
{
    static struct tensord_file_options options;
    snprintf(path, sizeof(path), "%s/%s", home.folder, name);
    options = *TENSORD_OPTIONS(file, .path = path);
    return &options;
}

static tensord_status store(tensord_op *op, const char *name)
{
    tensord_output *output;
    assert_ok(tensord_output_open(file_named(name), &output, &failure));
    tensord_status status = tensord_output_store(output, op, "alone", &failure);
    tensord_output_free(output);
    return status;
}

/* Publishes the file, removes it, and receives it. */
static tensord_op *reload(const char *name)
{
    tensord_op *op;
    assert_ok(tensord_publish_file(writer, TENSORD_OPTIONS(publish, .name = name), file_named(name),
                                   NULL, &failure));
    unlink(path);
    assert_ok(RECEIVE(&op, .name = name));
    return op;
}

static void publish_pair(void)
{
    uint8_t matrix[SIZE];
    const struct tensord_item items[] = {
        {"matrix", TENSORD_UINT8, TENSORD_SHAPE(ROWS, COLUMNS),
         .data = fill_pattern(matrix, SIZE, 1)},
        {"word", BYTES("abc", 3)},
    };
    assert_ok(PUBLISH(NULL, .name = "pair", .flags = TENSORD_GROUP | TENSORD_KEEP, .items = items,
                      .item_count = 2));
}

static const char *const bad_entries[][2] = {
    {"{\"path\":\"../x\",\"size\":3}", "no path inside"},
    {"{\"path\":\"%2E%2E%2Fx\",\"size\":3}", "no path inside"},
    {"{\"path\":\"/x\",\"size\":3}", "no path inside"},
    {"{\"path\":\"a\",\"folder\":true},{\"path\":\"a/../../x\",\"size\":3}", "no path inside"},
    {"{\"path\":\"x%00\",\"size\":3}", "no path"},
    {"{\"path\":\"x\",\"size\":-1}", "too large"},
    {"{\"path\":\"x\",\"size\":2}", "not those in their list"},
    {"{\"path\":\"x\",\"size\":4}", "not those in their list"},
    {"{\"path\":\"y\",\"size\":3}", "not those in their list"},
    {"{\"path\":\"unlisted/x\",\"size\":3}", "cannot write"},
    {"{\"path\":\"x\",\"size\":3},{\"path\":\"x\"}", "cannot write"},
};

START_TEST(a_bad_list_of_files_writes_nothing)
{
    char listing[256];
    int size =
        snprintf(listing, sizeof(listing), "{\"tensord.files\":{\"folder\":true,\"entries\":[%s]}}",
                 bad_entries[_i][0]);
    assert_ok(PUBLISH(NULL, .name = "files", .flags = TENSORD_GROUP,
                      .items = &(struct tensord_item){"x", BYTES("abc", 3)}, .item_count = 1,
                      .metadata = listing, .metadata_size = (size_t)size));
    tensord_op *op;
    assert_ok(RECEIVE(&op, .name = "files"));
    ck_assert_int_eq(mkdir(file_named("around")->path, 0700), 0);
    ck_assert_int_ne(store(op, "around/out"), TENSORD_OK);
    ck_assert_ptr_nonnull(strstr(tensord_error_message(failure), bad_entries[_i][1]));
    ck_assert_int_eq(rmdir(file_named("around")->path), 0);
    tensord_op_free(op);
}

START_TEST(a_group_comes_back_from_its_file)
{
    tensord_op *op;
    tensord_group *group;
    publish_pair();
    assert_ok(RECEIVE(&op, .name = "pair"));
    assert_fails(store(op, "pair.npy"), FAILED_PRECONDITION, "group");
    assert_ok(store(op, "pair.safetensors"));
    tensord_op_free(op);

    op = reload("pair.safetensors");
    assert_ok(tensord_op_group(op, &group, &failure));
    const uint8_t *payload = tensord_op_result(op)->tensor->data;
    ck_assert(has_pattern(payload + tensord_group_find(group, "matrix")->offset, SIZE, 1));
    ck_assert_mem_eq(payload + tensord_group_find(group, "word")->offset, "abc", 3);
    tensord_group_free(group);
    tensord_op_free(op);
}

START_TEST(one_part_of_a_group_is_stored_as_a_tensor)
{
    tensord_op *op;
    tensord_group *group;
    publish_pair();
    assert_ok(RECEIVE(&op, .name = "pair", .mode = TENSORD_OPEN));
    assert_ok(tensord_op_group(op, &group, &failure));
    tensord_op_free(op);
    const struct tensord_part first_row = {"matrix", &(struct tensord_slice){0, 0, 1},
                                           .slice_count = 1};
    assert_ok(RECEIVE(&op, .group = group, .parts = &first_row, .part_count = 1));
    assert_ok(store(op, "row.npy"));
    tensord_group_free(group);
    tensord_op_free(op);

    op = reload("row.npy");
    ck_assert_uint_eq(tensord_op_result(op)->tensor->dims[0], 1);
    assert_pattern(op, COLUMNS, 1);
}

START_TEST(a_result_without_all_its_bytes_makes_no_file)
{
    publish_pair();
    publish_pattern("tensor", 0, SIZE, 1);
    const struct tensord_range half = {.length = SIZE / 2};
    const char *name = _i % 2 ? "pair" : "tensor";
    tensord_op *op;
    if (_i < 2)
        assert_ok(RECEIVE(&op, .name = name, .mode = TENSORD_OPEN));
    else if (_i == 2)
        assert_ok(RECEIVE(&op, .name = name, .selection = &half, .selection_count = 1));
    else
        assert_ok(PUBLISH(&op, .name = "no receive", BYTES("abc", 3)));
    assert_fails(store(op, "out.safetensors"), FAILED_PRECONDITION, "");
    ck_assert_int_ne(access(path, F_OK), 0);
    tensord_op_free(op);
}

START_TEST(an_output_takes_one_result)
{
    tensord_op *op;
    tensord_output *output;
    publish_pattern("tensor", 0, SIZE, 1);
    assert_ok(RECEIVE(&op, .name = "tensor"));
    assert_ok(tensord_output_open(file_named("out.npy"), &output, &failure));
    assert_ok(tensord_output_store(output, op, NULL, &failure));
    assert_fails(tensord_output_store(output, op, NULL, &failure), FAILED_PRECONDITION, "again");
    tensord_output_free(output);
    tensord_op_free(op);
    assert_pattern(reload("out.npy"), SIZE, 1);
}

static bool stop_at_zero(void *countdown)
{
    return --*(int *)countdown <= 0;
}

START_TEST(a_call_stops_when_asked_and_leaves_nothing)
{
    tensord_op *op;
    tensord_output *output;
    int countdown = 1;
    publish_pair();
    assert_ok(RECEIVE(&op, .name = "pair"));
    struct tensord_file_options stopping = *file_named("pair.safetensors");
    stopping.should_stop = stop_at_zero;
    stopping.context = &countdown;

    assert_ok(tensord_output_open(&stopping, &output, &failure));
    assert_fails(tensord_output_store(output, op, NULL, &failure), CANCELLED, "stop");
    tensord_output_free(output);
    countdown = 3;
    assert_ok(tensord_output_open(&stopping, &output, &failure));
    assert_fails(tensord_receive_file_stream(reader, TENSORD_OPTIONS(stream, .name = "never"),
                                             output, &failure),
                 CANCELLED, "stop");
    tensord_output_free(output);
    ck_assert_int_ne(access(path, F_OK), 0);

    assert_ok(store(op, "pair.safetensors"));
    tensord_op_free(op);
    assert_fails(tensord_publish_file(writer, TENSORD_OPTIONS(publish, .name = "x"), &stopping,
                                      NULL, &failure),
                 CANCELLED, "stop");
    assert_fails(RECEIVE(NULL, .name = "x", .flags = TENSORD_NO_WAIT), NOT_FOUND, "");
    countdown = 20; /* by then it waits for a reader */
    assert_fails(tensord_publish_file_stream(writer, TENSORD_OPTIONS(stream, .name = "unread"),
                                             &stopping, &failure),
                 CANCELLED, "stop");
    unlink(path);
}

static void ignore_signal(int number)
{
    (void)number;
}

static void *store_into_pipe(void *op)
{
    assert_ok(store(op, "pipe"));
    return NULL;
}

static void *publish_from_pipe(void *options)
{
    tensord_status status =
        tensord_publish_file(writer, TENSORD_OPTIONS(publish, .name = "copy"), options, NULL, NULL);
    ck_assert_int_eq(status, TENSORD_OK);
    return NULL;
}

START_TEST(signals_do_not_break_a_pipe)
{
    tensord_op *op;
    publish_pattern("tensor", 0, 8 * MIB, 1);
    assert_ok(RECEIVE(&op, .name = "tensor"));
    char *pipe_path = strdup(file_named("pipe")->path);
    ck_assert_int_eq(mkfifo(pipe_path, 0600), 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL);

    pthread_t threads[2];
    pthread_create(&threads[0], NULL, publish_from_pipe, TENSORD_OPTIONS(file, .path = pipe_path));
    for (int i = 0; i < 20; i++, usleep(500))
        pthread_kill(threads[0], SIGUSR1);
    pthread_create(&threads[1], NULL, store_into_pipe, op);
    for (int i = 0; i < 2; i++)
        while (pthread_tryjoin_np(threads[i], NULL) != 0)
            for (int j = i; j < 2; j++, usleep(50))
                pthread_kill(threads[j], SIGUSR1);
    unlink(pipe_path);
    free(pipe_path);
    tensord_op_free(op);
    assert_ok(RECEIVE(&op, .name = "copy"));
    assert_pattern(op, 8 * MIB, 1);
}

START_TEST(bad_options_are_named)
{
    tensord_output *output;
    assert_fails(tensord_output_open(NULL, &output, &failure), INVALID_ARGUMENT, "missing");
    assert_fails(tensord_output_open(TENSORD_OPTIONS(file, .path = ""), &output, &failure),
                 INVALID_ARGUMENT, "empty");
    assert_fails(tensord_output_open(file_named("absent/out.npy"), &output, &failure), NOT_FOUND,
                 "absent/out.npy");
    ck_assert_ptr_null(output);

    struct {
        struct tensord_file_options known;
        uint64_t later;
    } newer = {{.size = sizeof(newer), .path = "x"}, 1};
    assert_fails(tensord_output_open(&newer.known, &output, &failure), UNIMPLEMENTED, "upgrade");
    assert_fails(tensord_publish_file(writer, TENSORD_OPTIONS(publish, .name = "x", .data = "x"),
                                      file_named("in.npy"), NULL, &failure),
                 INVALID_ARGUMENT, "leave out data");
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_test(tests, a_group_comes_back_from_its_file);
    tcase_add_loop_test(tests, a_bad_list_of_files_writes_nothing, 0, ARRAY_SIZE(bad_entries));
    tcase_add_test(tests, one_part_of_a_group_is_stored_as_a_tensor);
    tcase_add_loop_test(tests, a_result_without_all_its_bytes_makes_no_file, 0, 4);
    tcase_add_test(tests, an_output_takes_one_result);
    tcase_add_test(tests, a_call_stops_when_asked_and_leaves_nothing);
    tcase_add_test(tests, signals_do_not_break_a_pipe);
    tcase_add_test(tests, bad_options_are_named);
}
