/* Opening a group: a stat pins the publication and names its manifest, which a peek then fetches
 * unless it is already known. Unless it says otherwise, each function needs the client's lock. */
#pragma once

#include "client/lib/tensor/reading.h"

struct tensord_group {
    struct manifest *manifest;
    struct op_key key; /* its strings follow the struct */
};

/* After the stat of TENSORD_OPEN: ends `op`, or goes on to fetch the manifest. */
bool group_open(tensord_op *op, struct error *error);
bool group_accept_manifest(tensord_op *op, const Pb__Done *done, struct error *error);

/* These need no lock. */
tensord_group *group_new(struct manifest *manifest, const struct op_key *key, struct error *error);
bool group_check_readable(const tensord_group *group, struct error *error);
