/* A caller's description of one tensor. Any thread. */
#pragma once

#include "client/lib/tensord.h"
#include "common/tensor.h"

/* Checks it, and gives its metadata. */
bool item_describe(const struct tensord_item *item, struct tensor_meta *meta, struct error *error);
