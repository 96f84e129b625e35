#include "daemon/rendezvous/serve.h"

#include "common/dtype.h"
#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/staging.h"

#include <stdlib.h>

#define REQUEST_INDEX_END WIRE_IMMEDIATE_ACK

const char *serve_phase(const struct serve *serve)
{
    if (serve->state == SERVE_PARKED)
        return "waiting for the publish";
    if (serve->state == SERVE_FAILED)
        return serve->has_written ? "sending the content" : "waiting for the publish";
    if (staging_awaits_lender(serve))
        return "waiting for the lender's GPU";
    if (serve->work != SERVE_IDLE)
        return serve->work == SERVE_WRITING ? "sending the content" : "computing the checksum";
    return serve->has_written || !mode_moves_bytes(serve->options.mode)
               ? "waiting for the reader to confirm"
               : "waiting for the reader's buffer";
}

static void return_claim(struct serve *serve)
{
    if (serve->has_claim) {
        serve->has_claim = false;
        publication_return_share(serve->rv, serve->publication);
    }
}

static void let_go(struct serve *serve)
{
    if (serve->publication)
        publication_remove_holder(serve->rv, serve);
}

static void destroy(struct serve *serve)
{
    struct rendezvous *rv = serve->rv;
    if (serve->peer)
        ordered_remove(&serve->peer->serves, &serve->in_peer);
    let_go(serve);
    cause_unref(serve->cause);
    name_unref(rv, serve->name);
    bookkeeping_refund(serve->account, &serve->charged);
    free(serve->selection);
    bytes_free(&serve->outbound.target.scatter);
    bytes_free(&serve->target.scatter);
    free(serve->part);
    rv->counters->parked_requests--;
    serve->account->parked_requests--;
    account_unref(serve->account);
    spares_put(&rv->spare_serves, serve, sizeof(*serve));
}

static void send_settled(struct rv_peer *peer, uint64_t id, uint64_t posted, const char *account,
                         const struct site *site, enum stack_role role, struct bytes origin)
{
    struct wire_message message = {
        .type = WIRE_SETTLED,
        .number = id,
        .posted = posted,
        .text = bytes_of_string(account),
        .stack = site_describe(peer->rv, site, role, origin, peer),
    };
    peer_send(peer, &message, false);
    bytes_free(&message.stack);
}

void serve_advance(struct serve *serve)
{
    if (serve->work != SERVE_IDLE || serve->staging)
        return;
    if (serve->state == SERVE_MATCHED && serve->owes_answer) {
        serve_answer(serve);
    } else if (serve->state == SERVE_FAILED) {
        if (serve->owes_error)
            serve_send_error(serve);
        let_go(serve);
    } else if (serve->state == SERVE_SETTLED) {
        if (serve->owes_settled)
            send_settled(serve->peer, serve_id(serve), serve_posted(serve),
                         "it was sending the content", &serve->publication->site, ROLE_PUBLISHED,
                         NO_ORIGIN);
        destroy(serve);
    }
}

void serve_abandon_digest(struct serve *serve)
{
    serve->rv->abandoned_digests += serve->work == SERVE_DIGESTING && !serve->digest.is_abandoned;
    serve->digest.is_abandoned = true;
}

static void stop(struct serve *serve, enum serve_state state)
{
    bool was_sending =
        serve->state == SERVE_MATCHED && serve->work == SERVE_WRITING && !serve->staging;
    if (serve->staging)
        staging_stop(serve, false);
    if (serve->state == SERVE_MATCHED)
        serve->peer->moving -= mode_moves_bytes(serve->options.mode);
    serve_abandon_digest(serve);
    serve_unpark(serve);
    serve->state = state;
    if (was_sending)
        serve->peer->io->stop_write(serve->peer->link, &serve->outbound);
    return_claim(serve);
}

void serve_fail(struct serve *serve, struct cause *cause)
{
    serve->cause = cause_ref(cause);
    stop(serve, SERVE_FAILED);
    serve_advance(serve);
}

