/* Finds a request's tensor, or parks the request until there is one. */
#include "daemon/rendezvous/serve.h"

#include <inttypes.h>

/* Sorts plain readers last among a key's parked requests: once one of them finds nothing, so would
 * the rest, and a publish costs the same however many wait. */
#define PLAIN_READER (1ULL << 63)

static struct ordered_set *parking_of(const struct serve *serve)
{
    return serve->options.newest ? &serve->name->parked_newest : &serve->name->parked;
}

static void park(struct serve *serve)
{
    if (serve->state == SERVE_PARKED)
        return;
    bool is_plain = mode_takes_share(serve->options.mode) && !serve->options.publication;
    serve->state = SERVE_PARKED;
    ordered_insert(parking_of(serve), &serve->parked, serve->step,
                   ++serve->rv->sequence | (is_plain ? PLAIN_READER : 0));
}

void serve_unpark(struct serve *serve)
{
    if (serve->state == SERVE_PARKED) {
        ordered_remove(parking_of(serve), &serve->parked);
        serve->state = SERVE_NEW;
    }
}

static bool can_use(const struct serve *serve, const struct publication *publication)
{
    return !mode_takes_share(serve->options.mode) || publication_has_free_share(publication);
}

static struct publication *find_newest(const struct serve *serve)
{
    struct ordered_node *node = ordered_last(&serve->name->publications);
    for (; node && node->major >= serve->step; node = ordered_previous(node))
        if (can_use(serve, publication_of(node)))
            return publication_of(node);
    return NULL;
}

static bool check_fit(const struct serve *serve, const struct publication *publication,
                      struct error *error)
{
    const struct tensor_meta *meta = &publication->meta;
    if (serve->selection && !meta->dead && serve->selection->end > meta->bytes)
        return error_set(error, STATUS_OUT_OF_RANGE,
                         "the selection ends at byte %" PRIu64 ", but %s has %" PRIu64,
                         serve->selection->end, tensor_meta_text(meta).text, meta->bytes);
    const char *publisher = publication->site.caller->user;
    if (serve->options.mode == MODE_MAP &&
        (!peer_is_self(serve->peer) || strcmp(serve->user, publisher) != 0))
        return error_set(error, STATUS_PERMISSION_DENIED,
                         "only its publisher's user (%s), on the same host, may map a tensor",
                         publisher);
    return true;
}

static void fail_at(struct serve *serve, const struct error *error, const struct site *site,
                    enum stack_role role)
{
    struct verdict *verdict =
        verdict_new(error->status, site, role, bytes_of_string(error->message));
    serve_fail(serve, verdict);
    verdict_unref(verdict);
}

static void take(struct serve *serve, struct publication *publication)
{
    struct error error;
    if (!check_fit(serve, publication, &error)) {
        fail_at(serve, &error, &publication->site, ROLE_PUBLISHED);
        return;
    }
    serve_unpark(serve);
    serve->state = SERVE_MATCHED;
    serve->step = publication->step;
    serve->publication = publication;
    LIST_INSERT_HEAD(&publication->holders, serve, link_in_publication);
    serve->has_claim = mode_takes_share(serve->options.mode);
    publication->claims += serve->has_claim;
    if (serve->options.mode == MODE_RENEW)
        publication_renew(serve->rv, publication, serve->options.ttl);
    serve_advance(serve);
}

static void fail_as_absent(struct serve *serve, const struct publication *newer)
{
    struct diagnosis diagnosis;
    diagnose(serve->rv, serve->name, serve->step, serve->options.newest, &diagnosis);
    struct error *account = &diagnosis.account;
    if (newer)
        error_set(account, STATUS_NOT_FOUND, "the key has been published again since");
    if (serve->options.publication)
        error_prefix(account, "the reference is stale");
    else
        error_prefix(account, "\"%.*s\" step %" PRId64, BYTES_FORMAT(serve->name->text),
                     serve->step);
    fail_at(serve, account, diagnosis.site, diagnosis.role);
}

void serve_match(struct serve *serve)
{
    const struct read_options *options = &serve->options;
    struct publication *publication =
        options->newest ? find_newest(serve) : publication_find(serve->name, serve->step);
    bool is_stale =
        options->publication && (!publication || publication->number != options->publication);
    if (publication && !is_stale && can_use(serve, publication)) {
        take(serve, publication);
        return;
    }
    struct rule_search search = {.kinds = RULES_THAT_FAIL, .or_later = options->newest};
    struct rule *rule = publication ? NULL : rule_find(serve->rv, serve->name, serve->step, search);
    if (rule)
        serve_fail(serve, rule->verdict);
    else if (is_stale || options->no_wait)
        fail_as_absent(serve, is_stale ? publication : NULL);
    else
        park(serve);
}

void serves_wake(struct name *name, int64_t step)
{
    /* A request that fails as it is served returns its share, and the loops below go on with it. */
    if (name->is_waking)
        return;
    name->is_waking = true;
    struct ordered_node *next = ordered_at_or_after(&name->parked, step, 0);
    while (next && next->major == step) {
        struct serve *serve = ORDERED_OWNER(next, struct serve, parked);
        next = ordered_next(next);
        serve_match(serve);
        if (serve->state == SERVE_PARKED && serve->parked.minor & PLAIN_READER)
            break;
    }
    next = ordered_first(&name->parked_newest);
    while (next && next->major <= step) {
        struct serve *serve = ORDERED_OWNER(next, struct serve, parked);
        next = ordered_next(next);
        serve_match(serve);
    }
    name->is_waking = false;
}
