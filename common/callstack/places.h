/* The frames of a table's entry that are worth a place in a report. */
#pragma once

#include "common/callstack/frames.h"

#define PLACES_OUTER 24
#define PLACES_INNER 40

/* A frame with this function stands for as many frames as its line says, which no table holds. */
#define FRAMES_LEFT_OUT "<frames left out>"

struct place {
    struct bytes file;
    struct bytes function;
    int64_t line;                   /* only without a site */
    const struct table_range *site; /* NULL where there is no source text */
};

/* However deep the stack, this holds its two ends. */
struct places {
    size_t count;    /* of the whole stack, */
    size_t left_out; /* but for these */
    struct place outer[PLACES_OUTER];
    struct place inner[PLACES_INNER]; /* a ring */
};

/* Leaves out frames without a location, and unfolds the Python stacks of a traced model. */
typedef void place_visitor(void *argument, struct place place);
void places_visit(const struct table_entry *entry, place_visitor *visit, void *argument);
void places_collect(struct places *places, const struct table_entry *entry);

/* Counting from the outermost. `index` is among the first PLACES_OUTER or last PLACES_INNER. */
const struct place *places_at(const struct places *places, size_t index);

static inline int64_t place_line(const struct place *place)
{
    return place->site ? range_line(place->site) : place->line;
}
