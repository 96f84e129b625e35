/* A publication's life: admitted, listed, claimed by readers, ended, released. */
#include "common/text.h"
#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/removal.h"
#include "daemon/rendezvous/staging.h"

#include <inttypes.h>
#include <stdlib.h>

#define HIGHER_STEPS_COUNTED 1024

static void list(struct rendezvous *rv, struct publication *publication);

static void shelve(struct publication *publication)
{
    enum shelf shelf = SHELF_STEPS;
    if (publication_is_item(publication))
        shelf = publication_has_free_share(publication) ? SHELF_ITEMS : SHELF_CLAIMED_ITEMS;
    ordered_insert(&publication->base->news, &publication->in_news, shelf, publication->number);
}

static void shelve_again(struct publication *publication)
{
    if (publication->state != PUBLICATION_LISTED || !publication_is_item(publication))
        return;
    ordered_remove(&publication->base->news, &publication->in_news);
    shelve(publication);
}

static void wake_watchers(struct rendezvous *rv, const struct publication *publication)
{
    if (publication->base != publication->name)
        serves_wake(rv, publication->base, publication->step, NULL);
}

static void destroy(struct rendezvous *rv, struct publication *publication)
{
    struct caller *caller = publication->site.caller;
    timer_clear(rv, &publication->timer);
    if (publication->is_lingering)
        ordered_remove(&rv->lingering, &publication->in_news);
    gpu_loan_free(publication->gpu);
    rv->io->free_ranges(publication->ranges);
    bookkeeping_refund(caller->account, &publication->charged);
    usage_remove_tensor(caller->account, publication->usage, publication->meta.bytes);
    usage_unref(caller->account, publication->usage);
    name_unref(rv, publication->name);
    name_unref(rv, publication->base);
    cause_unref(publication->revocation);
    ordered_remove(&caller->publications, &publication->in_caller);
    caller_unref(caller);
    spares_put(&rv->spare_publications, publication,
               sizeof(*publication) + publication->user_data.size);
}

static void release_if_unused(struct rendezvous *rv, struct publication *publication)
{
    if (publication->state != PUBLICATION_ENDED || publication->holder_count || publication->pins)
        return;
    rv->io->released(publication->site.caller, publication->tag, publication->reason,
                     publication->is_snapshot);
    destroy(rv, publication);
}

void publication_unpin(struct rendezvous *rv, struct publication *publication)
{
    publication->pins--;
    release_if_unused(rv, publication);
}

void publication_add_holder(struct publication *publication, struct serve *serve)
{
    serve->publication = publication;
    serve->ranges = publication->ranges;
    LIST_INSERT_HEAD(&publication->holders, serve, link_in_publication);
    publication->holder_count++;
}

void publication_remove_holder(struct rendezvous *rv, struct serve *serve)
{
    struct publication *publication = serve->publication;
    serve->publication = NULL;
    LIST_REMOVE(serve, link_in_publication);
    publication->holder_count--;
    if (serve->ranges == publication->old_ranges && --publication->old_range_holders == 0) {
        rv->io->free_ranges(publication->old_ranges);
        publication->old_ranges = NULL;
    }
    release_if_unused(rv, publication);
}

static struct failure failure_of(struct rendezvous *rv, const struct publication *publication,
                                 enum status status, const char *message, const char *phase)
{
    return (struct failure){
        .status = status,
        .message = bytes_of_string(message),
        .key = name_key(publication->name, publication->step),
        .meta = &publication->meta,
        .source = rv->settings->name,
        .phase = phase,
        .waited = now(rv) - publication->since,
        .producer = bytes_of_string(publication->site.caller->user),
    };
}

static void refuse_successor(struct rendezvous *rv, struct publication *publication,
                             enum status status, const char *message)
{
    struct publication *successor = publication->successor;
    if (!successor)
        return;
    publication->successor = NULL;
    struct failure failure = failure_of(rv, successor, status, message, "publishing");
    rv->io->done(successor->site.caller, successor->tag, &(struct outcome){.failure = &failure});
    destroy(rv, successor);
}

/* Holders keep it, and reads in flight go on. */
static void unlist(struct rendezvous *rv, struct publication *publication,
                   enum release_reason reason, const char *user, const char *host)
{
    struct name *name = publication->name;
    ordered_remove(&name->publications, &publication->node);
    name->publication_count--;
    ordered_remove(&publication->base->news, &publication->in_news);
    publication->base->shard_count -= publication->label.ranks != 0;
    publication->state = PUBLICATION_ENDED;
    publication->reason = reason;
    history_add(rv, name, publication->step, reason, now(rv), user, host);

