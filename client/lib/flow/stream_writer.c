/* Publishing a stream. Each piece is lent, so its release says that there is room for more. */
#include "client/lib/flow/piece.h"
#include "client/lib/flow/stream.h"
#include "client/lib/op/control.h"
#include "client/lib/op/fence.h"
#include "client/lib/tensor/item.h"
#include "client/lib/tensor/publish.h"
#include "client/lib/tensor/receive.h"
#include "common/text.h"

#include <errno.h>
#include <sys/random.h>

#define DEFAULT_WINDOW GIB
#define PIECES_PER_WINDOW 4
/* A piece is on its way while the next is copied, so they are kept small. */
#define PIECE_BYTES_ENOUGH (16 * MIB)
#define PIECE_ITEMS_MAX 4096

enum writer_phase {
    WRITER_NEW,
    WRITER_WRITING,
    WRITER_FINISHED, /* the end is among the pieces */
    WRITER_ENDING,   /* the promises have been kept or broken */
};

struct stream_writer {
    struct stream stream;
    enum writer_phase phase;
    uint64_t window;
    uint32_t readers; /* that have not left */
    struct bytes metadata;
    tensord_op *promise;
    tensord_op *run_promise;
    bool announces;
    tensord_op *announcement;
    struct op_outcome outcome; /* for the readers, if not simply the flow's failure */
    bool fails_no_reader;

    struct stream_piece *filling;
    TAILQ_HEAD(, stream_piece) unread;
    size_t unread_count;
    uint64_t next_number;
    uint64_t held; /* bytes */
};

static struct stream_writer *writer_of(const tensord_op *op)
{
    return op_details(op);
}

static void seal(tensord_op *op)
{
    struct stream_writer *writer = writer_of(op);
    if (!writer->filling)
        return;
    writer->filling->number = writer->next_number++;
    TAILQ_INSERT_TAIL(&writer->unread, writer->filling, links);
    writer->unread_count++;
    writer->filling = NULL;
    flow_wake(op);
}

static void forget(struct stream_writer *writer, struct stream_piece *piece)
{
    TAILQ_REMOVE(&writer->unread, piece, links);
    writer->unread_count--;
    writer->held -= piece->bytes;
    flow_drop(piece->publish);
    piece_free(piece);
}

static bool has_room(const tensord_op *op)
{
    const struct stream_writer *writer = writer_of(op);
    uint64_t room = writer->window - MIN(writer->held, writer->window);
    return writer->phase != WRITER_WRITING || (!writer->unread_count && !writer->filling) ||
           (writer->stream.wanted <= room && writer->unread_count < UNREAD_PIECES_MAX);
}

static void before_waiting(tensord_op *op)
{
    if (has_room(op))
        return;
    seal(op);
    flow_wake(op);
}

static bool fail_as_unread(tensord_op *op, tensord_release reason)
{
    static const char *const words[] = {
        [TENSORD_RELEASE_DECLINED] = "declined",
        [TENSORD_RELEASE_EXPIRED] = "expired",
        [TENSORD_RELEASE_DROPPED] = "dropped",
    };
    struct error error;
    error_set(&error, STATUS_ABORTED, "a piece of the stream \"%s\" was %s, not read%s",
              op->key.name, reason < ARRAY_SIZE(words) ? words[reason] : "lost",
              reason == TENSORD_RELEASE_DECLINED ? ": every reader has left" : "");
    writer_of(op)->fails_no_reader = reason == TENSORD_RELEASE_DECLINED;
    return flow_fail(op, &error);
}

static tensord_op *remove_key(tensord_op *op, const struct op_key *key, uint64_t flags)
{
    return flow_start(op, &remove_type, &(struct tensord_key_options){.flags = flags}, key);
}

static bool publish_markers(tensord_op *op, uint64_t number)
{
    struct stream_name name;
    struct op_key key = stream_marker_key(op, number, &name);
    struct tensord_publish_options options = {.flags = TENSORD_DEAD | TENSORD_LEND |
                                                       OP_DIES_WITH_CLIENT};
    for (; key.step < writer_of(op)->readers; key.step++) {
        tensord_op *marker = flow_start(op, &publish_type, &options, &key);
        if (!marker)
            return false;
        marker->tag = number;
    }
    return true;
}

/* A stream without pieces has nobody to wait for, and so its end outlives the producer. */
static bool is_all_there_is(const struct stream_piece *piece)
{
    return piece->is_end && !piece->number;
}

