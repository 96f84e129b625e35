/* Making a channel's lanes.
 *
 * Both ends offer their rails. For each path that it wants to try, the leader opens a bulk lane and
 * describes its end; the follower connects one and answers; the leader connects and probes; and the
 * follower probes back. The likeliest paths go first, and others only if those leave a rail out.
 *
 * The leader then names the paths that stay, and makes the ordered lane on the first in the same
 * way. An end is ready when that lane's probe arrives, which is ahead of any message. */
#include "daemon/report/log.h"
#include "daemon/transport/verbs/rdma_channel.h"
#include "daemon/transport/verbs/setup_message.h"
#include "daemon/transport/verbs/survey.h"

#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>

#define TICK_MAX (250 * MILLISECOND)
/* Once one path works, the others get this long, and a few times as long as that one took. The
 * kernel may take a second to find a neighbour, and some devices never give up on a probe. */
#define WAIT_FOR_MORE_RAILS (2 * SECOND)

struct path_attempt {
    struct lane *lane;
    struct path path;
    struct lane_end remote; /* the follower keeps it here until its lane is open */
};

struct setup {
    struct rdma_channel *channel;
    const struct rdma_setup_events *events;
    bool leads;
    struct offer own;
    struct offer peer; /* empty until it comes */
    struct device *devices[RAILS_MAX];
    struct event *timer;
    int64_t tick;
    int64_t
        elapsed; /* in whole ticks, so that time for which this daemon was frozen does not count */
    int64_t limit;
    int64_t settle_at; /* for fewer rails than there are */

    struct pairing pairing;
    bool tries_all_paths;
    struct error first_failure;
    struct path_attempt bulk[RAILS_MAX][RAILS_MAX];
    struct path_attempt ordered;
    struct path chosen[PATHS_MAX];
    size_t chosen_count;
};

static void send_message(struct setup *setup, const struct setup_message *message)
{
    uint8_t packed[SETUP_MESSAGE_MAX];
    size_t size = setup_message_write(message, packed);
    setup->events->send_setup(setup->channel->base.owner, (struct bytes){packed, size});
}

void setup_send_failure(struct setup *setup, const struct error *error)
{
    struct setup_message message = {.kind = SETUP_FAILURE};
    memcpy(message.text, error->message, sizeof(message.text));
    send_message(setup, &message);
}

static void give_up(struct setup *setup, const char *why)
{
    struct error error;
    error_set(&error, STATUS_UNAVAILABLE, "%s", why);
    channel_fail(setup->channel, &error);
}

static struct path_attempt *bulk_attempt(struct setup *setup, struct path path)
{
    return &setup->bulk[path.leader_rail][path.follower_rail];
}

static uint8_t rail_of(struct path path, bool leader)
{
    return leader ? path.leader_rail : path.follower_rail;
}

static struct endpoint endpoint_of(const struct rail *rails, struct path path, bool leader)
{
    const struct rail *rail = &rails[rail_of(path, leader)];
    return (struct endpoint){
        rail, &rail->addresses[leader ? path.leader_address : path.follower_address]};
}

static struct path_attempt *attempt_of(struct setup *setup, const struct lane *lane)
{
    if (lane->ordered)
        return &setup->ordered;
    ptrdiff_t own = lane->local.rail - setup->channel->own_rails;
    ptrdiff_t peer = lane->remote.rail - setup->channel->peer_rails;
    return setup->leads ? &setup->bulk[own][peer] : &setup->bulk[peer][own];
}

static void open_lane(struct setup *setup, struct path_attempt *attempt, struct path path)
{
    struct rdma_channel *channel = setup->channel;
    attempt->path = path;
    attempt->lane = lane_open(
        setup->devices[rail_of(path, setup->leads)], attempt == &setup->ordered,
        endpoint_of(channel->own_rails, path, setup->leads),
        endpoint_of(channel->peer_rails, path, !setup->leads), &channel_lane_events, channel);
    if (attempt->lane)
        channel->open_lanes++;
    else
        give_up(setup, "out of memory");
}

static void close_lane(struct path_attempt *attempt)
{
    if (attempt->lane)
        lane_close(attempt->lane);
    attempt->lane = NULL;
}