    struct publication *successor = publication->successor;
    publication->successor = NULL;
    if (successor)
        list(rv, successor);
    else
        serves_wake(rv, name, publication->step, NULL);
}

struct revocation {
    struct sweep sweep;
    struct publication *publication;
};

static bool revoke_one_holder(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct publication *publication = ((struct revocation *)sweep)->publication;
    struct serve *serve = LIST_FIRST(&publication->holders);
    if (!serve)
        return false;
    LIST_REMOVE(serve, link_in_publication);
    LIST_INSERT_HEAD(&publication->revoked_holders, serve, link_in_publication);
    serve_revoke(serve);
    return true;
}

static void finish_revocation(struct rendezvous *rv, struct sweep *sweep)
{
    publication_unpin(rv, ((struct revocation *)sweep)->publication);
}

static void fail_readers(struct rendezvous *rv, struct publication *publication,
                         struct cause *cause)
{
    if (!publication->revocation)
        publication->revocation = cause_ref(cause);
    if (!publication->holder_count) {
        release_if_unused(rv, publication);
        return;
    }
    publication->pins++;
    struct revocation revocation = {{.step = revoke_one_holder, .finish = finish_revocation},
                                    publication};
    sweep_run_copy(rv, &revocation.sweep, sizeof(revocation));
}

void publication_revoke(struct rendezvous *rv, struct publication *publication,
                        enum release_reason reason, struct cause *cause)
{
    refuse_successor(rv, publication, STATUS_ABORTED, cause->message);
    unlist(rv, publication, reason, "", "");
    fail_readers(rv, publication, cause);
}

void publication_linger(struct rendezvous *rv, struct publication *publication)
{
    publication->is_lingering =
        ordered_insert(&rv->lingering, &publication->in_news, 0, publication->number);
}

struct publication *publication_find_lingering(struct rendezvous *rv, struct name *name,
                                               int64_t step, uint64_t number)
{
    struct publication *publication = publication_find(name, step);
    if (!publication || publication->number != number || publication_is_being_revoked(publication))
        publication = publication_in_news(ordered_find(&rv->lingering, 0, number));
    return publication && publication->name == name && publication->step == step &&
                   publication->claims && !publication->revocation
               ? publication
               : NULL;
}

static void let_reads_finish(struct rendezvous *rv, struct publication *publication)
{
    unlist(rv, publication, RELEASE_DROPPED, "", "");
    if (publication->claims)
        publication_linger(rv, publication);
    release_if_unused(rv, publication);
}

void publication_evict(struct rendezvous *rv, struct publication *publication)
{
    refuse_successor(rv, publication, STATUS_ABORTED, "newer steps have replaced this one");
    let_reads_finish(rv, publication);
}

static void lose_gpu_memory(struct rendezvous *rv, struct publication *publication)
{
    const struct caller *lender = publication->site.caller;
    struct error why;
    error_set(&why, STATUS_ABORTED,
              "the tensor was lent from GPU memory, and its lender, %s (pid %" PRIu32 "), %s",
              lender->process, lender->pid, lender->how_gone);
    struct cause *cause =
        cause_new(why.status, &publication->site, ROLE_PUBLISHED, bytes_of_string(why.message));
    if (publication->state == PUBLICATION_LISTED)
        unlist(rv, publication, RELEASE_DROPPED, "", "");
    fail_readers(rv, publication, cause);
    cause_unref(cause);
}

void publication_orphan(struct rendezvous *rv, struct publication *publication)
{
    if (!publication->dies_with_caller)
        return;
    if (publication->state == PUBLICATION_WAITING) {
        refuse_successor(rv, publication_find(publication->name, publication->step),
                         STATUS_CANCELLED, "its publisher has gone");
    } else if (publication->gpu) {
        lose_gpu_memory(rv, publication);
    } else if (publication->state == PUBLICATION_LISTED) {
        let_reads_finish(rv, publication);
    }
}