static bool publish_piece(tensord_op *op, struct stream_piece *piece)
{
    struct stream_writer *writer = writer_of(op);
    struct run_mark mark = {.run = writer->stream.run,
                            .oldest_unread = TAILQ_FIRST(&writer->unread)->number};
    memcpy(mark.magic, RUN_MAGIC, sizeof(mark.magic));
    struct tensord_publish_options options = {
        .flags = TENSORD_LEND | (is_all_there_is(piece) ? 0 : OP_DIES_WITH_CLIENT) |
                 (piece->is_end ? TENSORD_DEAD : TENSORD_GROUP | (op->flags & TENSORD_CHECKSUM)),
        .readers = writer->readers,
        .user_data = &mark,
        .user_data_size = sizeof(mark),
        .items = piece->items,
        .item_count = piece->count,
        .metadata = piece->number ? NULL : writer->metadata.data,
        .metadata_size = piece->number ? 0 : writer->metadata.size,
    };
    struct stream_name name;
    struct op_key key = stream_piece_key(op, piece->number, &name);
    return (piece->is_end || publish_markers(op, piece->number + 1)) &&
           (piece->publish = flow_start(op, &publish_type, &options, &key));
}

/* Gives up its share of what has been published for it, and publishes no more for it. */
static void on_reader_left(tensord_op *op, uint64_t position)
{
    struct stream_writer *writer = writer_of(op);
    struct stream_piece *piece;
    writer->readers -= writer->readers != 0;
    TAILQ_FOREACH (piece, &writer->unread, links)
        if (piece->number >= position && piece->publish && !piece->publish->release)
            flow_start(op, &receive_type,
                       &(struct tensord_receive_options){.mode = TENSORD_DECLINE},
                       &piece->publish->key);
}

static void review_children(tensord_op *op)
{
    tensord_op *child;
    tensord_op *next;
    TAILQ_FOREACH_SAFE (child, &op->children, siblings, next) {
        bool is_marker = child->tag;
        bool is_errand = child->type == &remove_type || child->type == &receive_type;
        if (child->state != OP_DONE)
            continue;
        if (child->error && !is_errand) {
            /* Then the name is another run's, and so are its readers. */
            writer_of(op)->fails_no_reader =
                tensord_error_status(child->error) == TENSORD_ALREADY_EXISTS;
            flow_fail_with(op, api_error_copy(child->error));
            return;
        }
        if (is_marker && child->release == TENSORD_RELEASE_DECLINED)
            on_reader_left(op, child->tag);
        if (is_marker || is_errand)
            flow_drop(child);
    }
}

static bool is_delivered(const struct stream_piece *piece)
{
    const tensord_op *publish = piece->publish;
    return publish->release == TENSORD_RELEASE_READ ||
           (piece->is_end && publish->release == TENSORD_RELEASE_DECLINED) ||
           (is_all_there_is(piece) && publish->state == OP_STANDING);
}

/* Publishing may let go of the lock, and the caller may add pieces meanwhile. */
static void review_pieces(tensord_op *op)
{
    struct stream_writer *writer = writer_of(op);
    struct stream_name name;
    struct stream_piece *next;
    for (struct stream_piece *piece = TAILQ_FIRST(&writer->unread); piece && !flow_of(op)->failure;
         piece = next) {
        if (!piece->publish && writer->readers && !publish_piece(op, piece))
            return;
        next = TAILQ_NEXT(piece, links);
        if (piece->publish ? is_delivered(piece) : piece->is_end) {
            struct op_key markers = stream_marker_key(op, piece->number, &name);
            if (piece->number)
                remove_key(op, &markers, TENSORD_ALL_STEPS);
            forget(writer, piece);
            op_clear_timer(op);
        } else if (!piece->publish) {
            fail_as_unread(op, TENSORD_RELEASE_DECLINED);
        } else if (piece->publish->release && !piece->publish->error) {
            fail_as_unread(op, piece->publish->release);
        }
    }
}

static void on_timeout(tensord_op *op)
{
    struct error error;
    error_set(&error, STATUS_DEADLINE_EXCEEDED, "nobody read more of the stream \"%s\" for %s",
              op->key.name, text_of_duration(stream_of(op)->timeout).text);
    flow_on_stop(op, &error);
}

static void watch_readers(tensord_op *op)
{
    struct stream_writer *writer = writer_of(op);
    bool is_blocked =
        writer->phase == WRITER_FINISHED || (writer->stream.is_awaited && !has_room(op));
    if (!is_blocked)
        op_clear_timer(op);
    else if (writer->stream.timeout && !op->on_timer)
        op_set_timer(op, monotonic_now() + writer->stream.timeout, on_timeout);
}

/* The markers go first, since a clear also forgets a broken promise. */
static void settle_promises(tensord_op *op, const struct op_outcome *outcome)
{
    struct stream_writer *writer = writer_of(op);
    static const struct op_outcome kept = {.code = STATUS_OK};
    writer->phase = WRITER_ENDING;
    if (!writer->run_promise)
        return;
    remove_key(op, &writer->run_promise->key, TENSORD_PREFIX);
    op_settle(writer->run_promise, outcome);
    op_settle(writer->promise, writer->fails_no_reader ? &kept : outcome);
}

