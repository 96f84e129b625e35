#include "daemon/rendezvous/receive.h"

#include "common/dtype.h"
#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/cache.h"
#include "daemon/rendezvous/inquiry.h"
#include "daemon/rendezvous/route.h"

#include <inttypes.h>
#include <stdlib.h>

#define GUESSED_BYTES_PER_CALLER (4 * MIB)
#define SMALL_GUESS (4 * KIB)

/* An index is its id's remainder, so it comes round again only after four billion receives. */
static uint32_t index_of(uint64_t id)
{
    return (uint32_t)(id % WIRE_IMMEDIATE_ACK);
}

struct receive *receive_find_by_index(struct rv_peer *peer, uint32_t index)
{
    struct receive *receive =
        ORDERED_OWNER(ordered_find(&peer->rv->receives, 0, index), struct receive, by_index);
    bool is_known = receive && receive->peer == peer && !receive_is_behind(receive);
    return is_known && receive->attempt.has_asked ? receive : NULL;
}

struct receive *receive_find(struct rv_peer *peer, uint64_t id)
{
    struct receive *receive = receive_find_by_index(peer, index_of(id));
    return receive && receive->id == id ? receive : NULL;
}

void receive_attach(struct receive *receive, struct rv_peer *peer)
{
    if (receive->peer == peer)
        return;
    struct rv_peer *previous = receive->peer;
    if (previous && previous->next_receive == receive)
        previous->next_receive = TAILQ_NEXT(receive, link_in_peer);
    if (previous)
        TAILQ_REMOVE(&previous->receives, receive, link_in_peer);
    if (peer) {
        TAILQ_INSERT_TAIL(&peer->receives, receive, link_in_peer);
        receive->epoch = peer->epoch;
    }
    receive->peer = peer;
}

void receive_set_moving(struct receive *receive, bool is_moving)
{
    if (receive->is_moving != is_moving)
        receive->peer->moving += is_moving ? 1 : -1;
    receive->is_moving = is_moving;
}

void receive_catch_up(struct receive *receive)
{
    if (!receive_is_behind(receive))
        return;
    receive->has_lost_link |= receive->fail_fast && receive->epoch < receive->peer->loss_epoch;
    receive->epoch = receive->peer->epoch;
    admission_leave(receive);
    receive_set_moving(receive, false);
    if (receive->work == RECEIVE_EXPOSING)
        receive->work = RECEIVE_IDLE;
    receive->attempt.has_asked = false;
    receive->attempt.is_open = false;
    if (receive->state > RECEIVE_ASKED || receive->has_lost_link)
        return;
    /* The sender tells everything again, and if the claim has lapsed it may tell otherwise. */
    receive->state = RECEIVE_UNSENT;
    receive->attempt = (struct link_attempt){0};
    receive->step = receive->key.step;
    receive->publication = receive->options.publication;
    receive->has_checksum = false;
    bytes_free(&receive->user_data);
}

/* The key's text follows the record. It is rounded up, so that a spare record usually fits. */
static size_t record_size(const struct tensor_key *key, struct bytes question)
{
    return sizeof(struct receive) + roundup(key->space.size + key->name.size + question.size, 64);
}

void receive_free_if_unused(struct receive *receive)
{
    struct rendezvous *rv = receive->rv;
    if (receive->state < RECEIVE_TOLD || receive->work != RECEIVE_IDLE)
        return;
    if (receive->buffer)
        rv->io->free_ranges(receive->buffer);
    receive->buffer = NULL;
    free(receive->part);
    receive->part = NULL;
    bookkeeping_refund(receive->site.caller->account, &receive->charged);
    if (receive->state != RECEIVE_OVER || receive->owes_settle)
        return;

    receive_attach(receive, NULL);
    ordered_remove(&rv->receives, &receive->by_index);
    free(receive->selection);
    bytes_free(&receive->inbound.target.scatter);
    bytes_free(&receive->user_data);
    bytes_free(&receive->sender_account);
    bytes_free(&receive->sender_stack);
    bytes_free(&receive->deadlock);
    cause_unref(receive->cause);
    caller_unref(receive->site.caller);
    spares_put(&rv->spare_receives, receive, record_size(&receive->key, receive->question));
}

