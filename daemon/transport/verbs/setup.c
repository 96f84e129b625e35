/* Finding a channel's paths.
 *
 * Both ends offer their rails. For each pair of rails that it wants to try, the leader opens lanes
 * and describes their ends; the follower connects its own and answers; the leader connects and
 * probes; and the follower probes back. The likeliest pairs go first, and get several tries. Others
 * are guessed at only for a rail whose likeliest has failed, or whose probe is late.
 *
 * In the first search the leader names the paths that stay, and makes the ordered lane on the first
 * of them. An end is ready when that lane's probe arrives, which is ahead of any message. While a
 * rail or the ordered lane is missing, further searches follow, ever more rarely. Their messages go
 * over the channel itself, so they need no particular cable. */
#include "daemon/report/log.h"
#include "daemon/transport/verbs/rdma_channel.h"

#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>

#define TICK_MAX (250 * MILLISECOND)
/* Once one path works, the others get this long, and a few times as long as that one took. The
 * kernel may take a second to find a neighbour, and a busy adapter as long to make the lanes. */
#define WAIT_FOR_MORE_RAILS (2 * SECOND)
#define TRIES_OF_A_LIKELY_PATH 4
/* Until its probe is late, a guess may hold a worker at either end. */
#define GUESSES_AT_ONCE 16
/* By default an adapter gives up sooner than this, but Soft-RoCE never does. */
#define LATER_PROBE_PATIENCE (5 * SECOND)
#define FIRST_PAUSE SECOND
#define LONGEST_PAUSE_IN_RETRIES 16
/* Far more than a leader has open, so only a faulty one meets it. */
#define PATHS_OPEN_MAX (4 * RAILS_MAX * RAILS_MAX)

struct setup {
    struct event *timer;  /* a tick of a search, or the end of a pause */
    struct event *review; /* made active when the leader has something to decide */
    bool is_searching;
    int64_t tick;
    int64_t elapsed;
    int64_t limit;
    int64_t deadline;  /* of the first search */
    int64_t settle_at; /* for fewer rails than there are */
    int64_t pause;     /* before the next search */

    struct pairing pairing;
    uint32_t last_number;
    bool has_tried_ordered; /* in this search */
    struct error first_failure;
    struct rail_pair chosen[PATHS_MAX];
    size_t chosen_count;
};

int64_t setup_elapsed(const struct rdma_channel *channel)
{
    return channel->setup->elapsed;
}

static void start_timer(struct setup *setup, int64_t duration)
{
    struct timeval timeout = timeval_of(duration);
    evtimer_add(setup->timer, &timeout);
}

static void review_soon(struct rdma_channel *channel)
{
    if (channel->leads)
        event_active(channel->setup->review, EV_TIMEOUT, 0);
}

static void send_offer(struct rdma_channel *channel)
{
    channel_send_setup(channel,
                       &(struct setup_message){.kind = SETUP_OFFER, .offer = channel->own});
}

/* NULL if there is no such path, or only one that is closing. */
static struct path *find_by_rails(const struct rdma_channel *channel, struct rail_pair rails,
                                  bool ordered)
{
    struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link)
        if (path->state < PATH_STOPPING && path->plan.ordered == ordered &&
            is_same_pair(path->plan.rails, rails))
            break;
    return path;
}

static struct path *find_named(const struct rdma_channel *channel, const struct path_plan *plan)
{
    if (!channel_has_paths(channel))
        return find_by_rails(channel, plan->rails, plan->ordered);
    struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link)
        if (path->plan.number == plan->number)
            break;
    return path;
}

static void try_path(struct rdma_channel *channel, struct path_plan plan)
{
    struct setup *setup = channel->setup;
    bool has_device = channel->devices[plan.rails.leader_rail] != NULL;
    plan.number = ++setup->last_number;
    if (!plan.ordered)
        pairing_set(&setup->pairing, plan.rails,
                    !has_device        ? PAIR_DEAD
                    : plan.is_doubtful ? PAIR_DOUBTFUL
                                       : PAIR_TRYING);
    if (has_device)
        path_open(channel, &plan, RAIL_LANES_MAX);
}

