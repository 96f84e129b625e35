/* A small table is decoded at once. Others wait in a queue, and go to a worker one at a time: that
 * bounds the memory that decoding takes, and leaves the other workers to the transfers. */
#include "daemon/report/debug_ticket.h"

#include "common/callstack/archive.h"
#include "common/ordered.h"
#include "common/text.h"
#include "daemon/workers.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <unistd.h>

#define SMALL_RECORDS_MAX (256 * KIB)
#define SMALL_TABLE_MAX (2 * MIB)
#define WAITING_DESCRIPTORS_MAX 1024
#define PROBLEM_MAX 256

/* The first half of a SHA-256, so that nobody can make a table that passes for another's. */
struct table_hash {
    int64_t high;
    uint64_t low;
};

struct shared_table {
    struct ordered_node by_digest;
    struct debug_table *table;
    size_t tickets;
};

struct debug_ticket {
    struct debug_store *store;
    struct table_load *load; /* until `loaded` has been called */
    struct shared_table *shared;
    char problem[PROBLEM_MAX];
};

struct load_queue {
    enum job_queue workers;
    STAILQ_HEAD(, table_load) loads; /* the first is with a worker */
    size_t count;
};

struct table_load {
    struct job job;
    STAILQ_ENTRY(table_load) link;
    struct debug_store *store;
    struct debug_ticket *ticket; /* NULL once it is released */
    struct load_queue *queue;    /* NULL for a small table */
    debug_loaded *loaded;
    void *argument;
    size_t charge;
    bool is_restored; /* after an upgrade: the limit was checked when it first came */

    /* The worker's, while it runs. */
    bool is_wanted;
    size_t size_limit;
    int fd;
    uint8_t *archive;
    size_t archive_size;
    struct records records;
    struct table_hash digest;
    struct debug_table *table;
    struct error error;
};

struct disposal {
    struct job job;
    struct debug_table *table;
};

struct debug_store {
    struct context *context;
    struct ordered_set tables;
    size_t held; /* tables, tickets, and input that waits */
    struct load_queue from_memory;
    struct load_queue from_files; /* apart, since reading a file can hang */
};

static size_t limit_of(const struct debug_store *store)
{
    return store->context->settings->limits.debug_tables;
}

static bool charge(struct debug_store *store, size_t size, struct error *error)
{
    if (store->held + size > limit_of(store))
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "debug tables would take more than limits.debug_tables (%s)",
                         text_of_size(limit_of(store)).text);
    store->held += size;
    return true;
}

static void run_disposal(struct job *job)
{
    debug_table_free(CONTAINER_OF(job, struct disposal, job)->table);
}

static void finish_disposal(struct job *job)
{
    free(CONTAINER_OF(job, struct disposal, job));
}

/* Freeing a large table takes milliseconds. Accepts NULL. */
static void dispose(struct debug_store *store, struct debug_table *table)
{
    bool is_large = table && table->size > SMALL_TABLE_MAX;
    struct disposal *disposal = is_large ? malloc(sizeof(*disposal)) : NULL;
    if (!disposal) {
        debug_table_free(table);
        return;
    }
    *disposal = (struct disposal){{.run = run_disposal, .finish = finish_disposal}, table};
    workers_submit(store->context->workers, QUEUE_MEMORY, &disposal->job);
}

static bool digest_records(const struct records *records, struct table_hash *digest)
{
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    bool done = hash && EVP_DigestInit_ex(hash, EVP_sha256(), NULL);
    for (const struct archive_record *record = records->first; done && record;
         record = record->next) {
        uint64_t header[] = {record->kind, record->size};
        done = EVP_DigestUpdate(hash, header, sizeof(header)) &&
               EVP_DigestUpdate(hash, record->data, record->size);
    }
    uint8_t value[EVP_MAX_MD_SIZE];
    done = done && EVP_DigestFinal_ex(hash, value, NULL);
    if (done)
        memcpy(digest, value, sizeof(*digest));
    EVP_MD_CTX_free(hash);
    return done;
}

static bool unpack_archive(struct table_load *load)
{
    if (load->fd >= 0)
        return archive_read_file(load->fd, &load->records, &load->error);
    return !load->archive || archive_read_bytes((struct bytes){load->archive, load->archive_size},
                                                &load->records, &load->error);
}

