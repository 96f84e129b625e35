/* What simulated clients ask for. There are few keys, so that calls collide. */
#include "common/dtype.h"
#include "tests/sim/sim.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

struct tensor_key key_of(struct sim_key key)
{
    static const char *const names[] = {"w/a", "w/b", "w/", "w/a/@r/0", "w/a/@s/0", "w/a/@p"};
    return (struct tensor_key){bytes_of_string(key.is_shared ? "shared" : ""),
                               bytes_of_string(names[key.name]), key.step};
}

static struct sim_key choose_key(void)
{
    struct sim_key key = {one_in(6), one_in(4) ? NAME_B : NAME_A, one_in(3)};
    if (world.has_members && one_in(2))
        key.name = one_in(2) ? NAME_ITEM : (enum sim_name)(NAME_SHARD + below(2));
    return key;
}

static struct call call_of(struct host *host, int user, struct sim_key key, uint64_t tag)
{
    return (struct call){{&host->callers[user]->caller, 0, 0}, tag, key_of(key)};
}

static struct range_list *ranges_of(struct range range)
{
    struct error error;
    struct range_list *list;
    while (!(list = range_list_new(1, 0, &error)))
        continue;
    range_list_add(list, &range, TENSOR_BYTES, &error);
    return list;
}

struct range_list *whole(uint8_t *memory, uint64_t size)
{
    return ranges_of((struct range){.memory = memory, .length = size, .count = 1});
}

static struct range_list *buffer_of(struct read *read, uint64_t size)
{
    struct range_list *buffer = whole(read->buffer, size);
    buffer->is_on_gpu = read->is_on_gpu && size;
    return buffer;
}

static struct tensor_meta choose_meta(void)
{
    /* The last does not fit TensorFlow's fields. */
    static const uint64_t shapes[][7] = {
        {16}, {16}, {16}, {4, 4}, {48}, {0}, {1, 1, 1, 1, 1, 2, 12}};
    static const size_t ranks[] = {1, 1, 1, 2, 1, 1, 7};
    size_t chosen = below(ARRAY_SIZE(ranks));
    struct tensor_meta meta;
    struct error error;
    tensor_meta_init(&meta, DTYPE_UINT8, shapes[chosen], ranks[chosen], 0, &error);
    return meta;
}

static void publish(struct host *host, int user)
{
    if (world.tensor_count == TENSORS_MAX)
        return;
    struct tensor *tensor = &world.tensors[world.tensor_count++];
    *tensor = (struct tensor){(int)world.tensor_count, host, host->boot, user, .key = choose_key()};
    tensor->meta = choose_meta();
    tensor->has_user_data = one_in(5);
    tensor->keep = one_in(10);
    tensor->readers = 1 + one_in(4);
    if (tensor->key.name == NAME_ITEM) {
        tensor->keep = false;
        tensor->readers = 1;
    }
    if (one_in(15))
        tensor->meta = (struct tensor_meta){.dtype = DTYPE_UINT8, .dead = true};
    for (size_t i = 0; i < TENSOR_BYTES; i++)
        tensor->content[i] = (uint8_t)(tensor->serial + i * 7);

    tensor->is_on_gpu = world.has_gpus && one_in(2);
    tensor->is_exported = tensor->is_on_gpu && tensor->meta.bytes && one_in(2);
    tensor->is_busy = tensor->is_on_gpu && one_in(3);
    bool has_ranges = !tensor->is_on_gpu || tensor->is_exported;
    struct publish_request request = {
        .is_on_gpu = tensor->is_on_gpu,
        .gpu_is_busy = tensor->is_busy,
        .meta = &tensor->meta,
        .ranges = whole(tensor->content, has_ranges ? tensor->meta.bytes : 0),
        .readers = tensor->readers,
        .keep = tensor->keep,
        .user_data = {tensor->content, tensor->has_user_data},
        .checksum = XXH3_64bits(tensor->content, tensor->meta.bytes),
    };
    request.ranges->is_on_gpu = tensor->is_exported;
    request.dies_with_caller = one_in(6);
    tensor->dies_with_caller = request.dies_with_caller || tensor->is_on_gpu;
    request.keep_last = tensor->keeps_last = one_in(10);
    request.ttl = one_in(4) ? SECOND : 0;
    tensor->expires_at = world.now + (request.ttl ? request.ttl : host->settings.timeouts.ttl);
    if (tensor->key.name >= NAME_SHARD)
        request.label = (struct label){.member_of = sizeof("w/a") - 1,
                                       .ranks = tensor->key.name != NAME_ITEM,
                                       .run = tensor->key.name};
    request.has_checksum = one_in(6);
    trace("%s publishes tensor %d as name %d step %" PRId64, host->name, tensor->serial,
          tensor->key.name, tensor->key.step);
    struct call call = call_of(host, user, tensor->key, (uint64_t)tensor->serial);
    struct error error;
    if (!rendezvous_publish(host->rv, &call, &request, &error)) {
        REQUIRE(!tensor->is_answered, "a publish ends once");
        tensor->is_answered = true;
    }
}

