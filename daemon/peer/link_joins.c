/* Gives the TCP transport its connections, each of which proves the key and joins its link. The end
 * that dialled the link dials them all, since the other may have no way to. */
#include "daemon/peer/internal.h"

#include <stdlib.h>

static void open_channel(struct link *link, struct tcp_socket *socket)
{
    struct error error;
    link->channel = tcp_channel_new(link->peer->peers->context, socket, link->terms.streams,
                                    &link_channel_events, link_wants_bulk_lanes, link, &error);
    if (link->channel)
        link_come_up(link);
    else
        link_fail(link, &error);
    if (link->wants_bulk_lanes)
        link_wants_bulk_lanes(link);
}

static void fail_lane(struct link *link, const struct error *error)
{
    if (link->tcp_path)
        tcp_path_break(link->tcp_path, error);
    else
        link_on_channel_failed(link, error);
}

static void add_lane(struct link *link, unsigned lane, struct control_connection *connection)
{
    struct error error;
    struct tcp_socket *socket = connection_into_lane(connection, link->terms.encrypt, &error);
    if (socket && link->tcp_path)
        tcp_path_add_lane(link->tcp_path, lane, socket);
    else if (socket && lane == 0)
        open_channel(link, socket);
    else if (!socket || !tcp_channel_add_lane(link->channel, lane, socket, &error))
        fail_lane(link, &error);
}

static void on_lane_failed(void *owner, const struct error *cause, enum give_up who)
{
    (void)who;
    struct lane_dial *lane_dial = owner;
    lane_dial->dial = NULL;
    struct error error = *cause;
    error_prefix(&error, "TCP lane %u", lane_dial->lane);
    fail_lane(lane_dial->link, &error);
}

static void on_lane_answered(void *owner, struct control_connection *connection,
                             const Pb__Control *answer)
{
    struct lane_dial *lane_dial = owner;
    lane_dial->dial = NULL;
    if (answer->kind_case == PB__CONTROL__KIND_JOIN) {
        add_lane(lane_dial->link, lane_dial->lane, connection);
        return;
    }
    struct error error;
    if (answer->kind_case == PB__CONTROL__KIND_GOODBYE)
        goodbye_to_error(answer->goodbye, &error);
    else
        error_set(&error, STATUS_INTERNAL, "the answer was not a join");
    connection_free(connection);
    on_lane_failed(lane_dial, &error, GIVE_UP_IMPATIENT);
}

static const struct dial_events lane_events = {on_lane_answered, on_lane_failed};

static bool dial_lane(struct link *link, unsigned lane, struct error *error)
{
    struct peers *peers = link->peer->peers;
    struct sockaddr_storage far_end = {0};
    getpeername(connection_socket(link->control)->fd, (struct sockaddr *)&far_end,
                &(socklen_t){sizeof(far_end)});
    if (far_end.ss_family == AF_UNSPEC)
        return error_set(error, STATUS_UNAVAILABLE, "the connection was lost");
    if (!link->lane_dials &&
        !(link->lane_dials = calloc(link->terms.streams + 1, sizeof(*link->lane_dials))))
        return error_no_memory(error);
    struct address address = address_of_socket((struct sockaddr *)&far_end);
    Pb__Join join = PB__JOIN__INIT;
    join.boot = peers->context->boot;
    join.link = link->their_token;
    join.lane = lane;
    struct lane_dial *lane_dial = &link->lane_dials[lane];
    *lane_dial = (struct lane_dial){.link = link, .lane = lane};
    lane_dial->dial = dial_start(peers->context, peers->tls, &address,
                                 &CONTROL_OF(JOIN, join, &join), &lane_events, lane_dial, error);
    return lane_dial->dial != NULL;
}

void link_dial_lane(void *owner, unsigned lane)
{
    struct error error;
    if (!dial_lane(owner, lane, &error))
        fail_lane(owner, &error);
}

void link_wants_bulk_lanes(void *owner)
{
    struct link *link = owner;
    /* The peer can ask for bulk lanes before the ordered lane is up here, so remember it. */
    link->wants_bulk_lanes = true;
    if (link->state != LINK_UP || link->has_asked_for_bulk)
        return;
    link->has_asked_for_bulk = true;
    if (!link->is_dialler)
        connection_send(link->control, &CONTROL_OF(WANTS_LANES, wants_lanes, true));
    for (unsigned lane = 1; link->lane_dials && lane <= link->terms.streams; lane++)
        link_dial_lane(link, lane);
}

void link_cancel_lanes(void *owner)
{
    struct link *link = owner;
    for (unsigned lane = 0; link->lane_dials && lane <= link->terms.streams; lane++)
        dial_cancel(link->lane_dials[lane].dial);
    free(link->lane_dials);
    link->lane_dials = NULL;
    connection_free(link->early_lane);
    link->early_lane = NULL;
}

static void accept_lane(struct link *link, unsigned lane, struct control_connection *connection)
{
    Pb__Join join = PB__JOIN__INIT;
    join.boot = link->peer->hello.boot;
    join.link = link->token;
    join.lane = lane;
    connection_send(connection, &CONTROL_OF(JOIN, join, &join));
    add_lane(link, lane, connection);
}

void link_take_early_lane(struct link *link)
{
    struct control_connection *connection = link->early_lane;
    link->early_lane = NULL;
    if (connection)
        accept_lane(link, 0, connection);
}

static void on_early_lane_message(void *owner, const Pb__Control *message)
{
    (void)message;
    struct error error;
    error_set(&error, STATUS_INTERNAL, "it spoke on a lane whose join had no answer yet");
    link_fail(owner, &error);
}

static const struct connection_events early_lane_events = {on_early_lane_message,
                                                           link_on_channel_failed};

static bool awaits_lane(const struct link *link, unsigned lane)
{
    if (link->terms.uses_rdma)
        return link->tcp_path && tcp_path_awaits_lane(link->tcp_path, lane);
    return link->state == (lane == 0 ? LINK_OPENING : LINK_UP);
}

bool link_on_join(struct peers *peers, struct control_connection *connection,
                  const Pb__Control *opening, struct error *error)
{
    const Pb__Join *join = opening->join;
    struct peer *peer = peer_find(peers, join->boot);
    struct link *link = peer ? peer->link : NULL;
    bool is_ours = link && link->token && link->token == join->link && !link->is_dialler;
    /* The dialler sends its Accept first, but on another connection, so the Join can overtake it.
     */
    if (is_ours && link->state == LINK_AGREEING && join->lane == 0 && !link->early_lane) {
        link->early_lane = connection;
        connection_hand_over(connection, &early_lane_events, link);
        return true;
    }
    if (!is_ours || !awaits_lane(link, join->lane))
        return error_set(error, STATUS_UNAVAILABLE, "no link waits for that lane");
    accept_lane(link, join->lane, connection);
    return true;
}
