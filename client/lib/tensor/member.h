/* The names of a name's members: NAME/@RUN/RANK for a shard, and NAME/@PRODUCER for an item of a
 * queue. Any thread. */
#pragma once

#include "client/lib/tensord.h"
#include "common/error.h"

struct member_name {
    char text[TENSORD_NAME_MAX + 1];
};

bool member_name_of_shard(const char *name, const char *run, uint32_t rank,
                          struct member_name *member, struct error *error);
bool member_name_of_producer(const char *name, const char *producer, struct member_name *member,
                             struct error *error);

/* Reads what a shard's name has after NAME. `run` has room for TENSORD_RUN_MAX + 1 bytes. */
bool member_parse_shard(struct bytes suffix, char *run, uint32_t *rank);
