/* An operation's copies to and from GPU memory, once its fence has passed. These need the client's
 * lock, and let go of it while they copy. */
#pragma once

#include "client/lib/memory/copier.h"
#include "client/lib/op/allocate.h"

/* The most that one copy takes at a time. */
#define STAGING_SLICE_MAX (16 * MIB)

/* A block for a slice on its way. Sizes are rounded up so that regions, and their pins, are reused.
 */
tensord_block *staging_allocate(tensord_client *client, uint64_t bytes, struct error *error);

/* Between these two, the lock is not held. The second tells of a slowdown. */
void staging_begin(tensord_op *op, struct copier *copier, const tensord_block *block,
                   enum copy_direction direction);
bool staging_finish(tensord_op *op, struct copier *copier, struct error *error);

/* Copies between `in_block` and the cursor's next bytes. */
bool staging_move(tensord_op *op, const tensord_block *block, uint8_t *in_block,
                  enum copy_direction direction, struct range_cursor *cursor, uint64_t bytes,
                  struct error *error);

/* As range_cursor_copy and range_cursor_equal, for memory of any kind. */
bool staging_copy(tensord_op *op, struct range_cursor *to, struct range_cursor *from,
                  uint64_t bytes, struct error *error);
bool staging_compare(tensord_op *op, struct range_cursor *first, struct range_cursor *second,
                     uint64_t bytes, bool *are_equal, struct error *error);

/* Waits for `fence`, and fills the parts of the layout's stage that stand for GPU memory. */
bool staging_take_snapshot(tensord_op *op, const struct layout *layout, tensord_fence *fence,
                           struct error *error);

/* Tells the daemon why GPU memory moves slowly, for its log and its metrics. `gpu` may be NULL. */
void staging_tell_daemon(tensord_client *client, Pb__GpuNote__Reason reason, const struct gpu *gpu,
                         const char *text);