static void try_path(struct setup *setup, struct path path)
{
    pairing_set(&setup->pairing, path, PATH_TRYING);
    open_lane(setup, bulk_attempt(setup, path), path);
}

static const struct lane *any_lane(const struct setup *setup)
{
    const struct lane *lane = setup->ordered.lane;
    for (size_t i = 0; i < RAILS_MAX; i++)
        for (size_t j = 0; j < RAILS_MAX && !lane; j++)
            lane = setup->bulk[i][j].lane;
    return lane;
}

static void give_up_on_paths(struct setup *setup)
{
    if (setup->first_failure.status == STATUS_OK) {
        const struct lane *lane = any_lane(setup);
        error_set(&setup->first_failure, STATUS_UNAVAILABLE,
                  "no probe arrived within timeouts.peer");
        if (lane)
            lane_blame(lane, &setup->first_failure);
    }
    error_prefix(&setup->first_failure, "no RDMA path works");
    channel_fail(setup->channel, &setup->first_failure);
}

/* The leader's next step, after anything has changed. */
static void decide(struct setup *setup)
{
    if (setup->chosen_count || !setup->peer.count)
        return;
    const struct path *path;
    bool patient = setup->elapsed < setup->settle_at;
    while (setup->tries_all_paths && (path = pairing_next_useful(&setup->pairing)))
        try_path(setup, *path);
    bool settled = pairing_is_settled(&setup->pairing);
    if (!settled && patient)
        return;
    setup->chosen_count = pairing_choose(&setup->pairing, PATH_PROVEN, setup->chosen);
    if (setup->chosen_count)
        open_lane(setup, &setup->ordered, setup->chosen[0]);
    else if (settled)
        give_up_on_paths(setup);
}

static void on_tick(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct setup *setup = argument;
    if (setup->channel->state != CHANNEL_SETTING_UP)
        return;
    setup->elapsed += setup->tick;
    /* The leader gives up first, since it knows more about why. */
    if (setup->elapsed + (setup->leads ? setup->tick : 0) < setup->limit) {
        setup->tries_all_paths |= setup->peer.count != 0;
        if (setup->leads)
            decide(setup);
    } else if (setup->peer.count) {
        give_up_on_paths(setup);
    } else {
        give_up(setup, "the peer offered no RDMA rail within timeouts.peer");
    }
}

static bool is_chosen(const struct setup *setup, struct path path)
{
    for (size_t i = 0; i < setup->chosen_count; i++)
        if (setup->chosen[i].leader_rail == path.leader_rail &&
            setup->chosen[i].follower_rail == path.follower_rail)
            return true;
    return false;
}

static void send_end(struct setup *setup, const struct path_attempt *attempt, const char *refusal)
{
    struct setup_message message = {
        .kind = SETUP_LANE, .path = attempt->path, .ordered = attempt == &setup->ordered};
    if (refusal)
        snprintf(message.text, sizeof(message.text), "%s", refusal);
    else
        message.end = attempt->lane->pair.local;
    if (message.ordered && setup->leads) {
        message.chosen_count = setup->chosen_count;
        memcpy(message.chosen, setup->chosen, sizeof(message.chosen));
    }
    send_message(setup, &message);
}

void setup_on_lane_failed(struct setup *setup, struct lane *lane, const struct error *error)
{
    struct path_attempt *attempt = attempt_of(setup, lane);
    if (lane->ordered || is_chosen(setup, attempt->path)) {
        channel_fail(setup->channel, error);
        return;
    }
    if (setup->first_failure.status == STATUS_OK)
        setup->first_failure = *error;
    close_lane(attempt);
    if (!setup->leads) {
        send_end(setup, attempt, error->message);
        return;
    }
    pairing_set(&setup->pairing, attempt->path, PATH_DEAD);
    setup->tries_all_paths = true;
    decide(setup);
}

void setup_on_opened(struct setup *setup, struct lane *lane)
{
    struct path_attempt *attempt = attempt_of(setup, lane);
    if (setup->leads)
        send_end(setup, attempt, NULL);
    else
        lane_connect(lane, &attempt->remote);
}

static void log_step(const struct lane *lane, const char *step)
{
    log_debug("the %s lane from %s to %s %s", lane->ordered ? "ordered" : "bulk",
              lane->local.rail->device, endpoint_text(lane->remote).text, step);
}

