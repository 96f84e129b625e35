/* What a sender says to a request: content, META_DATA_UPDATE or ERROR_STATUS. */
#include "daemon/rendezvous/direct.h"
#include "daemon/rendezvous/staging.h"

#include <stdlib.h>

uint64_t serve_content_bytes(const struct serve *serve)
{
    const struct tensor_meta *meta = &serve->publication->meta;
    return serve->selection && !meta->dead ? serve->selection->bytes : meta->bytes;
}

static bool wants_checksum(const struct serve *serve)
{
    return mode_moves_bytes(serve->options.mode) && serve_content_bytes(serve) &&
           (serve->options.checksum || serve->publication->has_checksum);
}

/* Whether the reader needs more than the content, which only META_DATA_UPDATE can tell it. */
static bool has_details(const struct serve *serve)
{
    return serve->publication->user_data.size || wants_checksum(serve) || serve->options.newest ||
           serve->options.mode != MODE_READ;
}

static bool reads_gpu(const struct serve *serve)
{
    return serve->publication->gpu && mode_moves_bytes(serve->options.mode) &&
           serve_content_bytes(serve);
}

static bool computes_checksum(const struct serve *serve)
{
    return wants_checksum(serve) && (!serve->publication->has_checksum || serve->selection);
}

/* Sets is_staged if it is plain already that the daemon cannot send from the ranges. */
static bool choose_way_from_gpu(struct serve *serve, struct error *error)
{
    struct obstacle obstacle;
    if (serve->is_staged)
        return true;
    if (serve->ranges->count) {
        serve->is_staged = serve->ranges->is_on_gpu &&
                           !direct_may_work(serve->peer, computes_checksum(serve), &obstacle);
        return !serve->is_staged || direct_give_way(serve->rv, &obstacle, error);
    }
    serve->is_staged = true;
    /* Otherwise only the lender knows why, and has said so. */
    if (serve->rv->settings->gpu.direct == GPU_DIRECT_NO)
        serve->rv->io->staged(serve->rv->host, STAGED_SWITCHED_OFF, "gpu.direct = no");
    return true;
}

static void finish_digest(struct digest *digest)
{
    struct serve *serve = CONTAINER_OF(digest, struct serve, digest);
    serve->work = SERVE_IDLE;
    serve->has_digest = true;
    serve->rv->abandoned_digests -= digest->is_abandoned;
    if (serve_catch_up(serve))
        serve_advance(serve);
}

/* Sets has_digest if the checksum is there on return. */
static bool start_digest(struct serve *serve, struct error *error)
{
    const struct publication *publication = serve->publication;
    serve->digest = (struct digest){
        .source = {.layout = serve->ranges, .selection = serve->selection},
        .bytes = serve_content_bytes(serve),
        .value = publication->checksum,
        .finish = finish_digest,
    };
    enum digest_start start = DIGEST_READY;
    if (computes_checksum(serve) && serve->is_staged)
        start = staging_start(serve, SERVE_DIGESTING, error) ? DIGEST_PENDING : DIGEST_NO_MEMORY;
    else if (computes_checksum(serve))
        start = serve->rv->io->digest(serve->rv->host, &serve->digest);
    serve->has_digest = start == DIGEST_READY;
    if (start == DIGEST_PENDING)
        serve->work = SERVE_DIGESTING;
    return start != DIGEST_NO_MEMORY || error_no_memory(error);
}

static void send_update(struct serve *serve, bool content_follows)
{
    const struct publication *publication = serve->publication;
    struct wire_message message = {
        .type = WIRE_META_DATA_UPDATE,
        .request_index = serve->index,
        .number = serve_id(serve),
        .key.step = publication->step,
        .meta = &publication->meta,
        .content_follows = content_follows,
        .sends_parts = !content_follows,
        .has_checksum = serve->has_digest,
        .checksum = serve->has_digest ? serve->digest.value : 0,
        .publication = publication->number,
        .user_data = publication->user_data,
        .snapshot_time = publication->snapshot_time,
    };
    serve->rv->counters->meta_data_updates_sent++;
    peer_send(serve->peer, &message, false);
}

struct range_list *serve_select(const struct serve *serve, uint64_t start, uint64_t bytes,
                                struct error *error)
{
    if (serve->selection)
        return range_list_slice(serve->selection, start, bytes, error);
    struct range_list *part = range_list_new(1, 0, error);
    struct range range = {.offset = start, .length = bytes, .count = 1};
    if (part)
        range_list_add(part, &range, UINT64_MAX, error);
    return part;
}

/* After the channel has refused the write with `error`. */
static bool stage_instead(struct serve *serve, struct error *error)
{
    if (!serve->ranges->is_on_gpu || serve->is_staged || serve->outbound.posted)
        return false;
    struct obstacle obstacle = obstacle_of_refusal(error);
    serve->is_staged = true;
    return direct_give_way(serve->rv, &obstacle, error) &&
           staging_start(serve, SERVE_WRITING, error);
}