/* Leaves a table or an error. Any thread. */
static void decode(struct table_load *load, size_t size_limit)
{
    if (!unpack_archive(load))
        return;
    if (digest_records(&load->records, &load->digest))
        load->table = debug_table_load(&load->records, size_limit, &load->error);
    else
        error_no_memory(&load->error);
}

static void release_input(struct table_load *load)
{
    if (load->fd >= 0)
        close(load->fd);
    load->fd = -1;
    free(load->archive);
    load->archive = NULL;
    records_release(&load->records);
}

static struct shared_table *share_table(struct debug_store *store, struct table_load *load)
{
    struct ordered_node *known = ordered_find(&store->tables, load->digest.high, load->digest.low);
    if (known)
        return ORDERED_OWNER(known, struct shared_table, by_digest);

    struct shared_table *shared = calloc(1, sizeof(*shared));
    if (!shared) {
        error_no_memory(&load->error);
        return NULL;
    }
    if (load->is_restored) {
        store->held += load->table->size;
    } else if (!charge(store, load->table->size, &load->error)) {
        free(shared);
        return NULL;
    }
    shared->table = load->table;
    load->table = NULL;
    ordered_insert(&store->tables, &shared->by_digest, load->digest.high, load->digest.low);
    store->context->counters.debug_tables++;
    store->context->counters.debug_table_bytes += shared->table->size;
    return shared;
}

/* Gives the ticket its table, or the reason why it has none. */
static void settle(struct table_load *load)
{
    struct debug_ticket *ticket = load->ticket;
    if (load->table)
        ticket->shared = share_table(load->store, load);
    else if (load->error.status == STATUS_RESOURCE_EXHAUSTED)
        error_prefix(&load->error, "cannot load a debug table within limits.debug_tables");
    if (ticket->shared) {
        ticket->shared->tickets++;
        load->error.status = STATUS_OK;
        return;
    }
    struct bytes cause = utf8_cut(bytes_of_string(load->error.message), PROBLEM_MAX - 40);
    snprintf(ticket->problem, sizeof(ticket->problem), "its debug table was refused: %.*s",
             BYTES_FORMAT(cause));
}

static void run_load(struct job *job)
{
    struct table_load *load = CONTAINER_OF(job, struct table_load, job);
    if (load->is_wanted)
        decode(load, load->size_limit);
    release_input(load);
}

static void start_first(struct load_queue *queue)
{
    struct table_load *load = STAILQ_FIRST(&queue->loads);
    if (!load)
        return;
    load->is_wanted = load->ticket != NULL;
    load->size_limit = limit_of(load->store);
    workers_submit(load->store->context->workers, queue->workers, &load->job);
}

static void finish_load(struct job *job)
{
    struct table_load *load = CONTAINER_OF(job, struct table_load, job);
    load->store->held -= load->charge;
    if (load->queue) {
        STAILQ_REMOVE_HEAD(&load->queue->loads, link);
        load->queue->count--;
        start_first(load->queue);
        if (load->ticket)
            settle(load);
        else
            error_set(&load->error, STATUS_CANCELLED, "the debug table is no longer wanted");
    }
    if (load->ticket)
        load->ticket->load = NULL;
    load->loaded(load->argument, load->error.status == STATUS_OK ? NULL : &load->error);
    dispose(load->store, load->table);
    free(load);
}

static bool copy_input(struct table_load *load, const struct debug_source *source,
                       struct error *error)
{
    if (load->fd >= 0)
        return load->store->from_files.count < WAITING_DESCRIPTORS_MAX ||
               error_set(error, STATUS_RESOURCE_EXHAUSTED, "%d archives are waiting to be read",
                         WAITING_DESCRIPTORS_MAX);
    if (source->archive.size == 0)
        return records_copy(&load->records, RECORD_TOP_CLASS, source->top_class, error) &&
               records_copy(&load->records, RECORD_HANDLE_MAP, source->handle_map, error) &&
               records_copy(&load->records, RECORD_SOURCE_RANGES, source->source_ranges, error);
    load->archive = malloc(source->archive.size);
    if (!load->archive)
        return error_no_memory(error);
    load->archive_size = source->archive.size;
    memcpy(load->archive, source->archive.data, source->archive.size);
    return true;
}

/* False if the table is not small after all. */
static bool decode_if_small(struct table_load *load)
{
    if (load->fd >= 0 || load->archive || load->records.size > SMALL_RECORDS_MAX)
        return false;
    decode(load, SMALL_TABLE_MAX);
    return load->table || load->error.status != STATUS_RESOURCE_EXHAUSTED;
}

