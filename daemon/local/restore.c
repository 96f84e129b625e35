#include "daemon/local/region.h"
#include "daemon/local/saved.h"
#include "daemon/local/tables.h"
#include "daemon/peer/peers.h"
#include "daemon/transport/gpu.h"

#include <stdio.h>
#include <stdlib.h>

/* What a saved number stands for. It holds one reference until the end. */
struct restored {
    struct ordered_node node;
    void *object;
};

enum restored_kind {
    RESTORED_MEMORY,
    RESTORED_CLIENT,
    RESTORED_TICKET,
};

struct local_restoration {
    struct local *local;
    struct table_restoration table;
    struct ordered_set objects; /* by kind and number */
    struct arena arena;
};

static bool refuse(struct error *error, const char *what)
{
    return error_set(error, STATUS_DATA_LOSS, "the saved state has a %s that makes no sense", what);
}

static void *find(struct local_restoration *restoration, enum restored_kind kind, uint64_t number)
{
    struct restored *entry =
        ORDERED_OWNER(ordered_find(&restoration->objects, kind, number), struct restored, node);
    return entry ? entry->object : NULL;
}

static bool remember(struct local_restoration *restoration, enum restored_kind kind,
                     uint64_t number, void *object, struct error *error)
{
    struct restored *entry = arena_allocate(&restoration->arena, sizeof(*entry));
    if (!entry)
        return error_no_memory(error);
    entry->object = object;
    return ordered_insert(&restoration->objects, &entry->node, kind, number) ||
           refuse(error, "number");
}

static struct caller *find_caller(void *restoration, uint64_t number)
{
    struct client *client = find(restoration, RESTORED_CLIENT, number);
    return client && client->caller.account ? &client->caller : NULL;
}

static bool find_region(void *restoration, uint32_t number, void **memory, uint64_t *size,
                        struct error *error)
{
    struct memory *found = *memory = find(restoration, RESTORED_MEMORY, number);
    if (found)
        *size = found->size;
    return found || refuse(error, "range");
}

static struct rv_peer *find_peer(void *restoration, uint64_t boot)
{
    return peers_find(((struct local_restoration *)restoration)->local->services.peers, boot);
}

static struct rv_route *find_route(void *restoration, struct bytes name, struct error *error)
{
    return peers_route(((struct local_restoration *)restoration)->local->services.peers, name,
                       error);
}

struct local_restoration *local_restore_begin(struct local *local)
{
    struct local_restoration *restoration = calloc(1, sizeof(*restoration));
    if (!restoration)
        return NULL;
    restoration->local = local;
    restoration->table.rv = local->services.rv;
    restoration->table.io = (struct restore_io){restoration, find_caller, find_region,
                                                ranges_hold, find_peer,   find_route};
    arena_init(&restoration->arena, SIZE_MAX);
    local_pause(local);
    return restoration;
}

static bool restore_debug_table(struct local_restoration *restoration,
                                const Pb__SavedDebugTable *saved, struct error *error)
{
    struct records records = {0};
    for (size_t i = 0; i < saved->n_records; i++) {
        if (i >= saved->n_kinds || saved->kinds[i] > RECORD_SOURCE_RANGES)
            return refuse(error, "debug table");
        if (!records_copy(&records, (enum record_kind)saved->kinds[i],
                          bytes_from_proto(saved->records[i]), error))
            return false;
    }
    struct debug_ticket *ticket =
        debug_store_restore(restoration->local->services.debug_store, &records, error);
    return ticket && remember(restoration, RESTORED_TICKET, saved->id, ticket, error);
}

static bool restore_tables(struct local_restoration *restoration, struct client *client,
                           const Pb__SavedClient *saved, struct error *error)
{
    for (size_t i = 0; i < saved->n_table_ids; i++) {
        const struct debug_ticket *ticket = find(restoration, RESTORED_TICKET, saved->table_ids[i]);
        if (!ticket || i >= saved->n_table_numbers)
            return refuse(error, "debug table");
        struct client_table *table = client_table_new(client, saved->table_numbers[i]);
        if (!table || !(table->ticket = debug_ticket_copy(ticket, error)))
            return error_no_memory(error);
        client_table_count(client, table);
    }
    return true;
}

