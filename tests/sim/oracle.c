/* The promises, checked from outside: only from what clients are told and what memory holds. */
#include "tests/sim/sim.h"

#include <inttypes.h>

#define SELECTED_BYTES 8

static struct tensor *tensors_end(void)
{
    return world.tensors + world.tensor_count;
}

static struct read *reads_end(void)
{
    return world.reads + world.read_count;
}

static bool moves_bytes(const struct read *read)
{
    return read->options.mode == MODE_READ || read->options.mode == MODE_PEEK;
}

static bool takes_share(const struct read *read)
{
    enum read_mode mode = read->options.mode;
    return mode == MODE_READ || mode == MODE_DECLINE || mode == MODE_MAP;
}

/* This is also the rule of access: outside the shared namespace, only the user's own. */
static bool asks_for(const struct read *read, const struct tensor *tensor)
{
    const struct sim_key *key = &read->key;
    return tensor->number && tensor->host == read->source && tensor->key.name == key->name &&
           tensor->key.is_shared == key->is_shared &&
           (key->is_shared || tensor->user == read->user) &&
           (read->options.newest ? tensor->key.step >= key->step : tensor->key.step == key->step) &&
           (!read->options.publication ||
            (read->options.publication == tensor->number && read->required_boot == tensor->boot));
}

static bool is_watched(const struct read *read, const struct tensor *tensor)
{
    const struct sim_key *key = &read->key;
    enum sim_name base = tensor->key.name >= NAME_SHARD ? NAME_A : tensor->key.name;
    return tensor->number > (read->watch.boot == tensor->boot ? read->watch.after : 0) &&
           tensor->host == read->source && base == key->name &&
           read->watch.queue == (tensor->key.name == NAME_ITEM) &&
           tensor->key.is_shared == key->is_shared &&
           (key->is_shared || tensor->user == read->user) &&
           (read->options.newest ? tensor->key.step >= key->step : tensor->key.step == key->step);
}

static bool was_gone_for(const struct read *read, const struct tensor *tensor)
{
    if (tensor->may_linger && read->options.mode == MODE_PEEK && read->options.publication)
        return false;
    return tensor->gone_for_reads_from &&
           (size_t)(read - world.reads) + 1 >= tensor->gone_for_reads_from;
}

static void check_news(const struct read *read, uint64_t boot, const Pb__News *news)
{
    size_t matches = 0;
    for (size_t i = 1; i < news->n_items; i++)
        REQUIRE(news->items[i - 1]->publication < news->items[i]->publication,
                "news is in the order of publication");
    for (struct tensor *tensor = world.tensors; tensor < tensors_end(); tensor++) {
        if (tensor->boot != boot || !is_watched(read, tensor))
            continue;
        bool is_told = false;
        for (size_t i = 0; i < news->n_items; i++)
            is_told |= news->items[i]->publication == tensor->number &&
                       news->items[i]->step == tensor->key.step;
        matches += is_told;
        REQUIRE(!is_told || !was_gone_for(read, tensor), "a removal takes effect at once");
        REQUIRE(is_told || tensor->number > news->cursor || !tensor->keep ||
                    tensor->may_be_dropped || tensor->is_released ||
                    world.now >= tensor->expires_at,
                "a cursor passes over nothing");
    }
    REQUIRE(matches == news->n_items, "news tells only what the reader asks for, and may read");
    REQUIRE(news->n_items || news->has_more || read->options.no_wait, "a watch waits for news");
    world.sightings += matches;
}

static void check_answer(const struct read *read, const struct outcome *outcome)
{
    if (world.has_liars)
        return;
    if (read->options.mode == MODE_ASK) {
        REQUIRE(bytes_equal(outcome->user_data, bytes_of_string(read->caller->caller.user)),
                "a user learns only of itself");
        return;
    }
    if (read->options.mode == MODE_LIST) {
        const char *space = read->key.is_shared ? "shared" : read->caller->caller.user;
        REQUIRE(bytes_equal(outcome->user_data, bytes_of_string(space)),
                "a listing is of the namespace that was asked for");
        return;
    }
    struct arena arena;
    unsigned failures_per_thousand = world.failures_per_thousand;
    world.failures_per_thousand = 0;
    arena_init(&arena, SIZE_MAX);
    const Pb__News *news =
        pb__news__unpack(&arena.allocator, outcome->user_data.size, outcome->user_data.data);
    REQUIRE(news, "news unpacks");
    check_news(read, outcome->boot, news);
    arena_release(&arena);
    world.failures_per_thousand = failures_per_thousand;
}

static bool is_exactly(const struct read *read, const struct outcome *outcome,
                       const struct tensor *tensor)
{
    if (!tensor_meta_equal(outcome->meta, &tensor->meta) || outcome->step != tensor->key.step ||
        !bytes_equal(outcome->user_data, (struct bytes){tensor->content, tensor->has_user_data}) ||
        (outcome->publication && outcome->publication != tensor->number))
        return false;
    if (outcome->mapped)
        return tensor->user == read->user && tensor->host == read->host && !tensor->is_released;
    uint64_t bytes =
        read->has_selection && !tensor->meta.dead ? SELECTED_BYTES : tensor->meta.bytes;
    if (outcome->bytes != (moves_bytes(read) ? bytes : 0))
        return false;
    for (uint64_t i = 0; i < outcome->bytes; i++)
        if (read->buffer[i] != tensor->content[read->has_selection ? 2 * i : i])
            return false;
    return true;
}

