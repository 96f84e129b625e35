#include "daemon/report/log_queue.h"

#include "daemon/libsystemd.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/uio.h>
#include <unistd.h>

#define JOURNAL_FIELDS_MAX 48

struct queued_entry {
    STAILQ_ENTRY(queued_entry) link;
    char *data;
    size_t size;
    bool for_journal;
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t filled;
    pthread_cond_t emptied;              /* made with the thread, to wait by the monotonic clock */
    STAILQ_HEAD(, queued_entry) entries; /* the first stays here while it is written */
    size_t bytes;
    uint64_t lost;
    void (*announce_loss)(uint64_t count);
    bool has_thread;
} queue = {
    .lock = PTHREAD_MUTEX_INITIALIZER,
    .filled = PTHREAD_COND_INITIALIZER,
    .entries = STAILQ_HEAD_INITIALIZER(queue.entries),
};

static void write_to_stderr(const char *data, size_t size)
{
    while (size > 0) {
        ssize_t written = write(STDERR_FILENO, data, size);
        if (written >= 0) {
            data += written;
            size -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return;
        }
    }
}

static void write_to_journal(const struct queued_entry *entry)
{
    struct iovec fields[JOURNAL_FIELDS_MAX];
    int count = 0;
    for (size_t at = 0; at < entry->size && count < JOURNAL_FIELDS_MAX; count++) {
        fields[count] = (struct iovec){entry->data + at, strlen(entry->data + at)};
        at += fields[count].iov_len + 1;
    }
    if (libsystemd() && libsystemd()->journal_sendv(fields, count) >= 0)
        return;
    const char *message = entry->data + strlen("MESSAGE=");
    write_to_stderr(message, strlen(message));
    write_to_stderr("\n", 1);
}

/* This and the next are called with the lock held, and let go of it meanwhile. */
static void write_first_entry(void)
{
    struct queued_entry *entry = STAILQ_FIRST(&queue.entries);
    pthread_mutex_unlock(&queue.lock);
    if (entry->for_journal)
        write_to_journal(entry);
    else
        write_to_stderr(entry->data, entry->size);
    pthread_mutex_lock(&queue.lock);
    STAILQ_REMOVE_HEAD(&queue.entries, link);
    queue.bytes -= entry->size;
    free(entry->data);
    free(entry);
}

static void announce_loss(void)
{
    uint64_t lost = queue.lost;
    void (*announce)(uint64_t) = queue.announce_loss;
    pthread_mutex_unlock(&queue.lock);
    announce(lost);
    pthread_mutex_lock(&queue.lock);
    queue.lost -= lost;
}

static void *write_entries(void *unused)
{
    pthread_mutex_lock(&queue.lock);
    for (;;) {
        if (!STAILQ_EMPTY(&queue.entries)) {
            write_first_entry();
        } else if (queue.lost) {
            announce_loss();
        } else {
            pthread_cond_broadcast(&queue.emptied);
            pthread_cond_wait(&queue.filled, &queue.lock);
        }
    }
    return unused;
}

/* The thread blocks every signal: they are the loop's, and a closed pipe must not end the daemon.
 */
static bool start_thread(void)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&queue.emptied, &attributes);
    pthread_condattr_destroy(&attributes);

    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    queue.has_thread = pthread_create(&thread, NULL, write_entries, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (queue.has_thread) {
        pthread_setname_np(thread, "log");
        pthread_detach(thread);
    } else {
        pthread_cond_destroy(&queue.emptied);
    }
    return queue.has_thread;
}

bool log_queue_push(char *data, size_t size, bool for_journal)
{
    pthread_mutex_lock(&queue.lock);
    struct queued_entry *entry =
        queue.bytes + size <= LOG_QUEUE_BYTES ? malloc(sizeof(*entry)) : NULL;
    if (entry) {
        *entry = (struct queued_entry){.data = data, .size = size, .for_journal = for_journal};
        STAILQ_INSERT_TAIL(&queue.entries, entry, link);
        queue.bytes += size;
        if (queue.has_thread || start_thread())
            pthread_cond_signal(&queue.filled);
    } else {
        free(data);
    }
    pthread_mutex_unlock(&queue.lock);
    return entry != NULL;
}

void log_queue_count_loss(void (*announce)(uint64_t count))
{
    pthread_mutex_lock(&queue.lock);
    queue.lost++;
    queue.announce_loss = announce;
    pthread_cond_signal(&queue.filled);
    pthread_mutex_unlock(&queue.lock);
}

void log_queue_drain(int64_t limit)
{
    int64_t end = monotonic_now() + limit;
    struct timespec deadline = {end / SECOND, end % SECOND};
    pthread_mutex_lock(&queue.lock);
    /* A daemon that cannot start threads is about to exit, and must still say why. */
    while (!queue.has_thread && !STAILQ_EMPTY(&queue.entries))
        write_first_entry();
    while (queue.has_thread && (!STAILQ_EMPTY(&queue.entries) || queue.lost))
        if (pthread_cond_timedwait(&queue.emptied, &queue.lock, &deadline))
            break;
    pthread_mutex_unlock(&queue.lock);
}
