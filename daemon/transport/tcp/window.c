#include "daemon/transport/tcp/window.h"

#define WINDOW_MIN (512 * KIB)
#define WINDOW_START (4 * MIB)
/* However short the path is, this much keeps a lane's thread busy while the loops are not run. */
#define WINDOW_AMPLE (8 * MIB)
#define QUEUEING_DELAY_MAX (50 * MILLISECOND)
#define CHUNKS_IN_WINDOW 4
/* An answer comes only for a whole chunk, so a longer window has more chunks, and not longer ones.
 */
#define CHUNKS_IN_LONG_WINDOW 32

struct window window_new(void)
{
    return (struct window){WINDOW_START, DURATION_MAX};
}

uint64_t window_chunk_size(const struct window *window)
{
    uint64_t size = MIN(window->bytes, WINDOW_AMPLE) / CHUNKS_IN_WINDOW;
    return MAX(size, MIN(window->bytes / CHUNKS_IN_LONG_WINDOW, GIB));
}

/* A chunk that takes two round trips has queued for one, so the window is twice what the path
 * holds. */
void window_on_answer(struct window *window, uint64_t size, int64_t delay, bool filled_it)
{
    window->round_trip = MIN(window->round_trip, delay);
    int64_t queued = delay - window->round_trip;
    uint64_t smaller = window->bytes - MIN(size / 2, window->bytes);
    uint64_t larger = window->bytes + size / 2;
    if (queued > MAX(QUEUEING_DELAY_MAX, window->round_trip))
        window->bytes = MAX(smaller, WINDOW_MIN);
    else if (window->bytes < WINDOW_AMPLE)
        window->bytes = MIN(larger, WINDOW_AMPLE);
    else if (queued > window->round_trip)
        window->bytes = MAX(smaller, WINDOW_AMPLE);
    else if (filled_it)
        window->bytes = larger;
}
