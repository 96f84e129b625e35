/* Lends scattered pages to a socket through a pipe, as sendfile does for one piece of a file.
 * One thread at a time may use it. All zeros is a closed conduit. */
#pragma once

#include "daemon/transport/tcp/socket.h"

struct conduit {
    bool is_open;
    bool is_forbidden; /* some containers refuse vmsplice */
    int pipe[2];
    size_t held; /* bytes that are in the pipe and not yet in the socket */
};

/* Takes the start of the parts into an empty conduit. If it cannot, they have to be copied. */
bool conduit_fill(struct conduit *conduit, const struct iovec *parts, size_t count);

/* Passes on what it holds. The result is as of tcp_socket_write. */
ssize_t conduit_drain(struct conduit *conduit, struct tcp_socket *socket, struct error *error);

/* Pipes count against a quota of the user's, so an idle conduit should not keep one. */
void conduit_close(struct conduit *conduit);
