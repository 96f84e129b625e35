#include "daemon/rendezvous/receive.h"

/* Content up to this size needs no permit at normal priority. */
#define FREE_BYTES (64 * KIB)
#define PART_MIN (128 * KIB)
/* A smaller tensor counts as this much, which bounds the number of permits. */
#define PERMIT_MIN (16 * KIB)
#define PARTS_PER_USER 64

/* Low priority's window follows the time that its parts take: it grows until they queue for this
 * long somewhere on the way, which is then all that an urgent tensor has to wait. */
#define LOW_QUEUE_TARGET (3 * MILLISECOND)
#define LOW_WINDOW_MIN (2 * PART_MIN)
/* An early permit that has brought nothing for this long is waiting for its publish. */
#define EARLY_ACTIVE_TIME (20 * MILLISECOND)

/* A peer that sends nothing for this long loses its permits, so that it holds up no other. */
#define STALL_TIME (250 * MILLISECOND)

static struct admission *admission_of(const struct receive *receive)
{
    return &receive->rv->admission;
}

static struct inlet *inlet_of(const struct receive *receive)
{
    return &admission_of(receive)->inlets[receive->is_low_priority];
}

static struct inflow *inflow_of(const struct receive *receive)
{
    return &receive->site.caller->account->inflows[receive->is_low_priority];
}

/* Of limits.arriving, low priority may have a quarter, and early permits a half. */
static uint64_t quarter(const struct rendezvous *rv)
{
    return rv->settings->limits.arriving / 4;
}

/* The floors shrink only with a limit below the least that the settings allow, as in the simulator.
 */
static uint64_t floor_of(const struct rendezvous *rv, uint64_t bytes)
{
    return rv->settings->limits.arriving >= MIB ? bytes
                                                : bytes * rv->settings->limits.arriving / MIB;
}

static bool is_urgent_arriving(const struct rendezvous *rv)
{
    const struct admission *admission = &rv->admission;
    return admission->inlets[false].users ||
           (admission->early_bytes && now(rv) - admission->early_active_at < EARLY_ACTIVE_TIME);
}

static uint64_t window_of(const struct rendezvous *rv, bool is_low)
{
    const struct admission *admission = &rv->admission;
    if (!is_low)
        return 3 * quarter(rv) - MIN(admission->early_bytes, 2 * quarter(rv));
    uint64_t window = MIN(admission->low_window, quarter(rv));
    return is_urgent_arriving(rv) ? MAX(window / 8, floor_of(rv, PART_MIN)) : window;
}

static uint64_t missing_bytes(const struct receive *receive)
{
    return receive->bytes - receive->attempt.arrived;
}

enum room {
    ROOM_ENOUGH,
    ROOM_NOT_FOR_THIS_USER,
    ROOM_NONE,
};

static enum room measure_part(const struct receive *receive, uint64_t *part)
{
    const struct rendezvous *rv = receive->rv;
    const struct inlet *inlet = inlet_of(receive);
    const struct inflow *inflow = inflow_of(receive);
    uint64_t window = window_of(rv, receive->is_low_priority);
    uint64_t share = window / inlet->users;
    /* One part more than there are receives, so that the user's next one finds room at once. */
    uint64_t even = share / MIN(inflow->receives + 1, PARTS_PER_USER);
    *part = MIN(MAX(even, floor_of(rv, PART_MIN)), missing_bytes(receive));
    *part = MAX(*part, 1);
    if (inflow->bytes && inflow->bytes + *part > share)
        return ROOM_NOT_FOR_THIS_USER;
    return inlet->bytes && inlet->bytes + *part > window ? ROOM_NONE : ROOM_ENOUGH;
}

static void join(struct receive *receive)
{
    inlet_of(receive)->users += inflow_of(receive)->receives++ == 0;
}

