/* One core cannot fill the memory bus, so a pass over much memory is shared among a few short-lived
 * threads. Any thread, with no lock. */
#pragma once

#include <pthread.h>
#include <stdint.h>

/* Runs `work` here, and on as many more threads as a pass over `bytes` is worth. Each call takes
 * units of the job until none is left. */
void run_in_parallel(uint64_t bytes, void *(*work)(void *job), void *job);

/* As pthread_create, for a thread that takes none of the program's signals. */
int start_quiet_thread(pthread_t *thread, void *(*run)(void *argument), void *argument);