/* It counts as gone unless its connection follows. */
static bool restore_client(struct local_restoration *restoration, const Pb__SavedClient *saved,
                           struct error *error)
{
    struct client *client = client_new(restoration->local);
    if (!client)
        return error_no_memory(error);
    client->identity.credentials.uid = saved->uid;
    client->caller.pid = saved->pid;
    snprintf(client->process, sizeof(client->process), "%s", saved->process);
    if (!remember(restoration, RESTORED_CLIENT, saved->number, client, error))
        return false;
    if (!saved->user[0])
        return true;
    snprintf(client->identity.user, sizeof(client->identity.user), "%s", saved->user);
    if (!(client->identity.groups = strdup(saved->groups)) || !client_open_account(client))
        return error_no_memory(error);
    return restore_tables(restoration, client, saved, error);
}

static bool restore_gpu(struct local_restoration *restoration, const Pb__SavedGpu *saved,
                        struct error *error)
{
    struct caller *owner = find_caller(restoration, saved->client);
    if (!owner || saved->n_proven > RAILS_MAX)
        return refuse(error, "GPU");
    struct gpu *gpu = client_gpu(client_of(owner), bytes_of_string(saved->address), error);
    if (!gpu)
        return false;
    gpu->proven_count = saved->n_proven;
    for (size_t i = 0; i < saved->n_proven; i++)
        snprintf(gpu->proven[i].text, sizeof(gpu->proven[i].text), "%s", saved->proven[i]);
    gpu_note_failure(gpu, saved->failure);
    return true;
}

static bool restore_region(struct local_restoration *restoration, const Pb__SavedRegion *saved,
                           struct error *error)
{
    struct caller *owner = find_caller(restoration, saved->client);
    uint64_t size;
    if (!memory_measure(saved->fd, *saved->gpu ? MEMORY_DMA_BUF : MEMORY_MEMFD, &size, error))
        return false;
    if (!owner || size < saved->size)
        return refuse(error, "region");
    struct gpu *gpu = NULL;
    if (*saved->gpu && !(gpu = client_gpu(client_of(owner), bytes_of_string(saved->gpu), error)))
        return false;
    struct client_region *region = region_new(client_of(owner), saved->fd, saved->size, gpu, error);
    if (region && saved->number) {
        memory_ref(region->memory);
        region_attach(region, saved->number);
    }
    return region &&
           remember(restoration, RESTORED_MEMORY, (uint32_t)saved->fd, region->memory, error);
}

static bool restore_stream(struct local_restoration *restoration, struct client_stream *stream,
                           const Pb__SavedConnection *saved, struct error *error)
{
    for (size_t i = 0; i < saved->n_departing; i++) {
        struct memory *memory = find(restoration, RESTORED_MEMORY, (uint32_t)saved->departing[i]);
        if (!memory)
            return refuse(error, "connection");
        if (!stream_queue_descriptor(stream, memory))
            return error_no_memory(error);
    }
    stream->is_deaf = saved->is_deaf;
    stream->queued = saved->queued;
    stream->written = saved->written;
    stream->descriptors_unread = saved->descriptors_unread;
    struct bytes arrived = {(const uint8_t *)saved->arrived, saved->n_arrived * sizeof(int)};
    bool is_filled = byte_queue_append(&stream->input, bytes_from_proto(saved->input)) &&
                     byte_queue_append(&stream->output, bytes_from_proto(saved->output)) &&
                     byte_queue_append(&stream->arrived, arrived);
    stream_recount(stream);
    return is_filled || error_no_memory(error);
}

