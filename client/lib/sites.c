#include "client/lib/sites.h"

#include "client/lib/client.h"
#include "client/lib/hash.h"
#include "common/callstack/spool.h"
#include "common/callstack/writer.h"
#include "common/proto_convert.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* A program that makes up scope names without end gets no sites beyond these, not a leak. */
#define TABLES_MAX 65536
#define STACK_HANDLE 0

struct table {
    struct ordered_node node;
    uint32_t number;
    uint64_t epoch; /* of the connection that has it */
    int fd;         /* an archive, or -1 */
    size_t map_size;
    size_t ranges_size;
    uint8_t records[];
};

struct scope {
    struct ordered_node node;
    struct scope *outer;
    struct caller caller;
    XXH128_hash_t hash; /* of this and all outer scopes */
    size_t depth;
    const char *kind;
    char name[];
};

static struct table *table_new(struct sites *sites, size_t record_bytes, struct error *error)
{
    if (!array_reserve(&sites->tables, &sites->capacity, sites->count + 1, sizeof(struct table *),
                       error))
        return NULL;
    struct table *table = malloc(sizeof(*table) + record_bytes);
    if (!table) {
        error_no_memory(error);
        return NULL;
    }
    sites->tables[sites->count++] = table;
    *table = (struct table){.number = (uint32_t)sites->count, .fd = -1};
    return table;
}

static struct tensord_site find_stack(struct sites *sites, XXH128_hash_t hash)
{
    struct table *table = ORDERED_OWNER(
        ordered_find(&sites->stacks, (int64_t)hash.high64, hash.low64), struct table, node);
    return (struct tensord_site){table ? table->number : 0, STACK_HANDLE};
}

static bool add_stack(struct sites *sites, XXH128_hash_t hash, const char *operation,
                      const struct stack_frame *frames, size_t count, struct error *error)
{
    struct table_writer *writer = table_writer_new();
    if (!writer)
        return error_no_memory(error);
    struct bytes map;
    struct bytes ranges;
    struct table *table = NULL;
    if (table_writer_add(writer, STACK_HANDLE, bytes_of_string(operation), frames, count, error) &&
        table_writer_finish(writer, &map, &ranges, error))
        table = table_new(sites, map.size + ranges.size, error);
    if (table) {
        table->map_size = map.size;
        table->ranges_size = ranges.size;
        memcpy(mempcpy(table->records, map.data, map.size), ranges.data, ranges.size);
        ordered_insert(&sites->stacks, &table->node, (int64_t)hash.high64, hash.low64);
    }
    table_writer_free(writer);
    return table;
}

static Pb__AddTable table_to_proto(struct table *table)
{
    Pb__AddTable message = PB__ADD_TABLE__INIT;
    message.table = table->number;
    message.has_descriptor = table->fd >= 0;
    message.handle_map = (ProtobufCBinaryData){table->map_size, table->records};
    message.source_ranges =
        (ProtobufCBinaryData){table->ranges_size, table->records + table->map_size};
    return message;
}

void sites_announce(tensord_client *client, uint32_t number)
{
    if (!number || number > client->sites.count)
        return;
    struct table *table = client->sites.tables[number - 1];
    if (table->epoch == client->connection.epoch)
        return;
    Pb__AddTable message = table_to_proto(table);
    Pb__Request request = REQUEST(ADD_TABLE, .add_table = &message);
    connection_tell(client, &request, table->fd);
    table->epoch = client->connection.epoch;
}

static struct scope *innermost_scope(struct sites *sites)
{
    return ORDERED_OWNER(ordered_find(&sites->scopes, 0, (uint64_t)pthread_self()), struct scope,
                         node);
}

/* The strings of a call site are constants, so their addresses stand for them. */
static XXH128_hash_t hash_caller(struct caller caller, const struct scope *scope, uint64_t more)
{
    const uint64_t words[] = {
        (uintptr_t)caller.file,        (uintptr_t)caller.function,     (uint64_t)caller.line,
        scope ? scope->hash.low64 : 0, scope ? scope->hash.high64 : 0, more,
    };
    return XXH3_128bits(words, sizeof(words));
}

