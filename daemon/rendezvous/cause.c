#include "common/text.h"
#include "daemon/rendezvous/core.h"

#include <stdlib.h>

static struct cause *stock_cause(enum status status)
{
    static struct cause stock[STATUS_COUNT];
    stock[status] = (struct cause){
        .status = status,
        .message = "the daemon had no memory for the details",
    };
    return &stock[status];
}

static struct cause *make(enum status status, const struct site *site, enum stack_role role,
                          struct bytes message, struct bytes origin)
{
    size_t room = MIN(message.size, TENSOR_FAILURE_MESSAGE_MAX);
    size_t origin_room = MIN(origin.size, TENSOR_FAILURE_ORIGIN_MAX);
    struct cause *cause = malloc(sizeof(*cause) + room + 1 + origin_room);
    if (!cause)
        return stock_cause(status);
    char *text = (char *)(cause + 1);
    message = text_shorten(message, room, text);
    for (size_t i = 0; i < message.size; i++)
        text[i] = (char)(message.data[i] ? message.data[i] : ' ');
    text[message.size] = '\0';
    origin = text_shorten(origin, origin_room, text + room + 1);
    if (origin.size)
        origin.data = memmove(text + room + 1, origin.data, origin.size);
    *cause = (struct cause){
        .references = 1,
        .status = status,
        .role = role,
        .site = site ? site_hold(*site) : (struct site){0},
        .message = text,
        .origin = origin,
    };
    return cause;
}

struct cause *cause_new(enum status status, const struct site *site, enum stack_role role,
                        struct bytes message)
{
    return make(status, site, role, message, (struct bytes){0});
}

struct cause *cause_of_caller(const struct site *site, enum status status, struct bytes message,
                              struct bytes origin)
{
    struct error ignored;
    if (!bookkeeping_check(site->caller->account, MIN(origin.size, TENSOR_FAILURE_ORIGIN_MAX),
                           &ignored))
        origin.size = 0;
    struct cause *cause = make(status, site, ROLE_FAILED, message, origin);
    bookkeeping_add(site->caller->account, &cause->charged, cause->origin.size);
    return cause;
}

struct cause *cause_of_error(const struct error *error)
{
    return cause_new(error->status, NULL, ROLE_FAILED, bytes_of_string(error->message));
}

struct cause *cause_ref(struct cause *cause)
{
    cause->references += cause->references != 0;
    return cause;
}

void cause_unref(struct cause *cause)
{
    if (!cause || cause->references == 0 || --cause->references)
        return;
    if (cause->charged)
        bookkeeping_refund(cause->site.caller->account, &cause->charged);
    caller_unref(cause->site.caller);
    free(cause);
}

struct bytes site_describe(struct rendezvous *rv, const struct site *site, enum stack_role role,
                           struct bytes origin, const struct rv_peer *for_peer)
{
    if (!site || !site->caller)
        return (struct bytes){0};
    if (!for_peer || peer_is_self(for_peer))
        return rv->io->describe(site, role, origin, FOR_THIS_HOST);
    return rv->io->describe(site, role, origin,
                            peer_has_insight(for_peer) ? FOR_PEER : FOR_OLD_PEER);
}
