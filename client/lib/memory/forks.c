#include "client/lib/memory/forks.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

static atomic_uint count;

static void count_fork(void)
{
    count++;
}

/* Counted before and after, for what other threads take or free while the fork runs. */
static void start_counting(void)
{
    pthread_atfork(count_fork, count_fork, NULL);
}

unsigned forks_count(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_counting);
    return count;
}

void child_watch_open(struct child_watch *watch)
{
    if (watch->is_open)
        return;
    watch->forks = forks_count();
    watch->is_open = pipe2(watch->pipe, O_CLOEXEC) == 0;
}

static void keep_read_end(struct child_watch *watch, int fd)
{
    if (!byte_queue_append(&watch->read_ends, (struct bytes){(uint8_t *)&fd, sizeof(fd)}))
        close(fd);
}

bool child_watch_has_children(struct child_watch *watch)
{
    if (watch->is_open && watch->forks != forks_count()) {
        int inherited[2] = {watch->pipe[0], watch->pipe[1]};
        watch->is_open = false;
        child_watch_open(watch);
        close(inherited[1]);
        keep_read_end(watch, inherited[0]);
    }
    int fd;
    for (size_t left = byte_queue_size(&watch->read_ends) / sizeof(fd); left; left--) {
        byte_queue_take(&watch->read_ends, &fd, sizeof(fd));
        if (poll(&(struct pollfd){fd, 0, 0}, 1, 0) > 0)
            close(fd);
        else
            keep_read_end(watch, fd);
    }
    return byte_queue_size(&watch->read_ends);
}

void child_watch_release(struct child_watch *watch)
{
    if (watch->is_open) {
        close(watch->pipe[0]);
        close(watch->pipe[1]);
    }
    for (int fd; byte_queue_take(&watch->read_ends, &fd, sizeof(fd));)
        close(fd);
    byte_queue_release(&watch->read_ends);
}
