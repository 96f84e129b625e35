/* How a receive ends. A failed one keeps its buffer until the sender has said how many bytes it
 * posted and those have arrived, or else until the link is gone. */
#include "common/dtype.h"
#include "common/text.h"
#include "daemon/rendezvous/inquiry.h"
#include "daemon/rendezvous/route.h"

#include <inttypes.h>
#include <stdarg.h>

static void count(struct receive *receive, enum status status)
{
    struct counters *counters = receive->rv->counters;
    counters->transfers[status] +=
        !mode_is_question(receive->options.mode) && !receive->wants_staging;
    if (status != STATUS_OK || !mode_moves_bytes(receive->options.mode))
        return;
    counters->gpu_direct_received_bytes += receive->buffer->is_on_gpu ? receive->bytes : 0;
    counters->cache_misses += receive->attempt.is_matched;
    counters->cache_hits += !receive->attempt.is_matched;
    int64_t took = receive->phase_since - receive->since;
    counters->publish_wait_microseconds += (uint64_t)receive->phases[PHASE_PUBLISH] / MICROSECOND;
    counters->buffer_wait_microseconds += (uint64_t)receive->phases[PHASE_BUFFER] / MICROSECOND;
    counters->wire_microseconds += (uint64_t)receive->phases[PHASE_WIRE] / MICROSECOND;
    size_t bucket = 0;
    for (int64_t bound = LATENCY_FIRST_BOUND; took > bound && bucket < LATENCY_BUCKETS - 1;
         bound *= 4)
        bucket++;
    counters->latency[bucket]++;
    counters->latency_sum += (uint64_t)took;
}

static void tell_caller(struct receive *receive, const struct outcome *outcome)
{
    receive_enter(receive, PHASE_COUNT);
    count(receive, outcome->failure ? outcome->failure->status : STATUS_OK);
    timer_clear(receive->rv, &receive->timer);
    admission_leave(receive);
    receive_set_moving(receive, false);
    route_remove(receive);
    receive->rv->io->done(receive->site.caller, receive_tag(receive), outcome);
}

static void trace(const struct receive *receive)
{
    struct traced event = {
        .kind = TRACED_RECEIVE,
        .site = &receive->site,
        .key = {receive->key.space, receive->key.name, receive->step},
        .start = receive->since,
        .bytes = receive->attempt.arrived,
        .peer = receive->peer ? receive->peer->name : NULL,
        .transport = receive->peer ? receive->peer->transport : NULL,
        .peer_boot = receive->asked_boot,
        .status = receive->cause ? receive->cause->status : STATUS_OK,
        .copy_time = receive->copy_time,
    };
    memcpy(event.phases, receive->phases, sizeof(event.phases));
    receive->rv->io->trace(receive->site.caller->account, &event);
}

void receive_retire(struct receive *receive)
{
    if (receive->site.caller->account->recorders && !mode_takes_prefix(receive->options.mode) &&
        !receive->wants_staging)
        trace(receive);
    if (receive->state == RECEIVE_TOLD)
        ordered_remove(&receive->site.caller->unwritten, &receive->in_unwritten);
    receive->state = RECEIVE_OVER;
    receive->attempt.is_open = false;
    ordered_remove(&receive->site.caller->receives, &receive->in_caller);
    receive->site.caller->receive_count--;
    receive->site.caller->account->receives--;
    receive->rv->counters->receives--;
    receive_free_if_unused(receive);
}

/* A tensor can be mapped only on its own host, where the serve is at hand. */
static const struct range_list *find_mapped_ranges(const struct receive *receive)
{
    struct rv_peer *peer = receive->peer;
    const struct serve *serve =
        peer_is_self(peer) ? serve_in_peer(ordered_find(&peer->serves, 0, receive->id)) : NULL;
    return serve && serve->publication ? serve->ranges : NULL;
}

void receive_await_write(struct receive *receive, uint64_t position)
{
    receive->state = RECEIVE_TOLD;
    ordered_insert(&receive->site.caller->unwritten, &receive->in_unwritten,
                   (int64_t)MIN(position, INT64_MAX), receive->id);
}

