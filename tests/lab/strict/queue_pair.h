/* The record of a reliable queue pair. */
#pragma once

#include "tests/lab/strict/completions.h"
#include "tests/lab/strict/memory.h"

/* Soft-RoCE gets each request's serial number as its wr_id, and the program's waits in `ids`. */
struct work_queue {
    struct strict_pair *pair;
    struct completion_queue *completions;
    LIST_ENTRY(work_queue) link;
    uint32_t size;
    uint64_t posted, retired;
    uint64_t *ids;
};

struct strict_pair {
    struct ibv_qp *verbs;
    struct domain *domain;
    struct ibv_mr *charge;
    struct ibv_qp_cap granted;
    struct work_queue sends, receives;
    enum ibv_qp_state state;
    bool signals_all, outside_partition, loses_packets;

    /* Work that was posted, and that Soft-RoCE has not seen yet. */
    struct ibv_send_wr *held, **held_end;
    int64_t release_time;
    LIST_ENTRY(strict_pair) holding_link;
};
