/* Turns outcomes into the events that clients read. */
#include "common/proto_convert.h"
#include "daemon/local/client.h"
#include "daemon/report/log.h"
#include "daemon/report/reports.h"

#include <stdlib.h>

void client_reply_with(struct client *client, uint64_t id, Pb__Done *done)
{
    if (id == 0)
        return;
    Pb__Event event = PB__EVENT__INIT;
    event.id = id;
    event.kind_case = PB__EVENT__KIND_DONE;
    event.done = done;
    client_send(client, &event, id != client->unhurried_id);
}

void client_reply(struct client *client, uint64_t id, const struct error *error)
{
    Pb__Done done = PB__DONE__INIT;
    if (error) {
        done.code = error->status;
        done.message = bytes_to_proto(bytes_of_string(error->message));
    }
    client_reply_with(client, id, &done);
}

void client_remember_refusal(struct client *client, uint32_t region, const struct error *error)
{
    if (client->refusal || (client->refusal = malloc(sizeof(*error))))
        *client->refusal = *error;
    client->refused_region = region;
}

struct pending_reply *pending_reply_new(struct client *client, uint64_t id, const Pb__Query *query,
                                        struct error *error)
{
    size_t size = query ? pb__query__get_packed_size(query) : 0;
    struct pending_reply *pending = malloc(sizeof(*pending) + size);
    if (!pending) {
        error_no_memory(error);
        return NULL;
    }
    *pending = (struct pending_reply){.client = client, .id = id, .query_size = size};
    if (query)
        pb__query__pack(query, pending->query);
    LIST_INSERT_HEAD(&client->local->pending_replies, pending, link);
    client->caller.references++;
    return pending;
}

void pending_reply_free(struct pending_reply *pending)
{
    if (!pending)
        return;
    LIST_REMOVE(pending, link);
    caller_unref(&pending->client->caller);
    free(pending);
}

static void reply_failure(struct client *client, uint64_t id, const struct outcome *outcome)
{
    struct report report = {0};
    if (outcome->deserves_report)
        reports_add(client->local->services.reports, outcome->failure,
                    client->is_connected ? &report : NULL);
    Pb__Done done = PB__DONE__INIT;
    done.code = outcome->failure->status;
    done.message = bytes_to_proto(outcome->failure->message);
    done.wants_staging = outcome->wants_staging;
    done.report = bytes_to_proto(bytes_of_string(report.text));
    done.json = bytes_to_proto(bytes_of_string(report.json));
    client_reply_with(client, id, &done);
}

void client_reply_over_limit(struct client *client, const struct call *call, const char *phase,
                             bool is_reader, const struct error *error)
{
    const char *host = client_context(client)->settings->name;
    struct bytes user = bytes_of_string(client->caller.user);
    struct bytes stack = local_describe_site(&call->site, is_reader ? ROLE_REQUESTED : ROLE_FAILED,
                                             (struct bytes){0}, FOR_THIS_HOST);
    struct failure failure = {
        .status = error->status,
        .message = bytes_of_string(error->message),
        .key = {call->key.space.size ? call->key.space : user, call->key.name, call->key.step},
        .phase = phase,
    };
    struct error ignored;
    if (!tensor_key_check(&failure.key, true, &ignored))
        failure.key = (struct tensor_key){.space = user};
    *(is_reader ? &failure.destination : &failure.source) = host;
    *(is_reader ? &failure.reader : &failure.producer) = user;
    *(is_reader ? &failure.reader_stack : &failure.producer_stack) = stack;
    reply_failure(client, call->tag,
                  &(struct outcome){.failure = &failure, .deserves_report = true});
    free((void *)stack.data);
}

