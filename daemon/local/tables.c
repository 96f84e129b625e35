/* A client's debug tables, which stay for as long as anything may still name its code. */
#include "common/proto_convert.h"
#include "daemon/local/client.h"
#include "daemon/report/debug_store.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* About what a table's entry and ticket take, even when its content is shared. */
#define TABLE_OVERHEAD 256

struct table {
    struct ordered_node node;
    struct debug_ticket *ticket;
};

static struct table *table_of(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct table, node);
}

static void on_loaded(void *argument, const struct error *error)
{
    struct pending_reply *pending = argument;
    client_reply(pending->client, pending->id, error);
    pending_reply_free(pending);
}

static bool check_room(struct client *client, uint32_t number, struct error *error)
{
    const struct context *context = client_context(client);
    if (number == 0 || ordered_find(&client->tables, 0, number))
        return error_set(error, STATUS_INVALID_ARGUMENT, "table number %" PRIu32 " is not free",
                         number);
    return limit_check(context->counters.bookkeeping_bytes,
                       (int64_t)context->settings->limits.bookkeeping, "bookkeeping", error);
}

bool client_add_table(struct client *client, uint64_t id, const Pb__AddTable *add,
                      struct error *error)
{
    struct debug_source source = {
        .fd = add->has_descriptor ? stream_take_descriptor(&client->stream, error) : -1,
        .archive = bytes_from_proto(add->archive),
        .handle_map = bytes_from_proto(add->handle_map),
        .source_ranges = bytes_from_proto(add->source_ranges),
        .top_class = bytes_from_proto(add->top_class),
    };
    if (add->has_descriptor && source.fd < 0)
        return false;
    struct pending_reply *pending =
        check_room(client, add->table, error) ? pending_reply_new(client, id, error) : NULL;
    struct table *table = pending ? malloc(sizeof(*table)) : NULL;
    if (pending && !table)
        error_no_memory(error);
    if (!table && source.fd >= 0)
        close(source.fd);
    if (!table || !(table->ticket = debug_store_add(client->local->services.debug_store, &source,
                                                    on_loaded, pending, error))) {
        pending_reply_free(pending);
        free(table);
        return false;
    }
    ordered_insert(&client->tables, &table->node, 0, add->table);
    client_context(client)->counters.bookkeeping_bytes += TABLE_OVERHEAD;
    return true;
}

void client_free_tables(struct client *client)
{
    for (struct table *table; (table = table_of(ordered_first(&client->tables)));) {
        ordered_remove(&client->tables, &table->node);
        debug_ticket_release(table->ticket);
        client_context(client)->counters.bookkeeping_bytes -= TABLE_OVERHEAD;
        free(table);
    }
}

static const struct debug_ticket *ticket_of(const struct site *site)
{
    struct table *table = table_of(ordered_find(&client_of(site->caller)->tables, 0, site->table));
    return table ? table->ticket : NULL;
}

struct bytes local_describe_site(const struct site *site, enum stack_role role, bool leaves_host)
{
    const struct settings *settings = client_context(client_of(site->caller))->settings;
    return debug_stack_encode(&(struct stack_request){
        .ticket = ticket_of(site),
        .handle = site->handle,
        .role = role,
        .host = settings->name,
        .process = site->caller->process,
        .pid = site->caller->pid,
        .user = site->caller->user,
        .with_source = !leaves_host || settings->share_source,
        .budget = STACK_BUDGET,
    });
}

char *site_line(const struct site *site)
{
    const struct debug_ticket *ticket = ticket_of(site);
    return ticket ? debug_stack_line(ticket, site->handle) : NULL;
}
