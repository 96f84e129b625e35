/* Records of keys that are gone, so that a late reader is told what became of its tensor. */
#include "daemon/rendezvous/table.h"

#include <stdlib.h>

static void record_free(struct rendezvous *rv, struct record *record)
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
    struct record *record;
    struct record *next;
    TAILQ_FOREACH_SAFE (record, &rv->history, link, next) {
        if (record->time + lifetime > time) {
            /* A little late, so that records go in batches and not one per wake-up. */
            timer_set(rv, timer, record->time + lifetime + lifetime / 8, forget_old_records);
            return;
        }
        record_free(rv, record);
    }
}

void history_add(struct rendezvous *rv, struct name *name, int64_t step, enum release_reason reason,
                 const char *user, const char *host)
{
    struct record *record = malloc(sizeof(*record) + strlen(user) + strlen(host) + 2);
    if (!record)
        return;
    record->name = name_ref(name);
    record->reason = reason;
    record->time = now(rv);
    char *after_user = stpcpy(record->user, user) + 1;
    record->host = memcpy(after_user, host, strlen(host) + 1);
    while (!ordered_insert(&name->records, &record->node, step, 0))
        record_free(rv, record_of(ordered_find(&name->records, step, 0)));
    TAILQ_INSERT_TAIL(&rv->history, record, link);
    rv->history_size++;

    if (!rv->history_timer.fire)
        timer_set(rv, &rv->history_timer, record->time + rv->settings->timeouts.history,
                  forget_old_records);
    history_trim(rv, (size_t)rv->settings->limits.history);
}

void history_forget(struct rendezvous *rv, struct name *name)
{
    for (struct record *record; (record = record_of(ordered_first(&name->records)));)
        record_free(rv, record);
}

void history_trim(struct rendezvous *rv, size_t records)
{
    struct record *next = TAILQ_FIRST(&rv->history);
    while (rv->history_size > records) {
        struct record *record = next;
        next = TAILQ_NEXT(record, link);
        record_free(rv, record);
    }
}
