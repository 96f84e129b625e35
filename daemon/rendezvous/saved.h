/* Saving the table and the requests for an upgrade, and restoring them (proto/saved.proto).
 *
 * Every link must be down. All that is then left is what a lost link leaves, so the next program
 * carries on as after one: receives ask again, and claims wait for their readers. */
#pragma once

#include "common/proto_convert.h"
#include "daemon/rendezvous/link.h"
#include "daemon/rendezvous/rendezvous.h"
#include "proto/saved.pb-c.h"

/* A record of one kind, as in SAVED_RECORD(CLIENT, client, &message). */
#define SAVED_RECORD(KIND, field, message)                              \
    (&(Pb__SavedRecord){                                                \
        .base = PROTOBUF_C_MESSAGE_INIT(&pb__saved_record__descriptor), \
        .kind_case = PB__SAVED_RECORD__KIND_##KIND,                     \
        .field = (message),                                             \
    })

struct save_io {
    void *host;
    /* False if it cannot be written. */
    bool (*put)(void *host, const Pb__SavedRecord *record);
    uint32_t (*region_number)(const void *memory);
};

/* False while a sweep, or the checksum of a request that has ended, is unfinished. */
bool rendezvous_can_save(const struct rendezvous *rv);

/* Changes nothing. False without memory, or if `put` fails. */
bool rendezvous_save(struct rendezvous *rv, const struct save_io *io);

/* Each `find` gives NULL, or false, for what it does not know. */
struct restore_io {
    void *host;
    struct caller *(*find_caller)(void *host, uint64_t number);
    region_finder *find_region;
    void (*hold_ranges)(struct range_list *ranges); /* until rendezvous_io.free_ranges */
    struct rv_peer *(*find_peer)(void *host, uint64_t boot);
    struct rv_route *(*find_route)(void *host, struct bytes name, struct error *error);
};

/* Start from zeros, with the first two set. The rendezvous must be new. */
struct table_restoration {
    struct rendezvous *rv;
    struct restore_io io;
    struct ordered_set ended; /* publications, by number */
};

/* Takes in one record, whatever the limits. It tells no caller anything. After a failure the
 * rendezvous is fit for nothing, not even for being freed. */
bool rendezvous_restore(struct table_restoration *restoration, const Pb__SavedRecord *record,
                        struct error *error);
