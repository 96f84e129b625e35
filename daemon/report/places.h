/* The frames of a table's entry that are worth a place in a report. */
#pragma once

#include "common/callstack/frames.h"

#define PLACES_OUTER 24
#define PLACES_INNER 40

struct place {
    struct bytes file;
    struct bytes function;
    int64_t line;                   /* only without a site */
    const struct table_range *site; /* NULL where there is no source text */
};

/* However deep the stack, this holds its two ends. */
struct places {
    size_t count; /* of the whole stack */
    struct place outer[PLACES_OUTER];
    struct place inner[PLACES_INNER]; /* a ring */
};

/* Leaves out frames without a location, and unfolds the Python stacks of a traced model. */
void places_collect(struct places *places, const struct table_entry *entry);

/* Counting from the outermost. `index` is among the first PLACES_OUTER or last PLACES_INNER. */
const struct place *places_at(const struct places *places, size_t index);

static inline int64_t place_line(const struct place *place)
{
    return place->site ? range_line(place->site) : place->line;
}
