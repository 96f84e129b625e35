/* How many bytes a bulk lane may have unanswered. It takes enough to fill the path, and no more,
 * since a cancel waits for them. */
#pragma once

#include "common/util.h"

struct window {
    uint64_t bytes;
    int64_t round_trip; /* the shortest wait for a chunk's answer */
};

struct window window_new(void);

/* The size for the next chunk, at most. */
uint64_t window_chunk_size(const struct window *window);

/* `filled_it` says that the lane had no room left once the chunk was posted. */
void window_on_answer(struct window *window, uint64_t size, int64_t delay, bool filled_it);
