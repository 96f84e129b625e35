#include "daemon/peer/lookup.h"

#include <errno.h>
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define THREADS_MAX 512
#define STACK_SIZE MIB

struct lookup {
    atomic_int references; /* the caller's and the thread's */
    atomic_bool is_answered;
    int fd;
    struct address address;
    int result;
    struct addrinfo *candidates;
};

static atomic_int thread_count;

void lookup_free(struct lookup *lookup)
{
    if (!lookup || --lookup->references)
        return;
    if (lookup->candidates)
        freeaddrinfo(lookup->candidates);
    if (lookup->fd >= 0)
        close(lookup->fd);
    free(lookup);
}

static void *ask(void *argument)
{
    struct lookup *lookup = argument;
    lookup->result = address_resolve(&lookup->address, 0, &lookup->candidates);
    lookup->is_answered = true;
    eventfd_write(lookup->fd, 1);
    lookup_free(lookup);
    thread_count--;
    return NULL;
}

/* Returns 0 or an errno. */
static int start_thread(struct lookup *lookup)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    /* Signals belong to the loop thread. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    lookup->references++;
    thread_count++;
    int failure = pthread_create(&(pthread_t){0}, &attributes, ask, lookup);
    if (failure) {
        lookup->references--;
        thread_count--;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return failure;
}

struct lookup *lookup_start(const struct address *address, struct error *error)
{
    if (thread_count >= THREADS_MAX) {
        error_set(error, STATUS_RESOURCE_EXHAUSTED,
                  "cannot look the host up while %d other names are unanswered", THREADS_MAX);
        return NULL;
    }
    struct lookup *lookup = malloc(sizeof(*lookup));
    if (!lookup) {
        error_no_memory(error);
        return NULL;
    }
    *lookup = (struct lookup){.references = 1, .fd = eventfd(0, EFD_CLOEXEC), .address = *address};
    int failure = lookup->fd < 0 ? errno : start_thread(lookup);
    if (!failure)
        return lookup;
    error_set_errno(error, failure, "cannot start to look the host up");
    lookup_free(lookup);
    return NULL;
}

int lookup_fd(const struct lookup *lookup)
{
    return lookup->fd;
}

int lookup_result(struct lookup *lookup, const struct addrinfo **candidates)
{
    bool is_answered = lookup->is_answered;
    *candidates = is_answered ? lookup->candidates : NULL;
    return is_answered ? lookup->result : EAI_AGAIN;
}
