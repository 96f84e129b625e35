/* The queries about what the table holds. Each answer is one page, so that it takes little time. */
#include "common/dtype.h"
#include "daemon/local/queries.h"
#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/inspect.h"

#include <inttypes.h>
#include <stdlib.h>

#define NAMESPACES_PER_PAGE 500
#define NAMESPACES_IN_STATUS 256
#define NAMESPACES_PER_USER 16

static void set_tensor(json_t *object, const struct listed_key *item)
{
    json_t *shape = json_array();
    for (size_t i = 0; i < item->meta->rank; i++)
        json_array_append_new(shape, json_integer((json_int_t)item->meta->dims[i]));
    set(object, "dtype", json_string(dtype_by_id(item->meta->dtype)->name));
    set(object, "shape", shape);
    set(object, "dead", json_boolean(item->meta->dead));
    set(object, "bytes", json_integer((json_int_t)item->meta->bytes));
    set(object, "readers", item->keep ? json_null() : json_integer(item->readers_left));
    set(object, "claimed", json_integer(item->claims));
    set(object, "publication", json_integer((json_int_t)item->publication));
    if (item->label.tensors)
        set(object, "tensors", json_integer(item->label.tensors));
    if (item->label.member_of)
        set(object, "member_of",
            json_of_bytes((struct bytes){item->key.name.data, item->label.member_of}));
    if (item->label.ranks)
        set(object, "ranks", json_integer(item->label.ranks));
}

static bool add_key(void *tensors, const struct listed_key *item)
{
    json_t *object = json_of_key(&item->key, "name");
    set(object, "state", json_string(item->meta ? "published" : "failed"));
    if (item->meta) {
        set_tensor(object, item);
    } else {
        set(object, "code", json_string(status_name(item->status)));
        set(object, "message", json_of_string(item->message));
        set(object, "prefix", json_boolean(item->is_prefix));
    }
    set(object, "ttl_s", json_of_seconds(item->time_left));
    const struct caller *caller = item->site->caller;
    set_process(object, caller->process, caller->pid, caller->user);
    json_array_append_new(tensors, object);
    return true;
}

static bool refuse_cursor(struct error *error)
{
    return error_set(error, STATUS_INVALID_ARGUMENT, "that is not the \"next\" of a list");
}

/* Takes "NUMBER:" off the front. */
static bool take_number(struct bytes *cursor, int64_t *number, struct error *error)
{
    char digits[24];
    snprintf(digits, sizeof(digits), "%.*s", BYTES_FORMAT(*cursor));
    char *end;
    *number = strtoll(digits, &end, 10);
    if (*end != ':')
        return refuse_cursor(error);
    size_t used = (size_t)(end - digits) + 1;
    *cursor = (struct bytes){cursor->data + used, cursor->size - used};
    return true;
}

/* Splits "LENGTH:FIRSTSECOND". */
static bool take_pair(struct bytes cursor, struct bytes *first, struct bytes *second,
                      struct error *error)
{
    int64_t length;
    if (!take_number(&cursor, &length, error) || (uint64_t)length > cursor.size)
        return refuse_cursor(error);
    *first = (struct bytes){cursor.data, (size_t)length};
    *second = (struct bytes){cursor.data + length, cursor.size - (size_t)length};
    return true;
}

/* A cursor is "STEP:NAME", or across namespaces "STEP:LENGTH:NAMESPACENAME". */
static char *make_page(struct rendezvous *rv, struct key_listing *listing, struct bytes cursor,
                       struct error *error)
{
    struct tensor_key *last = &listing->last;
    bool spans = listing->spans_namespaces;
    if ((listing->has_more = cursor.size != 0)) {
        if (!take_number(&cursor, &last->step, error))
            return NULL;
        last->space = listing->prefix.space;
        last->name = cursor;
        if (spans && !take_pair(cursor, &last->space, &last->name, error))
            return NULL;
    }
    json_t *tensors = json_array();
    rendezvous_list(rv, listing, add_key, tensors);
    json_t *next = json_null();
    if (listing->has_more && spans)
        next = json_sprintf("%" PRId64 ":%zu:%.*s%.*s", last->step, last->space.size,
                            BYTES_FORMAT(last->space), BYTES_FORMAT(last->name));
    else if (listing->has_more)
        next = json_sprintf("%" PRId64 ":%.*s", last->step, BYTES_FORMAT(last->name));
    char *page = answer_text(json_pack("{so so}", "tensors", tensors, "next", next));
    if (!page)
        error_no_memory(error);
    return page;
}

