/* Reading groups. Unless it says otherwise, each function needs the client's lock. */
#pragma once

#include "client/lib/receive.h"

struct tensord_group {
    struct manifest *manifest;
    struct op_key key; /* its strings follow the struct */
};

/* The client's recent manifests: a state dict's is the same at every step. Recalling lends one, or
 * gives NULL. Keeping takes over a reference. */
struct manifest *manifests_recall(tensord_client *client, const struct group_mark *mark,
                                  uint64_t payload_size);
void manifests_keep(tensord_client *client, struct manifest *manifest);

/* After the stat of TENSORD_OPEN: ends `op`, or goes on to fetch the manifest. */
bool group_open(tensord_op *op, struct error *error);
bool group_accept_manifest(tensord_op *op, const Pb__Done *done, struct error *error);

/* Needs no lock. */
bool group_check_readable(const tensord_group *group, struct error *error);

bool group_start_read(tensord_op *op, const struct tensord_receive_options *options,
                      Pb__Receive *receive, struct error *error);

/* Once the bytes have come: gives each part its address, and fills tied ones. Needs no lock. */
void parts_deliver(struct parts *parts, uint8_t *stage);

/* Accepts NULL. */
void parts_free(struct parts *parts);