void oracle_on_confirmed(struct read *read)
{
    if (!takes_share(read))
        return;
    struct tensor *tensor = read->tensor;
    if (tensor) {
        tensor->confirmed++;
        return;
    }
    /* Without bytes it could have been any of them, so each gets the benefit of the doubt. */
    for (struct tensor *candidate = world.tensors; candidate < tensors_end(); candidate++)
        if (asks_for(read, candidate) && !candidate->is_released)
            candidate->perhaps_confirmed++;
}

static void on_read_done(struct read *read, const struct outcome *outcome)
{
    enum status status = outcome->failure ? outcome->failure->status : STATUS_OK;
    trace("read %" PRIu64 " ends with %s", READ_TAG(read), status_name(status));
    REQUIRE(!read->has_ended, "a receive ends once");
    read->has_ended = true;
    read->wants_buffer = false;
    world.outcomes[status]++;
    if (outcome->failure) {
        REQUIRE_IF_HONEST(status != STATUS_OK && outcome->failure->message.size,
                          "a failure names its cause");
        REQUIRE(!outcome->wants_staging || (read->is_on_gpu && !outcome->deserves_report),
                "only a receive into GPU memory gives way, and quietly");
        REQUIRE_IF_HONEST(status != STATUS_DATA_LOSS, "content arrives unharmed");
        return;
    }
    if (read->options.mode >= MODE_WATCH) {
        check_answer(read, outcome);
        return;
    }
    size_t candidates = 0;
    for (struct tensor *tensor = world.tensors; tensor < tensors_end(); tensor++)
        if (asks_for(read, tensor) && is_exactly(read, outcome, tensor))
            read->tensor = candidates++ ? NULL : tensor;
    REQUIRE_IF_HONEST(!read->tensor || !was_gone_for(read, read->tensor),
                      "a removal takes effect at once");
    REQUIRE_IF_HONEST(candidates,
                      "a success has exactly what was published, by someone it may read");
    read->is_held = takes_share(read) && (read->holds || read->options.mode == MODE_MAP);
    REQUIRE(read->caller, "a client that has gone uses no share");
    if (!read->is_held)
        read->unwritten_at = ++read->caller->caller.events_end;
}

static bool is_shard(const struct tensor *tensor)
{
    return tensor->key.name == NAME_SHARD || tensor->key.name == NAME_SHARD_OF_OTHER_RUN;
}

static bool is_unheard(struct caller *caller)
{
    return CONTAINER_OF(caller, struct sim_caller, caller)->host->is_being_replaced;
}

void oracle_on_done(struct caller *caller, uint64_t tag, const struct outcome *outcome)
{
    if (is_unheard(caller))
        return;
    if (tag >= SUPPLY_TAGS) {
        lender_on_done(CONTAINER_OF(caller, struct sim_caller, caller)->host, tag, outcome);
        return;
    }
    if (tag >= READ_TAG(world.reads)) {
        on_read_done(&world.reads[tag - READ_TAG(world.reads)], outcome);
        return;
    }
    struct tensor *tensor = &world.tensors[tag - 1];
    REQUIRE(!tensor->is_answered, "a publish ends once");
    tensor->is_answered = true;
    tensor->number = outcome->publication;
    for (struct tensor *other = world.tensors; other < tensors_end(); other++) {
        bool may_be_evicted =
            tensor->keeps_last && other->host == tensor->host &&
            (other->key.name == tensor->key.name || (is_shard(tensor) && is_shard(other)));
        other->may_be_dropped |= may_be_evicted;
        other->may_linger |= may_be_evicted && !other->gone_for_reads_from;
    }
}

void oracle_on_removed(struct caller *caller, uint64_t tag, uint64_t count,
                       const struct error *error)
{
    (void)caller;
    REQUIRE(tag >= PROMISE_TAGS && !(count && error), "a removal that fails removes nothing");
}

static void doom(struct tensor *tensor, bool is_certain)
{
    tensor->may_be_dropped = true;
    if (is_certain && tensor->number && !tensor->gone_for_reads_from)
        tensor->gone_for_reads_from = world.read_count + 1;
}

static bool is_reached(const struct tensor *tensor, enum sim_name name, bool at_all_steps)
{
    if (name == tensor->key.name)
        return true;
    if (tensor->key.name == NAME_ITEM && !at_all_steps)
        return false;
    return name == NAME_PREFIX || (name == NAME_A && tensor->key.name >= NAME_SHARD);
}

