/* Waiting, from any number of threads: client.h has the idea. These need the client's lock, and let
 * go of it meanwhile. */
#pragma once

#include "client/lib/op/client.h"

/* Makes progress until `wait->is_over`. */
tensord_wait_result client_wait(tensord_client *client, struct wait *wait, int64_t timeout);

/* The same for a public call, which a signal interrupts. It takes the lock itself. */
tensord_wait_result client_wait_in_call(struct wait *wait, int64_t timeout);

/* One round of a wait: running its tasks and the timers that are due, */
void client_work(tensord_client *client, const struct wait *wait);

/* and sleeping until there may be news, which it reads. False if a signal handler ran. */
bool client_sleep(tensord_client *client, struct wait *wait, int64_t deadline);

/* Sends all that is queued, waiting a little if the socket is full. */
void client_send(tensord_client *client);

/* Waits until no task of `op` or of its children runs. */
void op_wait_until_idle(tensord_op *op);

/* For `is_over`. */
bool wait_op_has_ended(const tensord_client *client, const struct wait *wait);
