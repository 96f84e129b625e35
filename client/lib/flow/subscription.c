#include "client/lib/flow/subscription.h"

#include "client/lib/base/api.h"
#include "common/tensor.h"

#include <stdlib.h>

/* NULL stays NULL. */
static bool keep_text(struct arena *arena, const char *text, const char **copy, struct error *error)
{
    char *room = text ? arena_allocate(arena, strlen(text) + 1) : NULL;
    *copy = room ? memcpy(room, text, strlen(text) + 1) : NULL;
    return room || !text || error_no_memory(error);
}

static bool fill(tensord_subscription *subscription,
                 const struct tensord_subscribe_options *options, struct error *error)
{
    struct arena *arena = &subscription->arena;
    size_t count = options->host_count;
    struct tensor_key key = {bytes_of_string(options->space), bytes_of_string(options->name), 0};
    if (!options->hosts || !count || count > UINT32_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "a subscription needs at least one host");
    if (!tensor_key_check(&key, false, error))
        return false;
    struct census_host *hosts = arena_allocate(arena, count * sizeof(*hosts));
    subscription->hosts = arena_allocate(arena, count * sizeof(char *));
    if (!hosts || !subscription->hosts)
        return error_no_memory(error);
    subscription->census =
        (struct census){.hosts = memset(hosts, 0, count * sizeof(*hosts)), .host_count = count};
    for (size_t i = 0; i < count; i++)
        if (!keep_text(arena, options->hosts[i], &subscription->hosts[i], error))
            return false;
    return keep_text(arena, options->space, &subscription->space, error) &&
           keep_text(arena, options->name, &subscription->name, error);
}

tensord_status tensord_subscribe(tensord_client *client,
                                 const struct tensord_subscribe_options *given_options,
                                 tensord_subscription **subscription_out, tensord_error **error_out)
{
    struct tensord_subscribe_options options;
    struct error error;
    *subscription_out = NULL;
    if (!api_read_options(&options, sizeof(options), given_options, &error))
        return api_fail(&error, error_out);
    tensord_subscription *subscription = calloc(1, sizeof(*subscription));
    if (!subscription) {
        error_no_memory(&error);
        return api_fail(&error, error_out);
    }
    subscription->references = 1;
    subscription->client = client;
    arena_init(&subscription->arena, SIZE_MAX);
    if (!fill(subscription, &options, &error)) {
        tensord_subscription_free(subscription);
        return api_fail(&error, error_out);
    }
    *subscription_out = subscription;
    return TENSORD_OK;
}

void tensord_subscription_free(tensord_subscription *subscription)
{
    if (!subscription || --subscription->references)
        return;
    census_release(&subscription->census);
    arena_release(&subscription->arena);
    free(subscription);
}
