#include "daemon/local/login.h"

#include <stdlib.h>
#include <unistd.h>

#define JOBS_AT_ONCE 4

struct close_job {
    struct login_job job;
    int fd;
};

struct login *login_join(struct ordered_set *all, struct workers *workers, uid_t uid)
{
    struct login *login = ORDERED_OWNER(ordered_find(all, 0, uid), struct login, node);
    if (!login) {
        if (!(login = malloc(sizeof(*login))))
            return NULL;
        *login = (struct login){
            .all = all, .workers = workers, .lookups.login = login, .closes.login = login};
        STAILQ_INIT(&login->lookups.waiting);
        STAILQ_INIT(&login->closes.waiting);
        ordered_insert(all, &login->node, 0, uid);
    }
    login->connections++;
    return login;
}

static void free_if_unused(struct login *login)
{
    if (login->connections || login->lookups.count || login->closes.count)
        return;
    ordered_remove(login->all, &login->node);
    free(login);
}

void login_leave(struct login *login)
{
    login->connections--;
    free_if_unused(login);
}

static void finish_and_start_next(struct job *finished)
{
    struct login_job *job = CONTAINER_OF(finished, struct login_job, job);
    struct login_queue *queue = job->queue;
    struct job *next = STAILQ_FIRST(&queue->waiting);
    if (next) {
        STAILQ_REMOVE_HEAD(&queue->waiting, link);
        workers_submit(queue->login->workers, QUEUE_CLIENT, next);
    }
    job->finish(job);
    queue->count--;
    free_if_unused(queue->login);
}

void login_submit(struct login_queue *queue, struct login_job *job)
{
    job->queue = queue;
    job->job.finish = finish_and_start_next;
    if (queue->count++ < JOBS_AT_ONCE)
        workers_submit(queue->login->workers, QUEUE_CLIENT, &job->job);
    else
        STAILQ_INSERT_TAIL(&queue->waiting, &job->job, link);
}

static void run_close(struct job *job)
{
    close(CONTAINER_OF(job, struct close_job, job.job)->fd);
}

static void finish_close(struct login_job *job)
{
    free(CONTAINER_OF(job, struct close_job, job));
}

void login_close(struct login *login, int fd)
{
    struct close_job *closing = malloc(sizeof(*closing));
    if (!closing) {
        close(fd);
        return;
    }
    *closing = (struct close_job){{.job.run = run_close, .finish = finish_close}, fd};
    login_submit(&login->closes, &closing->job);
}

bool logins_visit_closes(struct ordered_set *all, bool (*visit)(void *argument, uid_t uid, int fd),
                         void *argument)
{
    for (struct ordered_node *node = ordered_first(all); node; node = ordered_next(node)) {
        struct job *job;
        STAILQ_FOREACH (job, &ORDERED_OWNER(node, struct login, node)->closes.waiting, link)
            if (!visit(argument, (uid_t)node->minor,
                       CONTAINER_OF(job, struct close_job, job.job)->fd))
                return false;
    }
    return true;
}
