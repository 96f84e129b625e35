/* What each kind of adapter reports, and how large it makes a queue pair. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

struct profile {
    const char *name;
    const char *device_prefix;
    uint32_t vendor, part;
    bool infiniband;
    uint8_t speed; /* as in ibv_port_attr, for each of four lanes */
    int max_qp_wr, max_sge, max_cqe, max_rd_atomic;
    uint64_t max_mr_size;
    int gid_table_length, pkey_table_length;
    int vectors;
    /* Arming takes effect only in the next poll. */
    bool defers_arming;
    /* Changes `capacity` to what is granted, and returns the queues' bytes, or 0 to refuse. */
    size_t (*size_queues)(const struct profile *profile, struct ibv_qp_cap *capacity);
    size_t completion_bytes;
};

/* NULL if there is none of that name. */
const struct profile *profile_named(const char *name);

size_t next_power_of_two(size_t value);