const char *receive_phase(const struct receive *receive)
{
    const struct link_attempt *attempt = &receive->attempt;
    if (receive->state == RECEIVE_ENDING)
        return "waiting for the sender to stop";
    if (receive->state >= RECEIVE_TOLD)
        return "waiting for the reader to confirm";
    if (receive->state == RECEIVE_CHECKED)
        return "verifying the checksum";
    if (receive->peer && peer_is_silent(receive->peer))
        return PHASE_SILENT;
    if (receive->state == RECEIVE_UNSENT && attempt->is_matched && !receive->awaits_offer &&
        receive->work == RECEIVE_IDLE && receive->bytes <= receive->buffer->bytes)
        return attempt->has_content ? "receiving the content" : "waiting for its turn to arrive";
    if (receive->awaits_offer || (receive->state == RECEIVE_UNSENT && attempt->is_matched))
        return "waiting for the reader's buffer";
    if (receive->state == RECEIVE_UNSENT)
        return receive->work == RECEIVE_EXPOSING ? "registering the buffer" : "connecting";
    return attempt->is_matched || attempt->has_content ? "receiving the content"
                                                       : "waiting for the publish";
}

static void send_request(struct receive *receive)
{
    struct link_attempt *attempt = &receive->attempt;
    const struct caller *caller = receive->site.caller;
    struct wire_message message = {
        .type = attempt->is_matched ? WIRE_TENSOR_RE_REQUEST : WIRE_TENSOR_REQUEST,
        .request_index = receive->inbound.index,
        .number = receive->id,
        .key = {.name = receive->key.name, .step = receive->key.step},
        .user = bytes_of_string(caller->user),
    };
    if (!attempt->is_matched) {
        message.options = receive->options;
        message.selection = receive->selection;
        message.question = receive->question;
        if (!bytes_equal(receive->key.space, message.user))
            message.key.space = receive->key.space;
        if (!space_is_own(receive->key.space, message.user))
            message.groups = bytes_of_string(caller->groups);
    }
    attempt->is_open = receive->meta.dtype != DTYPE_NONE;
    attempt->expects_details &= attempt->is_open && !attempt->is_matched;
    if (attempt->is_open) {
        message.meta = &receive->meta;
        message.target = receive->inbound.target;
        message.capacity = receive->inbound.bytes;
        message.part_start = attempt->part_start;
        message.expects_details = attempt->expects_details;
    }
    receive->state = RECEIVE_ASKED;
    receive_enter(receive, attempt->is_matched ? PHASE_WIRE : PHASE_PUBLISH);
    attempt->has_asked = true;
    receive->asked_boot = receive->peer->boot;
    receive->rv->counters->re_requests_sent += attempt->is_matched;
    receive->rv->counters->parts_requested += receive->part != NULL;
    receive->rv->counters->tensor_requests_sent += !attempt->is_matched;
    peer_send(receive->peer, &message, false);
}

static void fail_unexposed(struct receive *receive, const struct error *error)
{
    struct obstacle obstacle = obstacle_of_refusal(error);
    if (receive->buffer->is_on_gpu)
        receive_give_way(receive, &obstacle);
    else
        receive_fail(receive, cause_of_error(error));
}

void receive_ask_for_part(struct receive *receive, uint64_t bytes)
{
    struct rv_peer *peer = receive->peer;
    struct error error;
    uint64_t start = receive->attempt.part_start = receive->attempt.arrived;
    bytes_free(&receive->inbound.target.scatter);
    free(receive->part);
    receive->part = NULL;
    receive->inbound = (struct inbound){.index = index_of(receive->id), .bytes = bytes};
    if (bytes < receive->bytes &&
        !(receive->part = range_list_slice(receive->buffer, start, bytes, &error))) {
        receive_fail(receive, cause_of_error(&error));
        return;
    }
    receive->inbound.ranges = receive->part ? receive->part : receive->buffer;
    enum exposure exposure =
        bytes ? peer->io->expose(peer->link, &receive->inbound, &error) : EXPOSURE_READY;
    if (exposure == EXPOSURE_PENDING) {
        receive->work = RECEIVE_EXPOSING;
        receive_enter(receive, PHASE_BUFFER);
    } else if (exposure == EXPOSURE_FAILED) {
        fail_unexposed(receive, &error);
    } else {
        send_request(receive);
    }
}

void rendezvous_on_exposed(struct rv_peer *peer, struct inbound *inbound, const struct error *error)
{
    (void)peer;
    struct receive *receive = CONTAINER_OF(inbound, struct receive, inbound);
    receive->work = RECEIVE_IDLE;
    if (receive->state != RECEIVE_UNSENT)
        receive_free_if_unused(receive);
    else if (error)
        fail_unexposed(receive, error);
    else
        send_request(receive);
}

/* Each receive keeps its own copy, so that one step's update cannot change another's buffer. */
static void guess_metadata(struct receive *receive)
{
    const struct read_options *options = &receive->options;
    bool had_details = false;
    receive->meta.dtype = DTYPE_NONE;
    receive->attempt.has_guessed = true;
    if (!mode_moves_bytes(options->mode))
        return;
    cache_find(receive->peer, receive->cache_key, &receive->meta, &had_details);
    if (receive->has_expectation)
        memcpy(&receive->meta, &receive->expected, tensor_meta_size(&receive->expected));
    receive->attempt.expects_details = had_details || receive->is_timed || options->newest ||
                                       options->checksum || options->mode == MODE_PEEK;
}

