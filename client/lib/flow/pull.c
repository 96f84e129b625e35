/* tensord_pull: ask every host for its oldest items, and read one without waiting. If another
 * consumer has it, take the next.
 *
 * What the hosts have told is kept for the client's next pulls, so most cost one request. Only when
 * all of it is used up are the hosts asked again, and then all of them, so that none starves. */
#include "client/lib/base/hash.h"
#include "client/lib/flow/lookout.h"
#include "client/lib/tensor/cache.h"
#include "client/lib/tensor/receive.h"
#include "common/proto_convert.h"

#include <stdio.h>
#include <stdlib.h>

#define ITEMS_PER_HOST 16
#define MISSES_IN_ORDER 2

/* One host's oldest items. */
struct offer {
    Pb__News *news; /* or NULL */
    size_t next;
    uint64_t boot;
};

/* This client's view of one queue on one list of hosts. */
struct consumer {
    struct memo memo;
    size_t turn;
    unsigned misses; /* in a row */
    size_t count;
    struct offer offers[];
};

struct pull {
    struct flow flow;
    struct lookout lookout;
    struct consumer *consumer;
    tensord_op *read;
    size_t host; /* of that read */
};

static struct pull *pull_of(const tensord_op *op)
{
    return op_details(op);
}

static void replace_offer(struct offer *offer, Pb__News *news, uint64_t boot)
{
    if (offer->news)
        pb__news__free_unpacked(offer->news, NULL);
    *offer = (struct offer){news, 0, boot};
}

static void free_consumer(struct memo *memo)
{
    struct consumer *consumer = CONTAINER_OF(memo, struct consumer, memo);
    for (size_t i = 0; i < consumer->count; i++)
        replace_offer(&consumer->offers[i], NULL, 0);
    free(consumer);
}

static struct consumer *hold_consumer(tensord_op *op, const struct lookout *lookout)
{
    uint64_t hash = cache_hash_name(&op->key);
    for (size_t i = 0; i < lookout->count; i++)
        hash = XXH64(lookout->hosts[i].peer, strlen(lookout->hosts[i].peer), hash);
    struct memo *memo = cache_recall_memo(op->client->cache, MEMO_CONSUMER, hash);
    struct consumer *consumer = memo ? CONTAINER_OF(memo, struct consumer, memo) : NULL;
    if (consumer && consumer->count == lookout->count) {
        memo->references++;
        return consumer;
    }
    consumer = calloc(1, sizeof(*consumer) + lookout->count * sizeof(struct offer));
    if (consumer) {
        consumer->memo = (struct memo){hash, 1, free_consumer};
        consumer->turn = random_number() % lookout->count;
        consumer->count = lookout->count;
        cache_keep_memo(op->client->cache, MEMO_CONSUMER, &consumer->memo);
    }
    return consumer;
}

static bool on_news(tensord_op *op, size_t host, Pb__News *news, struct error *error)
{
    struct pull *pull = pull_of(op);
    (void)error;
    replace_offer(&pull->consumer->offers[host], news, pull->lookout.hosts[host].boot);
    return true;
}

/* A consumer that keeps losing the oldest item to quicker ones looks further down the queue. */
static const Pb__NewsItem *take_item(struct consumer *consumer, size_t *host)
{
    for (size_t i = 0; i < consumer->count; i++) {
        *host = (consumer->turn + i) % consumer->count;
        struct offer *offer = &consumer->offers[*host];
        size_t left = offer->news ? offer->news->n_items - offer->next : 0;
        if (!left)
            continue;
        consumer->turn = *host + 1;
        if (consumer->misses > MISSES_IN_ORDER)
            offer->next += MIN(consumer->misses - MISSES_IN_ORDER, left - 1);
        return offer->news->items[offer->next++];
    }
    return NULL;
}

/* False if no host has offered an item. */
static bool start_read(tensord_op *op)
{
    struct pull *pull = pull_of(op);
    const Pb__NewsItem *item = take_item(pull->consumer, &pull->host);
    if (!item)
        return false;
    char name[TENSORD_NAME_MAX + 1];
    snprintf(name, sizeof(name), "%s%.*s", op->key.name,
             BYTES_FORMAT(bytes_from_proto(item->member)));
    struct op_key key = {
        pull->lookout.hosts[pull->host].peer,    op->key.space,    name, item->step,
        pull->consumer->offers[pull->host].boot, item->publication};
    struct tensord_receive_options options = {
        .flags =
            (op->flags & (TENSORD_CHECKSUM | TENSORD_LOW_PRIORITY | TENSORD_TIMED | TENSORD_GPU)) |
            TENSORD_NO_WAIT | TENSORD_FAIL_FAST | TENSORD_CONFIRM_LATER,
        .timeout_ns = lookout_time_left(&pull->lookout),
    };
    /* With its shape, a group's buffer goes out with the first request. */
    uint64_t size = item->meta && item->meta->n_dims == 1 ? item->meta->dims[0] : 0;
    if (size && item->meta->dtype == TENSORD_UINT8 && !item->meta->dead) {
        options.dtype = TENSORD_UINT8;
        options.rank = 1;
        options.dims = &size;
    }
    lookout_stop(&pull->lookout);
    pull->read = flow_start(op, &receive_type, &options, &key);
    return true;
}

