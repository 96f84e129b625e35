/* The operations that move no tensor: fail, remove, promise, finish and query. */
#pragma once

#include "client/lib/op/op.h"

/* For flows. Both take tensord_key_options. */
extern const struct op_type remove_type;
extern const struct op_type promise_type;
