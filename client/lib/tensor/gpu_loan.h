/* Lending GPU memory, which the daemon cannot map. Where no adapter reads it in place, the daemon
 * fetches a slice at a time, and this copies each to a block for it. These need the client's lock.
 */
#pragma once

#include "client/lib/op/op.h"

/* For a publish whose layout leaves memory in a GPU: makes op->loan, and fills in what the request
 * says of it, the checksum too. It lets go of the lock. */
bool gpu_loan_begin(tensord_op *op, Pb__Publish *publish, struct error *error);

/* The publish has succeeded, so fetches that came early can be served. */
void gpu_loan_wake(tensord_op *loan);

/* For a client that closes while mappings keep its connection, so that the daemon will not see it
 * go. */
void gpu_loans_withdraw(tensord_client *client);
