/* A client with GPUs that tests steer, as they do tests/integration/driver. gpu_client.py is the
 * other end. A buffer is guarded memory, and all that it moves is bytes. */
#include "tests/gpu/guarded.h"
#include "tests/integration/driver/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

static struct test_gpu *gpus[2];
static void *stream; /* of the first GPU, for every transfer */
static struct test_hold *hold;

static struct guarded *memory_field(struct driver *driver, json_t *object)
{
    return *handles_at(&driver->buffers, number_field(object, "buffer"));
}

static json_t *do_connect(struct driver *driver, json_t *arguments)
{
    tensord_error *error = NULL;
    tensord_status status =
        tensord_connect(TENSORD_OPTIONS(connect, .socket = text_field(arguments, "socket"),
                                        .timeout_ns = number_field(arguments, "timeout")),
                        &driver->client, &error);
    return outcome(status, error);
}

/* Without "seed", the memory is blank. */
static json_t *do_allocate(struct driver *driver, json_t *arguments)
{
    struct guarded *memory = malloc(sizeof(*memory));
    *memory = guarded_new(gpus[number_field(arguments, "gpu")], number_field(arguments, "kind"),
                          number_field(arguments, "size"));
    if (number_field(arguments, "seed"))
        guarded_fill(*memory, number_field(arguments, "seed"));
    return json_pack("{sIsI}", "buffer", handles_add(&driver->buffers, memory), "address",
                     (json_int_t)(uintptr_t)memory->data);
}

static json_t *do_deallocate(struct driver *driver, json_t *arguments)
{
    guarded_free(*memory_field(driver, arguments));
    return json_object();
}

/* Behind the stream's hold, if it has one. */
static json_t *do_overwrite(struct driver *driver, json_t *arguments)
{
    const struct guarded *memory = memory_field(driver, arguments);
    void *chosen = hold ? stream : memory->gpu->stream;
    test_gpu_queue_fill(memory->gpu, memory->data, (int)number_field(arguments, "value"),
                        memory->size, chosen);
    test_gpu_synchronize(memory->gpu, memory->gpu->stream);
    return json_object();
}

static struct tensord_range range_in(struct driver *driver, json_t *object)
{
    const struct guarded *memory = memory_field(driver, object);
    json_t *list = json_object_get(object, "indexes");
    uint32_t *indexes = scratch_alloc(driver, json_array_size(list) * sizeof(*indexes));
    for (size_t i = 0; i < json_array_size(list); i++)
        indexes[i] = (uint32_t)json_integer_value(json_array_get(list, i));
    return (struct tensord_range){.base = memory->data,
                                  .offset = number_field(object, "offset"),
                                  .length = number_field(object, "length") ?: (int64_t)memory->size,
                                  .count = list ? json_array_size(list) : 1,
                                  .stride = number_field(object, "stride"),
                                  .indexes = list ? indexes : NULL};
}

static json_t *do_digest(struct driver *driver, json_t *arguments)
{
    struct tensord_range range = range_in(driver, arguments);
    uint8_t *bytes = guarded_read(*memory_field(driver, arguments));
    uint64_t digest = 0;
    for (size_t i = 0; i < range.count; i++)
        digest = XXH3_64bits_withSeed(bytes + range.offset +
                                          (range.indexes ? range.indexes[i] * range.stride : 0),
                                      range.length, digest);
    free(bytes);
    return json_pack("{sI}", "digest", (json_int_t)digest);
}

/* The "tensors" of a call, one range each. Several make a group, with the names "0", "1"... */
struct tensors {
    size_t count;
    struct tensord_item *items;
    struct tensord_part *parts;
    uint64_t flags;
};

static struct tensors tensors_of(struct driver *driver, json_t *arguments)
{
    json_t *list = json_object_get(arguments, "tensors");
    size_t count = json_array_size(list);
    struct tensors tensors = {
        count, scratch_alloc(driver, count * sizeof(struct tensord_item)),
        scratch_alloc(driver, count * sizeof(struct tensord_part)),
        TENSORD_GPU |
            (json_is_true(json_object_get(arguments, "CHECKSUM")) ? TENSORD_CHECKSUM : 0)};
    for (size_t i = 0; i < count; i++) {
        struct {
            struct tensord_range range;
            uint64_t bytes;
            char name[24];
        } *kept = scratch_alloc(driver, sizeof(*kept));
        kept->range = range_in(driver, json_array_get(list, i));
        kept->bytes = kept->range.count * kept->range.length;
        snprintf(kept->name, sizeof(kept->name), "%zu", i);
        tensors.items[i] = (struct tensord_item){
            kept->name, TENSORD_UINT8, 1, &kept->bytes, .ranges = &kept->range, .range_count = 1};
        tensors.parts[i] =
            (struct tensord_part){kept->name, .ranges = &kept->range, .range_count = 1};
    }
    return tensors;
}

