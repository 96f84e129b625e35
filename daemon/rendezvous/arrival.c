/* What a reader does with the sender's answers. */
#include "common/dtype.h"
#include "common/text.h"
#include "daemon/rendezvous/cache.h"
#include "daemon/rendezvous/receive.h"

#include <inttypes.h>

#define ACCOUNT_MAX (2 * KIB)
#define STACK_MAX (64 * KIB)

static void compare_checksum(struct receive *receive)
{
    if (receive->digest.value == receive->checksum)
        receive_succeed(receive);
    else
        receive_fail_with(receive, STATUS_DATA_LOSS,
                          "checksum mismatch: the sender has %016" PRIx64 " and the buffer "
                          "%016" PRIx64 "; was lent memory changed before its release?",
                          receive->checksum, receive->digest.value);
}

static void finish_digest(struct digest *digest)
{
    struct receive *receive = CONTAINER_OF(digest, struct receive, digest);
    receive->work = RECEIVE_IDLE;
    if (receive->state == RECEIVE_CHECKED)
        compare_checksum(receive);
    else
        receive_free_if_unused(receive);
}

static uint64_t missing_from_part(const struct receive *receive)
{
    return receive->attempt.part_start + receive->inbound.bytes - receive->attempt.arrived;
}

/* The sender still holds the tensor, and sends any part of it on request. */
static void forget_part(struct receive *receive)
{
    struct link_attempt *attempt = &receive->attempt;
    attempt->repeated += attempt->arrived - attempt->part_start;
    attempt->arrived = attempt->part_start;
    attempt->is_matched = attempt->sender_sends_parts = true;
    receive->rv->counters->parts_repeated++;
}

static void complete_if_whole(struct receive *receive)
{
    struct link_attempt *attempt = &receive->attempt;
    if (!attempt->has_content || missing_from_part(receive) || attempt->expects_details)
        return;
    attempt->is_open = false;
    if (receive->inbound.has_lost_content)
        forget_part(receive);
    if (attempt->arrived < receive->bytes) {
        receive->state = RECEIVE_UNSENT;
        receive_proceed(receive);
        return;
    }
    if (!receive->has_checksum) {
        receive_succeed(receive);
        return;
    }
    receive->state = RECEIVE_CHECKED;
    receive->digest = (struct digest){
        .source.layout = receive->buffer,
        .bytes = receive->bytes,
        .finish = finish_digest,
    };
    enum digest_start start = receive->rv->io->digest(receive->rv->host, &receive->digest);
    if (start == DIGEST_PENDING)
        receive->work = RECEIVE_DIGESTING;
    else if (start == DIGEST_READY)
        compare_checksum(receive);
    else
        receive_fail_with(receive, STATUS_RESOURCE_EXHAUSTED, "no memory to verify the checksum");
}

struct inbound *rendezvous_find_inbound(struct rv_peer *peer, uint32_t index)
{
    struct receive *receive = receive_find_by_index(peer, index);
    if (!receive || !receive->attempt.is_open)
        return NULL;
    receive_enter(receive, PHASE_WIRE);
    return &receive->inbound;
}

void rendezvous_on_content(struct rv_peer *peer, uint32_t index, uint64_t bytes)
{
    if (peer->is_resetting)
        return;
    struct receive *receive = receive_find_by_index(peer, index);
    if (!receive || !receive->attempt.is_open || bytes > missing_from_part(receive)) {
        peer_reset(peer, STATUS_INTERNAL,
                   "it sent %" PRIu64 " bytes that request %" PRIu32 " has no room for", bytes,
                   index);
        return;
    }
    receive->attempt.has_content = true;
    receive_enter(receive, PHASE_WIRE);
    peer->inquired_at = 0;
    receive->attempt.arrived += bytes;
    admission_on_content(receive, missing_from_part(receive) == 0);
    if (receive->state == RECEIVE_ENDING) {
        receive_end_if_quiet(receive);
        return;
    }
    if (receive->inbound.has_discarded_content) {
        struct obstacle obstacle = {.reason = STAGED_TCP};
        error_set(&obstacle.why, STATUS_OK, "%s cannot register the tensor, and sends it by TCP",
                  peer->name);
        receive_give_way(receive, &obstacle);
        return;
    }
    receive_set_moving(receive, true);
    complete_if_whole(receive);
}

static bool update_is_in_order(const struct receive *receive, const struct wire_message *message)
{
    const struct link_attempt *attempt = &receive->attempt;
    if (!message->meta || attempt->is_matched)
        return false;
    if (message->content_follows)
        return attempt->expects_details && tensor_meta_equal(message->meta, &receive->meta);
    return !attempt->has_content && !receive->inbound.admitted;
}

