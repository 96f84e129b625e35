/* From the hellos to a working channel, and what comes on the control connection after that.
 *
 * The daemon with the lower boot identity leads. It accepts a connection only while it has no link
 * to that peer, and the other follows, so both pick the same one of any number of connections. */
#include "common/proto_convert.h"
#include "daemon/peer/internal.h"
#include "daemon/report/log.h"

/* A try at a path that is still dead holds traffic up for timeouts.peer, so tries grow rarer. */
#define RETRY_DOUBLINGS_MAX 4

static bool leads(const struct link *link)
{
    return link->our_hello.boot < link->peer->hello.boot;
}

static void find_obstacle(struct link *link)
{
    struct peer *peer = link->peer;
    int64_t now = monotonic_now();
    struct error error;
    if (link->our_hello.transport == TRANSPORT_TCP)
        return;
    if (!rdma_is_usable(peer->peers->rdma, &error)) {
        remember_text(&link->our_obstacle, error.message);
        link->rdma_retry_at = now + settings_of(peer->peers)->timeouts.rdma_retry;
    } else if (peer->rdma_failure && (peer->must_fall_back || now < peer->rdma_retry_at) &&
               link->our_hello.transport == TRANSPORT_AUTO &&
               peer->hello.transport == TRANSPORT_AUTO) {
        remember_text(&link->our_obstacle, peer->rdma_failure);
        link->rdma_retry_at = peer->rdma_retry_at;
    }
}

static void send_accept(struct link *link)
{
    link->token = random_token();
    find_obstacle(link);
    Pb__Accept accept = PB__ACCEPT__INIT;
    accept.session = link->peer->session;
    accept.link = link->token;
    accept.no_rdma = bytes_to_proto(bytes_of_string(link->our_obstacle));
    connection_send(link->control, &CONTROL_OF(ACCEPT, accept, &accept));
}

/* With `auto` at both ends this is no failure yet: the next link is made over TCP. */
static void rdma_failed(struct link *link, const struct error *cause)
{
    struct peer *peer = link->peer;
    struct error error = *cause;
    error_prefix(&error, "RDMA to %s failed", peer->hello.name);
    error.status = STATUS_UNAVAILABLE;
    if (!link->terms.may_fall_back) {
        link_fail(link, &error);
        return;
    }
    remember_text(&peer->rdma_failure, error.message);
    peer->must_fall_back = true;
    int64_t wait = settings_of(peer->peers)->timeouts.rdma_retry
                   << MIN(peer->rdma_failures, RETRY_DOUBLINGS_MAX);
    peer->rdma_retry_at = monotonic_now() + wait;
    peer->rdma_failures++;
    if (link->control)
        connection_say_goodbye(link->control, PB__GOODBYE__REASON__RDMA_FAILED, cause);
    connection_free(link->control);
    link->control = NULL;
    link_close(link, PB__GOODBYE__REASON__RDMA_FAILED, NULL);
}

void link_on_channel_failed(void *owner, const struct error *error)
{
    struct link *link = owner;
    /* If the other end closed the channel, its Goodbye on the control connection says why. */
    if (link->control)
        connection_poll(link->control);
    if (link->state == LINK_OPENING && link->terms.uses_rdma)
        rdma_failed(link, error);
    else
        link_fail(link, error);
}

static void send_rdma_setup(void *owner, struct bytes message)
{
    struct link *link = owner;
    if (link->control)
        connection_send(link->control,
                        &CONTROL_OF(RDMA_SETUP, rdma_setup, bytes_to_proto(message)));
}

static void on_rdma_ready(void *owner)
{
    link_add_tcp_path(owner);
    link_come_up(owner);
}

static const struct rdma_setup_events rdma_setup_events = {send_rdma_setup, on_rdma_ready};

static void open_channel(struct link *link)
{
    struct peers *peers = link->peer->peers;
    link->state = LINK_OPENING;
    /* Twice the timeout, so that the channel's own deadline, which says more, comes first. */
    start_timer(link->timer, 2 * settings_of(peers)->timeouts.peer);
    if (link->terms.uses_rdma) {
        struct error error;
        link->channel = rdma_channel_new(peers->rdma, leads(link), &link_channel_events,
                                         &rdma_setup_events, link, &error);
        if (!link->channel)
            rdma_failed(link, &error);
    } else if (link->is_dialler) {
        link_dial_lane(link, 0);
    } else {
        link_take_early_lane(link);
    }
}

/* Once both Accepts are out. */
static void agree(struct link *link)
{
    struct error error;
    struct link_end ours = {&link->our_hello, bytes_of_string(link->our_obstacle)};
    struct link_end theirs = {&link->peer->hello, bytes_of_string(link->their_obstacle)};
    bool has_terms = hello_agree(ours, theirs, &link->terms, &error);
    link->is_rdma_to_blame = !has_terms || link->terms.uses_rdma;
    if (has_terms)
        open_channel(link);
    else
        link_close(link, PB__GOODBYE__REASON__REFUSED, &error);
}

static void on_surveyed(struct survey_wait *wait)
{
    struct link *link = CONTAINER_OF(wait, struct link, survey);
    start_timer(link->timer, settings_of(link->peer->peers)->timeouts.peer);
    send_accept(link);
    if (link->has_their_accept)
        agree(link);
}

void link_stop_awaiting_survey(struct link *link)
{
    survey_wait_cancel(&link->survey);
    on_surveyed(&link->survey);
}

/* Makes this connection the peer's link. */
static void win(struct link *link)
{
    struct peers *peers = link->peer->peers;
    link->peer->link = link;
    if (rdma_await_survey(peers->rdma, &link->survey, false))
        start_timer(link->timer, settings_of(peers)->timeouts.peer / 2);
    else
        on_surveyed(&link->survey);
}

