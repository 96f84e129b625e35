/* The progress thread. */
#pragma once

#include "client/lib/op/client.h"

/* Gives the client a thread if it has none, which a later tensord_start_thread takes over. It needs
 * the client's lock. */
bool thread_ensure(tensord_client *client, struct error *error);

/* Keeps a copy for `on_hint`, if there is one. It needs the client's lock. */
void thread_add_hint(tensord_client *client, struct bytes text);

/* Whether it has one that will send what is queued within a nap. It needs the client's lock. */
bool thread_flushes_soon(const tensord_client *client);

/* Once the client has closed: waits for the thread, if it has one and this is another. It needs the
 * client's lock, and lets go of it meanwhile. */
void thread_join(tensord_client *client);

/* For a client that nothing uses any more. */
void thread_free(struct progress_thread *thread);