static void choose_options(struct read *read)
{
    read->options.mode = one_in(4) ? (enum read_mode)below(MODE_COUNT) : MODE_READ;
    read->options.no_wait = one_in(12);
    read->options.checksum = one_in(8);
    read->has_selection = one_in(8);
    read->holds = one_in(5);
    read->is_on_gpu = world.has_gpus && one_in(4);
    const struct tensor *named =
        world.tensor_count && one_in(6) ? &world.tensors[below(world.tensor_count)] : NULL;
    if (named && named->number) {
        read->source = named->host;
        read->key = named->key;
        read->options.publication = named->number;
        read->required_boot = named->boot;
        read->options.mode = one_in(4) ? MODE_PEEK : read->options.mode;
    } else {
        read->options.newest = one_in(8);
    }
}

static void choose_watch(struct read *read)
{
    const struct tensor *last =
        world.tensor_count ? &world.tensors[below(world.tensor_count)] : NULL;
    read->options =
        (struct read_options){.mode = MODE_WATCH, .no_wait = one_in(4), .newest = one_in(2)};
    read->required_boot = 0;
    read->key.name = one_in(8) ? NAME_B : NAME_A;
    pb__watch__init(&read->watch);
    read->watch.queue = one_in(3);
    read->watch.limit = (uint32_t)below(3);
    read->watch.ignores_failures = one_in(2);
    if (last && one_in(2)) {
        read->watch.boot = last->boot;
        read->watch.after = last->number;
    }
}

static void receive(struct host *host, int user)
{
    if (world.read_count == READS_MAX)
        return;
    struct read *read = &world.reads[world.read_count++];
    *read = (struct read){host, &world.hosts[one_in(2) ? 0 : below(HOSTS)], host->callers[user],
                          .user = user};
    read->key = choose_key();
    choose_options(read);
    uint8_t question[64];
    size_t question_size = 0;
    if (read->options.mode == MODE_WATCH || (world.has_members && one_in(3))) {
        choose_watch(read);
        question_size = pb__watch__pack(&read->watch, question);
    }
    struct tensor_meta expected = choose_meta();
    struct receive_request request = {
        .route = host->routes[read->source->number],
        .options = read->options,
        .boot = read->required_boot,
        .confirm_later = read->holds,
        .question = {question, question_size},
    };
    request.timeout = (int64_t)(1 + below(100)) * 100 * MILLISECOND;
    request.buffer = buffer_of(read, one_in(2) ? TENSOR_BYTES : 16 * below(2));
    request.expected = one_in(8) ? &expected : NULL;
    request.can_allocate = !one_in(4);
    request.fail_fast = one_in(10);
    request.is_low_priority = one_in(4);
    request.waits_for_peer = one_in(4);
    if (read->has_selection)
        request.selection = ranges_of((struct range){.length = 1, .count = 8, .stride = 2});
    read->latest_end = world.now + request.timeout + GRACE;
    trace("%s starts read %" PRIu64 " of name %d step %" PRId64 " from %s in mode %d", host->name,
          READ_TAG(read), read->key.name, read->key.step, read->source->name, read->options.mode);
    struct call call = call_of(host, user, read->key, READ_TAG(read));
    struct error error;
    if (!rendezvous_receive(host->rv, &call, &request, &error)) {
        REQUIRE(!read->has_ended, "a receive ends once");
        read->has_ended = true;
    }
}