static bool start_load(struct debug_store *store, struct table_load *load, struct error *error)
{
    bool is_small = decode_if_small(load);
    size_t waiting = is_small ? 0 : sizeof(*load) + load->archive_size + load->records.size;
    if (!charge(store, sizeof(*load->ticket) + waiting, error))
        return false;
    load->charge = waiting;
    if (is_small) {
        settle(load);
        debug_table_free(load->table);
        load->table = NULL;
        release_input(load);
        /* The job has no work. It only delays the callback until this function has returned. */
        workers_submit(store->context->workers, QUEUE_COMPUTE, &load->job);
        return true;
    }
    load->queue = load->fd >= 0 ? &store->from_files : &store->from_memory;
    STAILQ_INSERT_TAIL(&load->queue->loads, load, link);
    if (++load->queue->count == 1)
        start_first(load->queue);
    return true;
}

struct debug_ticket *debug_store_add(struct debug_store *store, const struct debug_source *source,
                                     debug_loaded *loaded, void *argument, struct error *error)
{
    struct debug_ticket *ticket = calloc(1, sizeof(*ticket));
    struct table_load *load = malloc(sizeof(*load));
    if (ticket && load) {
        *ticket = (struct debug_ticket){.store = store, .load = load};
        *load = (struct table_load){.job = {.run = run_load, .finish = finish_load},
                                    .store = store,
                                    .ticket = ticket,
                                    .loaded = loaded,
                                    .argument = argument,
                                    .fd = source->fd};
        if (copy_input(load, source, error) && start_load(store, load, error))
            return ticket;
        load->fd = -1;
        release_input(load);
        debug_table_free(load->table);
    } else {
        error_no_memory(error);
    }
    if (source->fd >= 0)
        workers_close(store->context->workers, source->fd);
    free(load);
    free(ticket);
    return NULL;
}

struct debug_ticket *debug_ticket_copy(const struct debug_ticket *original, struct error *error)
{
    struct debug_ticket *ticket = malloc(sizeof(*ticket));
    if (!ticket) {
        error_no_memory(error);
        return NULL;
    }
    *ticket = *original;
    ticket->load = NULL;
    if (ticket->shared)
        ticket->shared->tickets++;
    ticket->store->held += sizeof(*ticket);
    return ticket;
}

struct debug_ticket *debug_store_restore(struct debug_store *store, struct records *records,
                                         struct error *error)
{
    struct debug_ticket *ticket = debug_ticket_copy(&(struct debug_ticket){.store = store}, error);
    struct table_load load = {
        .store = store, .ticket = ticket, .is_restored = true, .fd = -1, .records = *records};
    *records = (struct records){0};
    if (ticket) {
        decode(&load, SIZE_MAX);
        settle(&load);
    }
    debug_table_free(load.table);
    release_input(&load);
    return ticket;
}

void debug_ticket_release(struct debug_ticket *ticket)
{
    if (!ticket)
        return;
    struct debug_store *store = ticket->store;
    struct shared_table *shared = ticket->shared;
    if (ticket->load)
        ticket->load->ticket = NULL;
    if (shared && --shared->tickets == 0) {
        store->held -= shared->table->size;
        store->context->counters.debug_tables--;
        store->context->counters.debug_table_bytes -= shared->table->size;
        ordered_remove(&store->tables, &shared->by_digest);
        dispose(store, shared->table);
        free(shared);
    }
    store->held -= sizeof(*ticket);
    free(ticket);
}

const struct debug_table *debug_ticket_table(const struct debug_ticket *ticket,
                                             const char **problem)
{
    *problem = ticket->problem[0] ? ticket->problem : "its debug table was still loading";
    return ticket->shared ? ticket->shared->table : NULL;
}

struct debug_store *debug_store_new(struct context *context, struct error *error)
{
    struct debug_store *store = calloc(1, sizeof(*store));
    if (!store) {
        error_no_memory(error);
        return NULL;
    }
    store->context = context;
    store->from_memory.workers = QUEUE_COMPUTE;
    store->from_files.workers = QUEUE_CLIENT_FILES;
    STAILQ_INIT(&store->from_memory.loads);
    STAILQ_INIT(&store->from_files.loads);
    return store;
}

void debug_store_free(struct debug_store *store)
{
    AUDIT(!store || store->held == 0);
    free(store);
}
