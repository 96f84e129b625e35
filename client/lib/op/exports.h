/* GPU memory that the daemon has as a dma-buf, so that its adapters can use it in place.
 *
 * Registering is slow, so an export is kept for as long as the memory behind it stays. It would
 * also keep that memory from being freed, so the driver is asked now and then whether it has gone.
 * These need the client's lock. */
#pragma once

#include "client/lib/op/client.h"

/* A reference to the whole of a region that has the bytes from `low` up to `high`. It may let go of
 * the lock. */
tensord_block *exports_get(tensord_client *client, struct gpu *gpu, uintptr_t low, uintptr_t high,
                           struct error *error);

/* Keeps none for later. Those that are in use end with their operations. */
void exports_forget(tensord_client *client);