void receive_hold(struct receive *receive, uint64_t position)
{
    receive->state = RECEIVE_HELD;
    receive->in_unwritten.major = (int64_t)MIN(position, INT64_MAX);
}

void receive_succeed(struct receive *receive)
{
    if (receive->site.caller->gone_at) {
        receive_abandon(receive);
        return;
    }
    enum read_mode mode = receive->options.mode;
    receive->counts_at_close &=
        mode == MODE_READ && receive->peer && receive_settles_lazily(receive);
    struct outcome outcome = {
        .counts_at_close = receive->counts_at_close,
        .phases = receive->phases,
        .snapshot_time = receive->snapshot_time,
        .meta = &receive->meta,
        .bytes = mode_moves_bytes(mode) ? receive->bytes : 0,
        .step = receive->step,
        .user_data = receive->user_data,
        .publication = receive->publication,
        .boot = receive->publication || mode_is_question(mode) ? receive->asked_boot : 0,
    };
    if (mode == MODE_MAP && !(outcome.mapped = find_mapped_ranges(receive))) {
        receive_fail_with(receive, STATUS_FAILED_PRECONDITION, "the tensor is not on this host");
        return;
    }
    tell_caller(receive, &outcome);
    struct caller *caller = receive->site.caller;
    if (!mode_takes_share(mode)) {
        if (!mode_is_question(mode))
            receive_settle(receive);
        receive_retire(receive);
        return;
    }
    if (mode == MODE_MAP || receive->confirm_later)
        receive_hold(receive, caller->events_end);
    else
        receive_await_write(receive, caller->events_end);
    receive_free_if_unused(receive);
}

struct confirmation {
    struct sweep sweep;
    struct caller *caller;
};

static struct receive *first_written(const struct caller *caller)
{
    struct ordered_node *node = ordered_first(&caller->unwritten);
    return node && (uint64_t)node->major <= caller->events_written
               ? ORDERED_OWNER(node, struct receive, in_unwritten)
               : NULL;
}

static bool confirm_one(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct receive *receive = first_written(((struct confirmation *)sweep)->caller);
    if (receive) {
        receive_settle(receive);
        receive_retire(receive);
    }
    return receive != NULL;
}

static void finish_confirming(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct caller *caller = ((struct confirmation *)sweep)->caller;
    caller->is_confirming = false;
    caller_unref(caller);
}

void rendezvous_on_events_written(struct rendezvous *rv, struct caller *caller, uint64_t position)
{
    caller->events_written = position;
    if (caller->is_confirming || !first_written(caller))
        return;
    caller->is_confirming = true;
    caller->references++;
    struct confirmation confirmation = {{.step = confirm_one, .finish = finish_confirming}, caller};
    sweep_run_copy(rv, &confirmation.sweep, sizeof(confirmation));
}

/* The caller frees its reader_stack. */
static struct failure failure_of(struct receive *receive)
{
    struct rendezvous *rv = receive->rv;
    const struct link_attempt *attempt = &receive->attempt;
    const char *route_name = receive->route ? receive->route->name : NULL;
    bool knows_meta = attempt->is_matched || attempt->has_content || receive->state >= RECEIVE_TOLD;
    const struct tensor_meta *expected = receive->has_expectation ? &receive->expected : NULL;
    return (struct failure){
        .status = receive->cause->status,
        .message = bytes_of_string(receive->cause->message),
        .peer_view = receive->sender_account,
        .key = {receive->key.space, receive->key.name, receive->step},
        .meta = knows_meta && receive->meta.dtype != DTYPE_NONE ? &receive->meta : expected,
        .source = receive->peer ? receive->peer->name : route_name,
        .destination = rv->settings->name,
        .transport = receive->peer ? receive->peer->transport : NULL,
        .phase = receive->failed_phase,
        .waited = now(rv) - receive->since,
        .reader = bytes_of_string(receive->site.caller->user),
        .reader_stack = mode_is_question(receive->options.mode)
                            ? (struct bytes){0}
                            : site_describe(rv, &receive->site, ROLE_REQUESTED, NO_ORIGIN, NULL),
        .producer_stack = receive->sender_stack,
    };
}