static void expire(struct rendezvous *rv, struct timer *timer)
{
    struct publication *publication = CONTAINER_OF(timer, struct publication, timer);
    struct error why;
    error_set(&why, STATUS_ABORTED, "the tensor expired unread after %s",
              text_of_duration(now(rv) - publication->since).text);
    if (publication->state == PUBLICATION_LISTED) {
        bool is_unread =
            publication->keep ? !publication->was_read : publication_has_free_share(publication);
        if (is_unread && !publication_is_doomed(publication)) {
            struct failure failure = failure_of(rv, publication, STATUS_DEADLINE_EXCEEDED,
                                                why.message, "waiting for a reader");
            failure.producer_stack =
                site_describe(rv, &publication->site, ROLE_PUBLISHED, NO_ORIGIN, NULL);
            rv->io->report(rv->host, &failure);
            bytes_free(&failure.producer_stack);
        }
        unlist(rv, publication, RELEASE_EXPIRED, "", "");
    }
    struct cause *cause =
        cause_new(why.status, &publication->site, ROLE_PUBLISHED, bytes_of_string(why.message));
    fail_readers(rv, publication, cause);
    cause_unref(cause);
}

void publication_renew(struct rendezvous *rv, struct publication *publication, int64_t ttl)
{
    timer_set(rv, &publication->timer, now(rv) + ttl_of(rv, ttl ? ttl : publication->ttl), expire);
}

static void keep_highest_steps(struct rendezvous *rv, const struct publication *publication)
{
    struct name *name = publication->name;
    if (name->publication_count <= publication->keep_last)
        return;
    /* The usual case, one step too many, must not cost a walk over those that stay. */
    struct account *owner = publication->site.caller->account;
    struct publication *lowest = publication_of(ordered_first(&name->publications));
    if (name->publication_count - 1 == publication->keep_last && !owner->removal_count &&
        lowest->site.caller->account == owner) {
        publication_evict(rv, lowest);
        return;
    }
    struct tensor_key key = name_key(name, 0);
    removal_start(rv, &key,
                  &(struct removal_order){.kind = REMOVAL_EVICT,
                                          .owner = owner,
                                          .first_step = INT64_MIN,
                                          .last_step = INT64_MAX,
                                          .spared_steps = publication->keep_last});
}

static bool is_below_kept_steps(struct publication *publication)
{
    uint32_t higher = 0;
    struct ordered_node *node = &publication->node;
    for (int seen = 0; seen < HIGHER_STEPS_COUNTED && (node = ordered_next(node)); seen++)
        if (!publication_is_doomed(publication_of(node)) && ++higher == publication->keep_last)
            return true;
    return false;
}

static bool is_of_earlier_run(struct ordered_node *node, const struct publication *shard)
{
    const struct publication *other = publication_in_news(node);
    return other && other->label.ranks && other->label.run != shard->label.run &&
           same_user(&other->site, &shard->site) && !publication_is_doomed(other);
}

/* What an earlier run has left is the name's oldest shard, or else came just before this one. */
static void evict_earlier_runs(struct rendezvous *rv, struct publication *shard)
{
    if (!is_of_earlier_run(ordered_at_or_after(&shard->base->news, SHELF_STEPS, 0), shard) &&
        !is_of_earlier_run(ordered_previous(&shard->in_news), shard))
        return;
    struct tensor_key key = name_key(shard->base, 0);
    removal_start(rv, &key,
                  &(struct removal_order){.kind = REMOVAL_EVICT,
                                          .reach = REACH_OTHER_RUNS,
                                          .owner = shard->site.caller->account,
                                          .first_step = INT64_MIN,
                                          .last_step = INT64_MAX,
                                          .spared_run = shard->label.run});
}

bool publication_insert(struct publication *publication)
{
    publication->state = PUBLICATION_LISTED;
    publication->name->publication_count++;
    publication->base->shard_count += publication->label.ranks != 0;
    shelve(publication);
    return ordered_insert(&publication->name->publications, &publication->node, publication->step,
                          0);
}

static void trace(struct rendezvous *rv, const struct publication *publication)
{
    struct account *account = publication->site.caller->account;
    if (account->recorders)
        rv->io->trace(account, &(struct traced){
                                   .kind = TRACED_PUBLISH,
                                   .site = &publication->site,
                                   .key = name_key(publication->name, publication->step),
                                   .start = publication->since - publication->snapshot_time,
                                   .bytes = publication->meta.bytes,
                                   .snapshot_time = publication->snapshot_time,
                               });
}

static void list(struct rendezvous *rv, struct publication *publication)
{
    struct name *name = publication->name;
    publication->number = ++rv->last_publication;
    publication_insert(publication);
    timer_set(rv, &publication->timer, publication->since + publication->ttl, expire);
    rv->counters->publishes++;
    trace(rv, publication);
    publication->base->last_publisher = publication->site.caller->number;
    publication->site.caller->has_transferred = true;
    serves_wake(rv, name, publication->step, publication);
    bool is_evicted = publication->keep_last && is_below_kept_steps(publication);
    if (!is_evicted)
        wake_watchers(rv, publication);
    rv->io->done(publication->site.caller, publication->tag,
                 &(struct outcome){.publication = publication->number, .is_evicted = is_evicted});
    if (publication->keep_last && publication->label.ranks)
        evict_earlier_runs(rv, publication);
    if (publication->keep_last)
        keep_highest_steps(rv, publication);
}

