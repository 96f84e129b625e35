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

struct cause *cause_new(enum status status, const struct site *site, enum stack_role role,
                        struct bytes message)
{
    message = utf8_cut(message, TENSOR_FAILURE_MESSAGE_MAX);
    struct cause *cause = malloc(sizeof(*cause) + message.size + 1);
    if (!cause)
        return stock_cause(status);
    char *text = (char *)(cause + 1);
    for (size_t i = 0; i < message.size; i++)
        text[i] = (char)(message.data[i] ? message.data[i] : ' ');
    text[message.size] = '\0';
    *cause = (struct cause){
        .references = 1,
        .status = status,
        .role = role,
        .site = site ? site_hold(*site) : (struct site){0},
        .message = text,
    };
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
    caller_unref(cause->site.caller);
    free(cause);
}

struct bytes site_describe(struct rendezvous *rv, const struct site *site, enum stack_role role,
                           const struct rv_peer *for_peer)
{
    if (!site || !site->caller)
        return (struct bytes){0};
    return rv->io->describe(site, role, for_peer && !peer_is_self(for_peer));
}
