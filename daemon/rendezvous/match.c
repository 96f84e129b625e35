/* Finds a request's tensor, or parks the request until there is one. */
#include "daemon/rendezvous/removal.h"
#include "daemon/rendezvous/staging.h"

#include <inttypes.h>

/* Sorts plain readers last among a key's parked requests: once one of them finds nothing, so would
 * the rest, and a publish costs the same however many wait. */
#define PLAIN_READER (1ULL << 63)

#define DOOMED_STEPS_SKIPPED 16
#define SHARDS_SEARCHED 1024

/* A sweep over the requests that waited for a key when something changed there. */
struct wake {
    struct sweep sweep;
    struct name *name;
    int64_t step;
    uint64_t birth;
    /* What they get, even if it has left the table again by their turn. Either may be NULL. */
    struct publication *publication;
    struct cause *cause;

    bool is_at_newest;
    int64_t next_major;
    uint64_t next_minor;
};

static struct ordered_set *parking_of(const struct serve *serve)
{
    return serve->options.newest ? &serve->name->parked_newest : &serve->name->parked;
}

void serve_park(struct serve *serve)
{
    if (serve->state == SERVE_PARKED)
        return;
    bool is_plain = mode_takes_share(serve->options.mode) && !serve->options.publication &&
                    !serve->options.no_wait;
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

/* Behind very many doomed steps it gives up, and sets `must_wait`: their removal wakes the serve.
 */
static struct publication *find_newest(const struct serve *serve, bool *must_wait)
{
    int doomed = 0;
    struct ordered_node *node = ordered_last(&serve->name->publications);
    for (; node && node->major >= serve->step; node = ordered_previous(node)) {
        struct publication *publication = publication_of(node);
        if (publication_is_doomed(publication))
            *must_wait = ++doomed > DOOMED_STEPS_SKIPPED;
        else if (can_use(serve, publication))
            return publication;
        if (*must_wait)
            break;
    }
    return NULL;
}

static bool check_fit(const struct serve *serve, const struct publication *publication,
                      struct error *error)
{
    const struct tensor_meta *meta = &publication->meta;
    if (serve->selection && !meta->dead && serve->selection->end > publication_bytes(publication))
        return error_set(error, STATUS_OUT_OF_RANGE,
                         "the selection ends at byte %" PRIu64 ", but %s has %" PRIu64,
                         serve->selection->end, tensor_meta_text(meta).text, meta->bytes);
    const struct account *publisher = publication->site.caller->account;
    if (serve->options.mode == MODE_MAP &&
        (!peer_is_self(serve->peer) || serve->account != publisher))
        return error_set(error, STATUS_PERMISSION_DENIED,
                         "only its publisher's user (%s), on the same host, may map a tensor",
                         account_name(publisher));
    if (serve->options.mode == MODE_MAP && publication->gpu)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "the tensor is lent from GPU memory, which cannot be mapped: read a copy");
    return true;
}

static void fail_at(struct serve *serve, const struct error *error, const struct site *site,
                    enum stack_role role)
{
    struct cause *cause = cause_new(error->status, site, role, bytes_of_string(error->message));
    serve_fail(serve, cause);
    cause_unref(cause);
}

void serve_hold(struct serve *serve, struct publication *publication, bool has_claim)
{
    serve->state = SERVE_MATCHED;
    serve->step = publication->step;
    serve->peer->moving += mode_moves_bytes(serve->options.mode);
    publication_add_holder(publication, serve);
    serve->has_claim = has_claim;
    if (has_claim)
        publication_claim_share(publication);
}

static void take(struct serve *serve, struct publication *publication)
{
    if (publication->revocation) {
        serve_fail(serve, publication->revocation);
        return;
    }
    struct error error;
    if (!check_fit(serve, publication, &error)) {
        fail_at(serve, &error, &publication->site, ROLE_PUBLISHED);
        return;
    }
    serve_unpark(serve);
    serve_hold(serve, publication, mode_takes_share(serve->options.mode));
    if (serve->options.mode == MODE_RENEW)
        publication_renew(serve->rv, publication, serve->options.ttl);
    serve_advance(serve);
}

