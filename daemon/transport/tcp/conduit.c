#include "daemon/transport/tcp/conduit.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* A user's pipes have a budget, so the larger size may be refused. */
#define PIPE_SIZE MIB
#define PIPE_SIZE_MIN (256 * KIB)

static bool open_pipe(struct conduit *conduit)
{
    conduit->is_open = pipe2(conduit->pipe, O_CLOEXEC | O_NONBLOCK) == 0;
    if (conduit->is_open && fcntl(conduit->pipe[1], F_SETPIPE_SZ, (int)PIPE_SIZE) < 0 &&
        fcntl(conduit->pipe[1], F_SETPIPE_SZ, (int)PIPE_SIZE_MIN) < 0)
        conduit_close(conduit);
    return conduit->is_open;
}

bool conduit_fill(struct conduit *conduit, const struct iovec *parts, size_t count)
{
    if (conduit->is_forbidden || !(conduit->is_open || open_pipe(conduit)))
        return false;
    ssize_t taken = vmsplice(conduit->pipe[1], parts, count, SPLICE_F_NONBLOCK);
    conduit->is_forbidden = taken < 0 && (errno == EPERM || errno == ENOSYS);
    conduit->held = (size_t)MAX(taken, 0);
    return taken > 0;
}

ssize_t conduit_drain(struct conduit *conduit, struct tcp_socket *socket, struct error *error)
{
    ssize_t moved = tcp_socket_splice(socket, conduit->pipe[0], conduit->held, error);
    conduit->held -= (size_t)MAX(moved, 0);
    return moved;
}

void conduit_close(struct conduit *conduit)
{
    if (conduit->is_open) {
        close(conduit->pipe[0]);
        close(conduit->pipe[1]);
    }
    conduit->is_open = false;
    conduit->held = 0;
}
