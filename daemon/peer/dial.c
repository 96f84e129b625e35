#include "daemon/peer/dial.h"

#include "common/text.h"
#include "daemon/peer/lookup.h"

#include <errno.h>
#include <event2/event.h>
#include <netdb.h>
#include <stdlib.h>
#include <unistd.h>

struct dial {
    struct context *context;
    struct tls *tls;
    const struct dial_events *events;
    void *owner;

    /* The host's addresses come from one of these two. */
    struct addrinfo *numeric;
    struct lookup *lookup;
    struct event *looked_up;
    const struct addrinfo *next;

    struct event *deadline;
    struct event *connecting;
    struct control_connection *connection;
    bool was_only_refused;
    struct error failure;

    size_t opening_size;
    uint8_t opening[];
};

static void drop_attempt(struct dial *dial)
{
    if (dial->connecting) {
        int fd = event_get_fd(dial->connecting);
        event_free(dial->connecting);
        close(fd);
    }
    connection_free(dial->connection);
    dial->connecting = NULL;
    dial->connection = NULL;
}

void dial_cancel(struct dial *dial)
{
    if (!dial)
        return;
    drop_attempt(dial);
    if (dial->deadline)
        event_free(dial->deadline);
    if (dial->looked_up)
        event_free(dial->looked_up);
    lookup_free(dial->lookup);
    if (dial->numeric)
        freeaddrinfo(dial->numeric);
    free(dial);
}

static void give_up(struct dial *dial, enum give_up who)
{
    const struct dial_events *events = dial->events;
    void *owner = dial->owner;
    struct error failure = dial->failure;
    dial_cancel(dial);
    events->failed(owner, &failure, who);
}

static void set_deadline(struct dial *dial, int64_t duration)
{
    struct timeval timeout = timeval_of(duration);
    evtimer_add(dial->deadline, &timeout);
}

/* Goes on to the next address, on a turn of its own. Any failure tells more than a refusal. */
static void attempt_failed(struct dial *dial, const struct error *error, bool was_refused)
{
    if (!was_refused || dial->was_only_refused)
        dial->failure = *error;
    dial->was_only_refused &= was_refused;
    drop_attempt(dial);
    set_deadline(dial, 0);
}

static void connect_failed(struct dial *dial, int errno_value)
{
    struct error error;
    error_set_errno(&error, errno_value, "cannot connect");
    if (error.status != STATUS_RESOURCE_EXHAUSTED)
        error.status = STATUS_UNAVAILABLE;
    attempt_failed(dial, &error, errno_value == ECONNREFUSED);
}

static void on_answer(void *owner, const Pb__Control *answer)
{
    struct dial *dial = owner;
    const struct dial_events *events = dial->events;
    void *dial_owner = dial->owner;
    struct control_connection *connection = dial->connection;
    dial->connection = NULL;
    dial_cancel(dial);
    events->answered(dial_owner, connection, answer);
}

static void on_connection_failed(void *owner, const struct error *error)
{
    struct dial *dial = owner;
    attempt_failed(dial, error, false);
    if (error->status == STATUS_UNAUTHENTICATED)
        give_up(dial, GIVE_UP_ALL);
}

static const struct connection_events connection_events = {on_answer, on_connection_failed};

/* With nothing listening on a port of this host, the kernel may pick that same port to dial from.
 */
static bool is_connected_to_itself(int fd)
{
    struct sockaddr_storage ends[2] = {0};
    return getsockname(fd, (struct sockaddr *)&ends[0], &(socklen_t){sizeof(ends[0])}) == 0 &&
           getpeername(fd, (struct sockaddr *)&ends[1], &(socklen_t){sizeof(ends[1])}) == 0 &&
           memcmp(&ends[0], &ends[1], sizeof(ends[0])) == 0;
}

