/* Freed records, kept for the next transfers. Those come and go in batches, and glibc's own cache
 * holds only seven of a size, and none as large as a receive. */
#pragma once

#include <stdlib.h>

/* Test builds keep none, so that a sanitizer sees every use after a free. */
#ifdef TENSORD_AUDIT
#define SPARES_MAX 0
#else
#define SPARES_MAX 256
#endif

/* All zeros is empty. */
struct spares {
    struct spare {
        struct spare *next;
        size_t size;
    } * first;
    int count;
};

static inline struct spare *spares_pop(struct spares *spares)
{
    struct spare *spare = spares->first;
    if (spare) {
        spares->first = spare->next;
        spares->count--;
    }
    return spare;
}

/* As malloc. */
static inline void *spares_take(struct spares *spares, size_t size)
{
    struct spare *spare = spares_pop(spares);
    if (spare && spare->size == size)
        return spare;
    free(spare);
    return malloc(size);
}

/* As free, for a record that was taken with this size. */
static inline void spares_put(struct spares *spares, void *record, size_t size)
{
    if (spares->count == SPARES_MAX) {
        free(record);
        return;
    }
    struct spare *spare = record;
    *spare = (struct spare){spares->first, size};
    spares->first = spare;
    spares->count++;
}

static inline void spares_release(struct spares *spares)
{
    while (spares->first)
        free(spares_pop(spares));
}
