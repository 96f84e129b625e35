#include "client/lib/op/sites.h"

#include "client/lib/base/api.h"
#include "client/lib/base/hash.h"
#include "common/callstack/writer.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* A program that makes up scope names without end gets no sites beyond these, not a leak. */
#define TABLES_MAX 65536
#define STACK_HANDLE 0

struct site_table {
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
    struct source_line caller;
    XXH128_hash_t hash; /* of this and all outer scopes */
    size_t depth;
    const char *kind;
    char name[];
};

static struct site_table *table_new(struct sites *sites, size_t record_bytes, struct error *error)
{
    if (!array_reserve(&sites->tables, &sites->capacity, sites->count + 1,
                       sizeof(struct site_table *), error))
        return NULL;
    struct site_table *table = malloc(sizeof(*table) + record_bytes);
    if (!table) {
        error_no_memory(error);
        return NULL;
    }
    sites->tables[sites->count++] = table;
    *table = (struct site_table){.number = (uint32_t)sites->count, .fd = -1};
    return table;
}

static struct tensord_site find_stack(struct sites *sites, XXH128_hash_t hash)
{
    struct site_table *table = ORDERED_OWNER(
        ordered_find(&sites->stacks, (int64_t)hash.high64, hash.low64), struct site_table, node);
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
    struct site_table *table = NULL;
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

void sites_announce(struct sites *sites, struct connection *connection, uint32_t number)
{
    if (!number || number > sites->count)
        return;
    struct site_table *table = sites->tables[number - 1];
    if (table->epoch == connection->epoch)
        return;
    Pb__AddTable message = PB__ADD_TABLE__INIT;
    message.table = number;
    message.has_descriptor = table->fd >= 0;
    message.handle_map = (ProtobufCBinaryData){table->map_size, table->records};
    message.source_ranges =
        (ProtobufCBinaryData){table->ranges_size, table->records + table->map_size};
    Pb__Request request = REQUEST(ADD_TABLE, .add_table = &message);
    connection_tell(connection, &request, table->fd);
    table->epoch = connection->epoch;
}

static struct scope *innermost_scope(struct sites *sites)
{
    return ORDERED_OWNER(ordered_find(&sites->scopes, 0, (uint64_t)pthread_self()), struct scope,
                         node);
}

/* The strings of a call site are constants, so their addresses stand for them. */
static XXH128_hash_t hash_caller(struct source_line caller, const struct scope *scope,
                                 uint64_t more)
{
    const uint64_t words[] = {
        (uintptr_t)caller.file,        (uintptr_t)caller.function,     (uint64_t)caller.line,
        scope ? scope->hash.low64 : 0, scope ? scope->hash.high64 : 0, more,
    };
    return XXH3_128bits(words, sizeof(words));
}

/* Each scope's push is a frame, and the frame after it is the one that enters the scope. */
static void add_caller(struct sites *sites, XXH128_hash_t hash, struct source_line caller,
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

struct tensord_site sites_of_caller(struct sites *sites, struct source_line caller,
                                    const char *operation)
{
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

bool sites_push_scope(struct sites *sites, struct source_line caller, const char *name,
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

void sites_pop_scope(struct sites *sites)
{
    struct scope *scope = innermost_scope(sites);
    replace_scope(sites, scope, scope ? scope->outer : NULL);
    free(scope);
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

bool sites_intern(struct sites *sites, const struct tensord_frame *frames, size_t count,
                  struct tensord_site *site, struct error *error)
{
    XXH128_hash_t hash = hash_frames(frames, count);
    *site = find_stack(sites, hash);
    if (site->table || sites->count >= TABLES_MAX)
        return true;
    bool ok = add_frames(sites, hash, frames, count, error);
    *site = find_stack(sites, hash);
    return ok;
}

uint32_t sites_add_archive(struct sites *sites, int fd, uint64_t epoch, struct error *error)
{
    struct site_table *table = table_new(sites, 0, error);
    if (!table)
        return 0;
    table->fd = fd;
    table->epoch = epoch;
    return table->number;
}

void sites_drop_archive(struct sites *sites, uint32_t number)
{
    struct site_table *table = sites->tables[number - 1];
    close(table->fd);
    table->fd = -1;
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