/* False if the pull goes on. */
static bool end_read(tensord_op *op)
{
    struct pull *pull = pull_of(op);
    tensord_op *read = pull->read;
    tensord_status status = tensord_error_status(read->error);
    if (status == TENSORD_OK) {
        pull->consumer->misses = 0;
        op->described_by = read;
        op->result = read->result;
        op->result.source = read->key.peer;
        op->block = read->block ? block_ref(read->block) : NULL;
        flow_succeed(op);
        return true;
    }
    if (status == TENSORD_UNAVAILABLE) {
        replace_offer(&pull->consumer->offers[pull->host], NULL, 0);
        lookout_mark_down(&pull->lookout, pull->host, read->error);
    } else if (status == TENSORD_NOT_FOUND || status == TENSORD_ABORTED) {
        pull->consumer->misses++;
    } else {
        flow_fail_with(op, api_error_copy(read->error));
        return true;
    }
    pull->read = flow_drop(read);
    return false;
}

static void advance(tensord_op *op)
{
    struct pull *pull = pull_of(op);
    struct lookout *lookout = &pull->lookout;
    if (pull->read && (!op_has_ended(pull->read) || end_read(op)))
        return;
    if ((!lookout->is_running && start_read(op)) || !lookout_listen(lookout))
        return;
    tensord_status verdict = TENSORD_OK;
    if (!lookout_expects_more(lookout)) {
        if (start_read(op))
            return;
        pull->consumer->misses = 0;
        verdict = lookout_verdict(lookout);
    }
    if (!verdict) {
        lookout_ask(lookout);
        return;
    }
    struct error why;
    error_set(&why, (enum status)verdict, "no host has an item in the queue \"%s\"", op->key.name);
    lookout_fail(lookout, &why);
}

static void clean_up(tensord_op *op)
{
    lookout_stop(&pull_of(op)->lookout);
}

static void release(tensord_op *op)
{
    struct pull *pull = pull_of(op);
    lookout_release(&pull->lookout);
    memo_unref(pull->consumer ? &pull->consumer->memo : NULL);
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_pull_options *options = argument;
    struct pull *pull = pull_of(op);
    struct lookout *lookout = &pull->lookout;
    flow_init(op, options->timeout_ns);
    op->flags |= TENSORD_PATIENT;
    op->hold = op->flags & TENSORD_CONFIRM_LATER ? HOLD_UNTIL_FINISH : HOLD_UNTIL_SUCCESS;
    if (!lookout_init(lookout, op, options->hosts, options->host_count, false, error))
        return false;
    lookout->question.queue = lookout->question.ignores_failures = true;
    lookout->question.limit = ITEMS_PER_HOST;
    lookout->step = INT64_MIN;
    lookout->is_for_later_steps_too = true;
    lookout->on_news = on_news;
    pull->consumer = hold_consumer(op, lookout);
    return (pull->consumer || error_no_memory(error)) && receive_check_features(op, error) &&
           flow_begin(op, error);
}

tensord_status tensord_pull_at(const char *file, int line, const char *function,
                               tensord_client *client,
                               const struct tensord_pull_options *given_options, tensord_op **op,
                               tensord_error **error_out)
{
    static const struct flow_type type = {
        .op = {.name = "pull",
               .flags = RECEIVE_TRAVEL_FLAGS | TENSORD_NO_WAIT | TENSORD_CONFIRM_LATER,
               .details_size = sizeof(struct pull),
               .is_receive = true,
               .start = start,
               FLOW_EVENTS},
        .advance = advance,
        .clean_up = clean_up,
        .release = release,
    };
    struct tensord_pull_options options;
    struct error error;
    if (!op_read_options(&options, sizeof(options), given_options, op, &error) ||
        !receive_check_handle(options.flags & TENSORD_CONFIRM_LATER, op, &error))
        return api_fail(&error, error_out);
    return op_run(client, &type.op, (struct source_line){file, line, function}, &options, NULL, op,
                  error_out);
}
