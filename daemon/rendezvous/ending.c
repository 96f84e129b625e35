/* How a receive ends. A failed one keeps its buffer until the sender has said how many bytes it
 * posted and those have arrived, or else until the link is gone. */
#include "common/dtype.h"
#include "common/text.h"
#include "daemon/rendezvous/receive.h"
#include "daemon/rendezvous/serve.h"

#include <inttypes.h>
#include <stdarg.h>

static void count(struct receive *receive, enum status status)
{
    struct counters *counters = receive->rv->counters;
    counters->transfers[status]++;
    if (status != STATUS_OK || !mode_moves_bytes(receive->options.mode))
        return;
    counters->cache_misses += receive->attempt.is_matched;
    counters->cache_hits += !receive->attempt.is_matched;
    int64_t took = now(receive->rv) - receive->since;
    size_t bucket = 0;
    for (int64_t bound = LATENCY_FIRST_BOUND; took > bound && bucket < LATENCY_BUCKETS - 1;
         bound *= 4)
        bucket++;
    counters->latency[bucket]++;
    counters->latency_sum += (uint64_t)took;
}

static void tell_caller(struct receive *receive, const struct outcome *outcome)
{
    count(receive, outcome->failure ? outcome->failure->status : STATUS_OK);
    timer_clear(receive->rv, &receive->timer);
    TAILQ_REMOVE(&receive->route->receives, receive, link_in_route);
    receive->route = NULL;
    receive->rv->io->done(receive->site.caller, receive_tag(receive), outcome);
}

static void retire(struct receive *receive)
{
    if (receive->state == RECEIVE_TOLD)
        ordered_remove(&receive->site.caller->unwritten, &receive->in_unwritten);
    receive->state = RECEIVE_OVER;
    receive->attempt.is_open = false;
    ordered_remove(&receive->site.caller->receives, &receive->in_caller);
    receive->site.caller->receive_count--;
    receive->rv->counters->receives--;
    receive_free_if_unused(receive);
}

/* A tensor can be mapped only on its own host, where the serve is at hand. */
static const struct range_list *find_mapped_ranges(const struct receive *receive)
{
    struct rv_peer *peer = receive->peer;
    const struct serve *serve =
        peer_is_self(peer) ? serve_in_peer(ordered_find(&peer->serves, 0, receive->id)) : NULL;
    return serve && serve->publication ? serve->publication->ranges : NULL;
}

void receive_succeed(struct receive *receive)
{
    enum read_mode mode = receive->options.mode;
    struct outcome outcome = {
        .meta = &receive->meta,
        .bytes = mode_moves_bytes(mode) ? receive->inbound.bytes : 0,
        .step = receive->step,
        .user_data = receive->user_data,
        .publication = receive->publication,
        .boot = receive->publication ? receive->asked_boot : 0,
    };
    if (mode == MODE_MAP && !(outcome.mapped = find_mapped_ranges(receive))) {
        receive_fail_with(receive, STATUS_FAILED_PRECONDITION, "the tensor is not on this host");
        return;
    }
    tell_caller(receive, &outcome);
    struct caller *caller = receive->site.caller;
    if (!mode_takes_share(mode)) {
        receive_settle(receive);
        retire(receive);
        return;
    }
    receive->state = mode == MODE_MAP || receive->confirm_later ? RECEIVE_HELD : RECEIVE_TOLD;
    if (receive->state == RECEIVE_TOLD)
        ordered_insert(&caller->unwritten, &receive->in_unwritten,
                       (int64_t)MIN(caller->events_end, INT64_MAX), receive->id);
    receive_free_if_unused(receive);
}

void rendezvous_on_events_written(struct caller *caller, uint64_t position)
{
    for (struct ordered_node *node;
         (node = ordered_first(&caller->unwritten)) && (uint64_t)node->major <= position;) {
        struct receive *receive = ORDERED_OWNER(node, struct receive, in_unwritten);
        receive_settle(receive);
        retire(receive);
    }
}