/* Queues each memory's descriptor once, and numbers the regions in that order. */
static bool describe_mapping(struct client *client, const struct range_list *ranges, Pb__Done *done,
                             struct arena *arena)
{
    struct ordered_set seen = {0};
    struct numbered {
        struct ordered_node node;
        uint32_t number;
    } *entries = arena_allocate(arena, ranges->count * sizeof(*entries));
    done->mapped = ranges_to_proto(ranges, arena);
    if (!entries || !done->mapped)
        return false;
    done->n_mapped = ranges->count;
    for (size_t i = 0; i < ranges->count; i++) {
        struct memory *memory = ranges->ranges[i].memory;
        struct numbered *entry =
            ORDERED_OWNER(ordered_find(&seen, memory->fd, 0), struct numbered, node);
        if (!entry) {
            entry = &entries[i];
            entry->number = ++done->descriptors;
            ordered_insert(&seen, &entry->node, memory->fd, 0);
            if (!stream_queue_descriptor(&client->stream, memory))
                return false;
        }
        done->mapped[i]->region = entry->number;
    }
    return true;
}

static void reply_mapped(struct client *client, uint64_t id, const struct range_list *ranges,
                         Pb__Done done)
{
    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    struct error ignored;
    bool has_annex = ranges->bytes > done.meta->bytes;
    struct range_list *cut =
        has_annex ? range_list_slice(ranges, 0, done.meta->bytes, &ignored) : NULL;
    client->has_lost_output |=
        (has_annex && !cut) || !describe_mapping(client, cut ? cut : ranges, &done, &arena);
    client_reply_with(client, id, &done);
    free(cut);
    arena_release(&arena);
}

void local_on_done(struct caller *caller, uint64_t tag, const struct outcome *outcome)
{
    struct client *client = client_of(caller);
    if (outcome->failure) {
        reply_failure(client, tag, outcome);
        return;
    }
    Pb__Done done = PB__DONE__INIT;
    Pb__Meta meta;
    if (outcome->meta) {
        meta = meta_to_proto(outcome->meta);
        done.meta = &meta;
    }
    done.bytes = outcome->bytes;
    done.step = outcome->step;
    done.user_data = bytes_to_proto(outcome->user_data);
    done.publication = outcome->publication;
    done.boot = outcome->boot;
    done.counts_at_close = outcome->counts_at_close;
    done.is_evicted = outcome->is_evicted;
    done.snapshot_ns = (uint64_t)outcome->snapshot_time;
    if (outcome->phases) {
        done.publish_wait_ns = (uint64_t)outcome->phases[PHASE_PUBLISH];
        done.buffer_wait_ns = (uint64_t)outcome->phases[PHASE_BUFFER];
        done.wire_ns = (uint64_t)outcome->phases[PHASE_WIRE];
    }
    if (outcome->mapped)
        reply_mapped(client, tag, outcome->mapped, done);
    else
        client_reply_with(client, tag, &done);
}

void local_on_hint(struct caller *caller, uint64_t tag, const char *text)
{
    log_warning("%s", text);
    Pb__Hint hint = PB__HINT__INIT;
    hint.text = bytes_to_proto(bytes_of_string(text));
    Pb__Event event = PB__EVENT__INIT;
    event.id = tag;
    event.kind_case = PB__EVENT__KIND_HINT;
    event.hint = &hint;
    if (client_of(caller)->features & LOCAL_FEATURE_INSIGHT)
        client_send(client_of(caller), &event, true);
}

void local_on_need_buffer(struct caller *caller, uint64_t tag, const struct tensor_meta *meta,
                          uint64_t bytes)
{
    Pb__Meta shape = meta_to_proto(meta);
    Pb__NeedBuffer need = PB__NEED_BUFFER__INIT;
    need.meta = &shape;
    need.bytes = bytes;
    Pb__Event event = PB__EVENT__INIT;
    event.id = tag;
    event.kind_case = PB__EVENT__KIND_NEED_BUFFER;
    event.need_buffer = &need;
    client_send(client_of(caller), &event, true);
}

void local_on_released(struct caller *caller, uint64_t tag, enum release_reason reason,
                       bool is_snapshot)
{
    Pb__Released released = PB__RELEASED__INIT;
    released.reason = (Pb__Released__Reason)reason;
    Pb__Event event = PB__EVENT__INIT;
    event.id = tag;
    event.kind_case = PB__EVENT__KIND_RELEASED;
    event.released = &released;
    client_send(client_of(caller), &event, !is_snapshot);
}