static void stop_waiting(struct receive *receive)
{
    struct inflow *inflow = inflow_of(receive);
    TAILQ_REMOVE(&inflow->waiting, receive, permit.link);
    if (TAILQ_EMPTY(&inflow->waiting))
        TAILQ_REMOVE(&inlet_of(receive)->turns, inflow, link);
}

/* Returns how much to ask for. A sender that knows no parts is asked for everything. */
static uint64_t grant(struct receive *receive, uint64_t part)
{
    struct rendezvous *rv = receive->rv;
    uint64_t bytes = MAX(part, floor_of(rv, PERMIT_MIN));
    receive->permit = (struct permit){.state = PERMIT_GRANTED, .bytes = bytes, .since = now(rv)};
    TAILQ_INSERT_TAIL(&rv->admission.granted, receive, permit.link);
    inlet_of(receive)->bytes += bytes;
    inflow_of(receive)->bytes += bytes;
    rv->counters->arriving_bytes += bytes;
    return receive->attempt.sender_sends_parts ? part : missing_bytes(receive);
}

static bool has_waiters(const struct admission *admission)
{
    return !TAILQ_EMPTY(&admission->inlets[false].turns) ||
           !TAILQ_EMPTY(&admission->inlets[true].turns);
}

void admission_leave(struct receive *receive)
{
    struct permit *permit = &receive->permit;
    if (permit->state == PERMIT_NONE)
        return;
    struct admission *admission = admission_of(receive);
    if (permit->state == PERMIT_EARLY) {
        TAILQ_REMOVE(&admission->early, receive, permit.link);
        admission->early_bytes -= permit->bytes;
    } else {
        if (permit->state == PERMIT_WAITING)
            stop_waiting(receive);
        else
            TAILQ_REMOVE(&admission->granted, receive, permit.link);
        inlet_of(receive)->bytes -= permit->bytes;
        inflow_of(receive)->bytes -= permit->bytes;
        inlet_of(receive)->users -= --inflow_of(receive)->receives == 0;
    }
    receive->rv->counters->arriving_bytes -= permit->bytes;
    *permit = (struct permit){0};
    if (has_waiters(admission))
        sweep_queue(receive->rv, &admission->sweep);
    else
        timer_clear(receive->rv, &admission->stall_timer);
}

static bool admit_from(struct inlet *inlet)
{
    struct inflow *inflow;
    TAILQ_FOREACH (inflow, &inlet->turns, link) {
        struct receive *receive = TAILQ_FIRST(&inflow->waiting);
        /* The peer's own sweep brings these back, if they are still wanted. */
        if (receive_is_behind(receive) || receive->peer->is_stalled) {
            admission_leave(receive);
            return true;
        }
        uint64_t part;
        enum room room = measure_part(receive, &part);
        if (room == ROOM_NONE)
            return false;
        if (room == ROOM_NOT_FOR_THIS_USER)
            continue;
        TAILQ_REMOVE(&inlet->turns, inflow, link);
        TAILQ_INSERT_TAIL(&inlet->turns, inflow, link);
        stop_waiting(receive);
        receive_ask_for_part(receive, grant(receive, part));
        return true;
    }
    return false;
}

static bool admit_one(struct rendezvous *rv, struct sweep *sweep)
{
    (void)sweep;
    return admit_from(&rv->admission.inlets[false]) || admit_from(&rv->admission.inlets[true]);
}

static void find_stalls(struct rendezvous *rv, struct timer *timer)
{
    int64_t time = now(rv);
    struct receive *receive;
    struct receive *next;
    TAILQ_FOREACH_SAFE (receive, &rv->admission.granted, permit.link, next) {
        if (time - MAX(receive->permit.since, receive->peer->content_at) < STALL_TIME)
            continue;
        receive->peer->is_stalled |= !receive_is_behind(receive);
        admission_leave(receive);
    }
    if (has_waiters(&rv->admission))
        timer_set(rv, timer, time + STALL_TIME, find_stalls);
}

void admission_on_heard(struct rv_peer *peer)
{
    if (peer->is_stalled) {
        peer->is_stalled = false;
        peer_review_receives(peer);
    }
}

