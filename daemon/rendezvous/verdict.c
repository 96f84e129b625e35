#include "common/text.h"
#include "daemon/rendezvous/core.h"

#include <stdlib.h>

static struct verdict *stock_verdict(enum status status)
{
    static struct verdict stock[STATUS_COUNT];
    stock[status] = (struct verdict){
        .status = status,
        .message = "the daemon had no memory for the details",
    };
    return &stock[status];
}

struct verdict *verdict_new(enum status status, const struct site *site, enum stack_role role,
                            struct bytes message)
{
    message = utf8_cut(message, TENSOR_FAILURE_MESSAGE_MAX);
    struct verdict *verdict = malloc(sizeof(*verdict) + message.size + 1);
    if (!verdict)
        return stock_verdict(status);
    char *text = (char *)(verdict + 1);
    for (size_t i = 0; i < message.size; i++)
        text[i] = (char)(message.data[i] ? message.data[i] : ' ');
    text[message.size] = '\0';
    *verdict = (struct verdict){
        .references = 1,
        .status = status,
        .role = role,
        .site = site ? site_hold(*site) : (struct site){0},
        .message = text,
    };
    return verdict;
}

struct verdict *verdict_of_error(const struct error *error)
{
    return verdict_new(error->status, NULL, ROLE_FAILED, bytes_of_string(error->message));
}

struct verdict *verdict_ref(struct verdict *verdict)
{
    verdict->references += verdict->references != 0;
    return verdict;
}

void verdict_unref(struct verdict *verdict)
{
    if (!verdict || verdict->references == 0 || --verdict->references)
        return;
    caller_unref(verdict->site.caller);
    free(verdict);
}

struct bytes site_describe(struct rendezvous *rv, const struct site *site, enum stack_role role,
                           const struct rv_peer *for_peer)
{
    if (!site || !site->caller)
        return (struct bytes){0};
    return rv->io->describe(site, role, for_peer && !peer_is_self(for_peer));
}