static void fail_as_absent(struct serve *serve, const struct publication *newer)
{
    struct diagnosis diagnosis;
    diagnose(serve, (struct bytes){0}, &diagnosis);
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

/* A plain read of a name that is published in shards would wait in vain. */
static bool fail_if_sharded(struct serve *serve)
{
    struct ordered_node *node = serve->name->shard_count ? ordered_last(&serve->name->news) : NULL;
    for (int seen = 0; node && seen < SHARDS_SEARCHED; seen++, node = ordered_previous(node)) {
        const struct publication *shard = publication_in_news(node);
        if (!shard->label.ranks || !serve_wants_step(serve, shard->step) ||
            publication_is_doomed(shard))
            continue;
        struct error error;
        error_set(&error, STATUS_FAILED_PRECONDITION,
                  "\"%.*s\" step %" PRId64 " " TENSOR_IS_IN_SHARDS ": pass its hosts as a list",
                  BYTES_FORMAT(serve->name->text), shard->step);
        fail_at(serve, &error, &shard->site, ROLE_PUBLISHED);
        return true;
    }
    return false;
}

static bool is_wanted(const struct serve *serve, const struct publication *publication)
{
    return publication && can_use(serve, publication) &&
           (!serve->options.publication || publication->number == serve->options.publication);
}

/* The failure of a key that came after the serve began to wait, and before `publication`. */
static struct cause *find_missed_cause(const struct serve *serve, const struct wake *wake,
                                       const struct publication *publication)
{
    uint64_t parked_at = serve->parked.minor & ~PLAIN_READER;
    uint64_t published_at = publication ? publication_birth(publication) : UINT64_MAX;
    if (wake->cause && parked_at < wake->birth && wake->birth < published_at)
        return wake->cause;
    return removal_cause_for(serve->rv, serve->name, serve->step, serve->options.newest, parked_at,
                             published_at);
}

/* `wake` is NULL for a new request. */
static void match(struct serve *serve, const struct wake *wake)
{
    const struct read_options *options = &serve->options;
    bool must_wait = false;
    struct publication *publication = options->newest
                                          ? find_newest(serve, &must_wait)
                                          : publication_find_live(serve->name, serve->step);
    if (options->mode == MODE_PEEK && options->publication && !is_wanted(serve, publication))
        publication =
            publication_find_lingering(serve->rv, serve->name, serve->step, options->publication)
                ?: publication;
    if (wake && (serve->parked.minor & ~PLAIN_READER) < wake->birth &&
        is_wanted(serve, wake->publication) && (!options->newest || !publication))
        publication = wake->publication;

    struct cause *cause = wake ? find_missed_cause(serve, wake, publication) : NULL;
    if (!cause && is_wanted(serve, publication)) {
        take(serve, publication);
        return;
    }
    if (!cause && !publication && !must_wait) {
        struct rule_search search = {.kinds = RULES_THAT_FAIL, .or_later = options->newest};
        const struct rule *rule = rule_find(serve->rv, serve->name, serve->step, search);
        cause = rule ? rule->cause : NULL;
    }
    bool is_stale =
        options->publication && (!publication || publication->number != options->publication);
    if (!cause && !publication && !must_wait && !is_stale && fail_if_sharded(serve))
        return;
    if (cause)
        serve_fail(serve, cause);
    else if (!must_wait && (is_stale || options->no_wait))
        fail_as_absent(serve, is_stale ? publication : NULL);
    else
        serve_park(serve);
}

void serve_match(struct serve *serve)
{
    match(serve, NULL);
}

static struct serve *next_to_wake(struct wake *wake)
{
    struct ordered_node *node = NULL;
    if (!wake->is_at_newest) {
        node = ordered_at_or_after(&wake->name->parked, wake->step, wake->next_minor);
        if (!node || node->major != wake->step) {
            wake->is_at_newest = true;
            wake->next_major = INT64_MIN;
            wake->next_minor = 0;
        }
    }
    if (wake->is_at_newest)
        node = ordered_at_or_after(&wake->name->parked_newest, wake->next_major, wake->next_minor);
    if (!node || node->major > wake->step)
        return NULL;
    wake->next_major = node->major;
    wake->next_minor = node->minor + 1;
    return ORDERED_OWNER(node, struct serve, parked);
}

static bool wake_one(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct wake *wake = (struct wake *)sweep;
    struct serve *serve = next_to_wake(wake);
    if (!serve)
        return false;
    if (!serve_catch_up(serve))
        return true;
    if (serve->options.mode == MODE_WATCH) {
        watch_look(serve);
        return true;
    }
    /* A request that fails as it is served returns its share, and this sweep goes on with it. */
    wake->name->is_waking = true;
    match(serve, wake);
    wake->name->is_waking = false;
    if (serve->state == SERVE_PARKED && serve->parked.minor & PLAIN_READER)
        wake->next_minor = UINT64_MAX;
    return true;
}

static void finish_wake(struct rendezvous *rv, struct sweep *sweep)
{
    struct wake *wake = (struct wake *)sweep;
    if (wake->publication)
        publication_unpin(rv, wake->publication);
    cause_unref(wake->cause);
    name_unref(rv, wake->name);
}

static bool has_waiting_requests(const struct name *name)
{
    return !ordered_is_empty(&name->parked) || !ordered_is_empty(&name->parked_newest);
}

static void start_wake(struct rendezvous *rv, struct wake wake)
{
    wake.sweep = (struct sweep){.step = wake_one, .finish = finish_wake};
    name_ref(wake.name);
    if (wake.publication)
        wake.publication->pins++;
    sweep_run_copy(rv, &wake.sweep, sizeof(wake));
}

void serves_wake(struct rendezvous *rv, struct name *name, int64_t step,
                 struct publication *published)
{
    if (has_waiting_requests(name) && !name->is_waking)
        start_wake(
            rv, (struct wake){
                    .name = name, .step = step, .birth = ++rv->sequence, .publication = published});
}

void serves_fail_waiting(struct rendezvous *rv, struct name *name, int64_t step,
                         struct cause *cause, uint64_t birth)
{
    if (has_waiting_requests(name))
        start_wake(rv, (struct wake){
                           .name = name, .step = step, .birth = birth, .cause = cause_ref(cause)});
}
