#include "daemon/transport/tcp/splice_pipe.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* A user's pipes have a budget, so the larger size may be refused. */
#define PIPE_SIZE MIB
#define PIPE_SIZE_MIN (256 * KIB)

static bool open_pipe(struct splice_pipe *pipe)
{
    pipe->is_open = pipe2(pipe->ends, O_CLOEXEC | O_NONBLOCK) == 0;
    if (pipe->is_open && fcntl(pipe->ends[1], F_SETPIPE_SZ, (int)PIPE_SIZE) < 0 &&
        fcntl(pipe->ends[1], F_SETPIPE_SZ, (int)PIPE_SIZE_MIN) < 0)
        splice_pipe_close(pipe);
    return pipe->is_open;
}

bool splice_pipe_fill(struct splice_pipe *pipe, const struct iovec *parts, size_t count)
{
    if (pipe->is_forbidden || !(pipe->is_open || open_pipe(pipe)))
        return false;
    ssize_t taken = vmsplice(pipe->ends[1], parts, count, SPLICE_F_NONBLOCK);
    pipe->is_forbidden = taken < 0 && (errno == EPERM || errno == ENOSYS);
    pipe->held = (size_t)MAX(taken, 0);
    return taken > 0;
}

ssize_t splice_pipe_drain(struct splice_pipe *pipe, struct tcp_socket *socket, struct error *error)
{
    ssize_t moved = tcp_socket_splice(socket, pipe->ends[0], pipe->held, error);
    pipe->held -= (size_t)MAX(moved, 0);
    return moved;
}

void splice_pipe_close(struct splice_pipe *pipe)
{
    if (pipe->is_open) {
        close(pipe->ends[0]);
        close(pipe->ends[1]);
    }
    pipe->is_open = false;
    pipe->held = 0;
}
