/* Daemons' records of transfers, as a timeline in the Trace Event format. */
#pragma once

#include "client/files/sink.h"
#include "common/arena.h"
#include "common/byte_queue.h"
#include "proto/insight.pb-c.h"

#include <jansson.h>

struct timeline {
    struct arena arena;
    struct byte_queue spans;
    struct byte_queue sites; /* those of the host whose pages are being added */
    json_t *tracks;          /* their numbers, by title */
    json_t *hosts;           /* the recorded ones, by boot identity */
};

void timeline_init(struct timeline *timeline);

/* One host's pages come one after another. */
bool timeline_add_page(struct timeline *timeline, const Pb__TracePage *page, struct error *error);

bool timeline_write(struct timeline *timeline, struct sink *sink, struct error *error);

void timeline_release(struct timeline *timeline);