void publication_claim_share(struct publication *publication)
{
    publication->claims++;
    shelve_again(publication);
}

void publication_use_share(struct rendezvous *rv, struct publication *publication, bool was_read,
                           const char *user, const char *host)
{
    publication->claims--;
    publication->was_read |= was_read;
    if (!publication->keep && --publication->readers_left == 0 &&
        publication->state == PUBLICATION_LISTED)
        unlist(rv, publication, publication->was_read ? RELEASE_READ : RELEASE_DECLINED, user,
               host);
}

void publication_return_share(struct rendezvous *rv, struct publication *publication)
{
    publication->claims--;
    if (publication->state != PUBLICATION_LISTED)
        return;
    refuse_successor(rv, publication, STATUS_ALREADY_EXISTS,
                     "the key is already published: its reader gave it back");
    shelve_again(publication);
    serves_wake(rv, publication->name, publication->step, NULL);
    wake_watchers(rv, publication);
}

static void give_up_waiting(struct rendezvous *rv, struct timer *timer)
{
    struct publication *waiting = CONTAINER_OF(timer, struct publication, timer);
    refuse_successor(rv, publication_find(waiting->name, waiting->step), STATUS_ALREADY_EXISTS,
                     "the key is already published, and its reader has not finished with it");
}

void publication_set_timer(struct rendezvous *rv, struct publication *publication, int64_t time)
{
    timer_set(rv, &publication->timer, time,
              publication->state == PUBLICATION_WAITING ? give_up_waiting : expire);
}

static size_t footprint_of(const struct publish_request *request)
{
    return range_list_footprint(request->ranges) + request->user_data.size;
}

static bool check_ranges(const struct rendezvous *rv, const struct publish_request *request,
                         struct error *error)
{
    const struct range_list *ranges = request->ranges;
    if (ranges->is_on_gpu && !request->is_on_gpu)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "its ranges are in a dma-buf, but it is no loan of GPU memory");
    if (request->is_on_gpu && !ranges->count) {
        if (rv->settings->gpu.direct == GPU_DIRECT_REQUIRED && request->meta->bytes)
            return error_set(error, STATUS_FAILED_PRECONDITION,
                             "%s has gpu.direct = required, but this GPU memory is not exported",
                             rv->settings->name);
        return (request->meta->bytes <= INT64_MAX &&
                request->annex_bytes <= INT64_MAX - request->meta->bytes) ||
               error_set(error, STATUS_INVALID_ARGUMENT, "the annex is too large");
    }
    return (ranges->bytes >= request->annex_bytes &&
            ranges->bytes - request->annex_bytes == request->meta->bytes) ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "%s has %" PRIu64 " bytes, but its ranges hold %" PRIu64,
                     tensor_meta_text(request->meta).text, request->meta->bytes, ranges->bytes);
}

static bool check_request(struct rendezvous *rv, const struct account *account,
                          const struct publish_request *request, struct error *error)
{
    if (rv->counters->draining)
        return error_set(error, STATUS_UNAVAILABLE,
                         "%s is draining, and takes no publish until `tensorctl drain --cancel`",
                         rv->settings->name);
    if (!check_ranges(rv, request, error))
        return false;
    if (request->user_data.size > TENSOR_USER_DATA_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the caller's metadata has %zu bytes; the limit is %d",
                         request->user_data.size, TENSOR_USER_DATA_MAX);
    return table_check_room(rv, account, error) &&
           bookkeeping_check(account, footprint_of(request), error);
}

static bool check_label(const struct tensor_key *key, const struct publish_request *request,
                        struct error *error)
{
    const struct label *label = &request->label;
    if (!label->member_of && !label->ranks)
        return true;
    if (!label->member_of || label->member_of >= key->name.size ||
        key->name.data[label->member_of] != '/')
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a member's name is another name, a slash, and more");
    return label->ranks || (!request->keep && request->readers <= 1) ||
           error_set(error, STATUS_INVALID_ARGUMENT, "an item of a queue is for one reader");
}

