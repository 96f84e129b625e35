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
#define RETRY_DELAY (20 * MILLISECOND)
/* A handshake that began with a good key is left alone this long, however many others wait. */
#define PROMISING_TIME SECOND
#define LOG_INTERVAL (10 * SECOND)

/* A connection that has yet to prove the key and speak. */
struct incoming {
    struct peer_listener *listener;
    struct control_connection *connection;
    struct event *deadline;
    int64_t arrived_at;
    struct sockaddr_storage from;
    TAILQ_ENTRY(incoming) link;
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
    struct event *retry;
    TAILQ_HEAD(, incoming) unproven; /* the oldest first */
    int64_t unproven_count;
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

static void incoming_free(struct incoming *incoming)
{
    TAILQ_REMOVE(&incoming->listener->unproven, incoming, link);
    incoming->listener->unproven_count--;
    connection_free(incoming->connection);
    if (incoming->deadline)
        event_free(incoming->deadline);
    free(incoming);
}

static void refuse(void *owner, const struct error *why)
{
    struct incoming *incoming = owner;
    struct error error = *why;
    struct address from = address_of_socket((struct sockaddr *)&incoming->from);
    error_prefix(&error, "refused a connection from %s", address_format(&from).text);
    incoming->listener->context->counters.refused_connections++;
    log_seldom(incoming->listener, &error);
    incoming_free(incoming);
}

static void on_opening(void *owner, const Pb__Control *opening)
{
    struct incoming *incoming = owner;
    struct control_connection *connection = incoming->connection;
    incoming->connection = NULL;
    struct error error;
    if (incoming->listener->arrival(incoming->listener->owner, connection, opening, &error))
        incoming_free(incoming);
    else
        refuse(incoming, &error);
}

static const struct connection_events incoming_events = {on_opening, refuse};

static void on_deadline(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct incoming *incoming = argument;
    struct error error;
    error_set(&error, STATUS_DEADLINE_EXCEEDED, "it sent no hello within %s (timeouts.peer)",
              text_of_duration(monotonic_now() - incoming->arrived_at).text);
    refuse(incoming, &error);
}

static void admit(struct peer_listener *listener, int fd, const struct sockaddr_storage *from)
{
    struct context *context = listener->context;
    struct incoming *incoming = malloc(sizeof(*incoming));
    if (!incoming) {
        close(fd);
        return;
    }
    struct error error;
    error_no_memory(&error);
    *incoming = (struct incoming){
        .listener = listener,
        .connection =
            connection_new(context, listener->tls, fd, false, &incoming_events, incoming, &error),
        .deadline = evtimer_new(context->base, on_deadline, incoming),
        .arrived_at = monotonic_now(),
        .from = *from,
    };
    TAILQ_INSERT_TAIL(&listener->unproven, incoming, link);
    listener->unproven_count++;
    struct timeval timeout = timeval_of(context->settings->timeouts.peer);
    if (incoming->connection && incoming->deadline &&
        evtimer_add(incoming->deadline, &timeout) == 0)
        connection_poll(incoming->connection);
    else
        refuse(incoming, &error);
}

/* At the limit, close an old connection: refusing the new one would let idle connections lock real
 * peers out. */
static bool make_room(struct peer_listener *listener, const struct error *why)
{
    int64_t now = monotonic_now();
    struct incoming *incoming;
    TAILQ_FOREACH (incoming, &listener->unproven, link) {
        if (!tls_is_promising(connection_socket(incoming->connection)) ||
            now - incoming->arrived_at > PROMISING_TIME) {
            refuse(incoming, why);
            return true;
        }
    }
    return false;
}

/* The port stays readable while connections wait, so the loop would spin. */
static void accept_later(struct peer_listener *listener)
{
    struct timeval timeout = timeval_of(RETRY_DELAY);
    if (evtimer_add(listener->retry, &timeout) == 0)
        event_del(listener->acceptable);
}

static void on_retry(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct peer_listener *listener = argument;
    if (event_add(listener->acceptable, NULL) < 0)
        accept_later(listener);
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
            accept_later(listener);
    }
    return fd >= 0;
}

static void on_acceptable(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct peer_listener *listener = argument;
    int64_t limit = listener->context->settings->limits.unauthenticated;
    if (listener->unproven_count >= limit) {
        struct error error;
        error_set(&error, STATUS_RESOURCE_EXHAUSTED,
                  "%" PRId64 " connections have yet to prove the key (limits.unauthenticated)",
                  listener->unproven_count);
        if (!make_room(listener, &error)) {
            accept_later(listener);
            return;
        }
    }
    for (int i = 0; i < ACCEPTS_PER_TURN && listener->unproven_count < limit; i++) {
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

static bool bind_port(struct peer_listener *listener, struct error *error)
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
    return listener->fd >= 0;
}

static bool start_listening(struct peer_listener *listener, struct error *error)
{
    if (listener->fd >= 0)
        evutil_make_socket_closeonexec(listener->fd);
    else if (!bind_port(listener, error))
        return false;
    peer_listener_reload(listener);
    struct sockaddr_storage bound = {0};
    getsockname(listener->fd, (struct sockaddr *)&bound, &(socklen_t){sizeof(bound)});
    listener->address = address_of_socket((struct sockaddr *)&bound);

    struct event_base *base = listener->context->base;
    listener->acceptable =
        event_new(base, listener->fd, EV_READ | EV_PERSIST, on_acceptable, listener);
    listener->retry = evtimer_new(base, on_retry, listener);
    return (listener->acceptable && listener->retry &&
            event_add(listener->acceptable, NULL) == 0) ||
           error_no_memory(error);
}

struct peer_listener *peer_listener_new(struct context *context, struct tls *tls, int inherited_fd,
                                        peer_listener_arrival *arrival, void *owner,
                                        struct error *error)
{
    struct peer_listener *listener = malloc(sizeof(*listener));
    if (!listener) {
        error_no_memory(error);
        return NULL;
    }
    *listener = (struct peer_listener){
        .context = context, .tls = tls, .arrival = arrival, .owner = owner, .fd = inherited_fd};
    TAILQ_INIT(&listener->unproven);
    if (start_listening(listener, error))
        return listener;
    peer_listener_free(listener);
    return NULL;
}

struct address peer_listener_address(const struct peer_listener *listener)
{
    return listener->address;
}

int peer_listener_fd(const struct peer_listener *listener)
{
    return listener->fd;
}

void peer_listener_pause(struct peer_listener *listener)
{
    event_del(listener->acceptable);
    event_del(listener->retry);
}

void peer_listener_resume(struct peer_listener *listener)
{
    on_retry(-1, EV_TIMEOUT, listener);
}

bool peer_listener_is_greeting(const struct peer_listener *listener)
{
    const struct incoming *incoming;
    TAILQ_FOREACH (incoming, &listener->unproven, link)
        if (monotonic_now() - incoming->arrived_at < GREETING_TIME)
            return true;
    return false;
}

void peer_listener_free(struct peer_listener *listener)
{
    if (!listener)
        return;
    struct incoming *incoming;
    struct incoming *next;
    TAILQ_FOREACH_SAFE (incoming, &listener->unproven, link, next)
        incoming_free(incoming);
    if (listener->acceptable)
        event_free(listener->acceptable);
    if (listener->retry)
        event_free(listener->retry);
    if (listener->fd >= 0)
        close(listener->fd);
    free(listener);
}