void oracle_on_removal(const struct host *host, int user, struct sim_key key, bool at_all_steps,
                       bool is_certain)
{
    for (struct tensor *tensor = world.tensors; tensor < tensors_end(); tensor++)
        if (tensor->host == host && tensor->key.is_shared == key.is_shared &&
            is_reached(tensor, key.name, at_all_steps) && tensor->user == user &&
            (at_all_steps || tensor->key.step == key.step))
            doom(tensor, is_certain);
}

void oracle_on_caller_gone(const struct host *host, int user)
{
    for (struct tensor *tensor = world.tensors; tensor < tensors_end(); tensor++)
        if (tensor->host == host && tensor->user == user && tensor->dies_with_caller) {
            tensor->may_linger =
                !tensor->is_on_gpu && (tensor->may_linger || !tensor->gone_for_reads_from);
            doom(tensor, true);
        }
}

void oracle_on_need_buffer(struct caller *caller, uint64_t tag, const struct tensor_meta *meta,
                           uint64_t bytes)
{
    (void)caller;
    struct read *read = &world.reads[tag - READ_TAG(world.reads)];
    REQUIRE(!read->has_ended && bytes && meta->dtype, "only a live receive needs a buffer");
    read->wants_buffer = true;
}

void oracle_on_released(struct caller *caller, uint64_t tag, enum release_reason reason,
                        bool is_snapshot)
{
    (void)is_snapshot;
    if (is_unheard(caller))
        return;
    struct tensor *tensor = &world.tensors[tag - 1];
    trace("tensor %d is released for reason %d", tensor->serial, reason);
    REQUIRE(tensor->number && !tensor->is_released, "a listed tensor is released once");
    REQUIRE(reason != RELEASE_DROPPED || tensor->may_be_dropped,
            "a removal spares what was published after it");
    REQUIRE(!is_being_read(tensor->host, tensor->content), "released memory is not read");
    if (reason == RELEASE_READ || reason == RELEASE_DECLINED)
        REQUIRE_IF_HONEST(!tensor->keep &&
                              tensor->confirmed + tensor->perhaps_confirmed >= tensor->readers,
                          "only a confirmed delivery uses up a share");
    for (struct read *read = world.reads; read < reads_end(); read++)
        REQUIRE_IF_HONEST(read->tensor != tensor || !read->is_held ||
                              read->options.mode != MODE_MAP || tensor->host->is_crashing,
                          "mapped memory is not released");
    tensor->is_released = true;
}

void oracle_check_step(void)
{
    for (struct read *read = world.reads; read < reads_end(); read++)
        REQUIRE(read->has_ended || world.now <= read->latest_end,
                "a receive ends by its deadline and grace");
    for (struct host *host = world.hosts; host < world.hosts + HOSTS; host++)
        REQUIRE(host->counters.arriving_bytes <= host->settings.limits.arriving,
                "what may arrive at once is bounded");
    for (struct tensor *tensor = world.tensors; tensor < tensors_end(); tensor++)
        REQUIRE_IF_HONEST(tensor->keep || world.has_lapsed || tensor->confirmed <= tensor->readers,
                          "a share is used once unless its claim lapsed");
}

static bool check_listed(void *host, const struct listed_key *item)
{
    uint32_t holders = 0;
    for (struct read *read = world.reads; read < reads_end(); read++)
        holders += read->is_held && read->source == host;
    REQUIRE_IF_HONEST(item->claims <= holders, "a failed transfer gives its share back");
    for (struct tensor *tensor = world.tensors; tensor < tensors_end(); tensor++) {
        if (tensor->boot != ((struct host *)host)->boot || tensor->number != item->publication)
            continue;
        REQUIRE_IF_HONEST(tensor->keep || world.has_lapsed ||
                              item->readers_left <= tensor->readers - tensor->confirmed,
                          "a confirmation reaches the sender");
        bool is_claimed = !item->keep && item->claims == item->readers_left;
        for (struct read *read = world.reads; read < reads_end(); read++) {
            bool is_watch = read->options.mode == MODE_WATCH;
            REQUIRE_IF_HONEST(
                read->has_ended || !(is_watch ? is_watched : asks_for)(read, tensor) ||
                    (is_claimed && (is_watch ? read->watch.queue : takes_share(read))),
                "no reader waits for a tensor that is there");
        }
    }
    return true;
}

void oracle_check_calm(void)
{
    for (struct host *host = world.hosts; host < world.hosts + HOSTS; host++)
        rendezvous_visit_unread(host->rv, check_listed, host);
}

void oracle_check_end(void)
{
    for (struct read *read = world.reads; read < reads_end(); read++)
        REQUIRE(read->has_ended, "every receive ends");
    for (struct tensor *tensor = world.tensors; tensor < tensors_end(); tensor++)
        REQUIRE(tensor->is_answered && tensor->is_released == (tensor->number != 0),
                "every publish is answered, and every listed tensor released");
    for (struct host *host = world.hosts; host < world.hosts + HOSTS; host++)
        REQUIRE(!host->counters.tensors && !host->counters.parked_requests &&
                    !host->counters.receives,
                "time empties a daemon");
}
