/* Starting an operation, for a caller or for a flow. */
#pragma once

#include "client/lib/op/request.h"

/* A public call is these two. The first also clears *result. `options` begin with
 * TENSORD_COMMON_OPTIONS, whose key counts unless `key` is given. */
bool op_read_options(void *ours, size_t size, const void *theirs, tensord_op **result,
                     struct error *error);
tensord_status op_run(tensord_client *client, const struct op_type *type, struct source_line caller,
                      const void *options, const struct op_key *key, tensord_op **result,
                      tensord_error **error_out);

/* Both, for the options of a fail, a query or a key. */
tensord_status op_call(tensord_client *client, const struct op_type *type,
                       struct source_line caller, const void *given, tensord_op **result,
                       tensord_error **error_out);

/* Only for a flow's own publishes: see Publish.dies_with_client. */
#define OP_DIES_WITH_CLIENT (UINT64_C(1) << 62)

/* Only for a flow's own receives: adapters write its GPU memory in place. */
#define OP_INTO_GPU (UINT64_C(1) << 61)

/* Starts a child, which has its flow's call site. It needs the lock, and may let go of it. */
tensord_op *op_spawn(tensord_op *flow, const struct op_type *type, const void *options,
                     const struct op_key *key, struct error *error);

/* Takes a child from its flow, which hears no more of it. Its reference passes to the caller. */
void op_disown(tensord_op *child, enum op_owner owner);
