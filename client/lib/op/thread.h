/* The progress thread. */
#pragma once

#include "client/lib/op/client.h"

/* Once the client has closed: waits for the thread, if it has one and this is another. It needs the
 * client's lock, and lets go of it meanwhile. */
void thread_join(tensord_client *client);

/* For a client that nothing uses any more. */
void thread_free(struct progress_thread *thread);