static void on_connected(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct dial *dial = argument;
    int failure = 0;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &failure, &(socklen_t){sizeof(failure)});
    if (failure || is_connected_to_itself(fd)) {
        connect_failed(dial, failure ? failure : ECONNREFUSED);
        return;
    }
    event_free(dial->connecting);
    dial->connecting = NULL;
    struct error error;
    dial->connection =
        connection_new(dial->context, dial->tls, fd, true, &connection_events, dial, &error);
    if (dial->connection)
        connection_send_packed(dial->connection, (struct bytes){dial->opening, dial->opening_size});
    else
        attempt_failed(dial, &error, false);
}

/* Returns 0 or an errno. */
static int start_connecting(struct dial *dial, const struct addrinfo *candidate)
{
    int fd = socket(candidate->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    dial->connecting = event_new(dial->context->base, fd, EV_WRITE, on_connected, dial);
    if (!dial->connecting) {
        close(fd);
        return ENOMEM;
    }
    struct error ignored; /* the listener has logged it */
    tcp_choose_congestion(fd, dial->context->settings, &ignored);
    if (connect(fd, candidate->ai_addr, candidate->ai_addrlen) < 0 && errno != EINPROGRESS)
        return errno;
    return event_add(dial->connecting, NULL) < 0 ? ENOMEM : 0;
}

static void try_next_address(struct dial *dial)
{
    const struct addrinfo *candidate = dial->next;
    if (!candidate) {
        give_up(dial, dial->was_only_refused ? GIVE_UP_ASKED : GIVE_UP_IMPATIENT);
        return;
    }
    dial->next = candidate->ai_next;
    set_deadline(dial, dial->context->settings->timeouts.peer);
    int failure = start_connecting(dial, candidate);
    if (failure)
        connect_failed(dial, failure);
}

static void on_deadline(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct dial *dial = argument;
    if (!dial->connecting && !dial->connection) {
        try_next_address(dial);
        return;
    }
    struct error error;
    error_set(&error, STATUS_UNAVAILABLE, "%s within %s (timeouts.peer)",
              dial->connecting ? "the host did not answer"
                               : "it took the connection but did not answer",
              text_of_duration(dial->context->settings->timeouts.peer).text);
    attempt_failed(dial, &error, false);
}

static void on_looked_up(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct dial *dial = argument;
    int result = lookup_result(dial->lookup, &dial->next);
    if (result == 0) {
        try_next_address(dial);
        return;
    }
    error_set(&dial->failure, STATUS_UNAVAILABLE, "cannot find the host: %s", gai_strerror(result));
    give_up(dial, result == EAI_NONAME || result == EAI_NODATA ? GIVE_UP_ALL : GIVE_UP_IMPATIENT);
}

static bool find_candidates(struct dial *dial, const struct address *address, struct error *error)
{
    if (address_resolve(address, AI_NUMERICHOST, &dial->numeric) == 0) {
        dial->next = dial->numeric;
        set_deadline(dial, 0);
        return true;
    }
    dial->lookup = lookup_start(address, error);
    if (!dial->lookup)
        return false;
    dial->looked_up =
        event_new(dial->context->base, lookup_fd(dial->lookup), EV_READ, on_looked_up, dial);
    return (dial->looked_up && event_add(dial->looked_up, NULL) == 0) || error_no_memory(error);
}

struct dial *dial_start(struct context *context, struct tls *tls, const struct address *address,
                        const Pb__Control *opening, const struct dial_events *events, void *owner,
                        struct error *error)
{
    struct dial *dial = calloc(1, sizeof(*dial) + pb__control__get_packed_size(opening));
    if (!dial || !(dial->deadline = evtimer_new(context->base, on_deadline, dial))) {
        free(dial);
        error_no_memory(error);
        return NULL;
    }
    dial->context = context;
    dial->tls = tls;
    dial->events = events;
    dial->owner = owner;
    dial->was_only_refused = true;
    dial->opening_size = pb__control__pack(opening, dial->opening);

    if (find_candidates(dial, address, error))
        return dial;
    dial_cancel(dial);
    return NULL;
}