/* After a failure: with the next pair of addresses, or with the same if their neighbour may only
 * have been slow. */
static bool try_again(struct rdma_channel *channel, const struct path *path)
{
    struct path_plan plan = path->plan;
    struct rail_pair *rails = &plan.rails;
    if (plan.is_guess || ++plan.earlier_tries >= TRIES_OF_A_LIKELY_PATH ||
        channel->setup->chosen_count)
        return false;
    bool is_new = rails_next_match(&channel->own.rails[rails->leader_rail],
                                   &channel->peer.rails[rails->follower_rail],
                                   &rails->leader_address, &rails->follower_address);
    if (!is_new && path->is_probing)
        return false;
    plan.is_doubtful = true;
    try_path(channel, plan);
    return true;
}

/* Hosts that were slow to make the lanes get as long again, or guesses would add to their load. */
static bool is_probe_late(const struct setup *setup, const struct path *path, int64_t patience)
{
    return path->state == PATH_TRYING && path->is_probing &&
           setup->elapsed - path->probing_since >
               patience + (path->probing_since - path->trying_since);
}

/* Doubts the paths whose probes are late, and tries others for the rails that have only such. */
static void guess(struct rdma_channel *channel)
{
    struct setup *setup = channel->setup;
    size_t guesses = 0;
    const struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link) {
        if (path->state != PATH_TRYING || path->plan.ordered)
            continue;
        if (is_probe_late(setup, path, setup->tick))
            pairing_set(&setup->pairing, path->plan.rails, PAIR_DOUBTFUL);
        else
            guesses += path->plan.is_guess;
    }
    for (const struct rail_pair *rails;
         guesses < GUESSES_AT_ONCE && (rails = pairing_next_useful(&setup->pairing)); guesses++)
        try_path(channel,
                 (struct path_plan){.rails = *rails, .is_doubtful = true, .is_guess = true});
}

static void give_up_on_paths(struct rdma_channel *channel)
{
    struct error *failure = &channel->setup->first_failure;
    if (failure->status == STATUS_OK) {
        error_set(failure, STATUS_UNAVAILABLE, "no probe arrived within timeouts.peer");
        const struct path *path = TAILQ_FIRST(&channel->paths);
        if (path && path->state < PATH_STOPPING)
            lane_blame(path->lanes[0], failure);
    }
    error_prefix(failure, "no RDMA path works");
    channel_fail(channel, failure);
}

/* Tries the likeliest pair for each rail that has no path. */
static void start_search(struct rdma_channel *channel)
{
    struct setup *setup = channel->setup;
    setup->is_searching = true;
    setup->has_tried_ordered = false;
    start_timer(setup, setup->tick);
    pairing_init(&setup->pairing, &channel->own, &channel->peer);
    const struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link)
        if (path->state < PATH_STOPPING && !path->plan.ordered)
            pairing_set(&setup->pairing, path->plan.rails,
                        path->state == PATH_TRYING ? PAIR_DOUBTFUL : PAIR_PROVEN);
    for (const struct rail_pair *rails; (rails = pairing_next_useful(&setup->pairing));)
        try_path(channel, (struct path_plan){.rails = *rails});
    review_soon(channel);
}

static bool is_complete(const struct rdma_channel *channel)
{
    rail_set peers = 0;
    for (size_t i = 0; i < channel->bulk_count; i++)
        peers |= RAIL_BIT(channel->bulk[i]->peer_rail);
    return channel->ordered && channel->rails == RAIL_BIT(channel->own.count) - 1 &&
           peers == RAIL_BIT(channel->peer.count) - 1;
}

static void pause_search(struct rdma_channel *channel)
{
    struct setup *setup = channel->setup;
    int64_t retry = channel->context->settings->timeouts.rdma_retry;
    setup->is_searching = false;
    event_del(setup->timer);
    if (!channel_has_paths(channel) || is_complete(channel))
        return;
    setup->pause = setup->pause ? 2 * setup->pause : MIN(FIRST_PAUSE, retry);
    setup->pause = MIN(setup->pause, LONGEST_PAUSE_IN_RETRIES * retry);
    start_timer(setup, setup->pause);
}

