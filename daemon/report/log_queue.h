/* The thread that writes the log, so that nobody else waits for whoever reads it. */
#pragma once

#include "common/util.h"

#define LOG_QUEUE_BYTES (4 * MIB)

/* Takes over `data`, from malloc: a line for stderr, or terminated KEY=value fields for the
 * journal, MESSAGE first. False if there was no room for it. Any thread. */
bool log_queue_push(char *data, size_t size, bool for_journal);

/* Waits until everything is written, but no longer than `limit`. */
void log_queue_drain(int64_t limit);

/* Counts an entry that was lost. Once the queue has emptied, the thread calls `announce` with the
 * count so far. */
void log_queue_count_loss(void (*announce)(uint64_t count));