static void end_in_failure(struct receive *receive)
{
    struct failure failure = failure_of(receive);
    failure.is_plain_answer =
        is_plain_no(&receive->options, failure.status, receive->cause->message);
    /* Flows poll with the other modes, and would pay for a report that nobody reads. */
    bool deserves_report = !failure.is_plain_answer || mode_moves_bytes(receive->options.mode);
    tell_caller(receive,
                &(struct outcome){.failure = &failure,
                                  .deserves_report = deserves_report && !receive->wants_staging,
                                  .wants_staging = receive->wants_staging});
    bytes_free(&failure.reader_stack);
    receive_retire(receive);
}

void receive_end_if_quiet(struct receive *receive)
{
    const struct link_attempt *attempt = &receive->attempt;
    uint64_t posted = attempt->posted - MIN(attempt->repeated, attempt->posted);
    uint64_t expected = MAX(posted, attempt->part_start + receive->inbound.admitted);
    bool is_quiet = attempt->knows_posted && (!attempt->is_open || attempt->arrived >= expected);
    if (!attempt->has_asked || is_quiet)
        end_in_failure(receive);
}

static struct cause *cause_of_timeout(const struct receive *receive, const char *phase)
{
    struct error findings;
    struct error text;
    inquiry_own_findings(receive, &findings);
    error_set(&text, STATUS_DEADLINE_EXCEEDED, "timed out after %s, %s%s",
              text_of_duration(receive->deadline - receive->since).text, phase, findings.message);
    return cause_of_error(&text);
}

static void blame_silence(struct receive *receive)
{
    receive->failed_phase = PHASE_SILENT;
    if (receive->cause->status != STATUS_DEADLINE_EXCEEDED || receive->was_failed_by_sender)
        return;
    cause_unref(receive->cause);
    receive->cause = cause_of_timeout(receive, PHASE_SILENT);
}

static void on_grace_over(struct rendezvous *rv, struct timer *timer)
{
    struct receive *receive = CONTAINER_OF(timer, struct receive, timer);
    if (receive_is_behind(receive)) {
        receive_review(receive);
        return;
    }
    struct error silence;
    error_set(&silence, STATUS_UNAVAILABLE, "it did not answer a cancel within %s",
              text_of_duration(rv->settings->timeouts.grace).text);
    if (!receive->attempt.knows_posted) {
        receive->sender_account = bytes_copy(bytes_of_string(silence.message));
        blame_silence(receive);
    }
    if (receive->attempt.is_open)
        peer_reset(receive->peer, silence.status, "%s", silence.message);
    else
        end_in_failure(receive);
}

void receive_fail(struct receive *receive, struct cause *cause)
{
    struct rendezvous *rv = receive->rv;
    receive->cause = cause;
    receive->failed_phase = receive_phase(receive);
    receive->state = RECEIVE_ENDING;
    receive_catch_up(receive);
    /* A question offers no buffer, so it need not wait for the other end to stop. */
    receive->attempt.knows_posted |= mode_is_question(receive->options.mode);
    if (receive->permit.state == PERMIT_WAITING)
        admission_leave(receive);
    receive->digest.is_abandoned = true;
    timer_set(rv, &receive->timer, now(rv) + rv->settings->timeouts.grace, on_grace_over);
    receive_settle(receive);
    receive_end_if_quiet(receive);
}

void receive_fail_with(struct receive *receive, enum status status, const char *format, ...)
{
    char message[TENSOR_FAILURE_MESSAGE_MAX + 8];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    receive_fail(receive, cause_new(status, NULL, ROLE_FAILED, bytes_of_string(message)));
}

void receive_give_way(struct receive *receive, const struct obstacle *obstacle)
{
    struct error error = obstacle->why;
    error.status = STATUS_FAILED_PRECONDITION;
    receive->wants_staging = direct_give_way(receive->rv, obstacle, &error);
    receive_fail(receive, cause_of_error(&error));
}

