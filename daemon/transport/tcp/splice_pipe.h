/* Lends scattered pages to a socket through a pipe, as sendfile does for one piece of a file.
 * One thread at a time may use it. All zeros is a closed pipe. */
#pragma once

#include "daemon/transport/tcp/socket.h"

struct splice_pipe {
    bool is_open;
    bool is_forbidden; /* some containers refuse vmsplice */
    int ends[2];
    size_t held; /* bytes that are in the pipe and not yet in the socket */
};

/* Takes the start of the parts into an empty pipe. If it cannot, they have to be copied. */
bool splice_pipe_fill(struct splice_pipe *pipe, const struct iovec *parts, size_t count);

/* Passes on what it holds. The result is as of tcp_socket_write. */
ssize_t splice_pipe_drain(struct splice_pipe *pipe, struct tcp_socket *socket, struct error *error);

/* Pipes count against a quota of the user's, so close it when idle. */
void splice_pipe_close(struct splice_pipe *pipe);