static void on_accept(struct link *link, const Pb__Accept *accept)
{
    struct peer *peer = link->peer;
    struct error error;
    /* The leader has given the old link up. This end refuses the new one until the old has closed
     * and can no longer write to any buffer. */
    if (!leads(link) && peer->link) {
        error_set(&error, STATUS_UNAVAILABLE, "the other end has given it up");
        link_fail(peer->link, &error);
        link_close(link, PB__GOODBYE__REASON__DUPLICATE, NULL);
        return;
    }
    link->has_their_accept = true;
    link->their_session = accept->session;
    link->their_token = accept->link;
    if (accept->no_rdma.len &&
        !(link->their_obstacle = strndup((const char *)accept->no_rdma.data,
                                         MIN(accept->no_rdma.len, ERROR_MESSAGE_SIZE)))) {
        error_no_memory(&error);
        link_fail(link, &error);
    } else if (!leads(link)) {
        win(link);
    } else if (!link->survey.rdma) {
        agree(link);
    }
}

static void on_goodbye(struct link *link, const Pb__Goodbye *goodbye)
{
    connection_free(link->control);
    link->control = NULL;
    struct error error;
    goodbye_to_error(goodbye, &error);
    switch (goodbye->reason) {
    case PB__GOODBYE__REASON__RDMA_FAILED:
        rdma_failed(link, &error);
        break;
    case PB__GOODBYE__REASON__RDMA_RETRY:
        remember_text(&link->peer->rdma_failure, NULL);
        link_close(link, goodbye->reason, NULL);
        break;
    case PB__GOODBYE__REASON__UPGRADING:
        if (link->up_at)
            log_info("%s is upgrading, so its link closes for a moment", link->peer->hello.name);
        link_close(link, goodbye->reason, NULL);
        break;
    case PB__GOODBYE__REASON__DUPLICATE:
    case PB__GOODBYE__REASON__IDLE:
        link_close(link, goodbye->reason, NULL);
        break;
    case PB__GOODBYE__REASON__STOPPING:
        error_set(&error, STATUS_UNAVAILABLE, "it has stopped");
        link_close(link, goodbye->reason, &error);
        break;
    case PB__GOODBYE__REASON__REFUSED:
        link_close(link, goodbye->reason, &error);
        break;
    default:
        error_set(&error, STATUS_UNAVAILABLE, "it reset the link: %s", error.message);
        link_fail(link, &error);
    }
}

static void on_control_message(void *owner, const Pb__Control *message)
{
    struct link *link = owner;
    Pb__Control__KindCase kind = message->kind_case;
    bool has_agreed = link->state != LINK_AGREEING;
    if (kind == PB__CONTROL__KIND_GOODBYE) {
        on_goodbye(link, message->goodbye);
    } else if (kind == PB__CONTROL__KIND_ACCEPT && !link->has_their_accept) {
        on_accept(link, message->accept);
    } else if (kind == PB__CONTROL__KIND_RDMA_SETUP && has_agreed && link->terms.uses_rdma) {
        rdma_channel_on_setup(link->channel, bytes_from_proto(message->rdma_setup));
    } else if (kind == PB__CONTROL__KIND_WANTS_LANES && link->lane_dials && !link->tcp_path) {
        link_wants_bulk_lanes(link);
    } else if (kind != PB__CONTROL__KIND__NOT_SET) {
        /* A kind that this version does not know reads as not set, and is let pass. */
        struct error error;
        error_set(&error, STATUS_INTERNAL, "control message %d came out of turn", (int)kind);
        link_fail(link, &error);
    }
}

static void on_control_failed(void *owner, const struct error *error)
{
    link_fail(owner, error);
}

static const struct connection_events control_events = {on_control_message, on_control_failed};

bool link_offer(struct peer *peer, struct control_connection *control, bool is_dialler,
                const struct hello *our_hello, struct error *error)
{
    struct link *link = link_new(peer, error);
    if (!link)
        return false;
    link->control = control;
    link->is_dialler = is_dialler;
    link->our_hello = *our_hello;
    connection_hand_over(control, &control_events, link);
    start_timer(link->timer, settings_of(peer->peers)->timeouts.peer);
    link->survey.done = on_surveyed;
    if (peer->peers->is_paused)
        link_part_for_upgrade(link);
    else if (leads(link) && peer->link)
        link_close(link, PB__GOODBYE__REASON__DUPLICATE, NULL);
    else if (leads(link))
        win(link);
    return true;
}

static bool answer_hello(struct peers *peers, struct control_connection *connection,
                         const Pb__Control *opening, struct error *error)
{
    if (opening->kind_case != PB__CONTROL__KIND_HELLO)
        return error_set(error, STATUS_INTERNAL, "the first message was not a hello");
    struct hello theirs;
    struct peer *peer = hello_from_message(opening->hello, &theirs, error)
                            ? peer_meet(peers, &theirs, error)
                            : NULL;
    if (!peer)
        return false;
    struct hello ours = peers_hello(peers);
    Pb__Hello answer = hello_to_message(&ours);
    connection_send(connection, &CONTROL_OF(HELLO, hello, &answer));
    if (peer != peers->local)
        return link_offer(peer, connection, false, &ours, error);
    connection_free(connection);
    return true;
}

bool link_on_arrival(void *owner, struct control_connection *connection, const Pb__Control *opening,
                     struct error *error)
{
    bool is_taken = opening->kind_case == PB__CONTROL__KIND_JOIN
                        ? link_on_join(owner, connection, opening, error)
                        : answer_hello(owner, connection, opening, error);
    if (!is_taken) {
        connection_say_goodbye(connection, PB__GOODBYE__REASON__REFUSED, error);
        connection_free(connection);
    }
    return is_taken;
}