void setup_on_connected(struct setup *setup, struct lane *lane)
{
    log_step(lane, "is connected");
    if (setup->leads)
        lane_probe(lane);
    else
        send_end(setup, attempt_of(setup, lane), NULL);
}

/* The position of `rail` among those seen so far, which it joins if it is new. */
static size_t position_of(uint8_t rail, uint8_t *seen, size_t *count)
{
    const uint8_t *found = memchr(seen, rail, *count);
    if (found)
        return (size_t)(found - seen);
    seen[*count] = rail;
    return (*count)++;
}

static void hand_over(struct setup *setup)
{
    struct rdma_channel *channel = setup->channel;
    uint8_t own[RAILS_MAX] = {0};
    uint8_t peer[RAILS_MAX] = {0};
    for (size_t i = 0; i < setup->chosen_count; i++) {
        struct path_attempt *attempt = bulk_attempt(setup, setup->chosen[i]);
        position_of(rail_of(attempt->path, setup->leads), own, &channel->device_count);
        attempt->lane->peer_key =
            position_of(rail_of(attempt->path, !setup->leads), peer, &channel->peer_rail_count);
        channel->bulk[channel->bulk_count++] = attempt->lane;
        attempt->lane = NULL;
    }
    for (size_t i = 0; i < channel->device_count; i++)
        channel->devices[i] = device_ref(setup->devices[own[i]]);
    for (size_t i = 0; i < setup->own.count; i++)
        if (!memchr(own, (int)i, channel->device_count))
            log_warning(
                "rail %s reaches no rail of the peer at %s, so their link goes without it: %s",
                setup->own.rails[i].device, endpoint_text(channel->bulk[0]->remote).text,
                setup->first_failure.status ? setup->first_failure.message
                                            : "no probe arrived in time");
    channel->ordered = setup->ordered.lane;
    setup->ordered.lane = NULL;

    const struct rdma_setup_events *events = setup->events;
    setup_free(setup);
    channel->setup = NULL;
    channel->state = CHANNEL_READY;
    events->ready(channel->base.owner);
}

void setup_on_probed(struct setup *setup, struct lane *lane)
{
    log_step(lane, "has received its probe");
    if (!setup->leads)
        lane_probe(lane);
    if (!lane_is_live(lane))
        return;
    if (lane->ordered) {
        hand_over(setup);
    } else if (setup->leads) {
        pairing_set(&setup->pairing, attempt_of(setup, lane)->path, PATH_PROVEN);
        setup->settle_at = MIN(setup->settle_at, 4 * setup->elapsed + WAIT_FOR_MORE_RAILS);
        decide(setup);
    }
}

static struct rail *copy_rails(const struct offer *offer)
{
    struct rail *rails = malloc(offer->count * sizeof(*rails));
    return rails ? memcpy(rails, offer->rails, offer->count * sizeof(*rails)) : NULL;
}

static void on_offer(struct setup *setup, const struct offer *offer)
{
    if (setup->peer.count) {
        give_up(setup, "the peer offered its RDMA rails twice");
        return;
    }
    setup->channel->peer_rails = copy_rails(offer);
    if (!setup->channel->peer_rails) {
        give_up(setup, "out of memory");
        return;
    }
    setup->peer = *offer;
    if (!setup->leads)
        return;
    pairing_init(&setup->pairing, &setup->own, &setup->peer);
    struct path likeliest[PATHS_MAX];
    size_t count = pairing_choose(&setup->pairing, PATH_UNTRIED, likeliest);
    for (size_t i = 0; i < count; i++)
        try_path(setup, likeliest[i]);
    if (count)
        return;
    const struct rail *own = &setup->own.rails[0];
    const struct rail *peer = &setup->peer.rails[0];
    error_set(&setup->first_failure, STATUS_UNAVAILABLE,
              "%s (%s) and %s (%s) have no kind of address in common", own->device,
              endpoint_text((struct endpoint){own, own->addresses}).text, peer->device,
              endpoint_text((struct endpoint){peer, peer->addresses}).text);
    give_up_on_paths(setup);
}