static void make_promises(tensord_op *op)
{
    struct stream_writer *writer = writer_of(op);
    struct stream_name name;
    struct op_key key = stream_piece_key(op, STREAM_FOLDER, &name);
    writer->phase = WRITER_WRITING;
    writer->promise = flow_start(op, &promise_type, &(struct tensord_key_options){0}, &key);
    key = stream_marker_key(op, STREAM_FOLDER, &name);
    if (writer->promise)
        writer->run_promise = flow_start(op, &promise_type, &(struct tensord_key_options){0}, &key);
}

static void announce(tensord_op *op)
{
    struct stream_writer *writer = writer_of(op);
    struct tensord_publish_options options = {
        .flags = TENSORD_GROUP | TENSORD_KEEP | TENSORD_LEND | OP_DIES_WITH_CLIENT,
        .metadata = writer->metadata.data,
        .metadata_size = writer->metadata.size,
    };
    writer->announcement = flow_start(op, &publish_type, &options, &op->key);
}

/* Only once it is known to be ours. */
static void withdraw_announcement(tensord_op *op)
{
    struct stream_writer *writer = writer_of(op);
    if (!writer->announcement || !op_has_ended(writer->announcement))
        return;
    if (writer->announcement->state == OP_STANDING)
        remove_key(op, &op->key, 0);
    writer->announcement = NULL;
}

static void advance(tensord_op *op)
{
    struct stream_writer *writer = writer_of(op);
    if (writer->phase == WRITER_NEW) {
        make_promises(op);
        if (writer->announces)
            announce(op);
    }
    review_children(op);
    review_pieces(op);
    if (writer->phase == WRITER_FINISHED && !writer->unread_count && !flow_of(op)->failure)
        settle_promises(op, &(struct op_outcome){.code = STATUS_OK});
    if (writer->phase == WRITER_ENDING)
        withdraw_announcement(op);
    watch_readers(op);
    stream_announce(op);
    if (writer->phase == WRITER_ENDING && !flow_of(op)->running)
        flow_succeed(op);
}

/* A piece is dropped only once it is known to be ours. */
static void clean_up(tensord_op *op)
{
    struct stream_writer *writer = writer_of(op);
    const tensord_error *failure = flow_of(op)->failure;
    if (writer->phase != WRITER_ENDING) {
        tensord_status code = tensord_error_status(failure);
        struct op_outcome own = {.code =
                                     code == TENSORD_CANCELLED ? STATUS_ABORTED : (enum status)code,
                                 .message = tensord_error_message(failure),
                                 .site = op->site};
        settle_promises(op, writer->outcome.code ? &writer->outcome : &own);
    }
    withdraw_announcement(op);
    struct stream_piece *piece;
    struct stream_piece *next;
    TAILQ_FOREACH_SAFE (piece, &writer->unread, links, next) {
        if (piece->publish && !op_has_ended(piece->publish))
            continue;
        if (piece->publish && piece->publish->state == OP_STANDING)
            remove_key(op, &piece->publish->key, 0);
        forget(writer, piece);
    }
}

static bool begin_piece(struct stream_writer *writer, struct error *error)
{
    return writer->filling || (writer->filling = piece_new(error));
}

static bool add_end(tensord_op *op, struct error *error)
{
    struct stream_writer *writer = writer_of(op);
    if (!writer->next_number && writer->metadata.size && !begin_piece(writer, error))
        return false;
    seal(op);
    if (!begin_piece(writer, error))
        return false;
    writer->filling->is_end = true;
    seal(op);
    writer->phase = WRITER_FINISHED;
    return true;
}

static void on_finish(tensord_op *op, const struct op_outcome *outcome)
{
    struct stream_writer *writer = writer_of(op);
    struct error error;
    if (op->state != OP_ASKED || flow_of(op)->failure)
        return;
    if (outcome->code) {
        flow_fail_with(op, tensord_error_new((tensord_status)outcome->code, outcome->message));
        writer->outcome = *outcome;
        writer->outcome.message = tensord_error_message(flow_of(op)->failure);
        if (!flow_keep_text(op, &writer->outcome.origin, &error))
            writer->outcome.origin = NULL;
    } else if (writer->phase == WRITER_WRITING && !add_end(op, &error)) {
        flow_fail(op, &error);
    }
    flow_wake(op);
}