void serve_fail_with(struct serve *serve, const struct error *error)
{
    struct cause *cause =
        cause_new(error->status, serve->publication ? &serve->publication->site : NULL,
                  ROLE_PUBLISHED, bytes_of_string(error->message));
    serve_fail(serve, cause);
    cause_unref(cause);
}

void serve_dismiss(struct serve *serve)
{
    stop(serve, SERVE_SETTLED);
    serve_advance(serve);
}

void serve_revoke(struct serve *serve)
{
    /* A mapping cannot be taken back, so the release waits for its end. */
    if (serve_catch_up(serve) && serve->state == SERVE_MATCHED && serve->options.mode != MODE_MAP)
        serve_fail(serve, serve->publication->revocation);
}

static bool take_request(struct serve *serve, const struct wire_message *message,
                         struct error *error)
{
    serve->owes_answer = true;
    serve->owes_error = true;
    serve->is_re_request = message->type == WIRE_TENSOR_RE_REQUEST;
    serve->expects_details = message->expects_details;
    serve->index = (uint32_t)message->request_index;
    serve->part_start = serve->is_re_request ? message->part_start : 0;
    serve->capacity = message->capacity;
    serve->offered.dtype = DTYPE_NONE;
    if (message->meta)
        memcpy(&serve->offered, message->meta, tensor_meta_size(message->meta));

    struct wire_target *target = &serve->target;
    bytes_free(&target->scatter);
    *target = (struct wire_target){message->target.remote_addr, message->target.rkey, {0}};
    struct bytes scatter = message->target.scatter;
    if (scatter.size == 0)
        return true;
    if (!bookkeeping_charge(serve->account, &serve->charged, scatter.size, error))
        return false;
    target->scatter = bytes_copy(scatter);
    return target->scatter.size || error_no_memory(error);
}

static bool take_key(struct serve *serve, const struct wire_message *message, struct error *error)
{
    struct rendezvous *rv = serve->rv;
    struct tensor_key key = message->key;
    bool is_admitted = key_admit(rv->settings, &key, mode_takes_prefix(serve->options.mode),
                                 message->user, message->groups, error);
    /* The name of a denied read is held too, for its report. */
    if (!is_admitted && error->status != STATUS_PERMISSION_DENIED)
        return false;
    serve->name = name_hold(rv, &key);
    if (!serve->name)
        return error_no_memory(error);
    if (!is_admitted || !message->selection)
        return is_admitted;
    return bookkeeping_charge(serve->account, &serve->charged,
                              range_list_footprint(message->selection), error) &&
           (serve->selection = range_list_copy(message->selection, error));
}

struct serve *serve_new(struct rv_peer *peer, uint64_t id, struct bytes user)
{
    struct rendezvous *rv = peer->rv;
    struct serve *serve = spares_take(&rv->spare_serves, sizeof(*serve));
    struct account *account = serve ? account_hold(rv, user) : NULL;
    if (!account) {
        free(serve);
        return NULL;
    }
    memset(serve, 0, offsetof(struct serve, offered.dims));
    serve->rv = rv;
    serve->peer = peer;
    serve->account = account;
    serve->epoch = peer->epoch;
    serve->since = now(rv);
    ordered_insert(&peer->serves, &serve->in_peer, 0, id);
    rv->counters->parked_requests++;
    account->parked_requests++;
    return serve;
}

static struct serve *accept_request(struct rv_peer *peer, const struct wire_message *message,
                                    struct error *error)
{
    struct rendezvous *rv = peer->rv;
    const struct limit_settings *limits = &rv->settings->limits;
    const struct account *account = account_find(rv, message->user);
    struct limit_use use = {"parked_requests", limits->parked_requests,
                            rv->counters->parked_requests, account ? account->parked_requests : 0};
    if (!share_check(limits, use, error))
        return NULL;
    struct serve *serve = serve_new(peer, message->number, message->user);
    if (!serve) {
        error_no_memory(error);
        return NULL;
    }
    serve->step = message->key.step;
    serve->options = message->options;
    return serve;
}