static void on_answer(struct setup *setup, struct path_attempt *attempt,
                      const struct setup_message *message)
{
    /* The attempt's lane may have failed at this end in the meantime. */
    if (!attempt->lane)
        return;
    if (message->text[0]) {
        struct error error;
        error_set(&error, STATUS_UNAVAILABLE, "the peer says: %s", message->text);
        setup_on_lane_failed(setup, attempt->lane, &error);
    } else if (attempt->lane->state == LANE_OPEN) {
        lane_connect(attempt->lane, &message->end);
    } else {
        give_up(setup, "the peer described an RDMA lane out of turn");
    }
}

static bool accept_chosen(struct setup *setup, const struct setup_message *message)
{
    for (size_t i = 0; i < message->chosen_count; i++) {
        const struct lane *lane = bulk_attempt(setup, message->chosen[i])->lane;
        if (!lane || lane->state != LANE_READY || is_chosen(setup, message->chosen[i]))
            return false;
        setup->chosen[setup->chosen_count++] = message->chosen[i];
    }
    return setup->chosen_count && memcmp(&message->path, setup->chosen, sizeof(struct path)) == 0;
}

static void on_proposal(struct setup *setup, struct path_attempt *attempt,
                        const struct setup_message *message)
{
    if (attempt->lane || message->text[0]) {
        give_up(setup, "the peer described an RDMA lane out of turn");
    } else if (message->ordered && !accept_chosen(setup, message)) {
        give_up(setup, "the peer chose an RDMA path that does not work here");
    } else {
        attempt->remote = message->end;
        open_lane(setup, attempt, message->path);
    }
}

void setup_on_message(struct setup *setup, struct bytes input)
{
    struct setup_message message;
    struct error error;
    if (!setup_message_read(input, setup->leads ? &setup->own : &setup->peer,
                            setup->leads ? &setup->peer : &setup->own, &message, &error)) {
        channel_fail(setup->channel, &error);
    } else if (message.kind == SETUP_FAILURE) {
        error_set(&error, STATUS_UNAVAILABLE, "the peer says: %s", message.text);
        channel_fail(setup->channel, &error);
    } else if (message.kind == SETUP_OFFER) {
        on_offer(setup, &message.offer);
    } else {
        struct path_attempt *attempt =
            message.ordered ? &setup->ordered : bulk_attempt(setup, message.path);
        (setup->leads ? on_answer : on_proposal)(setup, attempt, &message);
    }
}

bool setup_start(struct rdma_channel *channel, struct rdma *rdma, bool leads,
                 const struct rdma_setup_events *events)
{
    struct setup *setup = calloc(1, sizeof(*setup));
    if (!setup)
        return false;
    setup->channel = channel;
    setup->events = events;
    setup->leads = leads;
    const struct survey *survey = rdma_survey(rdma);
    for (; setup->own.count < survey->used_count; setup->own.count++) {
        const struct rail *rail = &survey->choices[survey->used[setup->own.count]].rail;
        setup->own.rails[setup->own.count] = *rail;
        setup->devices[setup->own.count] = device_ref(survey_adapter(survey, rail->device)->device);
    }
    setup->limit = channel->context->settings->timeouts.peer;
    setup->settle_at = setup->limit / 2;
    setup->tick = MIN(setup->limit / 10 + 1, TICK_MAX);
    struct timeval tick = timeval_of(setup->tick);
    setup->timer = event_new(channel->context->base, -1, EV_PERSIST, on_tick, setup);
    channel->own_rails = copy_rails(&setup->own);
    if (!channel->own_rails || !setup->timer || event_add(setup->timer, &tick) < 0) {
        setup_free(setup);
        return false;
    }
    channel->setup = setup;
    send_message(setup, &(struct setup_message){.kind = SETUP_OFFER, .offer = setup->own});
    return true;
}

void setup_free(struct setup *setup)
{
    if (!setup)
        return;
    close_lane(&setup->ordered);
    for (size_t i = 0; i < RAILS_MAX; i++)
        for (size_t j = 0; j < RAILS_MAX; j++)
            close_lane(&setup->bulk[i][j]);
    for (size_t i = 0; i < setup->own.count; i++)
        device_unref(setup->devices[i]);
    if (setup->timer)
        event_free(setup->timer);
    free(setup);
}
