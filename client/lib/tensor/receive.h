/* A receive that is one request. */
#pragma once

#include "client/lib/op/op.h"
#include "common/tensor.h"

/* The flags that say how bytes travel, which a flow passes on to its requests. */
#define RECEIVE_TRAVEL_FLAGS                                                               \
    (TENSORD_CHECKSUM | TENSORD_FAIL_FAST | TENSORD_LOW_PRIORITY | TENSORD_WAIT_FOR_PEER | \
     TENSORD_PATIENT | TENSORD_TIMED | TENSORD_GPU)

/* All that tensord_receive takes. */
#define RECEIVE_FLAGS                                                                  \
    (RECEIVE_TRAVEL_FLAGS | TENSORD_NEWEST | TENSORD_NO_WAIT | TENSORD_CONFIRM_LATER | \
     TENSORD_MAY_ALLOCATE | TENSORD_CONFIRM_LAZILY)

/* For flows. It takes tensord_receive_options. */
extern const struct op_type receive_type;

/* The tensor that the options expect, if they have a dtype, and the size of their `data`. */
bool receive_expectation(const struct tensord_receive_options *options,
                         struct tensor_meta *expected, uint64_t *room, struct error *error);

/* UNIMPLEMENTED if the daemon is too old for one of the operation's flags. It connects first. */
bool receive_check_features(tensord_op *op, struct error *error);

/* A share that is held needs a handle to be confirmed with. Needs no lock. */
bool receive_check_handle(bool holds_share, tensord_op **op, struct error *error);