bool client_offer(struct read *read)
{
    if (!read->wants_buffer || !read->caller)
        return false;
    read->wants_buffer = false;
    rendezvous_offer(read->host->rv, &read->caller->caller, READ_TAG(read),
                     buffer_of(read, TENSOR_BYTES));
    return true;
}

void client_finish(struct read *read, enum status status)
{
    if (!read->caller)
        return;
    trace("%s finishes read %" PRIu64 " with %s", read->host->name, READ_TAG(read),
          status_name(status));
    if (read->is_held && status == STATUS_OK)
        oracle_on_confirmed(read);
    read->is_held = false;
    rendezvous_finish(read->host->rv, &(struct site){.caller = &read->caller->caller},
                      READ_TAG(read), &(struct ending){.status = status});
}

static void attend_to_a_read(void)
{
    if (world.read_count == 0)
        return;
    struct read *read = &world.reads[world.read_count - 1 - below(MIN(world.read_count, 6))];
    if (!client_offer(read) && (read->is_held || one_in(4)))
        client_finish(read, read->is_held && !one_in(3) ? STATUS_OK : STATUS_CANCELLED);
}

static void fail(struct host *host, int user, struct sim_key key, const struct call *call,
                 const struct fail_request *failure)
{
    struct error error;
    if (rendezvous_fail(host->rv, call, failure, &error))
        oracle_on_removal(host, user, key, false, true);
}

static void disturb(struct host *host, int user)
{
    struct sim_key key = choose_key();
    uint64_t kind = below(7);
    if (kind % 2)
        key.name = NAME_PREFIX;
    struct call call = call_of(host, user, key, PROMISE_TAGS + ++world.promise_count);
    struct fail_request failure = {.status = STATUS_INTERNAL,
                                   .message = bytes_of_string("broken"),
                                   .origin = bytes_of_string("caused"),
                                   .ttl = SECOND,
                                   .is_abort = kind == 1};
    struct error error;
    trace("%s disturbs name %d step %" PRId64 " in way %" PRIu64, host->name, key.name, key.step,
          kind);
    enum remove_scope scope = kind == 3 ? REMOVE_PREFIX : REMOVE_KEY;
    if (kind == 2 && one_in(3))
        scope = REMOVE_NAME;
    if (kind <= 3)
        oracle_on_removal(host, user, key, scope != REMOVE_KEY, kind >= 2);
    if (kind <= 1)
        fail(host, user, key, &call, &failure);
    else if (kind <= 3)
        rendezvous_remove(host->rv, &call, scope, oracle_on_removed, &error);
    else if (kind == 4)
        host_replace_caller(host, user);
    else if (kind == 5)
        rendezvous_promise(host->rv, &call, &error);
    else
        rendezvous_finish(host->rv, &call.site, PROMISE_TAGS + below(world.promise_count),
                          &(struct ending){.status = one_in(2) ? STATUS_OK : STATUS_INTERNAL,
                                           .message = failure.message,
                                           .origin = failure.message});
}

void client_act(struct host *host)
{
    int user = one_in(5);
    uint64_t kind = below(20);
    if (kind < 5)
        publish(one_in(2) ? world.hosts : host, user);
    else if (kind < 10)
        receive(host, user);
    else if (kind < 19)
        attend_to_a_read();
    else
        disturb(one_in(2) ? world.hosts : host, user);
}
