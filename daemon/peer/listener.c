#include "daemon/peer/listener.h"

#include "common/text.h"
#include "daemon/report/log.h"

#include <bsd/sys/queue.h>
#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <netdb.h>
#include <stdlib.h>
#include <unistd.h>

#define ACCEPTS_PER_TURN 8
#define PAUSE (20 * MILLISECOND)
/* A handshake that began with a good key is left alone this long, however many others wait. */
#define PROMISING_TIME SECOND
#define LOG_INTERVAL (10 * SECOND)

struct stranger {
    struct peer_listener *listener;
    struct connection *connection;
    struct event *deadline;
    int64_t arrived_at;
    struct sockaddr_storage from;
    TAILQ_ENTRY(stranger) link;
};

struct log_throttle {
    int64_t quiet_until;
    uint64_t left_out;
};

struct peer_listener {
    struct context *context;
    struct tls *tls;
    peer_listener_arrival *arrival;
    void *owner;
    int fd;
    struct address address;
    struct event *acceptable;
    struct event *pause;
    TAILQ_HEAD(, stranger) strangers; /* the oldest first */
    int64_t stranger_count;
    struct log_throttle throttles[STATUS_COUNT]; /* so that a port scan hides no wrong key */
};

static void log_seldom(struct peer_listener *listener, const struct error *error)
{
    struct log_throttle *throttle = &listener->throttles[error->status];
    int64_t now = monotonic_now();
    if (now < throttle->quiet_until) {
        throttle->left_out++;
        return;
    }
    char others[64] = "";
    if (throttle->left_out)
        snprintf(others, sizeof(others), " (and %" PRIu64 " like it before)", throttle->left_out);
    log_warning("%s: %s%s", status_name(error->status), error->message, others);
    *throttle = (struct log_throttle){.quiet_until = now + LOG_INTERVAL};
}

static void stranger_free(struct stranger *stranger)
{
    TAILQ_REMOVE(&stranger->listener->strangers, stranger, link);
    stranger->listener->stranger_count--;
    connection_free(stranger->connection);
    if (stranger->deadline)
        event_free(stranger->deadline);
    free(stranger);
}

static void refuse(void *owner, const struct error *why)
{
    struct stranger *stranger = owner;
    struct error error = *why;
    struct address from = address_of_socket((struct sockaddr *)&stranger->from);
    error_prefix(&error, "refused a connection from %s", address_format(&from).text);
    stranger->listener->context->counters.refused_connections++;
    log_seldom(stranger->listener, &error);
    stranger_free(stranger);
}

static void on_opening(void *owner, const Pb__Control *opening)
{
    struct stranger *stranger = owner;
    struct connection *connection = stranger->connection;
    stranger->connection = NULL;
    struct error error;
    if (stranger->listener->arrival(stranger->listener->owner, connection, opening, &error))
        stranger_free(stranger);
    else
        refuse(stranger, &error);
}

static const struct connection_events stranger_events = {on_opening, refuse};

static void on_deadline(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct stranger *stranger = argument;
    struct error error;
    error_set(&error, STATUS_DEADLINE_EXCEEDED, "it sent no hello within %s (timeouts.peer)",
              text_of_duration(monotonic_now() - stranger->arrived_at).text);
    refuse(stranger, &error);
}

static void admit(struct peer_listener *listener, int fd, const struct sockaddr_storage *from)
{
    struct context *context = listener->context;
    struct stranger *stranger = malloc(sizeof(*stranger));
    if (!stranger) {
        close(fd);
        return;
    }
    struct error error;
    error_no_memory(&error);
    *stranger = (struct stranger){
        .listener = listener,
        .connection =
            connection_new(context, listener->tls, fd, false, &stranger_events, stranger, &error),
        .deadline = evtimer_new(context->base, on_deadline, stranger),
        .arrived_at = monotonic_now(),
        .from = *from,
    };
    TAILQ_INSERT_TAIL(&listener->strangers, stranger, link);
    listener->stranger_count++;
    struct timeval timeout = timeval_of(context->settings->timeouts.peer);
    if (stranger->connection && stranger->deadline &&
        evtimer_add(stranger->deadline, &timeout) == 0)
        connection_poll(stranger->connection);
    else
        refuse(stranger, &error);
}

/* Turning the newcomer away would let idle connections lock real peers out, so an old one goes. */
static bool make_room(struct peer_listener *listener, const struct error *why)
{
    int64_t now = monotonic_now();
    struct stranger *stranger;
    TAILQ_FOREACH (stranger, &listener->strangers, link) {
        if (!tls_is_promising(connection_socket(stranger->connection)) ||
            now - stranger->arrived_at > PROMISING_TIME) {
            refuse(stranger, why);
            return true;
        }
    }
    return false;
}