static uint64_t bytes_needed(const struct receive *receive)
{
    if (receive->meta.dtype == DTYPE_NONE || receive->meta.dead)
        return 0;
    return receive->selection ? receive->selection->bytes : receive->meta.bytes;
}

/* A guess may be far too large, and its receive may wait long, so guesses get little memory. */
static bool is_worth_allocating(const struct receive *receive)
{
    return receive->attempt.is_matched || receive->has_expectation ||
           receive->bytes <=
               MAX(GUESSED_BYTES_PER_CALLER / receive->site.caller->receive_count, SMALL_GUESS);
}

static void ask(struct receive *receive)
{
    if (!receive->attempt.has_guessed)
        guess_metadata(receive);
    uint64_t needed = receive->bytes = bytes_needed(receive);
    bool fits = needed <= receive->buffer->bytes;
    if (fits && receive->attempt.is_matched) {
        uint64_t admitted = admission_ask(receive);
        if (admitted || !needed)
            receive_ask_for_part(receive, admitted);
        else
            receive_enter(receive, PHASE_BUFFER);
    } else if (fits && admission_allows_early(receive, needed)) {
        receive_ask_for_part(receive, needed);
    } else if (!fits && receive->can_allocate && is_worth_allocating(receive)) {
        receive->awaits_offer = true;
        receive_enter(receive, PHASE_BUFFER);
        receive->rv->io->need_buffer(receive->site.caller, receive_tag(receive), &receive->meta,
                                     needed);
    } else if (receive->attempt.is_matched) {
        receive_fail_with(receive, STATUS_INVALID_ARGUMENT,
                          "size mismatch: %s needs %" PRIu64 " bytes, but the buffer has %" PRIu64,
                          tensor_meta_text(&receive->meta).text, needed, receive->buffer->bytes);
    } else {
        receive->meta.dtype = DTYPE_NONE;
        receive->bytes = 0;
        receive_ask_for_part(receive, 0);
    }
}

/* False if the receive has to wait, or has failed. */
static bool choose_peer(struct receive *receive)
{
    struct rv_peer *peer = receive->route->peer;
    if (!peer || !peer->io)
        return false;
    if (receive->required_boot && receive->required_boot != peer->boot) {
        receive_fail_with(receive, STATUS_NOT_FOUND,
                          "the reference is stale or leads to the wrong daemon: %s answers at its "
                          "address, but did not make it. Either its maker was restarted, which "
                          "emptied its table, or its maker is on another host and needs a "
                          "daemon.listen or daemon.advertise that this host can reach",
                          peer->name);
        return false;
    }
    if (receive->asked_boot && receive->asked_boot != peer->boot) {
        receive_fail_with(receive, STATUS_UNAVAILABLE, "%s has restarted, which emptied its table",
                          peer->name);
        return false;
    }
    struct error error;
    if (mode_is_question(receive->options.mode) && !peer_is_self(peer) &&
        !peer_feature_check(peer->features,
                            receive->options.mode == MODE_ASK ? PEER_FEATURE_INSIGHT
                                                              : PEER_FEATURE_WATCH,
                            peer->name, &error)) {
        receive_fail(receive, cause_of_error(&error));
        return false;
    }
    receive_attach(receive, peer);
    return true;
}

void receive_proceed(struct receive *receive)
{
    receive_catch_up(receive);
    if (receive->has_lost_link && receive->state <= RECEIVE_ASKED) {
        receive_fail_with(receive, STATUS_UNAVAILABLE, "lost the link to %s: %s",
                          receive->peer->name, receive->peer->loss->message);
        return;
    }
    if (receive->state != RECEIVE_UNSENT || receive->work != RECEIVE_IDLE ||
        receive->awaits_offer || receive->permit.state != PERMIT_NONE ||
        receive->site.caller->gone_at)
        return;
    if ((receive->attempt.has_asked || choose_peer(receive)) && !receive_gives_way(receive))
        ask(receive);
}

void rendezvous_offer(struct rendezvous *rv, struct caller *caller, uint64_t tag,
                      struct range_list *buffer)
{
    struct receive *receive = receive_in_caller(ordered_find(&caller->receives, 0, tag));
    if (!receive || receive->state != RECEIVE_UNSENT || !receive->awaits_offer) {
        rv->io->free_ranges(buffer);
        return;
    }
    rv->io->free_ranges(receive->buffer);
    receive->buffer = buffer;
    struct error error;
    if (!bookkeeping_charge(caller->account, &receive->charged, range_list_footprint(buffer),
                            &error)) {
        receive_fail(receive, cause_of_error(&error));
        return;
    }
    receive->awaits_offer = false;
    receive_proceed(receive);
}

