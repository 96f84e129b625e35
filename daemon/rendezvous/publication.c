/* A publication's life: admitted, listed, claimed by readers, ended, released. */
#include "common/text.h"
#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/serve.h"

#include <inttypes.h>
#include <stdlib.h>

static void list(struct rendezvous *rv, struct publication *publication);

static void destroy(struct rendezvous *rv, struct publication *publication)
{
    timer_clear(rv, &publication->timer);
    rv->io->free_ranges(publication->ranges);
    bookkeeping_refund(rv, &publication->charged);
    name_unref(rv, publication->name);
    ordered_remove(&publication->site.caller->publications, &publication->in_caller);
    caller_unref(publication->site.caller);
    rv->counters->tensors--;
    free(publication);
}

void publication_release_if_unused(struct rendezvous *rv, struct publication *publication)
{
    if (publication->state != PUBLICATION_ENDED || !LIST_EMPTY(&publication->holders))
        return;
    rv->io->released(publication->site.caller, publication->tag, publication->reason,
                     publication->is_snapshot);
    destroy(rv, publication);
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
    publication->state = PUBLICATION_ENDED;
    publication->reason = reason;
    history_add(rv, name, publication->step, reason, user, host);

    struct publication *successor = publication->successor;
    publication->successor = NULL;
    if (successor)
        list(rv, successor);
    else
        serves_wake(name, publication->step);
}

static void fail_readers(struct rendezvous *rv, struct publication *publication,
                         struct verdict *verdict)
{
    /* A holder of our own, so that the last reader's leaving does not free it under the loop. */
    struct serve placeholder;
    struct serve *next = LIST_FIRST(&publication->holders);
    LIST_INSERT_HEAD(&publication->holders, &placeholder, link_in_publication);
    for (struct serve *serve; (serve = next);) {
        next = LIST_NEXT(serve, link_in_publication);
        serve_revoke(serve, verdict);
    }
    LIST_REMOVE(&placeholder, link_in_publication);
    publication_release_if_unused(rv, publication);
}

void publication_revoke(struct rendezvous *rv, struct publication *publication,
                        enum release_reason reason, struct verdict *verdict)
{
    refuse_successor(rv, publication, STATUS_ABORTED, verdict->message);
    unlist(rv, publication, reason, "", "");
    fail_readers(rv, publication, verdict);
}

void publication_orphan(struct rendezvous *rv, struct publication *publication)
{
    if (!publication->dies_with_caller)
        return;
    if (publication->state == PUBLICATION_WAITING) {
        refuse_successor(rv, publication_find(publication->name, publication->step),
                         STATUS_CANCELLED, "its publisher has gone");
    } else if (publication->state == PUBLICATION_LISTED) {
        /* Reads in flight still finish, as for an evicted step. */
        unlist(rv, publication, RELEASE_DROPPED, "", "");
        publication_release_if_unused(rv, publication);
    }
}

static void expire(struct rendezvous *rv, struct timer *timer)
{
    struct publication *publication = CONTAINER_OF(timer, struct publication, timer);
    struct error why;
    error_set(&why, STATUS_ABORTED, "the tensor expired unread after %s",
              text_of_duration(now(rv) - publication->since).text);
    if (publication->state == PUBLICATION_LISTED) {
        if (publication->keep ? !publication->was_read : publication_has_free_share(publication)) {
            struct failure failure = failure_of(rv, publication, STATUS_DEADLINE_EXCEEDED,
                                                why.message, "waiting for a reader");
            failure.producer_stack = site_describe(rv, &publication->site, ROLE_PUBLISHED, NULL);
            rv->io->report(rv->host, &failure);
            bytes_free(&failure.producer_stack);
        }
        unlist(rv, publication, RELEASE_EXPIRED, "", "");
    }
    struct verdict *verdict =
        verdict_new(why.status, &publication->site, ROLE_PUBLISHED, bytes_of_string(why.message));
    fail_readers(rv, publication, verdict);
    verdict_unref(verdict);
}

void publication_renew(struct rendezvous *rv, struct publication *publication, int64_t ttl)
{
    timer_set(rv, &publication->timer, now(rv) + (ttl ? ttl : publication->ttl), expire);
}

/* Evicted steps only leave the table: a reader that has begun one still gets it whole. */
static void keep_highest_steps(struct rendezvous *rv, struct name *name, struct site owner,
                               size_t count)
{
    while (name->publication_count > count) {
        struct publication *oldest = publication_of(ordered_first(&name->publications));
        if (!same_user(&oldest->site, &owner))
            return;
        refuse_successor(rv, oldest, STATUS_ABORTED, "newer steps have replaced this one");
        unlist(rv, oldest, RELEASE_DROPPED, "", "");
        publication_release_if_unused(rv, oldest);
    }
}

