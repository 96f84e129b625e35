/* Records of keys that are gone, so that a late reader is told what became of its tensor. */
#include "daemon/rendezvous/table.h"

#include <stdlib.h>

#define FORGOTTEN_AT_ONCE 64

static void gone_key_free(struct rendezvous *rv, struct gone_key *record)
{
    TAILQ_REMOVE(&rv->history, record, link);
    ordered_remove(&record->name->records, &record->node);
    name_unref(rv, record->name);
    rv->history_size--;
    free(record);
}

static void forget_old_records(struct rendezvous *rv, struct timer *timer)
{
    int64_t lifetime = rv->settings->timeouts.history;
    int64_t time = now(rv);
    struct gone_key *record;
    struct gone_key *next;
    int forgotten = 0;
    TAILQ_FOREACH_SAFE (record, &rv->history, link, next) {
        if (forgotten++ == FORGOTTEN_AT_ONCE) {
            timer_set(rv, timer, time, forget_old_records);
            return;
        }
        if (record->time + lifetime > time) {
            /* A little late, so that records go in batches and not one per wake-up. */
            timer_set(rv, timer, record->time + lifetime + lifetime / 8, forget_old_records);
            return;
        }
        gone_key_free(rv, record);
    }
}

void history_add(struct rendezvous *rv, struct name *name, int64_t step, enum release_reason reason,
                 int64_t time, const char *user, const char *host)
{
    struct gone_key *record = malloc(sizeof(*record) + strlen(user) + strlen(host) + 2);
    if (!record)
        return;
    record->name = name_ref(name);
    record->reason = reason;
    record->time = time;
    char *after_user = stpcpy(record->user, user) + 1;
    record->host = memcpy(after_user, host, strlen(host) + 1);
    while (!ordered_insert(&name->records, &record->node, step, 0))
        gone_key_free(rv, gone_key_of(ordered_find(&name->records, step, 0)));
    TAILQ_INSERT_TAIL(&rv->history, record, link);
    rv->history_size++;

    if (!rv->history_timer.fire)
        timer_set(rv, &rv->history_timer, record->time + rv->settings->timeouts.history,
                  forget_old_records);
    history_trim(rv, (size_t)rv->settings->limits.history, 2);
}

bool history_forget_one(struct rendezvous *rv, struct name *name)
{
    struct gone_key *record = gone_key_of(ordered_first(&name->records));
    if (record)
        gone_key_free(rv, record);
    return record != NULL;
}

void history_trim(struct rendezvous *rv, size_t records, size_t most)
{
    struct gone_key *next = TAILQ_FIRST(&rv->history);
    while (rv->history_size > records && most--) {
        struct gone_key *record = next;
        next = TAILQ_NEXT(record, link);
        gone_key_free(rv, record);
    }
}