static bool restore_connection(struct local_restoration *restoration,
                               const Pb__SavedConnection *saved, struct error *error)
{
    struct client *client = find(restoration, RESTORED_CLIENT, saved->client);
    if (!client || client->is_connected)
        return refuse(error, "connection");
    if (!identity_read(&client->identity, saved->fd, error) ||
        !client_connect(client, saved->fd, error) ||
        !restore_stream(restoration, &client->stream, saved, error))
        return false;
    client->caller.references++;
    client->caller.events_end = saved->has_lost_output ? UINT64_MAX : saved->queued;
    client->caller.events_written = saved->written;
    client->features = saved->features;
    client->has_greeted = saved->has_greeted;
    client->is_leaving = saved->is_leaving;
    client->has_lost_output = saved->has_lost_output;
    if (saved->refusal_code) {
        struct error refusal;
        error_set(&refusal, status_of_failure(saved->refusal_code), "%s", saved->refusal_message);
        client_remember_refusal(client, saved->refused_region, &refusal);
    }
    if (saved->pidfd >= 0)
        client_watch_process(client, saved->pidfd);
    if (client->caller.account)
        account_add_caller(&client->caller);
    else
        client_start_lookup(client);
    client_hurry(client);
    return true;
}

static bool restore_request(struct local_restoration *restoration, const Pb__SavedRequest *saved,
                            struct error *error)
{
    struct caller *caller = find_caller(restoration, saved->client);
    Pb__Query *query = pb__query__unpack(NULL, saved->query.len, saved->query.data);
    if (!caller || !query)
        return refuse(error, "request");
    struct client *client = client_of(caller);
    struct call call = {.site.caller = caller, .tag = saved->id};
    struct error why;
    bool goes_on;
    if (saved->is_the_upgrade)
        goes_on =
            (client->local->upgrade_request = pending_reply_new(client, call.tag, query, &why));
    else if (saved->query.len)
        goes_on = client_query(client, &call, query, &why);
    else
        goes_on = error_set(
            &why, STATUS_UNAVAILABLE,
            "the daemon was upgraded before the debug table had loaded, or the proof had ended");
    if (!goes_on)
        client_reply(client, call.tag, &why);
    pb__query__free_unpacked(query, NULL);
    return true;
}

static bool restore_close(struct local *local, const Pb__SavedClose *saved, struct error *error)
{
    struct login *login = login_join(&local->logins, local->services.context->workers, saved->uid);
    if (!login)
        return error_no_memory(error);
    login_close(login, saved->fd);
    login_leave(login);
    return true;
}

bool local_restore(struct local_restoration *restoration, const Pb__SavedRecord *record,
                   struct error *error)
{
    switch (record->kind_case) {
    case PB__SAVED_RECORD__KIND_DEBUG_TABLE:
        return restore_debug_table(restoration, record->debug_table, error);
    case PB__SAVED_RECORD__KIND_CLIENT:
        return restore_client(restoration, record->client, error);
    case PB__SAVED_RECORD__KIND_GPU:
        return restore_gpu(restoration, record->gpu, error);
    case PB__SAVED_RECORD__KIND_REGION:
        return restore_region(restoration, record->region, error);
    case PB__SAVED_RECORD__KIND_CONNECTION:
        return restore_connection(restoration, record->connection, error);
    case PB__SAVED_RECORD__KIND_REQUEST:
        return restore_request(restoration, record->request, error);
    case PB__SAVED_RECORD__KIND_CLOSE:
        return restore_close(restoration->local, record->close, error);
    default:
        return rendezvous_restore(&restoration->table, record, error);
    }
}

void local_restore_end(struct local_restoration *restoration)
{
    struct ordered_node *node = ordered_first(&restoration->objects);
    for (; node; node = ordered_next(node)) {
        void *object = ORDERED_OWNER(node, struct restored, node)->object;
        if (node->major == RESTORED_MEMORY) {
            compaction_consider(region_of_memory(object), true);
            memory_unref(object);
        } else if (node->major == RESTORED_CLIENT) {
            struct client *client = object;
            if (!client->is_connected || client->is_leaving)
                rendezvous_caller_gone(restoration->table.rv, &client->caller, "has gone");
            caller_unref(&client->caller);
        } else {
            debug_ticket_release(object);
        }
    }
    local_resume(restoration->local);
    arena_release(&restoration->arena);
    free(restoration);
}