static void list(struct rendezvous *rv, struct publication *publication)
{
    struct name *name = publication->name;
    publication->state = PUBLICATION_LISTED;
    publication->number = ++rv->last_publication;
    ordered_insert(&name->publications, &publication->node, publication->step, 0);
    name->publication_count++;
    timer_set(rv, &publication->timer, publication->since + publication->ttl, expire);
    rv->counters->publishes++;
    serves_wake(name, publication->step);
    rv->io->done(publication->site.caller, publication->tag,
                 &(struct outcome){.publication = publication->number});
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
    serves_wake(publication->name, publication->step);
}

static void give_up_waiting(struct rendezvous *rv, struct timer *timer)
{
    struct publication *waiting = CONTAINER_OF(timer, struct publication, timer);
    refuse_successor(rv, publication_find(waiting->name, waiting->step), STATUS_ALREADY_EXISTS,
                     "the key is already published, and its reader has not finished with it");
}

static bool check_request(struct rendezvous *rv, const struct publish_request *request,
                          struct error *error)
{
    if (request->ranges->bytes != request->meta->bytes)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s has %" PRIu64 " bytes, but its ranges hold %" PRIu64,
                         tensor_meta_text(request->meta).text, request->meta->bytes,
                         request->ranges->bytes);
    if (request->user_data.size > TENSOR_USER_DATA_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the caller's metadata has %zu bytes; the limit is %d",
                         request->user_data.size, TENSOR_USER_DATA_MAX);
    return limit_check(rv->counters->tensors, rv->settings->limits.tensors, "tensors", error);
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
        .kinds = RULES(RULE_FAILURE) | RULES(RULE_ABORT),
        .owner = &wanted->site,
    };
    const struct rule *rule = rule_find(rv, name, wanted->step, search);
    if (!rule)
        return true;
    bool is_abort = rule->kind == RULE_ABORT;
    return error_set(error, is_abort ? STATUS_ABORTED : STATUS_ALREADY_EXISTS,
                     "\"%.*s\" step %" PRId64 " was %s (%s): %s it to publish again",
                     BYTES_FORMAT(name->text), wanted->step, is_abort ? "aborted" : "failed",
                     rule->verdict->message, is_abort ? "clear" : "drop");
}

static struct publication *publication_new(struct rendezvous *rv, const struct call *call,
                                           const struct publish_request *request)
{
    struct publication *publication = malloc(sizeof(*publication) + request->user_data.size);
    if (!publication)
        return NULL;
    memset(publication, 0, offsetof(struct publication, meta));
    memcpy(&publication->meta, request->meta, tensor_meta_size(request->meta));
    if (request->user_data.size)
        publication->user_data = (struct bytes){
            memcpy(publication + 1, request->user_data.data, request->user_data.size),
            request->user_data.size};
    publication->step = call->key.step;
    publication->keep = request->keep;
    publication->readers_left = MAX(request->readers, 1);
    publication->ttl = request->ttl ? request->ttl : rv->settings->timeouts.ttl;
    publication->since = now(rv);
    publication->site = site_hold(call->site);
    ordered_insert(&call->site.caller->publications, &publication->in_caller, 0, ++rv->sequence);
    publication->tag = call->tag;
    publication->dies_with_caller = request->dies_with_caller;
    publication->is_snapshot = request->is_snapshot;
    publication->has_checksum = request->has_checksum;
    publication->checksum = request->checksum;
    publication->ranges = request->ranges;
    rv->counters->tensors++;
    return publication;
}

bool rendezvous_publish(struct rendezvous *rv, const struct call *call,
                        const struct publish_request *request, struct error *error)
{
    struct tensor_key key;
    bool is_valid =
        call_admit(rv->settings, call, false, &key, error) && check_request(rv, request, error);
    struct publication *publication = is_valid ? publication_new(rv, call, request) : NULL;
    if (!publication) {
        rv->io->free_ranges(request->ranges);
        return is_valid ? error_no_memory(error) : false;
    }

    struct name *name = publication->name = name_hold(rv, &key);
    struct publication *present = name ? publication_find(name, key.step) : NULL;
    size_t size = range_list_footprint(request->ranges) + request->user_data.size;
    if (!name || !bookkeeping_charge(rv, &publication->charged, size, error) ||
        !check_key_is_free(rv, publication, present, error)) {
        destroy(rv, publication);
        return name ? false : error_no_memory(error);
    }

    if (present) {
        present->successor = publication;
        timer_set(rv, &publication->timer, publication->since + rv->settings->timeouts.receive,
                  give_up_waiting);
        return true;
    }
    list(rv, publication);
    if (request->keep_last)
        keep_highest_steps(rv, name, call->site, request->keep_last);
    return true;
}
