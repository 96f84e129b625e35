/* The clients' part in an upgrade: pausing them, and handing them to the next program. */
#pragma once

#include "common/byte_queue.h"
#include "daemon/local/local.h"
#include "daemon/rendezvous/saved.h"

/* While it is paused, no client is accepted and no request is read. Events still go out. */
void local_pause(struct local *local);
void local_resume(struct local *local);

/* Whether a debug table is still loading, or a proof running. One that is saved in that state is
 * lost. */
bool local_is_loading_tables(const struct local *local);

int local_listener_fd(const struct local *local);

/* Answers the query that asked for the upgrade, and takes `answer`. One of the two is NULL. */
void local_answer_upgrade(struct local *local, json_t *answer, const struct error *error);

/* Saves the clients, and then the table. It appends each descriptor that it names to `kept`, as an
 * int, and changes nothing else. False without memory, or if `put_record` fails. */
bool local_save(struct local *local, bool (*put_record)(void *host, const Pb__SavedRecord *record),
                void *host, struct byte_queue *kept);

struct local_restoration;

/* For a `local` that is new. NULL without memory. */
struct local_restoration *local_restore_begin(struct local *local);

/* Takes in one record of local_save's. It reads and writes no socket, so a process that never runs
 * the loop leaves the clients untouched. After a failure, only exiting is safe. */
bool local_restore(struct local_restoration *restoration, const Pb__SavedRecord *record,
                   struct error *error);

/* Frees the restoration. The clients are served again once the loop runs. */
void local_restore_end(struct local_restoration *restoration);
