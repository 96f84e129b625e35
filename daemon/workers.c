#include "daemon/workers.h"

#include <errno.h>
#include <event2/event.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define THREADS_MAX 256
#define WAITING_THREADS_MAX 64
#define FINISHING_TIME_PER_TURN MILLISECOND

STAILQ_HEAD(job_list, job);

struct queue {
    struct workers *workers;
    struct job_list jobs;
    size_t waiting_jobs;
    pthread_cond_t has_work;
    pthread_t threads[THREADS_MAX];
    unsigned thread_count;
    unsigned thread_limit;
    unsigned idle_threads;
};

struct workers {
    pthread_mutex_t lock; /* over the queues, `finished` and `stopping` */
    struct queue queues[QUEUE_COUNT];
    struct job_list finished;
    bool stopping;
    struct job_list finishing; /* taken from `finished`; only the loop touches it */
    size_t unfinished;
    int wake_fd;
    struct event *wake;
};

static void *work(void *argument)
{
    struct queue *queue = argument;
    struct workers *workers = queue->workers;
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
        struct job *job = STAILQ_FIRST(&queue->jobs);
        if (!job) {
            queue->idle_threads++;
            pthread_cond_wait(&queue->has_work, &workers->lock);
            queue->idle_threads--;
            continue;
        }
        STAILQ_REMOVE_HEAD(&queue->jobs, link);
        queue->waiting_jobs--;
        pthread_mutex_unlock(&workers->lock);
        job->run(job);
        pthread_mutex_lock(&workers->lock);
        bool loop_knows = !STAILQ_EMPTY(&workers->finished);
        STAILQ_INSERT_TAIL(&workers->finished, job, link);
        if (!loop_knows) {
            pthread_mutex_unlock(&workers->lock);
            eventfd_write(workers->wake_fd, 1);
            pthread_mutex_lock(&workers->lock);
        }
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

/* Returns 0 or an errno. */
static int add_thread(struct queue *queue)
{
    /* Signals belong to the loop thread. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&queue->threads[queue->thread_count], NULL, work, queue);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    queue->thread_count += failure == 0;
    return failure;
}

static void finish_jobs(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct workers *workers = argument;
    eventfd_t ignored;
    eventfd_read(fd, &ignored);

    pthread_mutex_lock(&workers->lock);
    STAILQ_CONCAT(&workers->finishing, &workers->finished);
    pthread_mutex_unlock(&workers->lock);

    int64_t turn_end = monotonic_now() + FINISHING_TIME_PER_TURN;
    for (struct job *job; (job = STAILQ_FIRST(&workers->finishing));) {
        STAILQ_REMOVE_HEAD(&workers->finishing, link);
        workers->unfinished--;
        job->finish(job);
        if (!STAILQ_EMPTY(&workers->finishing) && monotonic_now() >= turn_end) {
            eventfd_write(fd, 1);
            break;
        }
    }
}

struct workers *workers_new(struct event_base *base, unsigned threads_per_queue,
                            struct error *error)
{
    struct workers *workers = calloc(1, sizeof(*workers));
    if (!workers) {
        error_no_memory(error);
        return NULL;
    }
    pthread_mutex_init(&workers->lock, NULL);
    STAILQ_INIT(&workers->finished);
    STAILQ_INIT(&workers->finishing);
    workers->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int failure = workers->wake_fd < 0 ? errno : 0;

    /* One thread each from the start, so that a submit never depends on making one. */
    for (struct queue *queue = workers->queues; queue < workers->queues + QUEUE_COUNT; queue++) {
        queue->workers = workers;
        queue->thread_limit = queue - workers->queues <= QUEUE_MEMORY
                                  ? MIN(threads_per_queue, THREADS_MAX)
                                  : WAITING_THREADS_MAX;
        STAILQ_INIT(&queue->jobs);
        pthread_cond_init(&queue->has_work, NULL);
        if (!failure)
            failure = add_thread(queue);
    }
    if (!failure) {
        workers->wake =
            event_new(base, workers->wake_fd, EV_READ | EV_PERSIST, finish_jobs, workers);
        if (workers->wake && event_add(workers->wake, NULL) == 0)
            return workers;
        failure = ENOMEM;
    }
    error_set_errno(error, failure, "cannot start worker threads");
    workers_free(workers);
    return NULL;
}

void workers_submit(struct workers *workers, enum job_queue which, struct job *job)
{
    struct queue *queue = &workers->queues[which];
    workers->unfinished++;
    pthread_mutex_lock(&workers->lock);
    STAILQ_INSERT_TAIL(&queue->jobs, job, link);
    bool all_busy = ++queue->waiting_jobs > queue->idle_threads;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&queue->has_work);
    if (all_busy && queue->thread_count < queue->thread_limit)
        add_thread(queue);
}

struct disposal {
    struct job job;
    int fd; /* or -1 */
    struct byte_queue queue;
};

static void run_disposal(struct job *job)
{
    struct disposal *disposal = CONTAINER_OF(job, struct disposal, job);
    if (disposal->fd >= 0)
        close(disposal->fd);
    byte_queue_release(&disposal->queue);
}

static void finish_disposal(struct job *job)
{
    free(CONTAINER_OF(job, struct disposal, job));
}

static void dispose(struct workers *workers, enum job_queue which, struct disposal disposal)
{
    struct disposal *copy = malloc(sizeof(*copy));
    if (!copy) {
        run_disposal(&disposal.job);
        return;
    }
    *copy = disposal;
    copy->job = (struct job){.run = run_disposal, .finish = finish_disposal};
    workers_submit(workers, which, &copy->job);
}

void workers_close(struct workers *workers, int fd)
{
    dispose(workers, QUEUE_CLIENT, (struct disposal){.fd = fd});
}

void workers_release(struct workers *workers, struct byte_queue *queue)
{
    if (byte_queue_is_large(queue))
        dispose(workers, QUEUE_MEMORY, (struct disposal){.fd = -1, .queue = *queue});
    else
        byte_queue_release(queue);
    *queue = (struct byte_queue){0};
}

bool workers_are_idle(const struct workers *workers)
{
    return workers->unfinished == 0;
}

void workers_free(struct workers *workers)
{
    if (!workers)
        return;
    while (workers->unfinished) {
        poll(&(struct pollfd){.fd = workers->wake_fd, .events = POLLIN}, 1, -1);
        finish_jobs(workers->wake_fd, EV_READ, workers);
    }
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_mutex_unlock(&workers->lock);
    for (struct queue *queue = workers->queues; queue < workers->queues + QUEUE_COUNT; queue++) {
        pthread_cond_broadcast(&queue->has_work);
        for (unsigned i = 0; i < queue->thread_count; i++)
            pthread_join(queue->threads[i], NULL);
        pthread_cond_destroy(&queue->has_work);
    }
    if (workers->wake)
        event_free(workers->wake);
    if (workers->wake_fd >= 0)
        close(workers->wake_fd);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}
