#include "daemon/local/tables.h"
#include "common/proto_convert.h"
#include "daemon/rendezvous/sweep.h"

#include <inttypes.h>
#include <stdlib.h>

/* About what a table's entry and ticket take, even when its content is shared. */
#define TABLE_OVERHEAD 256

/* A decoded table counts once for each user, however many of its clients have it. */
struct table_share {
    struct ordered_node node; /* by the table's address */
    size_t holders;
    size_t size;
};

struct table_request {
    struct pending_reply *pending;
    struct client_table *table;
};

struct table_disposal {
    struct sweep sweep;
    struct ordered_set tables;
    struct account *account;
};

struct client_table *client_table_new(struct client *client, uint32_t number)
{
    struct client_table *table = calloc(1, sizeof(*table));
    if (!table)
        return NULL;
    ordered_insert(&client->tables, &table->node, 0, number);
    bookkeeping_add(client->caller.account, &table->charged, TABLE_OVERHEAD);
    return table;
}

static void table_free(struct account *account, struct ordered_set *tables,
                       struct client_table *table)
{
    if (table->share && --table->share->holders == 0) {
        account->debug_table_bytes -= table->share->size;
        ordered_remove(&account->debug_tables, &table->share->node);
        free(table->share);
    }
    ordered_remove(tables, &table->node);
    debug_ticket_release(table->ticket);
    bookkeeping_refund(account, &table->charged);
    free(table);
}

void client_table_count(struct client *client, struct client_table *table)
{
    struct account *account = client->caller.account;
    const struct debug_table *decoded = client_table_decoded(table);
    if (!decoded)
        return;
    table->share = ORDERED_OWNER(ordered_find(&account->debug_tables, 0, (uintptr_t)decoded),
                                 struct table_share, node);
    if (!table->share && (table->share = calloc(1, sizeof(*table->share)))) {
        ordered_insert(&account->debug_tables, &table->share->node, 0, (uintptr_t)decoded);
        account->debug_table_bytes += table->share->size = decoded->size;
    }
    if (table->share)
        table->share->holders++;
}

/* Its size is known only now that it has loaded. */
static bool check_share(const struct client *client, const struct client_table *table,
                        struct error *error)
{
    const struct context *context = client_context(client);
    const struct limit_settings *limits = &context->settings->limits;
    uint64_t own = client->caller.account->debug_table_bytes;
    struct limit_use use = {"debug_tables", limits->debug_tables,
                            MAX(context->counters.debug_table_bytes, own), own};
    return !table->share || table->share->holders > 1 || share_check_bytes(limits, use, 0, error);
}

static void on_loaded(void *argument, const struct error *error)
{
    struct table_request *load = argument;
    struct client *client = load->pending->client;
    struct error refusal;
    client_table_count(client, load->table);
    if (!error && !check_share(client, load->table, &refusal)) {
        table_free(client->caller.account, &client->tables, load->table);
        error = &refusal;
    }
    client_reply(client, load->pending->id, error);
    pending_reply_free(load->pending);
    free(load);
}

static bool check_room(struct client *client, uint32_t number, struct error *error)
{
    if (number == 0 || ordered_find(&client->tables, 0, number))
        return error_set(error, STATUS_INVALID_ARGUMENT, "table number %" PRIu32 " is not free",
                         number);
    return bookkeeping_check(client->caller.account, TABLE_OVERHEAD, error);
}

static void table_request_free(struct client *client, struct table_request *load)
{
    if (load && load->table)
        table_free(client->caller.account, &client->tables, load->table);
    if (load)
        pending_reply_free(load->pending);
    free(load);
}

static struct table_request *table_request_new(struct client *client, uint64_t id, uint32_t number,
                                               struct error *error)
{
    struct table_request *load = calloc(1, sizeof(*load));
    if (load && (load->pending = pending_reply_new(client, id, NULL, error)) &&
        (load->table = client_table_new(client, number)))
        return load;
    table_request_free(client, load);
    error_no_memory(error);
    return NULL;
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
    struct table_request *load = check_room(client, add->table, error)
                                     ? table_request_new(client, id, add->table, error)
                                     : NULL;
    if (!load && source.fd >= 0)
        login_close(client->stream.login, source.fd);
    if (load && (load->table->ticket = debug_store_add(client->local->services.debug_store, &source,
                                                       on_loaded, load, error)))
        return true;
    table_request_free(client, load);
    return false;
}

static bool dispose_of_one(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct table_disposal *disposal = (struct table_disposal *)sweep;
    struct client_table *table = client_table_of(ordered_first(&disposal->tables));
    if (table)
        table_free(disposal->account, &disposal->tables, table);
    else
        account_unref(disposal->account);
    return table != NULL;
}

void client_free_tables(struct client *client)
{
    if (ordered_is_empty(&client->tables))
        return;
    struct table_disposal disposal = {
        {.step = dispose_of_one}, client->tables, account_ref(client->caller.account)};
    sweep_run_copy(client->local->services.rv, &disposal.sweep, sizeof(disposal));
}

static const struct debug_ticket *ticket_of(const struct site *site)
{
    struct client_table *table =
        client_table_of(ordered_find(&client_of(site->caller)->tables, 0, site->table));
    return table ? table->ticket : NULL;
}

#define OLD_STACK_BUDGET 3000

struct bytes local_describe_site(const struct site *site, enum stack_role role, struct bytes origin,
                                 enum stack_audience audience)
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
        .with_source = audience == FOR_THIS_HOST || settings->share_source,
        .budget = audience == FOR_OLD_PEER ? OLD_STACK_BUDGET : SIZE_MAX,
        .origin = audience == FOR_OLD_PEER ? (struct bytes){0} : origin,
    });
}

char *site_line(const struct site *site)
{
    const struct debug_ticket *ticket = ticket_of(site);
    return ticket ? debug_stack_line(ticket, site->handle) : NULL;
}