static bool check_key_is_free(struct rendezvous *rv, const struct publication *wanted,
                              const struct publication *present, struct error *error)
{
    struct name *name = wanted->name;
    if (present && (publication_has_free_share(present) || present->successor))
        return error_set(error, STATUS_ALREADY_EXISTS,
                         "\"%.*s\" step %" PRId64 " is already published, by %s (pid %" PRIu32 ")",
                         BYTES_FORMAT(name->text), wanted->step, present->site.caller->process,
                         present->site.caller->pid);
    struct rule_search search = {
        .kinds = RULES(RULE_FAILURE) | (publication_is_item(wanted) ? 0 : RULES(RULE_ABORT)),
        .owner = &wanted->site,
    };
    const struct rule *rule = rule_find(rv, name, wanted->step, search);
    if (!rule)
        return true;
    bool is_abort = rule->kind == RULE_ABORT;
    return error_set(error, is_abort ? STATUS_ABORTED : STATUS_ALREADY_EXISTS,
                     "\"%.*s\" step %" PRId64 " was %s (%s): %s it to publish again",
                     BYTES_FORMAT(name->text), wanted->step, is_abort ? "aborted" : "failed",
                     rule->cause->message, is_abort ? "clear" : "drop");
}

struct publication *publication_new(struct rendezvous *rv, const struct call *call,
                                    const struct publish_request *request)
{
    struct account *account = call->site.caller->account;
    struct publication *publication =
        spares_take(&rv->spare_publications, sizeof(*publication) + request->user_data.size);
    struct gpu_loan *gpu =
        request->is_on_gpu
            ? gpu_loan_new(request->meta->bytes + request->annex_bytes, request->gpu_is_busy)
            : NULL;
    struct name *name =
        publication && (gpu || !request->is_on_gpu) ? name_hold(rv, &call->key) : NULL;
    struct tensor_key base_key = {
        call->key.space, {call->key.name.data, request->label.member_of}, 0};
    struct name *base = NULL;
    if (name)
        base = request->label.member_of ? name_hold(rv, &base_key) : name_ref(name);
    struct space_usage *usage = base ? usage_hold(account, call->key.space) : NULL;
    if (!usage) {
        name_unref(rv, base);
        name_unref(rv, name);
        gpu_loan_free(gpu);
        free(publication);
        return NULL;
    }
    memset(publication, 0, offsetof(struct publication, meta));
    memcpy(&publication->meta, request->meta, tensor_meta_size(request->meta));
    if (request->user_data.size)
        publication->user_data = (struct bytes){
            memcpy(publication + 1, request->user_data.data, request->user_data.size),
            request->user_data.size};
    publication->name = name;
    publication->base = base;
    publication->label = request->label;
    publication->usage = usage;
    publication->step = call->key.step;
    publication->keep_last = request->keep_last;
    publication->keep = request->keep;
    publication->readers_left = MAX(request->readers, 1);
    publication->ttl = ttl_of(rv, request->ttl);
    publication->since = now(rv);
    publication->site = site_hold(call->site);
    ordered_insert(&call->site.caller->publications, &publication->in_caller, 0, ++rv->sequence);
    publication->tag = call->tag;
    publication->dies_with_caller = request->dies_with_caller || gpu;
    publication->gpu = gpu;
    publication->is_snapshot = request->is_snapshot;
    publication->has_checksum = request->has_checksum;
    publication->checksum = request->checksum;
    publication->ranges = request->ranges;
    publication->snapshot_time = request->snapshot_time;
    usage_add_tensor(account, usage, request->meta->bytes);
    bookkeeping_add(account, &publication->charged, footprint_of(request));
    return publication;
}

bool rendezvous_publish(struct rendezvous *rv, const struct call *call,
                        const struct publish_request *request, struct error *error)
{
    struct call admitted = *call;
    bool is_valid = call_admit(rv->settings, call, false, &admitted.key, error) &&
                    check_label(&admitted.key, request, error) &&
                    check_request(rv, call->site.caller->account, request, error);
    struct publication *publication = is_valid ? publication_new(rv, &admitted, request) : NULL;
    if (!publication) {
        rv->io->free_ranges(request->ranges);
        return is_valid ? error_no_memory(error) : false;
    }

    publication_remove_if_doomed(rv, publication->name, publication->step);
    struct publication *present = publication_find(publication->name, publication->step);
    if (!check_key_is_free(rv, publication, present, error)) {
        destroy(rv, publication);
        return false;
    }
    if (present) {
        present->successor = publication;
        publication_set_timer(rv, publication, publication->since + rv->settings->timeouts.receive);
    } else {
        list(rv, publication);
    }
    return true;
}