struct serve *serve_find(struct rv_peer *peer, uint64_t id)
{
    struct serve *serve = serve_in_peer(ordered_find(&peer->serves, 0, id));
    if (!serve || serve_catch_up(serve))
        return serve;
    return serve_in_peer(ordered_find(&peer->serves, 0, id));
}

/* For a request that there is no room even to remember. */
static void turn_away(struct rv_peer *peer, const struct wire_message *request, struct error *why)
{
    error_prefix(why, "%s", peer->rv->settings->name);
    struct wire_message message = {
        .type = WIRE_ERROR_STATUS,
        .request_index = request->request_index,
        .number = request->number,
        .key = request->key,
        .code = (int32_t)why->status,
        .text = bytes_of_string(why->message),
    };
    peer->rv->counters->error_statuses_sent++;
    peer_send(peer, &message, false);
}

/* The reader asks again for content that went down with a path. */
static bool is_repeat(const struct serve *serve, const struct wire_message *message)
{
    return message->type == WIRE_TENSOR_RE_REQUEST && message->part_start < serve->part_end;
}

static bool request_is_in_order(const struct serve *serve, const struct wire_message *message)
{
    if (message->request_index >= REQUEST_INDEX_END || message->user.size == 0 ||
        message->user.size > TENSOR_SPACE_MAX)
        return false;
    if (!serve)
        return message->type == WIRE_TENSOR_REQUEST;
    bool is_re_request = message->type == WIRE_TENSOR_RE_REQUEST;
    if (serve->state == SERVE_FAILED)
        return is_re_request || serve->work != SERVE_WRITING;
    if (serve->state != SERVE_MATCHED || serve->owes_answer)
        return false;
    return !serve->has_written || is_repeat(serve, message) ||
           (is_re_request && message->part_start == serve->part_end &&
            serve->part_end < serve_content_bytes(serve));
}

void serve_on_request(struct rv_peer *peer, const struct wire_message *message)
{
    struct serve *serve = serve_find(peer, message->number);
    if (!request_is_in_order(serve, message)) {
        peer_reset(peer, STATUS_INTERNAL, "it sent a %s that is malformed or out of order",
                   wire_type_name(message->type));
        return;
    }
    /* It crossed the ERROR_STATUS that answers it. A repeat may follow a write that seemed whole,
     * after which a failure sent none. */
    if (serve && serve->state == SERVE_FAILED && message->type == WIRE_TENSOR_RE_REQUEST &&
        !is_repeat(serve, message))
        return;

    struct error error;
    bool is_new = !serve;
    if (is_new && !(serve = accept_request(peer, message, &error))) {
        turn_away(peer, message, &error);
        return;
    }
    bool is_fit =
        take_request(serve, message, &error) && (!is_new || take_key(serve, message, &error));
    if (!is_fit && serve->state != SERVE_FAILED)
        serve_fail_with(serve, &error);
    else if (is_new && mode_is_question(serve->options.mode))
        watch_start(serve, message->question);
    else if (is_new)
        serve_match(serve);
    else
        serve_advance(serve);
}

void serve_explain(struct serve *serve, struct bytes groups, struct diagnosis *diagnosis)
{
    diagnosis->origin = NO_ORIGIN;
    if (serve->state == SERVE_PARKED) {
        diagnose(serve, groups, diagnosis);
    } else if (serve->state == SERVE_FAILED) {
        error_set(&diagnosis->account, serve->cause->status, "%s", serve->cause->message);
        diagnosis->site = &serve->cause->site;
        diagnosis->role = serve->cause->role;
        diagnosis->origin = serve->cause->origin;
    } else {
        error_set(&diagnosis->account, STATUS_OK, "it is published as %s, and the sender was %s",
                  tensor_meta_text(&serve->publication->meta).text, serve_phase(serve));
        diagnosis->site = &serve->publication->site;
        diagnosis->role = ROLE_PUBLISHED;
    }
}

