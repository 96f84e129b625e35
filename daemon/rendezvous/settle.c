/* SETTLE confirms or cancels a receive. It is kept, and sent again on each new link, until the
 * sender acknowledges it: a lost confirmation would give one share to two readers. */
#include "daemon/rendezvous/receive.h"

/* Below this size, saving a write is worth more than an early release. */
#define LAZY_CONFIRM_BYTES (256 * KIB)

#define UNACKNOWLEDGED_SLACK 65536
#define ACKNOWLEDGE_EVERY 64
#define ACKNOWLEDGE_DELAY (200 * MILLISECOND)

bool receive_settles_lazily(const struct receive *receive)
{
    return !receive->cause && !peer_is_self(receive->peer) &&
           receive->options.mode != MODE_DECLINE && receive->bytes < LAZY_CONFIRM_BYTES;
}

static void send_settle(struct receive *receive)
{
    struct rv_peer *peer = receive->peer;
    if (!peer->io) {
        TAILQ_INSERT_TAIL(&peer->unsent_settles, receive, link_in_settles);
        return;
    }
    TAILQ_INSERT_TAIL(&peer->settles, receive, link_in_settles);
    struct wire_message message = {.type = WIRE_SETTLE, .number = receive->id};
    if (receive->cause) {
        message.code = (int32_t)receive->cause->status;
        message.wants_staging = receive->wants_staging;
        message.wants_answer = receive->state == RECEIVE_ENDING && receive->attempt.has_asked &&
                               !receive_is_behind(receive) && !receive->attempt.knows_posted;
        if (message.wants_answer)
            message.groups = bytes_of_string(receive->site.caller->groups);
        if (!receive->was_failed_by_sender)
            message.text = bytes_of_string(receive->cause->message);
        if (!mode_is_question(receive->options.mode))
            message.stack =
                site_describe(receive->rv, &receive->site, ROLE_REQUESTED, NO_ORIGIN, peer);
    }
    receive->settle_number = ++peer->settles_sent;
    peer_send(peer, &message, receive_settles_lazily(receive));
    bytes_free(&message.stack);
}

void receive_settle(struct receive *receive)
{
    if (!receive->peer || !receive->asked_boot)
        return;
    receive->owes_settle = true;
    send_settle(receive);

    /* A peer that never acknowledges must not make them pile up. */
    struct rv_peer *peer = receive->peer;
    uint64_t kept = (uint64_t)receive->rv->settings->limits.receives + UNACKNOWLEDGED_SLACK;
    if (peer->io && peer->settles_sent > kept)
        settles_forget(peer, peer->settles_sent - kept);
}

void settles_on_link_down(struct rv_peer *peer)
{
    peer->settles_sent = peer->settles_covered = peer->settles_seen = peer->settles_acknowledged =
        0;
    TAILQ_CONCAT(&peer->unsent_settles, &peer->settles, link_in_settles);
    timer_clear(peer->rv, &peer->acknowledge_timer);
}

bool settles_resend_one(struct rv_peer *peer)
{
    struct receive *receive = TAILQ_FIRST(&peer->unsent_settles);
    if (!receive || (!peer->io && !peer->is_forgotten))
        return false;
    TAILQ_REMOVE(&peer->unsent_settles, receive, link_in_settles);
    if (peer->io) {
        send_settle(receive);
    } else {
        receive->owes_settle = false;
        receive_free_if_unused(receive);
    }
    return true;
}

void settles_forget(struct rv_peer *peer, uint64_t number)
{
    peer->settles_covered = MAX(peer->settles_covered, MIN(number, peer->settles_sent));
    sweep_queue(peer->rv, &peer->sweep);
}

bool settles_forget_one(struct rv_peer *peer)
{
    struct receive *receive = TAILQ_FIRST(&peer->settles);
    if (!receive || receive->settle_number > peer->settles_covered)
        return false;
    TAILQ_REMOVE(&peer->settles, receive, link_in_settles);
    receive->owes_settle = false;
    receive_free_if_unused(receive);
    return true;
}

void settles_acknowledge(struct rv_peer *peer)
{
    peer->settles_acknowledged = peer->settles_seen;
    peer_send(peer, &(struct wire_message){.type = WIRE_SETTLE_ACK, .number = peer->settles_seen},
              true);
}

static void acknowledge_the_rest(struct rendezvous *rv, struct timer *timer)
{
    (void)rv;
    struct rv_peer *peer = CONTAINER_OF(timer, struct rv_peer, acknowledge_timer);
    if (peer->settles_seen > peer->settles_acknowledged)
        settles_acknowledge(peer);
}

void settles_count_one_seen(struct rv_peer *peer)
{
    if (++peer->settles_seen - peer->settles_acknowledged >= ACKNOWLEDGE_EVERY)
        settles_acknowledge(peer);
    else if (!peer->acknowledge_timer.fire)
        timer_set(peer->rv, &peer->acknowledge_timer, now(peer->rv) + ACKNOWLEDGE_DELAY,
                  acknowledge_the_rest);
}