static bool start_write(struct serve *serve, struct error *error)
{
    free(serve->part);
    serve->part = NULL;
    if (serve->capacity < serve_content_bytes(serve) &&
        !(serve->part = serve_select(serve, serve->part_start, serve->capacity, error)))
        return false;
    struct outbound *outbound = &serve->outbound;
    serve->posted_earlier += outbound->posted;
    serve->part_end = serve->part_start + serve->capacity;
    bytes_free(&outbound->target.scatter);
    *outbound = (struct outbound){
        .index = serve->index,
        .layout = serve->ranges,
        .selection = serve->part ? serve->part : serve->selection,
        .bytes = serve->capacity,
        .target = serve->target,
    };
    serve->target.scatter = (struct bytes){0};
    bool has_started = serve->is_staged
                           ? staging_start(serve, SERVE_WRITING, error)
                           : serve->peer->io->write(serve->peer->link, outbound, error) ||
                                 stage_instead(serve, error);
    if (!has_started)
        return false;
    if (!serve->has_written && serve->account->recorders)
        serve->writing_since = now(serve->rv);
    serve->work = SERVE_WRITING;
    serve->has_written = true;
    serve->rv->counters->content_writes += serve->part_start == 0;
    return true;
}

static bool answer(struct serve *serve, struct error *error)
{
    if (reads_gpu(serve) && serve->publication->gpu->is_busy)
        return staging_await_gpu(serve, error);
    if (reads_gpu(serve) && !choose_way_from_gpu(serve, error))
        return false;
    if (wants_checksum(serve) && !serve->has_digest && !start_digest(serve, error))
        return false;
    if (serve->work == SERVE_DIGESTING)
        return true;

    serve->owes_answer = false;
    uint64_t bytes = serve_content_bytes(serve);
    bool meta_fits = mode_moves_bytes(serve->options.mode) &&
                     tensor_meta_equal(&serve->offered, &serve->publication->meta);
    bool buffer_fits = meta_fits && serve->capacity == bytes;
    bool part_fits = meta_fits && serve->part_start <= serve->part_end &&
                     serve->capacity <= bytes - serve->part_start && (serve->capacity || !bytes);
    if (serve->is_re_request)
        return part_fits ? start_write(serve, error)
                         : error_set(error, STATUS_FAILED_PRECONDITION,
                                     "TENSOR_RE_REQUEST does not match the tensor");

    bool content_follows = buffer_fits && (serve->expects_details || !has_details(serve));
    if (!content_follows || serve->expects_details)
        send_update(serve, content_follows);
    return !content_follows || start_write(serve, error);
}

void serve_answer(struct serve *serve)
{
    struct error error;
    if (serve->publication->revocation && serve->options.mode != MODE_MAP)
        serve_fail(serve, serve->publication->revocation);
    else if (!answer(serve, &error))
        serve_fail_with(serve, &error);
}

void serve_send_error(struct serve *serve)
{
    const struct cause *cause = serve->cause;
    struct wire_message message = {
        .type = WIRE_ERROR_STATUS,
        .request_index = serve->index,
        .number = serve_id(serve),
        .key = {.name = serve->name ? serve->name->text : (struct bytes){0}, .step = serve->step},
        .meta = serve->publication ? &serve->publication->meta : NULL,
        .code = (int32_t)cause->status,
        .text = bytes_of_string(cause->message),
        .stack = site_describe(serve->rv, &cause->site, cause->role, cause->origin, serve->peer),
        .posted = serve_posted(serve),
    };
    serve->owes_answer = false;
    serve->owes_error = false;
    serve->rv->counters->error_statuses_sent++;
    peer_send(serve->peer, &message, false);
    bytes_free(&message.stack);
}

static void trace(const struct serve *serve)
{
    struct rendezvous *rv = serve->rv;
    if (serve->account->recorders && serve->writing_since && !peer_is_self(serve->peer))
        rv->io->trace(serve->account, &(struct traced){
                                          .kind = TRACED_SEND,
                                          .key = name_key(serve->name, serve->step),
                                          .start = serve->writing_since,
                                          .bytes = serve->part_end,
                                          .peer = serve->peer->name,
                                          .transport = serve->peer->transport,
                                          .peer_boot = serve->peer->boot,
                                          .phases[PHASE_WIRE] = now(rv) - serve->writing_since,
                                      });
}

void serve_on_written(struct serve *serve, const struct error *error)
{
    serve->work = SERVE_IDLE;
    if (serve->state == SERVE_MATCHED && error) {
        serve_fail_with(serve, error);
        return;
    }
    /* The reader has or will have every byte, so nothing that happens now can fail it. */
    if (serve->state == SERVE_MATCHED && !serve->owes_answer &&
        serve->part_end == serve_content_bytes(serve)) {
        serve->owes_error = false;
        trace(serve);
    }
    serve_advance(serve);
}

void rendezvous_on_written(struct rv_peer *peer, struct outbound *outbound,
                           const struct error *error)
{
    (void)peer;
    if (outbound->is_slice) {
        staging_on_written(outbound, error);
        return;
    }
    struct serve *serve = CONTAINER_OF(outbound, struct serve, outbound);
    serve->rv->counters->gpu_direct_sent_bytes += serve->ranges->is_on_gpu ? outbound->posted : 0;
    struct error failure;
    if (error)
        failure = *error;
    if (!error || serve->state != SERVE_MATCHED || !stage_instead(serve, &failure))
        serve_on_written(serve, error ? &failure : NULL);
}
