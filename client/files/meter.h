/* Tells the caller of the bytes that are read or written and of surprises, and asks whether to go
 * on. */
#pragma once

#include "client/files/tensord_files.h"
#include "common/error.h"

struct meter {
    void (*on_progress)(void *context, uint64_t done, uint64_t total); /* may be NULL */
    bool (*should_stop)(void *context);                                /* may be NULL */
    void (*on_warning)(void *context, const char *text);               /* may be NULL */
    void *context;
    uint64_t done;
    uint64_t total;
    bool is_started; /* headers are read before, and are not counted */
    bool is_stopped;
};

struct meter meter_for(const struct tensord_file_options *options);

/* A `total` of 0 is unknown. */
void meter_start(struct meter *meter, uint64_t total);

/* These accept a NULL meter. Once the caller has asked to stop, that stays so. */
void meter_advance(struct meter *meter, uint64_t bytes);
bool meter_is_stopped(struct meter *meter);

PRINTF_LIKE(2) void meter_warn(const struct meter *meter, const char *format, ...);

/* Fails as CANCELLED if it is stopped. */
bool meter_check(struct meter *meter, struct error *error);
