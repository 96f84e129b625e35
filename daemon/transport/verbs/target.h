/* Where content goes: how a receiver describes its buffer, and how a sender reads that. Neither
 * needs a device. proto/rails.proto has the format. */
#pragma once

#include "common/wire.h"
#include "daemon/transport/verbs/rail.h"

struct target_keys {
    rail_set rails;
    bool may_be_short; /* the peer knows the short form */
    /* A region's parts are the same size on every rail, or this is a common divisor. */
    uint64_t (*part_size)(const struct target_keys *keys, const void *memory);
    uint32_t (*key_at)(const struct target_keys *keys, const void *memory, uint64_t offset,
                       size_t rail);
};

/* Describes the first `bytes` of the ranges, which must be more than 0. The caller frees
 * target->scatter, which is empty for one piece under one key of the first rail. */
bool target_describe(const struct range_list *ranges, uint64_t bytes,
                     const struct target_keys *keys, struct wire_target *target,
                     struct error *error);

struct target_region;

struct target {
    uint64_t address;
    rail_set rails; /* the peer's that there are keys for */
    size_t rail_count;
    uint32_t keys[RAILS_MAX];  /* by rail: its key, or with `ranges` its place among the keys */
    struct range_list *ranges; /* NULL: `address` and `keys` say it all */
    struct target_region *regions;
    struct range_walk walk;
};

/* Checks that a peer's description has room and keys for `bytes`. Release the target whatever
 * the result. */
bool target_read(struct target *target, const struct wire_target *description, uint64_t bytes,
                 struct error *error);

void target_release(struct target *target);

struct target_piece {
    uint64_t address;
    uint64_t length;
    uint32_t key;
};

/* The bytes at `position` that are contiguous and under one key, at most `limit` of them. */
struct target_piece target_at(struct target *target, uint64_t position, uint64_t limit,
                              size_t rail);