bool receive_gives_way(struct receive *receive)
{
    if (!receive->buffer->is_on_gpu || !mode_moves_bytes(receive->options.mode))
        return false;
    const struct rv_peer *peer = receive->peer;
    struct obstacle obstacle;
    if (direct_may_work(peer, receive->options.checksum || receive->has_checksum, &obstacle)) {
        if (peer->features & PEER_FEATURE_STAGING)
            return false;
        /* It would report a failure if the receive had to give way later. */
        obstacle.reason = STAGED_OLD_PEER;
        error_set(&obstacle.why, STATUS_OK, "%s runs an older tensord", peer->name);
    }
    receive_give_way(receive, &obstacle);
    return true;
}

void receive_on_deadline(struct rendezvous *rv, struct timer *timer)
{
    (void)rv;
    struct receive *receive = CONTAINER_OF(timer, struct receive, timer);
    receive_catch_up(receive);
    const struct rv_route *route = receive->route;
    struct short_text timeout = text_of_duration(receive->deadline - receive->since);
    if (receive->state == RECEIVE_UNSENT && !receive->attempt.has_asked && route->trouble)
        receive_fail_with(receive, STATUS_UNAVAILABLE, "no link to %s within %s: %s", route->name,
                          timeout.text, route->trouble->message);
    else
        receive_fail(receive, cause_of_timeout(receive, receive_phase(receive)));
}

void receive_review(struct receive *receive)
{
    receive_catch_up(receive);
    if (receive->state == RECEIVE_ENDING)
        receive_end_if_quiet(receive);
    else if (receive->state > RECEIVE_ASKED)
        receive_free_if_unused(receive);
    else
        receive_proceed(receive);
}

static void finish_receive(struct receive *receive, enum status status, struct bytes message)
{
    if (receive->state < RECEIVE_ENDING) {
        receive_fail(receive,
                     cause_new(status == STATUS_OK ? STATUS_CANCELLED : status, NULL, ROLE_FAILED,
                               message.size ? message : bytes_of_string("the reader cancelled")));
        return;
    }
    /* A cancel that crosses a success comes too late, unless the caller will never read of it. */
    const struct caller *caller = receive->site.caller;
    bool is_unheard = receive->state == RECEIVE_TOLD && caller->gone_at &&
                      (uint64_t)receive->in_unwritten.major > caller->events_written;
    if (receive->state != RECEIVE_HELD && !is_unheard)
        return;
    if (status != STATUS_OK) {
        receive->cause =
            cause_new(status, NULL, ROLE_FAILED,
                      message.size ? message : bytes_of_string("the reader gave its share back"));
        receive->failed_phase = receive_phase(receive);
        struct failure failure = failure_of(receive);
        receive->rv->io->report(receive->rv->host, &failure);
        bytes_free(&failure.reader_stack);
    }
    receive_settle(receive);
    receive_retire(receive);
}

void rendezvous_finish(struct rendezvous *rv, const struct site *site, uint64_t tag,
                       const struct ending *ending)
{
    struct receive *receive = receive_in_caller(ordered_find(&site->caller->receives, 0, tag));
    if (receive) {
        receive->copy_time = ending->copy_time;
        finish_receive(receive, ending->status, ending->message);
        return;
    }
    struct rule *promise = promise_in_caller(ordered_find(&site->caller->promises, 0, tag));
    if (!promise)
        return;
    struct cause *cause =
        ending->status == STATUS_OK
            ? NULL
            : cause_of_caller(site, ending->status, ending->message, ending->origin);
    promise_end(rv, promise, cause);
    cause_unref(cause);
}

void receive_abandon(struct receive *receive)
{
    const struct caller *caller = receive->site.caller;
    if (receive->state == RECEIVE_HELD && receive->counts_at_close &&
        (uint64_t)receive->in_unwritten.major <= caller->events_written) {
        finish_receive(receive, STATUS_OK, (struct bytes){0});
        return;
    }
    struct error why;
    error_set(&why, STATUS_CANCELLED, "the reader, %s (pid %" PRIu32 "), %s", caller->process,
              caller->pid, caller->how_gone);
    finish_receive(receive, why.status, bytes_of_string(why.message));
}