/* The port stays readable while connections wait, so the loop would spin. */
static void pause_accepting(struct peer_listener *listener)
{
    struct timeval timeout = timeval_of(PAUSE);
    if (evtimer_add(listener->pause, &timeout) == 0)
        event_del(listener->acceptable);
}

static void resume_accepting(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct peer_listener *listener = argument;
    if (event_add(listener->acceptable, NULL) < 0)
        pause_accepting(listener);
}

static bool accept_one(struct peer_listener *listener)
{
    struct sockaddr_storage from;
    int fd = accept4(listener->fd, (struct sockaddr *)&from, &(socklen_t){sizeof(from)},
                     SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) {
        admit(listener, fd, &from);
    } else if (errno != EAGAIN && errno != ECONNABORTED) {
        struct error error;
        error_set_errno(&error, errno, "cannot accept a connection from a peer");
        log_seldom(listener, &error);
        if (!make_room(listener, &error))
            pause_accepting(listener);
    }
    return fd >= 0;
}

static void on_acceptable(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct peer_listener *listener = argument;
    int64_t limit = listener->context->settings->limits.unauthenticated;
    if (listener->stranger_count >= limit) {
        struct error error;
        error_set(&error, STATUS_RESOURCE_EXHAUSTED,
                  "%" PRId64 " connections have yet to prove the key (limits.unauthenticated)",
                  listener->stranger_count);
        if (!make_room(listener, &error)) {
            pause_accepting(listener);
            return;
        }
    }
    for (int i = 0; i < ACCEPTS_PER_TURN && listener->stranger_count < limit; i++) {
        if (!accept_one(listener))
            return;
    }
}

/* Returns the socket, or -1 with errno set. */
static int open_port(const struct addrinfo *candidate)
{
    int fd = socket(candidate->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (candidate->ai_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(fd, candidate->ai_addr, candidate->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

void peer_listener_reload(struct peer_listener *listener)
{
    struct error error;
    if (!tcp_choose_congestion(listener->fd, listener->context->settings, &error))
        log_warning("%s", error.message);
}

static bool start_listening(struct peer_listener *listener, struct error *error)
{
    const char *wanted = listener->context->settings->listen;
    struct address address;
    if (!address_parse(bytes_of_string(wanted), ADDRESS_DEFAULT_PORT, &address, error))
        return error_prefix(error, "daemon.listen");
    struct addrinfo *candidates;
    int result = address_resolve(&address, 0, &candidates);
    if (result != 0)
        return error_set(error, STATUS_INVALID_ARGUMENT, "cannot listen on %s (daemon.listen): %s",
                         wanted, gai_strerror(result));
    for (const struct addrinfo *each = candidates; each && listener->fd < 0; each = each->ai_next) {
        if ((listener->fd = open_port(each)) >= 0)
            break;
        error_set_errno(error, errno, "cannot listen on %s (daemon.listen)", wanted);
        if (error->status == STATUS_ALREADY_EXISTS)
            break;
    }
    freeaddrinfo(candidates);
    if (listener->fd < 0)
        return false;
    peer_listener_reload(listener);
    struct sockaddr_storage bound = {0};
    getsockname(listener->fd, (struct sockaddr *)&bound, &(socklen_t){sizeof(bound)});
    listener->address = address_of_socket((struct sockaddr *)&bound);

    struct event_base *base = listener->context->base;
    listener->acceptable =
        event_new(base, listener->fd, EV_READ | EV_PERSIST, on_acceptable, listener);
    listener->pause = evtimer_new(base, resume_accepting, listener);
    return (listener->acceptable && listener->pause &&
            event_add(listener->acceptable, NULL) == 0) ||
           error_no_memory(error);
}

struct peer_listener *peer_listener_new(struct context *context, struct tls *tls,
                                        peer_listener_arrival *arrival, void *owner,
                                        struct error *error)
{
    struct peer_listener *listener = malloc(sizeof(*listener));
    if (!listener) {
        error_no_memory(error);
        return NULL;
    }
    *listener = (struct peer_listener){
        .context = context, .tls = tls, .arrival = arrival, .owner = owner, .fd = -1};
    TAILQ_INIT(&listener->strangers);
    if (start_listening(listener, error))
        return listener;
    peer_listener_free(listener);
    return NULL;
}

struct address peer_listener_address(const struct peer_listener *listener)
{
    return listener->address;
}

void peer_listener_free(struct peer_listener *listener)
{
    if (!listener)
        return;
    struct stranger *stranger;
    struct stranger *next;
    TAILQ_FOREACH_SAFE (stranger, &listener->strangers, link, next)
        stranger_free(stranger);
    if (listener->acceptable)
        event_free(listener->acceptable);
    if (listener->pause)
        event_free(listener->pause);
    if (listener->fd >= 0)
        close(listener->fd);
    free(listener);
}