static void release(tensord_op *op)
{
    AUDIT(TAILQ_EMPTY(&writer_of(op)->unread));
    piece_free(writer_of(op)->filling);
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_stream_options *options = argument;
    struct stream_writer *writer = writer_of(op);
    flow_init(op, 0);
    TAILQ_INIT(&writer->unread);
    writer->window = options->window ? options->window : DEFAULT_WINDOW;
    writer->readers = MAX(options->readers, 1);
    writer->announces = options->announces;
    writer->stream.timeout = (int64_t)api_duration(options->timeout_ns);
    writer->metadata =
        (struct bytes){options->metadata, options->metadata ? options->metadata_size : 0};
    if (getrandom(&writer->stream.run, sizeof(writer->stream.run), 0) < 0)
        return error_set_errno(error, errno, "cannot number the stream's run");
    writer->stream.run |= 1;
    return flow_keep_array(op, &writer->metadata.data, writer->metadata.size, 1, error) &&
           flow_begin(op, error);
}

static const struct stream_type type = {
    .flow = {.op = {.name = "publish_stream",
                    .flags = TENSORD_CHECKSUM,
                    .details_size = sizeof(struct stream_writer),
                    .is_stream = true,
                    .start = start,
                    .on_finish = on_finish,
                    FLOW_EVENTS},
             .advance = advance,
             .clean_up = clean_up,
             .release = release},
    .before_waiting = before_waiting,
    .is_ready = has_room,
};

tensord_status tensord_publish_stream_at(const char *file, int line, const char *function,
                                         tensord_client *client,
                                         const struct tensord_stream_options *options,
                                         tensord_op **stream, tensord_error **error_out)
{
    return stream_run(client, &type, (struct source_line){file, line, function}, options, stream,
                      error_out);
}

static bool check_item(const tensord_op *op, const struct tensord_item *item, uint64_t flags,
                       struct tensor_meta *meta, struct error *error)
{
    if (op->type != &type.flow.op)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "this is no stream that is being published");
    if (flags & ~(uint64_t)TENSORD_HAND_OVER)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a write takes no flag but TENSORD_HAND_OVER");
    if (!item->name || strlen(item->name) > UINT16_MAX ||
        !utf8_is_valid(bytes_of_string(item->name)))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a tensor needs a name, of at most %d bytes of UTF-8", UINT16_MAX);
    return item_describe(item, meta, error) || error_prefix(error, "\"%s\"", item->name);
}

static bool add_item(tensord_op *op, const struct tensord_item *item,
                     const struct tensor_meta *meta, bool hands_over, tensord_fence *fence,
                     struct error *error)
{
    struct stream_writer *writer = writer_of(op);
    const void *data;
    if (writer->phase != WRITER_WRITING)
        return error_set(error, STATUS_FAILED_PRECONDITION, "the stream has been finished");
    tensord_block *block = piece_store(op, item, meta->bytes, hands_over, fence, &data, error);
    if (!block)
        return error_prefix(error, "\"%s\"", item->name);
    /* If the stream has failed during the copy, the next call says so. */
    if (writer->phase != WRITER_WRITING || !begin_piece(writer, error)) {
        block_unref(block);
        return writer->phase != WRITER_WRITING;
    }
    if (!piece_add(writer->filling, item, meta, block, data, error))
        return false;
    writer->held += meta->bytes;
    uint64_t enough = MIN(writer->window / PIECES_PER_WINDOW, PIECE_BYTES_ENOUGH);
    enough = MAX(enough, writer->window / UNREAD_PIECES_MAX);
    if (writer->filling->bytes >= enough || writer->filling->count >= PIECE_ITEMS_MAX)
        seal(op);
    op_run_task(op);
    return true;
}

/* `stream` is NULL, or points to the GPU stream. */
static tensord_status write_item(tensord_op *op, const struct tensord_item *item, uint64_t flags,
                                 void **stream, tensord_error **error_out)
{
    struct tensor_meta meta;
    struct error error;
    if (!check_item(op, item, flags, &meta, &error) || !client_enter(op->client, &error))
        return api_fail(&error, error_out);
    struct stream_piece *filling = writer_of(op)->filling;
    if (op->state == OP_ASKED && filling && piece_has_name(filling, item->name))
        seal(op);
    tensord_status status = stream_await(op, meta.bytes, error_out);
    tensord_fence *fence = NULL;
    if (!status && ((stream && !(fence = fence_of_stream(op->client, *stream, &error))) ||
                    !add_item(op, item, &meta, flags & TENSORD_HAND_OVER, fence, &error)))
        status = api_fail(&error, error_out);
    fence_unref(fence);
    client_leave(op->client);
    return status;
}

tensord_status tensord_stream_write(tensord_op *op, const struct tensord_item *item, uint64_t flags,
                                    tensord_error **error)
{
    return write_item(op, item, flags, NULL, error);
}

tensord_status tensord_stream_write_gpu(tensord_op *op, const struct tensord_item *item,
                                        void *stream, tensord_error **error)
{
    return write_item(op, item, 0, &stream, error);
}