static void report(struct serve *serve, const struct diagnosis *diagnosis, enum status status,
                   struct bytes message, struct bytes reader_stack)
{
    struct rendezvous *rv = serve->rv;
    /* On one host, the reader's own report has both halves. */
    if (peer_is_self(serve->peer) ||
        is_plain_no(&serve->options, status, diagnosis->account.message))
        return;
    const struct caller *producer = diagnosis->site ? diagnosis->site->caller : NULL;
    struct bytes account = bytes_of_string(diagnosis->account.message);
    struct failure failure = {
        .status = status,
        .message = message.size ? message : account,
        .peer_view = message.size ? account : (struct bytes){0},
        .key = serve->name ? name_key(serve->name, serve->step)
                           : (struct tensor_key){.step = serve->step},
        .meta = serve->publication ? &serve->publication->meta : NULL,
        .source = rv->settings->name,
        .destination = serve->peer->name,
        .transport = serve->peer->transport,
        .phase = serve_phase(serve),
        .waited = now(rv) - serve->since,
        .reader = serve->account->name,
        .producer = bytes_of_string(producer ? producer->user : NULL),
        .reader_stack = reader_stack,
        .producer_stack =
            site_describe(rv, diagnosis->site, diagnosis->role, diagnosis->origin, NULL),
    };
    rv->io->report(rv->host, &failure);
    bytes_free(&failure.producer_stack);
}

static void settle_failure(struct serve *serve, const struct wire_message *message)
{
    struct diagnosis diagnosis;
    serve_explain(serve, message->groups, &diagnosis);
    if (!message->wants_staging)
        report(serve, &diagnosis, status_of_failure(message->code), message->text, message->stack);
    /* How much was posted is known only once the write has stopped. */
    serve->owes_settled =
        message->wants_answer && serve->work == SERVE_WRITING && !staging_awaits_lender(serve);
    if (message->wants_answer && !serve->owes_settled)
        send_settled(serve->peer, serve_id(serve), serve_posted(serve), diagnosis.account.message,
                     diagnosis.site, diagnosis.role, diagnosis.origin);
}

void serve_on_settle(struct rv_peer *peer, const struct wire_message *message)
{
    struct serve *serve = serve_find(peer, message->number);
    if (!serve && message->wants_answer)
        send_settled(peer, message->number, 0, NULL, NULL, ROLE_PUBLISHED, NO_ORIGIN);
    if (!serve || serve->state == SERVE_SETTLED)
        return;

    bool is_silent = mode_is_question(serve->options.mode) && !message->wants_answer;
    if (message->code != STATUS_OK && !is_silent) {
        settle_failure(serve, message);
    } else if (serve->has_claim) {
        serve->has_claim = false;
        publication_use_share(serve->rv, serve->publication, serve->options.mode != MODE_DECLINE,
                              account_name(serve->account), peer->name);
    }
    serve_dismiss(serve);
}

static void lapse(struct serve *serve)
{
    if (serve->state != SERVE_SETTLED) {
        struct diagnosis diagnosis;
        serve_explain(serve, (struct bytes){0}, &diagnosis);
        report(serve, &diagnosis, STATUS_UNAVAILABLE, bytes_of_string(serve->peer->lapse_reason),
               (struct bytes){0});
        stop(serve, SERVE_SETTLED);
    }
    ordered_remove(&serve->peer->serves, &serve->in_peer);
    serve->peer = NULL;
}

bool serve_catch_up(struct serve *serve)
{
    struct rv_peer *peer = serve->peer;
    if (!peer || serve->epoch == peer->epoch)
        return true;
    bool has_lapsed = serve->epoch < peer->lapse_epoch;
    serve->epoch = peer->epoch;
    if (serve->staging)
        staging_stop(serve, true);
    serve->owes_answer = serve->owes_error = serve->owes_settled = serve->has_written = false;
    serve->outbound.posted = serve->posted_earlier = serve->part_end = 0;
    if (serve->work == SERVE_WRITING)
        serve->work = SERVE_IDLE;
    if (serve->state == SERVE_PARKED)
        stop(serve, SERVE_SETTLED);
    if (has_lapsed)
        lapse(serve);
    bool lives = serve->state != SERVE_SETTLED;
    serve_advance(serve);
    return lives;
}