/* The caller frees its reader_stack. */
static struct failure failure_of(struct receive *receive)
{
    struct rendezvous *rv = receive->rv;
    const struct attempt *attempt = &receive->attempt;
    const char *route_name = receive->route ? receive->route->name : NULL;
    bool knows_meta = attempt->is_matched || attempt->has_content || receive->state >= RECEIVE_TOLD;
    const struct tensor_meta *expected = receive->has_expectation ? &receive->expected : NULL;
    return (struct failure){
        .status = receive->verdict->status,
        .message = bytes_of_string(receive->verdict->message),
        .peer_view = receive->sender_account,
        .key = {receive->key.space, receive->key.name, receive->step},
        .meta = knows_meta && receive->meta.dtype != DTYPE_NONE ? &receive->meta : expected,
        .source = receive->peer ? receive->peer->name : route_name,
        .destination = rv->settings->name,
        .transport = receive->peer ? receive->peer->transport : NULL,
        .phase = receive->failed_phase,
        .waited = now(rv) - receive->since,
        .reader = bytes_of_string(receive->site.caller->user),
        .reader_stack = site_describe(rv, &receive->site, ROLE_REQUESTED, NULL),
        .producer_stack = receive->sender_stack,
    };
}

static void end_in_failure(struct receive *receive)
{
    struct failure failure = failure_of(receive);
    bool is_plain_no = receive->options.no_wait && failure.status == STATUS_NOT_FOUND;
    tell_caller(receive, &(struct outcome){.failure = &failure, .deserves_report = !is_plain_no});
    bytes_free(&failure.reader_stack);
    retire(receive);
}

void receive_end_if_quiet(struct receive *receive)
{
    const struct attempt *attempt = &receive->attempt;
    bool is_quiet =
        attempt->knows_posted &&
        (!attempt->is_open || attempt->arrived >= MAX(attempt->posted, receive->inbound.admitted));
    if (!attempt->has_asked || is_quiet)
        end_in_failure(receive);
}

static void on_grace_over(struct rendezvous *rv, struct timer *timer)
{
    struct receive *receive = CONTAINER_OF(timer, struct receive, timer);
    struct error silence;
    error_set(&silence, STATUS_UNAVAILABLE, "it did not answer a cancel within %s",
              text_of_duration(rv->settings->timeouts.grace).text);
    if (!receive->attempt.knows_posted)
        receive->sender_account = bytes_copy(bytes_of_string(silence.message));
    if (receive->attempt.is_open)
        peer_reset(receive->peer, silence.status, "%s", silence.message);
    else
        end_in_failure(receive);
}

void receive_fail(struct receive *receive, struct verdict *verdict)
{
    struct rendezvous *rv = receive->rv;
    receive->verdict = verdict;
    receive->failed_phase = receive_phase(receive);
    receive->state = RECEIVE_ENDING;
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
    receive_fail(receive, verdict_new(status, NULL, ROLE_FAILED, bytes_of_string(message)));
}

void receive_on_deadline(struct rendezvous *rv, struct timer *timer)
{
    (void)rv;
    struct receive *receive = CONTAINER_OF(timer, struct receive, timer);
    const struct rv_route *route = receive->route;
    struct short_text timeout = text_of_duration(timer_time(timer) - receive->since);
    if (receive->state == RECEIVE_UNSENT && !receive->attempt.has_asked && route->trouble)
        receive_fail_with(receive, STATUS_UNAVAILABLE, "no link to %s within %s: %s", route->name,
                          timeout.text, route->trouble->message);
    else
        receive_fail_with(receive, STATUS_DEADLINE_EXCEEDED, "timed out after %s, %s", timeout.text,
                          receive_phase(receive));
}

