/* Completion queues, their channels and their events. */
#pragma once

#include "tests/lab/strict/adapter.h"

#include <sys/queue.h>

struct completion_queue {
    struct ibv_cq *verbs;
    struct adapter *adapter;
    struct channel *channel;
    struct ibv_mr *charge;
    LIST_HEAD(, work_queue) work_queues;
    /* Posted work that is not yet retired. After an error, all of it completes at once. */
    unsigned outstanding;

    /* An entry that was taken from Soft-RoCE only to see whether there is one. */
    struct ibv_wc peeked;
    bool has_peeked;

    bool was_armed, arms_in_next_poll, solicited_only;
    bool event_due; /* one of the layer's own */
    TAILQ_ENTRY(completion_queue) due_link;
    unsigned unacknowledged;
};

int completions_poll(struct ibv_cq *cq, int room, struct ibv_wc *entries);
int completions_arm(struct ibv_cq *cq, int solicited_only);