/* Something has changed, so what failed before may work now. */
static void search_soon(struct rdma_channel *channel)
{
    struct setup *setup = channel->setup;
    setup->pause = 0;
    setup->is_searching = false;
    start_timer(setup, setup->tick);
}

/* Paths that are only slow are worth the wait, since making them again would add to the load that
 * slows them. Doubtful ones can join later, except with release 0.1.0. */
static bool is_worth_waiting(const struct rdma_channel *channel)
{
    const struct setup *setup = channel->setup;
    bool has_hope = !channel_has_paths(channel);
    const struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link) {
        struct rail_pair rails = path->plan.rails;
        has_hope |=
            setup->pairing.candidates[rails.leader_rail][rails.follower_rail].state == PAIR_TRYING;
    }
    return has_hope && setup->elapsed < setup->settle_at;
}

static void choose_first_paths(struct rdma_channel *channel)
{
    struct setup *setup = channel->setup;
    guess(channel);
    bool settled = pairing_is_settled(&setup->pairing);
    if (!settled && is_worth_waiting(channel))
        return;
    setup->chosen_count = pairing_choose(&setup->pairing, PAIR_PROVEN, setup->chosen);
    for (size_t i = 0; i < setup->chosen_count; i++)
        find_by_rails(channel, setup->chosen[i], false)->is_chosen = true;
    if (setup->chosen_count)
        try_path(channel, (struct path_plan){.rails = setup->chosen[0], .ordered = true});
    else if (settled)
        give_up_on_paths(channel);
}

static void take_into_use(struct rdma_channel *channel, struct path *path)
{
    path->state = PATH_IN_USE;
    channel_list_lanes(channel);
    if (channel->leads)
        channel_send_setup(channel,
                           &(struct setup_message){.kind = SETUP_KEEP, .plan = path->plan});
    if (!path->plan.ordered)
        log_info("the RDMA path from %s to %s (%s) is in use", path->local.device,
                 path->remote.device, endpoint_text(path->lanes[0]->remote).text);
}

/* Of the paths that work, keeps the fewest that use the most rails. */
static void choose_again(struct rdma_channel *channel)
{
    struct pairing *pairing = &channel->setup->pairing;
    struct rail_pair chosen[PATHS_MAX];
    size_t count = pairing_choose(pairing, PAIR_PROVEN, chosen);
    struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link) {
        path->is_chosen = path->plan.ordered;
        for (size_t i = 0; i < count; i++)
            path->is_chosen |= is_same_pair(path->plan.rails, chosen[i]);
        if (path->state == PATH_PROVEN && path->is_chosen &&
            channel->bulk_path_count < PATHS_IN_USE_MAX)
            take_into_use(channel, path);
    }
    bool settled = pairing_is_settled(pairing);
    TAILQ_FOREACH (path, &channel->paths, link) {
        if (path->state == PATH_PROVEN || (path->state == PATH_IN_USE && !path->is_chosen) ||
            (path->state == PATH_TRYING && !path->plan.ordered && settled)) {
            pairing_set(pairing, path->plan.rails, PAIR_DEAD);
            path_close(path, NULL);
        }
    }
}

static void continue_search(struct rdma_channel *channel)
{
    struct setup *setup = channel->setup;
    choose_again(channel);
    guess(channel);
    bool has_ordered = false;
    bool is_trying = false;
    const struct path *healthy = NULL;
    const struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link) {
        has_ordered |= path->plan.ordered && path->state < PATH_STOPPING;
        is_trying |= path->state == PATH_TRYING;
        if (!healthy && path->state == PATH_IN_USE && !lane_is_stalled(path->lanes[0]))
            healthy = path;
    }
    if (!has_ordered && healthy && !setup->has_tried_ordered) {
        setup->has_tried_ordered = true;
        try_path(channel, (struct path_plan){.rails = healthy->plan.rails, .ordered = true});
    } else if (!is_trying) {
        pause_search(channel);
    }
}

static void review(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct rdma_channel *channel = argument;
    if (channel->state == CHANNEL_SETTING_UP && channel->peer.count &&
        !channel->setup->chosen_count)
        choose_first_paths(channel);
    else if (channel->state == CHANNEL_READY && channel->setup->is_searching)
        continue_search(channel);
}