void receive_on_link_down(struct receive *receive, const struct error *why)
{
    if (receive->work == RECEIVE_EXPOSING)
        receive->work = RECEIVE_IDLE;
    receive->attempt.has_asked = false;
    receive->attempt.is_open = false;
    if (receive->state == RECEIVE_ENDING) {
        end_in_failure(receive);
    } else if (receive->state > RECEIVE_ASKED) {
        receive_free_if_unused(receive);
    } else if (receive->fail_fast && why) {
        receive_fail_with(receive, STATUS_UNAVAILABLE, "lost the link to %s: %s",
                          receive->peer->name, why->message);
    } else {
        /* The sender tells everything again, and if the claim has lapsed it may tell otherwise. */
        receive->state = RECEIVE_UNSENT;
        receive->attempt = (struct attempt){0};
        receive->step = receive->key.step;
        receive->publication = receive->options.publication;
        receive->has_checksum = false;
        bytes_free(&receive->user_data);
        receive_proceed(receive);
    }
}

static void finish_receive(struct receive *receive, enum status status, struct bytes message)
{
    if (receive->state < RECEIVE_ENDING) {
        receive_fail(receive,
                     verdict_new(status == STATUS_OK ? STATUS_CANCELLED : status, NULL, ROLE_FAILED,
                                 message.size ? message : bytes_of_string("the reader cancelled")));
        return;
    }
    /* A cancel that crosses a success comes too late, unless nobody is left to hear of that. */
    bool is_unheard = receive->state == RECEIVE_TOLD && receive->site.caller->is_gone;
    if (receive->state != RECEIVE_HELD && !is_unheard)
        return;
    if (status != STATUS_OK) {
        receive->verdict =
            verdict_new(status, NULL, ROLE_FAILED,
                        message.size ? message : bytes_of_string("the reader gave its share back"));
        receive->failed_phase = receive_phase(receive);
        struct failure failure = failure_of(receive);
        receive->rv->io->report(receive->rv->host, &failure);
        bytes_free(&failure.reader_stack);
    }
    receive_settle(receive);
    retire(receive);
}

static struct rule *promise_in_caller(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct rule, in_caller);
}

void rendezvous_finish(struct rendezvous *rv, const struct site *site, uint64_t tag,
                       enum status status, struct bytes message)
{
    struct receive *receive = receive_in_caller(ordered_find(&site->caller->receives, 0, tag));
    if (receive) {
        finish_receive(receive, status, message);
        return;
    }
    struct rule *promise = promise_in_caller(ordered_find(&site->caller->promises, 0, tag));
    if (!promise)
        return;
    struct verdict *verdict =
        status == STATUS_OK ? NULL : verdict_new(status, site, ROLE_FAILED, message);
    promise_end(rv, promise, verdict);
    verdict_unref(verdict);
}

void rendezvous_caller_gone(struct rendezvous *rv, struct caller *caller, const char *how)
{
    caller->is_gone = true;
    struct error why;
    error_set(&why, STATUS_CANCELLED, "the reader, %s (pid %" PRIu32 "), %s", caller->process,
              caller->pid, how);
    for (struct ordered_node *next = ordered_first(&caller->receives); next;) {
        struct receive *receive = receive_in_caller(next);
        next = ordered_next(next);
        finish_receive(receive, why.status, bytes_of_string(why.message));
    }

    error_set(&why, STATUS_ABORTED,
              "the producer, %s (pid %" PRIu32 "), %s before it kept its promise", caller->process,
              caller->pid, how);
    for (struct rule *promise; (promise = promise_in_caller(ordered_first(&caller->promises)));) {
        struct verdict *verdict =
            verdict_new(why.status, &promise->site, ROLE_PROMISED, bytes_of_string(why.message));
        promise_end(rv, promise, verdict);
        verdict_unref(verdict);
    }

    uint64_t age = 0;
    for (struct ordered_node *node; (node = ordered_at_or_after(&caller->publications, 0, age));) {
        age = node->minor + 1;
        publication_orphan(rv, ORDERED_OWNER(node, struct publication, in_caller));
    }
}
