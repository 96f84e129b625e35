/* tensord_receive. */
#pragma once

#include "client/lib/op/op.h"

/* The flags that say how bytes travel, which a flow passes on to its requests. */
#define RECEIVE_TRAVEL_FLAGS                                                               \
    (TENSORD_CHECKSUM | TENSORD_FAIL_FAST | TENSORD_LOW_PRIORITY | TENSORD_WAIT_FOR_PEER | \
     TENSORD_PATIENT | TENSORD_TIMED)

/* For flows. It takes tensord_receive_options. */
extern const struct op_type receive_type;

/* UNIMPLEMENTED if the daemon is too old for one of the operation's flags. It connects first. */
bool receive_check_features(tensord_op *op, struct error *error);

/* A share that is held needs a handle to be confirmed with. Needs no lock. */
bool receive_check_handle(bool holds_share, tensord_op **op, struct error *error);