/* A path that only waits for an adapter is left to wait: another try would queue behind it. */
static void end_late_tries(struct rdma_channel *channel)
{
    const struct setup *setup = channel->setup;
    struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link)
        if (is_probe_late(setup, path, MIN(setup->limit, LATER_PROBE_PATIENCE)))
            lane_fail(path->lanes[0], "no probe arrived in time");
}

static void on_timer(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct rdma_channel *channel = argument;
    struct setup *setup = channel->setup;
    if (!channel_works(channel))
        return;
    if (!setup->is_searching) {
        /* No event tells of a device that has come back. */
        rdma_survey(channel->rdma);
        (channel->leads ? start_search : pause_search)(channel);
        return;
    }
    setup->elapsed += setup->tick;
    start_timer(setup, setup->tick);
    review_soon(channel);
    if (channel->state == CHANNEL_READY)
        end_late_tries(channel);
    /* The leader gives up first, since it knows more about why. */
    else if (setup->elapsed + (channel->leads ? setup->tick : 0) < setup->deadline)
        return;
    else if (channel->peer.count)
        give_up_on_paths(channel);
    else
        channel_give_up(channel, "the peer offered no RDMA rail within timeouts.peer");
}

void setup_describe_path(struct rdma_channel *channel, const struct path *path)
{
    struct setup_message message = {
        .kind = SETUP_LANE, .plan = path->plan, .end_count = path->lane_count};
    for (size_t i = 0; i < path->lane_count; i++)
        message.ends[i] = path->lanes[i]->pair.local;
    if (path->plan.ordered && channel->leads) {
        message.chosen_count = channel->setup->chosen_count;
        memcpy(message.chosen, channel->setup->chosen, sizeof(message.chosen));
    }
    channel_send_setup(channel, &message);
}

static void lose_path(struct rdma_channel *channel, struct path *path, const struct error *error)
{
    if (!channel_has_paths(channel) || (!path->plan.ordered && channel->bulk_path_count == 1)) {
        channel_fail(channel, error);
        return;
    }
    path_close(path, error);
    search_soon(channel);
    if (path->plan.ordered) {
        log_info("messages move to another RDMA lane: %s", error->message);
        return;
    }
    channel->context->counters.paths_lost++;
    log_warning("lost an RDMA path, and its link goes on with %zu: %s", channel->bulk_path_count,
                error->message);
    struct path *ordered = find_by_rails(channel, path->plan.rails, true);
    if (ordered)
        path_close(ordered, error);
}

void setup_on_path_failed(struct rdma_channel *channel, struct path *path,
                          const struct error *error, bool is_peers_word)
{
    struct setup *setup = channel->setup;
    if (path->state == PATH_IN_USE) {
        lose_path(channel, path, error);
        return;
    }
    if (channel->state == CHANNEL_SETTING_UP && (path->plan.ordered || path->is_chosen)) {
        channel_fail(channel, error);
        return;
    }
    if (setup->first_failure.status == STATUS_OK)
        setup->first_failure = *error;
    path_close(path, error);
    review_soon(channel);
    if (!channel->leads || path->plan.ordered)
        return;
    /* An older follower takes a new proposal only for a path that it has given up itself. */
    if (!(is_peers_word || channel_has_paths(channel)) || !try_again(channel, path))
        pairing_set(&setup->pairing, path->plan.rails, PAIR_DEAD);
}

static void warn_of_unused_rails(const struct rdma_channel *channel)
{
    const struct error *failure = &channel->setup->first_failure;
    for (size_t i = 0; i < channel->own.count; i++)
        if (!(channel->rails & RAIL_BIT(i)))
            log_warning(
                "rail %s reaches no rail of the peer at %s, so their link starts without it: %s",
                channel->own.rails[i].device, endpoint_text(channel->bulk[0]->remote).text,
                failure->status ? failure->message : "no probe arrived in time");
}