/* Each scope's push is a frame, and the frame after it is the one that enters the scope. */
static void add_caller(struct sites *sites, XXH128_hash_t hash, struct caller caller,
                       const struct scope *scope, const char *operation)
{
    size_t count = 1 + (scope ? scope->depth : 0);
    struct stack_frame *frames = calloc(count, sizeof(*frames));
    for (size_t i = count; frames && i--;) {
        frames[i].file = bytes_of_string(caller.file);
        frames[i].function = bytes_of_string(caller.function);
        frames[i].line = caller.line;
        if (scope) {
            frames[i].module_instance = bytes_of_string(scope->name);
            frames[i].module_class = bytes_of_string(scope->kind);
            caller = scope->caller;
            scope = scope->outer;
        }
    }
    struct error error;
    if (frames)
        add_stack(sites, hash, operation, frames, count, &error);
    free(frames);
}

struct tensord_site sites_of_caller(tensord_client *client, struct caller caller,
                                    const char *operation)
{
    struct sites *sites = &client->sites;
    if (!caller.file)
        return (struct tensord_site){0};
    const struct scope *scope = innermost_scope(sites);
    XXH128_hash_t hash = hash_caller(caller, scope, (uintptr_t)operation);
    struct tensord_site site = find_stack(sites, hash);
    if (site.table || sites->count >= TABLES_MAX)
        return site;
    add_caller(sites, hash, caller, scope, operation);
    return find_stack(sites, hash);
}

static void replace_scope(struct sites *sites, struct scope *old, struct scope *scope)
{
    if (old)
        ordered_remove(&sites->scopes, &old->node);
    if (scope)
        ordered_insert(&sites->scopes, &scope->node, 0, (uint64_t)pthread_self());
}

static bool push_scope(struct sites *sites, struct caller caller, const char *name,
                       const char *kind, struct error *error)
{
    size_t text_size = strlen(name) + strlen(kind) + 2;
    struct scope *scope = malloc(sizeof(*scope) + text_size);
    if (!scope)
        return error_no_memory(error);
    struct scope *outer = innermost_scope(sites);
    *scope =
        (struct scope){.outer = outer, .caller = caller, .depth = outer ? outer->depth + 1 : 1};
    char *second = stpcpy(scope->name, name) + 1;
    stpcpy(second, kind);
    scope->kind = second;
    scope->hash = hash_caller(caller, outer, XXH3_64bits(scope->name, text_size));
    replace_scope(sites, outer, scope);
    return true;
}

tensord_status tensord_scope_push_at(const char *file, int line, const char *function,
                                     tensord_client *client, const char *name, const char *kind,
                                     tensord_error **error_out)
{
    struct error error;
    if (!client_enter(client, &error))
        return api_fail(&error, error_out);
    bool ok = push_scope(&client->sites, (struct caller){file, line, function}, name ? name : "",
                         kind ? kind : "", &error);
    client_leave(client);
    return ok ? TENSORD_OK : api_fail(&error, error_out);
}

void tensord_scope_pop(tensord_client *client)
{
    if (!client_lock(client))
        return;
    struct scope *scope = innermost_scope(&client->sites);
    replace_scope(&client->sites, scope, scope ? scope->outer : NULL);
    free(scope);
    client_leave(client);
}

static XXH128_hash_t hash_frames(const struct tensord_frame *frames, size_t count)
{
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_128bits_reset(&state);
    for (const struct tensord_frame *frame = frames; frame < frames + count; frame++) {
        const uint32_t numbers[] = {frame->line, frame->start, frame->end};
        const char *texts[] = {frame->file, frame->function, frame->source, frame->module_class,
                               frame->module_instance};
        XXH3_128bits_update(&state, numbers, sizeof(numbers));
        for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
            XXH3_128bits_update(&state, texts[i] ? texts[i] : "",
                                bytes_of_string(texts[i]).size + 1);
    }
    return XXH3_128bits_digest(&state);
}

