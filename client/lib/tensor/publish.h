/* tensord_publish. */
#pragma once

#include "client/lib/op/op.h"

/* For flows. It takes tensord_publish_options. */
extern const struct op_type publish_type;
