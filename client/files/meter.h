/* Counts the bytes that are read or written, for the caller's on_progress. */
#pragma once

#include <stdint.h>

struct meter {
    void (*on_progress)(void *context, uint64_t done, uint64_t total); /* may be NULL */
    void *context;
    uint64_t done;
    uint64_t total;
};

/* A `total` of 0 is unknown. */
static inline void meter_start(struct meter *meter, uint64_t total)
{
    meter->done = 0;
    meter->total = total;
    if (meter->on_progress)
        meter->on_progress(meter->context, 0, total);
}

/* Accepts NULL. */
static inline void meter_advance(struct meter *meter, uint64_t bytes)
{
    if (!meter || !meter->on_progress || bytes == 0)
        return;
    meter->done += bytes;
    meter->on_progress(meter->context, meter->done, meter->total);
}
