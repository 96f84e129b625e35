#include "daemon/local/listener.h"
#include "daemon/local/region.h"
#include "daemon/local/saved.h"
#include "daemon/local/tables.h"
#include "daemon/transport/gpu.h"

#include <event2/event.h>

struct client_saver {
    struct save_io io;
    struct byte_queue *kept;
    struct ordered_set tables; /* the decoded ones that are saved, by address */
    struct arena arena;
};

void local_pause(struct local *local)
{
    local->is_paused = true;
    listener_set_paused(local->listener, true);
    struct client *client;
    LIST_FOREACH (client, &local->clients, link) {
        client_set_reading(client, false);
        client_leave_queue(client);
    }
}

void local_resume(struct local *local)
{
    local->is_paused = false;
    listener_set_paused(local->listener, false);
    struct client *client;
    LIST_FOREACH (client, &local->clients, link)
        if (client->caller.account)
            client_join_queue(client);
    compaction_hurry(local);
}

bool local_is_loading_tables(const struct local *local)
{
    const struct pending_reply *pending;
    LIST_FOREACH (pending, &local->pending_replies, link)
        if (pending->query_size == 0)
            return true;
    return false;
}

int local_listener_fd(const struct local *local)
{
    return listener_fd(local->listener);
}

static bool put(struct client_saver *saver, const Pb__SavedRecord *record)
{
    return saver->io.put(saver->io.host, record);
}

static bool keep(struct client_saver *saver, int fd)
{
    return fd < 0 || byte_queue_append(saver->kept, (struct bytes){(uint8_t *)&fd, sizeof(fd)});
}

static void *allocate(struct client_saver *saver, size_t count, size_t size)
{
    return arena_allocate(&saver->arena, (count + 1) * size);
}

static bool save_table_once(struct client_saver *saver, const struct debug_table *table)
{
    if (ordered_find(&saver->tables, 0, (uintptr_t)table))
        return true;
    size_t count = 0;
    for (const struct archive_record *record = table->records.first; record; record = record->next)
        count++;
    struct ordered_node *node = allocate(saver, 0, sizeof(*node));
    Pb__SavedDebugTable saved = PB__SAVED_DEBUG_TABLE__INIT;
    saved.id = (uintptr_t)table;
    saved.kinds = allocate(saver, count, sizeof(*saved.kinds));
    saved.records = allocate(saver, count, sizeof(*saved.records));
    if (!node || !saved.kinds || !saved.records)
        return false;
    for (const struct archive_record *record = table->records.first; record;
         record = record->next) {
        saved.kinds[saved.n_kinds++] = record->kind;
        saved.records[saved.n_records++] = bytes_to_proto(record_bytes(record));
    }
    ordered_insert(&saver->tables, node, 0, saved.id);
    return put(saver, SAVED_RECORD(DEBUG_TABLE, debug_table, &saved));
}

static bool save_gpus(struct client_saver *saver, const struct client *client)
{
    struct gpu *gpu;
    LIST_FOREACH (gpu, &client->gpus, in_client) {
        char *proven[RAILS_MAX];
        Pb__SavedGpu saved = PB__SAVED_GPU__INIT;
        saved.client = client->caller.number;
        saved.address = gpu->address.text;
        saved.failure = gpu->failure;
        for (saved.proven = proven; saved.n_proven < gpu->proven_count; saved.n_proven++)
            proven[saved.n_proven] = gpu->proven[saved.n_proven].text;
        if (!put(saver, SAVED_RECORD(GPU, gpu, &saved)))
            return false;
    }
    return true;
}

static bool save_client(struct client_saver *saver, const struct client *client)
{
    size_t count = 0;
    struct ordered_node *node;
    for (node = ordered_first(&client->tables); node; node = ordered_next(node))
        count++;
    Pb__SavedClient saved = PB__SAVED_CLIENT__INIT;
    saved.table_numbers = allocate(saver, count, sizeof(*saved.table_numbers));
    saved.table_ids = allocate(saver, count, sizeof(*saved.table_ids));
    if (!saved.table_numbers || !saved.table_ids)
        return false;
    for (node = ordered_first(&client->tables); node; node = ordered_next(node)) {
        const struct debug_table *table = client_table_decoded(client_table_of(node));
        if (!table)
            continue;
        if (!save_table_once(saver, table))
            return false;
        saved.table_numbers[saved.n_table_numbers++] = (uint32_t)node->minor;
        saved.table_ids[saved.n_table_ids++] = (uintptr_t)table;
    }
    saved.number = client->caller.number;
    saved.uid = client->identity.credentials.uid;
    saved.pid = client->caller.pid;
    saved.user = (char *)client->caller.user;
    saved.groups = (char *)client->caller.groups;
    saved.process = (char *)client->process;
    return put(saver, SAVED_RECORD(CLIENT, client, &saved)) && save_gpus(saver, client);
}