static void become_ready(struct rdma_channel *channel)
{
    struct setup *setup = channel->setup;
    struct path *path;
    struct path *next;
    TAILQ_FOREACH_SAFE (path, &channel->paths, link, next) {
        if (path->is_chosen || path->plan.ordered)
            path->state = PATH_IN_USE;
        else
            path_forget(path);
    }
    offers_renumber(channel, setup->chosen, setup->chosen_count);
    setup->chosen_count = 0;
    channel->state = CHANNEL_READY;
    channel_list_lanes(channel);
    warn_of_unused_rails(channel);
    pause_search(channel);
    setup_on_survey(channel, rdma_latest_survey(channel->rdma));
    channel->setup_events->ready(channel->base.owner);
}

void setup_on_path_proven(struct rdma_channel *channel, struct path *path)
{
    struct setup *setup = channel->setup;
    /* RDMA works, so a fall back to TCP now would only be for the adapters' load. */
    setup->deadline = 2 * (setup->limit - setup->tick);
    if (channel->state == CHANNEL_SETTING_UP && path->plan.ordered) {
        become_ready(channel);
    } else if (channel->leads && path->plan.ordered) {
        take_into_use(channel, path);
    } else if (channel->leads) {
        path->state = PATH_PROVEN;
        pairing_set(&setup->pairing, path->plan.rails, PAIR_PROVEN);
        setup->settle_at = MIN(setup->settle_at, 4 * setup->elapsed + WAIT_FOR_MORE_RAILS);
    }
    review_soon(channel);
}

void setup_on_survey(struct rdma_channel *channel, const struct survey *survey)
{
    /* The first search ends soon, with the offers that it began with. */
    if (channel->state == CHANNEL_READY && offer_refresh(channel, survey) &&
        channel_has_paths(channel)) {
        send_offer(channel);
        search_soon(channel);
    }
}

static void on_first_offer(struct rdma_channel *channel)
{
    start_search(channel);
    if (!TAILQ_EMPTY(&channel->paths))
        return;
    const struct rail *own = &channel->own.rails[0];
    const struct rail *peer = &channel->peer.rails[0];
    error_set(&channel->setup->first_failure, STATUS_UNAVAILABLE,
              "%s (%s) and %s (%s) have no kind of address in common", own->device,
              endpoint_text((struct endpoint){own, own->addresses}).text, peer->device,
              endpoint_text((struct endpoint){peer, peer->addresses}).text);
    give_up_on_paths(channel);
}

static void on_offer(struct rdma_channel *channel, const struct offer *offer)
{
    bool is_first = !channel->peer.count;
    if (!is_first && (channel->state != CHANNEL_READY || offer->count < channel->peer.count ||
                      offer->version != channel->peer.version)) {
        channel_give_up(channel, "the peer offered its RDMA rails out of turn");
        return;
    }
    channel->peer = *offer;
    if (!is_first)
        search_soon(channel);
    else if (channel->leads)
        on_first_offer(channel);
}

static void on_answer(struct rdma_channel *channel, const struct setup_message *message)
{
    struct path *path = find_named(channel, &message->plan);
    /* It may have failed at this end in the meantime. */
    if (!path || path->state >= PATH_STOPPING)
        return;
    if (message->text[0]) {
        path_on_peer_closed(path, message);
    } else if (path_lanes_are(path, LANE_OPEN)) {
        path_keep_lanes(path, message->end_count);
        memcpy(path->remote_ends, message->ends, sizeof(path->remote_ends));
        path_connect(path);
    } else {
        channel_give_up(channel, "the peer described an RDMA lane out of turn");
    }
}

static bool accept_chosen(struct rdma_channel *channel, const struct setup_message *message)
{
    struct setup *setup = channel->setup;
    if (setup->chosen_count)
        return false;
    for (size_t i = 0; i < message->chosen_count; i++) {
        struct path *path = find_by_rails(channel, message->chosen[i], false);
        if (!path || !path_lanes_are(path, LANE_READY) || path->is_chosen)
            return false;
        path->is_chosen = true;
        setup->chosen[setup->chosen_count++] = message->chosen[i];
    }
    return setup->chosen_count && is_same_pair(message->plan.rails, setup->chosen[0]);
}

