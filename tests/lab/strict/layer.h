/* The strict adapter: a library that is preloaded in the lab, and stands between a program and
 * Soft-RoCE. Every byte still moves through the real libibverbs. The layer reports a real adapter's
 * limits, refuses what that refuses, and takes the liberties that it may take. See docs/testing.md.
 *
 * Programs hold libibverbs' own objects, and the layer keeps a record beside each. One lock guards
 * all records. It is never held through the layer's own delays. */
#pragma once

#include "common/util.h"
#include "tests/lab/strict/profile.h"

#include <pthread.h>

/* libibverbs' own function of that name. */
#define REAL(name)                                      \
    ({                                                  \
        static void *_Atomic found;                     \
        (__typeof__(name) *)real_symbol(#name, &found); \
    })
void *real_symbol(const char *name, void *_Atomic *found);

/* From the environment. */
struct layer_settings {
    const struct profile *profile;
    bool one_to_one;
    bool slow_neighbours;
    unsigned dead_rails; /* a bit for each */
};
const struct layer_settings *layer_settings(void);

extern pthread_mutex_t layer_mutex;
int layer_lock(void);
void layer_unlock(const int *unused);
/* Holds the lock to the end of the block. */
#define LOCKED __attribute__((cleanup(layer_unlock), unused)) const int locked = layer_lock()

/* These need the lock. A record's first member points to the object that it describes. */
void record_add(void *record);
void record_remove(void *record);
/* Ends the program if there is none: the object is destroyed, or the layer did not make it. */
void *record_of(const void *object);
unsigned random_below(unsigned limit);

/* Reports a mistake of the program's, which fails the test. Returns `code`, also in errno. */
PRINTF_LIKE(2) int finding(int code, const char *format, ...);

/* Zeroed. Ends the program if there is no memory. */
void *allocate(size_t size);

void sleep_for(int64_t nanoseconds);
/* Takes as long as a command to an adapter's firmware. */
void await_firmware(void);
