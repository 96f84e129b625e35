/* What control.c makes and traffic.c uses. */
#pragma once

#include "common/util.h"

#include <infiniband/verbs.h>
#include <pthread.h>
#include <sys/queue.h>

#define OBJECTS_MAX 65536

struct costless_channel {
    struct ibv_comp_channel verbs; /* its descriptor is an eventfd that counts `due` */
    TAILQ_HEAD(, costless_queue) due;
};

struct costless_queue {
    struct ibv_cq verbs;
    bool is_armed, is_due;
    TAILQ_ENTRY(costless_queue) link;
    unsigned mask, pushed, polled;
    struct ibv_wc entries[];
};

struct costless_pair {
    struct ibv_qp verbs;
    uint32_t peer;
    unsigned mask, receives_posted, receives_used;
    uint64_t receive_ids[];
};

struct costless_registration {
    struct ibv_mr verbs;
    uint64_t iova;
    bool is_written;
};

/* Queue pairs by number and registrations by key. The lock guards these and the channels. */
extern void *costless_objects[OBJECTS_MAX];
extern pthread_mutex_t costless_lock;

extern const struct ibv_context_ops costless_traffic;

/* Needs the lock. */
void costless_take_event(struct costless_queue *queue);