#define KEY_AND_STREAM .name = "x", .step = number_field(arguments, "step"), .stream = stream

static json_t *number_of(struct driver *driver, tensord_status status, tensord_op *op,
                         tensord_error *error)
{
    return status ? outcome(status, error) : json_pack("{sI}", "op", handles_add(&driver->ops, op));
}

static json_t *do_lend(struct driver *driver, json_t *arguments)
{
    struct tensors tensors = tensors_of(driver, arguments);
    struct tensord_publish_options *options =
        TENSORD_OPTIONS(publish, .flags = tensors.flags | TENSORD_LEND, KEY_AND_STREAM);
    if (tensors.count > 1) {
        options->flags |= TENSORD_GROUP;
        options->items = tensors.items;
        options->item_count = tensors.count;
    } else {
        options->dtype = TENSORD_UINT8;
        options->rank = options->range_count = 1;
        options->dims = tensors.items->dims;
        options->ranges = tensors.items->ranges;
    }
    tensord_op *op;
    tensord_error *error = NULL;
    tensord_status status = tensord_publish(driver->client, options, &op, &error);
    return number_of(driver, status, op, error);
}

static json_t *do_read_into(struct driver *driver, json_t *arguments)
{
    struct tensors tensors = tensors_of(driver, arguments);
    const struct tensord_source source = {.peer = text_field(arguments, "peer")};
    tensord_op *op;
    tensord_error *error = NULL;
#define READING .flags = tensors.flags | TENSORD_ASYNC, KEY_AND_STREAM
    tensord_status status =
        tensors.count > 1
            ? tensord_gather(driver->client,
                             TENSORD_OPTIONS(gather, READING, .sources = &source, .source_count = 1,
                                             .parts = tensors.parts, .part_count = tensors.count),
                             &op, &error)
            : tensord_receive(driver->client,
                              TENSORD_OPTIONS(receive, READING, .peer = source.peer,
                                              .ranges = tensors.parts->ranges, .range_count = 1),
                              &op, &error);
    return number_of(driver, status, op, error);
}

/* Holds the stream, or releases it and waits for it. */
static json_t *do_hold(struct driver *driver, json_t *arguments)
{
    (void)driver;
    (void)arguments;
    if (hold) {
        test_hold_release(hold);
        test_gpu_synchronize(gpus[0], stream);
    }
    hold = hold ? NULL : test_gpu_hold(gpus[0], stream);
    return json_object();
}

static json_t *do_control(struct driver *driver, json_t *arguments)
{
    (void)driver;
    if (text_field(arguments, "profile"))
        test_driver.profile(text_field(arguments, "profile"));
    if (text_field(arguments, "fail"))
        test_driver.fail_call(text_field(arguments, "fail"), 1, 0);
    return json_pack("{sIsIsI}", "copies",
                     test_driver.count("copies") + test_driver.count("kernels"), "exports",
                     test_driver.count("exports"), "flushes", test_driver.count("flushes"));
}

static command *command_named(const char *name)
{
    static const struct {
        const char *name;
        command *run;
    } known[] = {
        {"connect", do_connect},     {"allocate", do_allocate}, {"deallocate", do_deallocate},
        {"overwrite", do_overwrite}, {"digest", do_digest},     {"lend", do_lend},
        {"read_into", do_read_into}, {"hold", do_hold},         {"control", do_control},
        {"wait", do_wait},           {"released", do_released}, {"cancel", do_cancel},
        {"forget", do_forget},
    };
    for (size_t i = 0; i < ARRAY_SIZE(known); i++)
        if (strcmp(name, known[i].name) == 0)
            return known[i].run;
    die("no such command");
}

int main(void)
{
    struct driver driver = {0};
    gpus[0] = test_gpu_open(0);
    gpus[1] = test_gpu_open(1);
    stream = test_gpu_stream(gpus[0], false);
    for (json_t *arguments; (arguments = json_loadf(stdin, JSON_DISABLE_EOF_CHECK, NULL));) {
        json_t *answer = command_named(text_field(arguments, "do"))(&driver, arguments);
        json_dumpf(answer, stdout, JSON_COMPACT);
        puts("");
        fflush(stdout);
        json_decref(answer);
        json_decref(arguments);
    }
    if (hold)
        test_hold_release(hold);
    tensord_close(driver.client);
    struct handles *lists[] = {&driver.ops, &driver.buffers, &driver.scratch};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
        for (void **item = lists[i]->items; lists[i]->count--; item++)
            lists[i] == &driver.ops ? tensord_op_free(*item) : free(*item);
        free(lists[i]->items);
    }
    test_gpu_close(gpus[0]);
    test_gpu_close(gpus[1]);
    return 0;
}
