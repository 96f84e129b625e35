#include "daemon/systemd.h"

#include "common/text.h"
#include "daemon/libsystemd.h"
#include "daemon/report/log.h"

#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/un.h>

#define STATUS_INTERVAL (10 * SECOND)
/* After the drain, links close and memory is unregistered. */
#define TEARDOWN_ALLOWANCE (30 * SECOND)

bool systemd_take_socket(int *fd, struct socket_path *path, struct error *error)
{
    *fd = -1;
    if (!getenv("LISTEN_FDS"))
        return true;
    if (!libsystemd())
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "LISTEN_FDS is set, but taking a socket from systemd needs libsystemd");
    int count = libsystemd()->listen_fds(true);
    if (count == 0)
        return true;
    if (count != 1 ||
        libsystemd()->is_socket_unix(LISTEN_FDS_START, SOCK_STREAM, true, NULL, 0) <= 0)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the socket unit must have one ListenStream=, with a path");
    *fd = LISTEN_FDS_START;
    struct sockaddr_un address = {0};
    socklen_t size = sizeof(address);
    if (getsockname(*fd, (struct sockaddr *)&address, &size) < 0 ||
        evutil_make_socket_nonblocking(*fd) < 0)
        return error_set_errno(error, errno, "cannot use the socket that systemd passed");
    address.sun_path[sizeof(address.sun_path) - 1] = '\0';
    return socket_path_set(path, address.sun_path, error);
}

static bool can_notify(void)
{
    return getenv("NOTIFY_SOCKET") && libsystemd();
}

static void notify_with_status(const char *state, const struct counters *counters)
{
    if (!can_notify())
        return;
    uint64_t sent = counters->rdma_sent_bytes + counters->tcp_sent_bytes;
    uint64_t received = counters->rdma_received_bytes + counters->tcp_received_bytes;
    libsystemd()->notifyf(
        false,
        "%s\nSTATUS=clients: %" PRIu64 ", tensors: %" PRIu64 ", memory: %s, sent: %s, received: %s",
        state, counters->clients, counters->tensors, text_of_size(counters->memory_bytes).text,
        text_of_size(sent).text, text_of_size(received).text);
}

static void on_heartbeat(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    const struct context *context = argument;
    notify_with_status("WATCHDOG=1", &context->counters);
}

bool systemd_start_heartbeat(struct context *context, struct event **timer, struct error *error)
{
    *timer = NULL;
    if (getenv("NOTIFY_SOCKET") && !libsystemd())
        log_warning("NOTIFY_SOCKET is set, but notifying systemd needs libsystemd");
    if (!can_notify())
        return true;
    int64_t interval = STATUS_INTERVAL;
    uint64_t watchdog;
    if (libsystemd()->watchdog_enabled(false, &watchdog) > 0 &&
        watchdog / 3 < STATUS_INTERVAL / MICROSECOND)
        interval = MAX((int64_t)watchdog / 3 * MICROSECOND, MILLISECOND);
    struct timeval period = timeval_of(interval);
    *timer = event_new(context->base, -1, EV_PERSIST, on_heartbeat, context);
    return (*timer && event_add(*timer, &period) == 0) || error_no_memory(error);
}

void systemd_notify_ready(const struct context *context)
{
    notify_with_status("READY=1", &context->counters);
}

void systemd_notify_reloading(void)
{
    if (can_notify())
        libsystemd()->notifyf(false, "RELOADING=1\nMONOTONIC_USEC=%lld",
                              monotonic_now() / MICROSECOND);
}

void systemd_notify_stopping(const struct context *context)
{
    if (can_notify())
        libsystemd()->notifyf(false, "STOPPING=1\nEXTEND_TIMEOUT_USEC=%lld",
                              (context->settings->timeouts.drain + TEARDOWN_ALLOWANCE) /
                                  MICROSECOND);
}