static void take_details(struct receive *receive, const struct wire_message *message)
{
    receive->step = message->key.step;
    receive->publication = message->publication;
    receive->has_checksum = message->has_checksum;
    receive->checksum = message->checksum;
    receive->snapshot_time = message->snapshot_time;
    receive_enter(receive, message->content_follows ? PHASE_WIRE : PHASE_BUFFER);
    bytes_free(&receive->user_data);
    receive->user_data = bytes_copy(message->user_data);
    memcpy(&receive->meta, message->meta, tensor_meta_size(message->meta));
    receive->attempt.expects_details = false;
    if (!message->content_follows) {
        receive->attempt.is_open = false;
        receive->attempt.is_matched = true;
        receive->attempt.sender_sends_parts = message->sends_parts;
        receive->state = RECEIVE_UNSENT;
        admission_leave(receive);
        receive_set_moving(receive, true);
    }
    /* The cache predicts the next step: not from a dead one, nor from a checksum that we asked for.
     */
    bool has_details =
        message->user_data.size || (message->has_checksum && !receive->options.checksum);
    if (!message->meta->dead)
        cache_store(receive->peer, receive->cache_key, message->meta, has_details);
}

static void take_news(struct receive *receive, const struct wire_message *message)
{
    receive->meta = (struct tensor_meta){.dtype = DTYPE_UINT8, .rank = 1};
    receive->user_data =
        message->news.size <= LISTING_BYTES_MAX ? bytes_copy(message->news) : (struct bytes){0};
    if (receive->user_data.size == message->news.size)
        receive_succeed(receive);
    else
        receive_fail_with(receive, STATUS_RESOURCE_EXHAUSTED, "there is no room for the answer");
}

void receive_on_update(struct rv_peer *peer, const struct wire_message *message)
{
    struct receive *receive = receive_find(peer, message->number);
    if (!receive || receive->state != RECEIVE_ASKED)
        return;
    if (!update_is_in_order(receive, message)) {
        peer_reset(peer, STATUS_INTERNAL, "it sent a META_DATA_UPDATE that fits no request");
        return;
    }
    if (mode_is_question(receive->options.mode)) {
        take_news(receive, message);
        return;
    }
    take_details(receive, message);
    if (receive_gives_way(receive))
        return;

    const struct tensor_meta *meta = &receive->meta;
    if (receive->user_data.size != message->user_data.size)
        receive_fail_with(receive, STATUS_RESOURCE_EXHAUSTED,
                          "no memory for the tensor's metadata");
    else if (message->content_follows)
        complete_if_whole(receive);
    else if (receive->has_expectation && !meta->dead &&
             !tensor_meta_equal(meta, &receive->expected))
        receive_fail_with(receive, STATUS_INVALID_ARGUMENT,
                          "%s mismatch: the tensor is %s, but the buffer is %s",
                          meta->dtype == receive->expected.dtype ? "shape" : "dtype",
                          tensor_meta_text(meta).text, tensor_meta_text(&receive->expected).text);
    else if (mode_moves_bytes(receive->options.mode))
        receive_proceed(receive);
    else
        receive_succeed(receive);
}

static void take_final_count(struct receive *receive, const struct wire_message *message)
{
    receive->attempt.knows_posted = true;
    receive->attempt.posted = message->posted;
    if (message->stack.size <= STACK_MAX && !receive->sender_stack.size)
        receive->sender_stack = bytes_copy(message->stack);
}

void receive_on_error(struct rv_peer *peer, const struct wire_message *message)
{
    /* A receive that has cancelled waits for SETTLED instead. One that has all its content does not
     * fail for what happens to the tensor afterwards. */
    struct receive *receive = receive_find(peer, message->number);
    if (!receive || receive->state > RECEIVE_ASKED)
        return;
    take_final_count(receive, message);
    if (message->meta) {
        memcpy(&receive->meta, message->meta, tensor_meta_size(message->meta));
        receive->attempt.is_matched = true;
    }
    receive->was_failed_by_sender = true;
    receive_fail(receive,
                 cause_new(status_of_failure(message->code), NULL, ROLE_FAILED, message->text));
}

void receive_on_settled(struct rv_peer *peer, const struct wire_message *message)
{
    struct receive *receive = receive_find(peer, message->number);
    if (!receive || receive->state != RECEIVE_ENDING || receive->attempt.knows_posted)
        return;
    take_final_count(receive, message);
    receive->sender_account =
        bytes_copy(text_shorten(message->text, ACCOUNT_MAX, (uint8_t[ACCOUNT_MAX]){0}));
    receive_end_if_quiet(receive);
}
