#include "client/lib/memory/parallel.h"

#include "common/util.h"

#include <sched.h>
#include <signal.h>

#define BYTES_PER_THREAD (4 * MIB)
#define THREADS_MAX 4

static size_t threads_for(uint64_t bytes)
{
    cpu_set_t cpus;
    if (bytes < 2 * BYTES_PER_THREAD || sched_getaffinity(0, sizeof(cpus), &cpus) < 0)
        return 1;
    size_t threads = MIN(bytes / BYTES_PER_THREAD, THREADS_MAX);
    return MIN(threads, (size_t)CPU_COUNT(&cpus));
}

void run_in_parallel(uint64_t bytes, void *(*work)(void *job), void *job)
{
    pthread_t helpers[THREADS_MAX];
    size_t threads = threads_for(bytes);
    size_t count = 0;
    while (count + 1 < threads && start_quiet_thread(&helpers[count], work, job) == 0)
        count++;
    work(job);
    while (count)
        pthread_join(helpers[--count], NULL);
}

int start_quiet_thread(pthread_t *thread, void *(*run)(void *argument), void *argument)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    int failure = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}