static bool needs_permit(const struct receive *receive, uint64_t bytes)
{
    return !peer_is_self(receive->peer) &&
           bytes > (receive->is_low_priority ? 0 : floor_of(receive->rv, FREE_BYTES));
}

bool admission_allows_early(struct receive *receive, uint64_t bytes)
{
    if (!needs_permit(receive, bytes))
        return true;
    struct rendezvous *rv = receive->rv;
    struct admission *admission = &rv->admission;
    const struct inlet *inlet = inlet_of(receive);
    if (receive->is_low_priority || !TAILQ_EMPTY(&inlet->turns) ||
        admission->early_bytes + bytes > 2 * quarter(rv) ||
        inlet->bytes + bytes > window_of(rv, false))
        return false;
    receive->permit = (struct permit){.state = PERMIT_EARLY, .bytes = bytes};
    TAILQ_INSERT_TAIL(&admission->early, receive, permit.link);
    admission->early_bytes += bytes;
    admission->early_active_at = now(rv);
    rv->counters->arriving_bytes += bytes;
    return true;
}

uint64_t admission_ask(struct receive *receive)
{
    if (!needs_permit(receive, receive->bytes))
        return missing_bytes(receive);
    if (receive->peer->is_stalled)
        return 0;
    struct rendezvous *rv = receive->rv;
    struct inlet *inlet = inlet_of(receive);
    struct inflow *inflow = inflow_of(receive);
    join(receive);
    uint64_t part;
    if (TAILQ_EMPTY(&inlet->turns) && measure_part(receive, &part) == ROOM_ENOUGH)
        return grant(receive, part);

    receive->permit.state = PERMIT_WAITING;
    if (TAILQ_EMPTY(&inflow->waiting))
        TAILQ_INSERT_TAIL(&inlet->turns, inflow, link);
    TAILQ_INSERT_TAIL(&inflow->waiting, receive, permit.link);
    sweep_queue(rv, &rv->admission.sweep);
    if (!rv->admission.stall_timer.fire)
        timer_set(rv, &rv->admission.stall_timer, now(rv) + STALL_TIME, find_stalls);
    return 0;
}

static void adjust_low_window(struct rendezvous *rv, const struct permit *permit)
{
    struct admission *admission = &rv->admission;
    int64_t took = now(rv) - permit->since;
    admission->fastest_low_part = MIN(admission->fastest_low_part, took);
    uint64_t window = admission->low_window;
    if (took > admission->fastest_low_part + LOW_QUEUE_TARGET)
        window -= MIN(permit->bytes, window) / 8;
    else if (admission->inlets[true].bytes >= window / 2)
        window += permit->bytes / 8;
    admission->low_window = MAX(MIN(window, quarter(rv)), LOW_WINDOW_MIN);
}

void admission_on_content(struct receive *receive, bool ends_part)
{
    struct rendezvous *rv = receive->rv;
    admission_on_heard(receive->peer);
    if (receive->permit.state == PERMIT_NONE)
        return;
    receive->peer->content_at = now(rv);
    if (receive->permit.state == PERMIT_EARLY)
        rv->admission.early_active_at = receive->peer->content_at;
    if (!ends_part)
        return;
    if (receive->is_low_priority && receive->attempt.sender_sends_parts && !is_urgent_arriving(rv))
        adjust_low_window(rv, &receive->permit);
    admission_leave(receive);
}

void admission_init(struct admission *admission)
{
    *admission = (struct admission){
        .low_window = LOW_WINDOW_MIN,
        .fastest_low_part = DURATION_MAX,
        .sweep.step = admit_one,
    };
    for (size_t i = 0; i < ARRAY_SIZE(admission->inlets); i++)
        TAILQ_INIT(&admission->inlets[i].turns);
    TAILQ_INIT(&admission->early);
    TAILQ_INIT(&admission->granted);
}