static bool reply_with_page(struct client *client, uint64_t id, struct key_listing *listing,
                            struct bytes cursor, struct error *error)
{
    char *page = make_page(client->local->services.rv, listing, cursor, error);
    if (!page)
        return false;
    client_reply_text(client, id, page);
    return true;
}

char *local_list_for_peer(struct rendezvous *rv, const struct tensor_key *prefix, struct bytes page,
                          struct error *error)
{
    return make_page(rv, &(struct key_listing){.prefix = *prefix}, page, error);
}

bool query_list(struct client *client, const struct call *call, const Pb__Query *query,
                struct error *error)
{
    struct key_listing listing = {0};
    return call_admit(client_context(client)->settings, call, true, &listing.prefix, error) &&
           reply_with_page(client, call->tag, &listing, bytes_from_proto(query->argument), error);
}

bool query_list_all(struct client *client, const struct call *call, const Pb__Query *query,
                    struct error *error)
{
    struct key_listing listing = {
        .prefix.name = call->key.name,
        .spans_namespaces = true,
        .owner = client->is_operator ? NULL : client->caller.account,
    };
    return tensor_key_check(&listing.prefix, true, error) &&
           reply_with_page(client, call->tag, &listing, bytes_from_proto(query->argument), error);
}

static json_t *json_of_usage(const struct space_usage *usage)
{
    return json_pack("{so sI sI}", "namespace", json_of_bytes(usage->space), "tensors",
                     (json_int_t)usage->tensors, "bytes", (json_int_t)usage->bytes);
}

/* Returns the cursor, "LENGTH:USERNAMESPACE", if the page is full. */
static json_t *add_namespaces(json_t *rows, struct account *account, struct bytes after, int *left)
{
    for (struct space_usage *usage = usage_after(account, after); usage;
         usage = usage_next(usage)) {
        if (usage->tensors) {
            json_t *row = json_of_usage(usage);
            set(row, "user", json_of_bytes(account->name));
            json_array_append_new(rows, row);
        }
        if (--*left == 0)
            return json_sprintf("%zu:%.*s%.*s", account->name.size, BYTES_FORMAT(account->name),
                                BYTES_FORMAT(usage->space));
    }
    return NULL;
}

bool query_namespaces(struct client *client, const struct call *call, const Pb__Query *query,
                      struct error *error)
{
    struct bytes user = {0};
    struct bytes space = {0};
    if (query->argument.len && !take_pair(bytes_from_proto(query->argument), &user, &space, error))
        return false;
    bool sees_all = client->is_operator;
    struct account *account =
        sees_all ? account_at_or_after(client->local->services.rv, user) : client->caller.account;
    json_t *rows = json_array();
    json_t *next = NULL;
    for (int left = NAMESPACES_PER_PAGE; account && !next;
         account = sees_all ? account_next(account) : NULL)
        next = add_namespaces(rows, account,
                              bytes_equal(account->name, user) ? space : (struct bytes){0}, &left);
    client_reply_json(client, call->tag, json_pack("{so so?}", "namespaces", rows, "next", next));
    return true;
}

static json_t *describe_user(struct account *account, size_t *namespaces_left)
{
    json_t *namespaces = json_array();
    struct space_usage *usage = usage_at_or_after(account, (struct bytes){0});
    for (size_t seen = 0; usage && seen < NAMESPACES_PER_USER && *namespaces_left;
         seen++, usage = usage_next(usage)) {
        if (usage->tensors) {
            json_array_append_new(namespaces, json_of_usage(usage));
            --*namespaces_left;
        }
    }
    json_int_t omitted = (json_int_t)(account->usage_count - json_array_size(namespaces));
    return json_pack(
        "{so sI sI sI sI sI so sI}", "user", json_of_bytes(account->name), "memory_bytes",
        (json_int_t)account->memory_bytes, "tensors", (json_int_t)account->tensors, "tensor_bytes",
        (json_int_t)account->tensor_bytes, "clients", (json_int_t)account->clients, "receives",
        (json_int_t)account->receives, "namespaces", namespaces, "namespaces_omitted", omitted);
}

json_t *client_describe_users(const struct client *client)
{
    json_t *users = json_array();
    size_t namespaces_left = NAMESPACES_IN_STATUS;
    struct account *account = account_at_or_after(client->local->services.rv, (struct bytes){0});
    for (; account; account = account_next(account)) {
        bool is_visible = client->is_operator || account == client->caller.account;
        if (is_visible && (account->clients || account->memory_bytes || account->tensors))
            json_array_append_new(users, describe_user(account, &namespaces_left));
    }
    return users;
}
