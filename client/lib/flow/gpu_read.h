/* A receive whose destination may be in GPU memory. */
#pragma once

#include "client/lib/flow/flow.h"

/* It takes tensord_receive_options, for a read or a peek with a destination or parts. */
extern const struct flow_type gpu_read_type;