/* A question pays for its answer in advance, which bounds what waits in links. */
static size_t footprint_of(const struct receive_request *request)
{
    enum read_mode mode = request->options.mode;
    size_t answer = mode_takes_prefix(mode) ? LISTING_BYTES_MAX : NEWS_BYTES_MAX;
    return range_list_footprint(request->buffer) + range_list_footprint(request->selection) +
           request->question.size + (mode_is_question(mode) ? answer : 0);
}

static bool check_request(struct rendezvous *rv, const struct call *call,
                          const struct receive_request *request, struct error *error)
{
    if (ordered_find(&call->site.caller->receives, 0, call->tag))
        return error_set(error, STATUS_INVALID_ARGUMENT, "the request's id is in use");
    if (request->options.newest && request->options.publication)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a reference names one step, so it cannot ask for the newest");
    if (request->question.size > QUESTION_BYTES_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the question is too long");
    const struct account *account = call->site.caller->account;
    const struct limit_settings *limits = &rv->settings->limits;
    struct limit_use use = {"receives", limits->receives, rv->counters->receives,
                            account->receives};
    return tensor_key_check(&call->key, mode_takes_prefix(request->options.mode), error) &&
           share_check(limits, use, error) && route_check_share(request->route, account, error) &&
           bookkeeping_check(account, footprint_of(request), error);
}

struct receive *receive_new(struct rendezvous *rv, const struct call *call,
                            const struct receive_request *request, uint64_t id)
{
    struct caller *caller = call->site.caller;
    struct tensor_key key = call->key;
    if (key.space.size == 0)
        key.space = bytes_of_string(call->site.caller->user);
    struct receive *receive =
        spares_take(&rv->spare_receives, record_size(&key, request->question));
    if (!receive)
        return NULL;
    memset(receive, 0, offsetof(struct receive, meta.dims));
    bookkeeping_add(caller->account, &receive->charged, footprint_of(request));
    uint8_t *space = (uint8_t *)(receive + 1);
    uint8_t *name = mempcpy(space, key.space.data, key.space.size);
    if (key.name.size)
        memcpy(name, key.name.data, key.name.size);
    if (request->question.size)
        receive->question = (struct bytes){
            memcpy(name + key.name.size, request->question.data, request->question.size),
            request->question.size};
    receive->key = (struct tensor_key){{space, key.space.size}, {name, key.name.size}, key.step};
    receive->cache_key = cache_key(rv, call->site.caller->user, &key);
    receive->rv = rv;
    receive->since = receive->phase_since = now(rv);
    receive->is_patient = request->is_patient || mode_takes_prefix(request->options.mode);
    receive->is_timed = request->is_timed;
    caller->has_transferred |= !mode_takes_prefix(request->options.mode);
    receive->site = site_hold(call->site);
    receive->options = request->options;
    receive->required_boot = request->boot;
    receive->buffer = request->buffer;
    receive->selection = request->selection;
    receive->can_allocate = request->can_allocate;
    receive->fail_fast = request->fail_fast;
    receive->confirm_later = request->confirm_later;
    receive->counts_at_close = request->confirm_later && request->confirm_lazily;
    receive->is_low_priority = request->is_low_priority;
    receive->waits_for_peer = request->waits_for_peer;
    receive->step = key.step;
    receive->publication = request->options.publication;
    receive->has_expectation = request->expected != NULL;
    if (request->expected)
        memcpy(&receive->expected, request->expected, tensor_meta_size(request->expected));

    receive->id = id;
    while (!ordered_insert(&rv->receives, &receive->by_index, 0, index_of(receive->id)))
        receive->id = ++rv->last_receive;
    ordered_insert(&caller->receives, &receive->in_caller, 0, call->tag);
    if (request->route)
        route_add(request->route, receive);
    rv->counters->receives++;
    caller->receive_count++;
    caller->account->receives++;
    return receive;
}

bool rendezvous_receive(struct rendezvous *rv, const struct call *call,
                        const struct receive_request *request, struct error *error)
{
    bool is_valid = check_request(rv, call, request, error);
    struct receive *receive = is_valid ? receive_new(rv, call, request, ++rv->last_receive) : NULL;
    if (!receive) {
        rv->io->free_ranges(request->buffer);
        free(request->selection);
        return is_valid ? error_no_memory(error) : false;
    }
    int64_t timeout = request->timeout ? request->timeout : rv->settings->timeouts.receive;
    receive_set_deadline(receive, receive->since + timeout);
    receive_proceed(receive);
    return true;
}