static bool add_frames(struct sites *sites, XXH128_hash_t hash, const struct tensord_frame *given,
                       size_t count, struct error *error)
{
    struct stack_frame *frames = calloc(count, sizeof(*frames));
    if (!frames)
        return error_no_memory(error);
    for (size_t i = 0; i < count; i++)
        frames[i] = (struct stack_frame){
            .module_class = bytes_of_string(given[i].module_class),
            .module_instance = bytes_of_string(given[i].module_instance),
            .function = bytes_of_string(given[i].function),
            .file = bytes_of_string(given[i].file),
            .line = given[i].line,
            .text = bytes_of_string(given[i].source),
            .start = given[i].start,
            .end = given[i].end,
        };
    bool ok = add_stack(sites, hash, "", frames, count, error);
    free(frames);
    return ok;
}

tensord_status tensord_intern_stack(tensord_client *client, const struct tensord_frame *frames,
                                    size_t count, struct tensord_site *site,
                                    tensord_error **error_out)
{
    struct error error;
    *site = (struct tensord_site){0};
    if (!count)
        return TENSORD_OK;
    XXH128_hash_t hash = hash_frames(frames, count);
    if (!client_enter(client, &error))
        return api_fail(&error, error_out);
    struct sites *sites = &client->sites;
    bool ok = find_stack(sites, hash).table || sites->count >= TABLES_MAX ||
              add_frames(sites, hash, frames, count, &error);
    *site = find_stack(sites, hash);
    client_leave(client);
    return ok ? TENSORD_OK : api_fail(&error, error_out);
}

struct archive_options {
    TENSORD_COMMON_OPTIONS;
    int *fd; /* taken over, and set to -1, once there is a table */
    uint32_t *table;
};

static void on_archive_read(tensord_op *op, const Pb__Done *done)
{
    struct table *table = op->client->sites.tables[op->site.table - 1];
    if (done->code) {
        close(table->fd);
        table->fd = -1;
    }
    op_conclude(op, done);
}

static bool start_archive(tensord_op *op, const void *argument, struct error *error)
{
    const struct archive_options *options = argument;
    tensord_client *client = op->client;
    struct table *table =
        connection_ensure(client, error) ? table_new(&client->sites, 0, error) : NULL;
    if (!table)
        return false;
    table->fd = *options->fd;
    table->epoch = client->connection.epoch;
    *options->fd = -1;
    *options->table = op->site.table = table->number;
    Pb__AddTable message = table_to_proto(table);
    Pb__Request request = REQUEST(ADD_TABLE, .add_table = &message);
    return op_queue(op, &request, table->fd, error);
}

static int memfd_of_bytes(const uint8_t *data, size_t size, struct error *error)
{
    int fd = memfd_create("tensord-archive", MFD_CLOEXEC);
    for (size_t at = 0; fd >= 0 && at < size;) {
        ssize_t written = TEMP_FAILURE_RETRY(pwrite(fd, data + at, size - at, (off_t)at));
        if (written < 0) {
            error_set_errno(error, errno, "cannot copy the archive");
            close(fd);
            return -1;
        }
        at += (size_t)written;
    }
    if (fd < 0)
        error_set_errno(error, errno, "cannot make a memfd");
    return fd;
}

tensord_status tensord_add_archive(tensord_client *client, int fd, const void *data, size_t size,
                                   uint32_t *table, tensord_error **error_out)
{
    static const struct op_type type = {.name = "add_archive",
                                        .name_is_prefix = true,
                                        .start = start_archive,
                                        .on_done = on_archive_read};
    struct error error;
    *table = 0;
    int own = fd < 0 ? memfd_of_bytes(data, size, &error) : archive_spool(fd, &error);
    if (own < 0)
        return api_fail(&error, error_out);
    struct archive_options options = {.fd = &own, .table = table};
    tensord_status status =
        op_run(client, &type, (struct caller){0}, &options, NULL, NULL, error_out);
    if (own >= 0)
        close(own);
    if (status)
        *table = 0;
    return status;
}

void sites_free(struct sites *sites)
{
    for (size_t i = 0; i < sites->count; i++) {
        if (sites->tables[i]->fd >= 0)
            close(sites->tables[i]->fd);
        free(sites->tables[i]);
    }
    free(sites->tables);
    for (struct ordered_node *node; (node = ordered_first(&sites->scopes));) {
        ordered_remove(&sites->scopes, node);
        for (struct scope *scope = CONTAINER_OF(node, struct scope, node), *outer; scope;
             scope = outer) {
            outer = scope->outer;
            free(scope);
        }
    }
}