static void on_proposal(struct rdma_channel *channel, const struct setup_message *message)
{
    const struct path_plan *plan = &message->plan;
    bool is_first_search = channel->state == CHANNEL_SETTING_UP;
    /* The leader has given that one up, and says so only once its own lanes have stopped. */
    struct path *earlier = find_by_rails(channel, plan->rails, plan->ordered);
    if (earlier && earlier->state == PATH_TRYING && !earlier->is_chosen && !plan->ordered &&
        channel_has_paths(channel))
        path_close(earlier, NULL);

    if (find_named(channel, plan) || message->text[0] || channel->path_count >= PATHS_OPEN_MAX) {
        channel_give_up(channel, "the peer described an RDMA lane out of turn");
    } else if (is_first_search && plan->ordered && !accept_chosen(channel, message)) {
        channel_give_up(channel, "the peer chose an RDMA path that does not work here");
    } else if (!channel->devices[plan->rails.follower_rail]) {
        channel_send_setup(channel, &(struct setup_message){.kind = SETUP_CLOSED,
                                                            .plan = *plan,
                                                            .text = "the device was removed"});
    } else {
        struct path *path = path_open(channel, plan, message->end_count);
        if (path)
            memcpy(path->remote_ends, message->ends, sizeof(path->remote_ends));
    }
}

static void on_keep(struct rdma_channel *channel, struct path *path)
{
    if (!path || path->state >= PATH_STOPPING)
        return;
    if (channel->leads || path->state != PATH_TRYING || !path_lanes_are(path, LANE_READY))
        channel_give_up(channel, "the peer chose an RDMA path that does not work here");
    else if (channel->bulk_path_count < PATHS_IN_USE_MAX)
        take_into_use(channel, path);
    else
        lane_fail(path->lanes[0], "too many paths are in use");
}

static void on_path_message(struct rdma_channel *channel, const struct setup_message *message)
{
    struct path *path = find_named(channel, &message->plan);
    bool is_ready = channel->state == CHANNEL_READY;
    if (!channel_has_paths(channel) || (!is_ready && message->kind != SETUP_CLOSED))
        channel_give_up(channel, "the peer spoke of an RDMA path out of turn");
    else if (message->kind == SETUP_KEEP)
        on_keep(channel, path);
    else if (message->kind == SETUP_CLOSED && path)
        path_on_peer_closed(path, message);
    for (size_t i = 0; i < message->lost_count; i++)
        channel_on_content(channel, message->lost[i].index, message->lost[i].bytes, true);
}

void setup_on_message(struct rdma_channel *channel, struct bytes input)
{
    struct setup_message message;
    struct error error;
    if (!setup_message_read(input, channel->leads ? &channel->own : &channel->peer,
                            channel->leads ? &channel->peer : &channel->own, &message, &error)) {
        channel_fail(channel, &error);
    } else if (message.kind == SETUP_FAILURE) {
        error_set(&error, STATUS_UNAVAILABLE, "the peer says: %s", message.text);
        channel_fail(channel, &error);
    } else if (message.kind == SETUP_OFFER) {
        on_offer(channel, &message.offer);
    } else if (message.kind == SETUP_LANE) {
        (channel->leads ? on_answer : on_proposal)(channel, &message);
    } else {
        on_path_message(channel, &message);
    }
}

bool setup_start(struct rdma_channel *channel)
{
    struct setup *setup = channel->setup = calloc(1, sizeof(*setup));
    struct event_base *base = channel->context->base;
    if (!setup || !(setup->timer = evtimer_new(base, on_timer, channel)) ||
        !(setup->review = evtimer_new(base, review, channel)))
        return false;
    setup->limit = channel->context->settings->timeouts.peer;
    setup->deadline = setup->limit;
    setup->settle_at = setup->limit / 2;
    setup->tick = MIN(setup->limit / 10 + 1, TICK_MAX);
    setup->is_searching = true;
    start_timer(setup, setup->tick);
    offer_refresh(channel, rdma_survey(channel->rdma));
    send_offer(channel);
    return true;
}

void setup_free(struct setup *setup)
{
    if (!setup)
        return;
    if (setup->timer)
        event_free(setup->timer);
    if (setup->review)
        event_free(setup->review);
    free(setup);
}