static bool save_region(struct client_saver *saver, struct client_region *region)
{
    uint32_t number = (uint32_t)region->in_client.minor;
    Pb__SavedRegion saved = PB__SAVED_REGION__INIT;
    saved.fd = region->memory->fd;
    saved.client = region->owner->caller.number;
    saved.size = region->size;
    if (region->memory->gpu)
        saved.gpu = region->memory->gpu->address.text;
    if (ordered_find(&region->owner->regions, 0, number) == &region->in_client)
        saved.number = number;
    return keep(saver, saved.fd) && put(saver, SAVED_RECORD(REGION, region, &saved));
}

static bool save_descriptors(struct client_saver *saver, const struct client_stream *stream,
                             Pb__SavedConnection *saved)
{
    struct bytes arrived = byte_queue_peek(&stream->arrived);
    struct bytes departing = byte_queue_peek(&stream->departing);
    saved->n_arrived = arrived.size / sizeof(int);
    saved->n_departing = departing.size / sizeof(void *);
    saved->arrived = allocate(saver, saved->n_arrived, sizeof(*saved->arrived));
    saved->departing = allocate(saver, saved->n_departing, sizeof(*saved->departing));
    bool is_kept = saved->arrived && saved->departing;
    for (size_t i = 0; is_kept && i < saved->n_arrived; i++) {
        memcpy(&saved->arrived[i], arrived.data + i * sizeof(int), sizeof(int));
        is_kept = keep(saver, saved->arrived[i]);
    }
    for (size_t i = 0; is_kept && i < saved->n_departing; i++)
        saved->departing[i] = stream_departing_memory(stream, i)->fd;
    return is_kept && keep(saver, saved->fd) && keep(saver, saved->pidfd);
}

static bool save_connection(struct client_saver *saver, const struct client *client)
{
    const struct client_stream *stream = &client->stream;
    Pb__SavedConnection saved = PB__SAVED_CONNECTION__INIT;
    saved.client = client->caller.number;
    saved.fd = stream->fd;
    saved.pidfd = client->exited ? event_get_fd(client->exited) : -1;
    saved.features = client->features;
    saved.has_greeted = client->has_greeted;
    saved.is_leaving = client->is_leaving;
    saved.has_lost_output = client->has_lost_output;
    saved.is_deaf = stream->is_deaf;
    saved.input = bytes_to_proto(byte_queue_peek(&stream->input));
    saved.output = bytes_to_proto(byte_queue_peek(&stream->output));
    saved.queued = stream->queued;
    saved.written = stream->written;
    saved.descriptors_unread = stream->descriptors_unread;
    if (client->refusal) {
        saved.refused_region = client->refused_region;
        saved.refusal_code = client->refusal->status;
        saved.refusal_message = client->refusal->message;
    }
    return save_descriptors(saver, stream, &saved) &&
           put(saver, SAVED_RECORD(CONNECTION, connection, &saved));
}

static bool save_request(struct client_saver *saver, const struct pending_reply *pending)
{
    Pb__SavedRequest saved = PB__SAVED_REQUEST__INIT;
    saved.client = pending->client->caller.number;
    saved.id = pending->id;
    saved.query = bytes_to_proto((struct bytes){pending->query, pending->query_size});
    saved.is_the_upgrade = pending == pending->client->local->upgrade_request;
    return !pending->client->is_connected || put(saver, SAVED_RECORD(REQUEST, request, &saved));
}

/* Left to the exec, closing it could block the whole daemon. */
static bool save_close(void *saver, uid_t uid, int fd)
{
    Pb__SavedClose saved = PB__SAVED_CLOSE__INIT;
    saved.uid = uid;
    saved.fd = fd;
    return keep(saver, fd) && put(saver, SAVED_RECORD(CLOSE, close, &saved));
}

static uint32_t region_number(const void *memory)
{
    return (uint32_t)((const struct memory *)memory)->fd;
}

bool local_save(struct local *local, bool (*put_record)(void *host, const Pb__SavedRecord *record),
                void *host, struct byte_queue *kept)
{
    struct client_saver saver = {.io = {host, put_record, region_number}, .kept = kept};
    arena_init(&saver.arena, SIZE_MAX);
    bool is_saved = true;
    const struct client *client;
    LIST_FOREACH (client, &local->all_clients, in_all)
        is_saved = is_saved && save_client(&saver, client);
    struct client_region *region;
    LIST_FOREACH (region, &local->regions, in_local)
        is_saved = is_saved && save_region(&saver, region);
    LIST_FOREACH (client, &local->clients, link)
        is_saved = is_saved && save_connection(&saver, client);
    is_saved = is_saved && rendezvous_save(local->services.rv, &saver.io) &&
               logins_visit_closes(&local->logins, save_close, &saver);
    const struct pending_reply *pending;
    LIST_FOREACH (pending, &local->pending_replies, link)
        is_saved = is_saved && save_request(&saver, pending);
    arena_release(&saver.arena);
    return is_saved;
}
