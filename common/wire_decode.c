#include "common/dtype.h"
#include "common/proto_convert.h"
#include "common/wire_layout.h"
#include "proto/error_status.pb-c.h"
#include "proto/peer.pb-c.h"

#include <inttypes.h>
#include <stdlib.h>

/* Enough for the longest range list that a frame can hold. */
#define UNPACK_BUDGET (8 * WIRE_FRAME_MAX)

#define REFUSE(error, ...) error_set(error, STATUS_INVALID_ARGUMENT, __VA_ARGS__)

static const char *const type_names[] = {
    [WIRE_META_DATA_UPDATE] = "META_DATA_UPDATE",
    [WIRE_TENSOR_RE_REQUEST] = "TENSOR_RE_REQUEST",
    [WIRE_TENSOR_REQUEST] = "TENSOR_REQUEST",
    [WIRE_ERROR_STATUS] = "ERROR_STATUS",
    [WIRE_SETTLE] = "SETTLE",
    [WIRE_SETTLED] = "SETTLED",
    [WIRE_SETTLE_ACK] = "SETTLE_ACK",
    [WIRE_PING] = "PING",
    [WIRE_PONG] = "PONG",
    [WIRE_INQUIRY] = "INQUIRY",
    [WIRE_HINT] = "HINT",
    [WIRE_TCP_PATH] = "TCP_PATH",
};

const char *wire_type_name(enum wire_type type)
{
    return (size_t)type < ARRAY_SIZE(type_names) ? type_names[type] : NULL;
}

/* Where the trailer's size lies, or 0 if `stream` is too short to tell. */
static bool find_trailer(struct bytes stream, size_t *at, struct error *error)
{
    *at = 0;
    if (stream.size == 0)
        return true;
    enum wire_type type = stream.data[AT_TYPE];
    if (!wire_type_name(type))
        return REFUSE(error, "unknown message type %u", stream.data[AT_TYPE]);
    if (type != WIRE_ERROR_STATUS) {
        *at = is_notice(type) ? NOTICE_HEAD : WIRE_FIXED_SIZE;
    } else if (stream.size >= WIRE_FIXED_SIZE + SIZE_PREFIX) {
        uint64_t size = load_le(stream.data + WIRE_FIXED_SIZE, SIZE_PREFIX);
        if (size > WIRE_STATUS_MAX)
            return REFUSE(error, "the status size is %" PRIu64 ", above %d", size, WIRE_STATUS_MAX);
        *at = WIRE_FIXED_SIZE + SIZE_PREFIX + size;
    }
    return true;
}

bool wire_frame_size(struct bytes stream, size_t *size, struct error *error)
{
    size_t at;
    *size = 0;
    if (!find_trailer(stream, &at, error))
        return false;
    if (at == 0 || stream.size < at + SIZE_PREFIX)
        return true;
    uint64_t total = at + SIZE_PREFIX + load_le(stream.data + at, SIZE_PREFIX);
    if (total > WIRE_FRAME_MAX)
        return REFUSE(error, "the message has %" PRIu64 " bytes; the limit is %llu", total,
                      WIRE_FRAME_MAX);
    *size = total;
    return true;
}

static bool load_shape(const uint8_t *input, struct tensor_meta *meta, struct error *error)
{
    uint8_t tag = input[AT_SHAPE_TAG];
    if (tag == SHAPE_TAG_OUT_OF_LINE)
        return REFUSE(error, "the shape is out of line (tag 2): its dimensions were not sent");
    if (tag > SHAPE_TAG_OUT_OF_LINE)
        return REFUSE(error, "the shape has unknown tag %u", tag);
    const struct shape_form *form = &shape_forms[tag];
    meta->rank = input[AT_RANK];
    if (meta->rank > form->max_rank)
        return REFUSE(error, "a shape with tag %u cannot have %u dimensions", tag, meta->rank);
    for (size_t i = 0; i < meta->rank; i++) {
        meta->dims[i] = load_le(input + AT_DIMS + i * form->width, form->width);
        if (meta->dims[i] == form->max_dim + 2)
            return REFUSE(error, "dimension %zu of the shape is unknown", i);
    }
    uint64_t elements;
    if (!tensor_meta_elements(meta, &elements) || elements != load_le(input + AT_ELEMENTS, 8))
        return REFUSE(error, "the shape's number of elements disagrees with its dimensions");
    return true;
}

static bool load_meta(const uint8_t *input, const Pb__Meta *from_trailer,
                      struct wire_message *message, struct tensor_meta *meta, struct error *error)
{
    if (from_trailer) {
        message->meta = meta;
        return meta_from_proto(from_trailer, meta, error);
    }
    meta->dtype = (uint32_t)load_le(input + AT_DATA_TYPE, 4);
    if (meta->dtype == DTYPE_NONE || message->type == WIRE_ERROR_STATUS)
        return true;
    message->meta = meta;
    meta->dead = input[AT_IS_DEAD] != 0;
    meta->bytes = load_le(input + AT_TENSOR_BYTES, 8);
    return load_shape(input, meta, error) && tensor_meta_check(meta, error);
}

static void *unpack(const ProtobufCMessageDescriptor *descriptor, struct bytes part,
                    struct wire_storage *storage, struct error *error)
{
    void *message =
        protobuf_c_message_unpack(descriptor, &storage->arena.allocator, part.size, part.data);
    if (!message)
        REFUSE(error, "%zu bytes of the message are not a valid %s", part.size,
               descriptor->short_name);
    return message;
}

static bool load_options(const Pb__RequestOptions *options, struct wire_message *message,
                         struct wire_storage *storage, struct error *error)
{
    if ((unsigned)options->mode >= MODE_COUNT)
        return REFUSE(error, "unknown mode %u", (unsigned)options->mode);
    message->key.space = bytes_from_proto(options->space);
    message->groups = bytes_from_proto(options->groups);
    message->question = bytes_from_proto(options->question);
    message->options = (struct read_options){
        .mode = (enum read_mode)options->mode,
        .newest = options->newest,
        .no_wait = options->no_wait,
        .checksum = options->checksum,
        .publication = options->publication,
        .ttl = (int64_t)MIN(options->ttl_ns, DURATION_MAX),
    };
    if (!options->has_selection)
        return true;
    storage->selection =
        ranges_from_proto(options->selection, options->n_selection, NULL, NULL, error);
    message->selection = storage->selection;
    return storage->selection != NULL;
}

static bool load_request(const uint8_t *input, struct bytes tail, struct wire_message *message,
                         struct wire_storage *storage, struct error *error)
{
    size_t name_size = load_le(input + AT_NAME_SIZE, 2);
    if (name_size > TENSOR_NAME_MAX)
        return REFUSE(error, "name_size is %zu, above %d", name_size, TENSOR_NAME_MAX);
    message->key.name = (struct bytes){input + AT_NAME, name_size};
    message->key.step = (int64_t)load_le(input + AT_STEP, 8);
    message->target.remote_addr = load_le(input + AT_REMOTE_ADDR, 8);
    message->target.rkey = (uint32_t)load_le(input + AT_RKEY, 4);

    const Pb__RequestTrailer *trailer =
        unpack(&pb__request_trailer__descriptor, tail, storage, error);
    if (!trailer || (trailer->options && !load_options(trailer->options, message, storage, error)))
        return false;
    message->number = trailer->receive_id;
    message->user = bytes_from_proto(trailer->user);
    message->expects_details = trailer->expects_details;
    message->target.scatter = bytes_from_proto(trailer->targets);
    message->capacity = trailer->capacity;
    message->part_start = trailer->part_start;
    return load_meta(input, trailer->options ? trailer->options->meta : NULL, message,
                     &storage->meta, error);
}

static bool load_status(const uint8_t *input, struct wire_message *message,
                        struct wire_storage *storage, struct error *error)
{
    const uint8_t *at = input + WIRE_FIXED_SIZE;
    struct bytes part = {at + SIZE_PREFIX, load_le(at, SIZE_PREFIX)};
    const Pb__ErrorStatus *status = unpack(&pb__error_status__descriptor, part, storage, error);
    if (!status)
        return false;
    message->code = status->error_code;
    message->text = bytes_from_proto(status->error_message);
    message->stack = bytes_from_proto(status->error_details);
    return true;
}

static bool load_answer(const uint8_t *input, struct bytes tail, struct wire_message *message,
                        struct wire_storage *storage, struct error *error)
{
    if (message->type == WIRE_ERROR_STATUS && !load_status(input, message, storage, error))
        return false;
    const Pb__AnswerTrailer *trailer =
        unpack(&pb__answer_trailer__descriptor, tail, storage, error);
    if (!trailer)
        return false;
    if (trailer->user_data.len > TENSOR_USER_DATA_MAX)
        return REFUSE(error, "the publisher's metadata has %zu bytes, above %d",
                      trailer->user_data.len, TENSOR_USER_DATA_MAX);
    message->number = trailer->receive_id;
    message->content_follows = trailer->content_follows;
    message->sends_parts = trailer->sends_parts;
    message->has_checksum = trailer->has_checksum;
    message->checksum = trailer->has_checksum ? load_le(input + AT_CHECKSUM, 8) : 0;
    message->key.step = trailer->step;
    message->publication = trailer->publication;
    message->user_data = bytes_from_proto(trailer->user_data);
    message->news = bytes_from_proto(trailer->news);
    message->snapshot_time = (int64_t)MIN(trailer->snapshot_ns, DURATION_MAX);
    if (trailer->stack.len)
        message->stack = bytes_from_proto(trailer->stack);
    message->posted = trailer->posted;
    return load_meta(input, trailer->meta, message, &storage->meta, error);
}

/* Every transfer ends with a notice that has only its first field, a varint. This spares it
 * protobuf-c's general parser. */
static bool load_bare_number(struct bytes tail, uint64_t *number)
{
    const uint8_t first_field = 1 << 3, more = 0x80;
    if (tail.size < 2 || tail.size > 1 + 64 / 7 || tail.data[0] != first_field)
        return false;
    *number = 0;
    for (size_t i = 1; i < tail.size; i++) {
        *number |= (uint64_t)(tail.data[i] & ~more) << 7 * (i - 1);
        if (!(tail.data[i] & more))
            return i == tail.size - 1;
    }
    return false;
}

static bool load_notice(struct bytes tail, struct wire_message *message,
                        struct wire_storage *storage, struct error *error)
{
    if (load_bare_number(tail, &message->number))
        return true;
    const Pb__Notice *notice = unpack(&pb__notice__descriptor, tail, storage, error);
    if (!notice)
        return false;
    message->number = notice->number;
    message->code = (int32_t)notice->code;
    message->wants_answer = notice->wants_answer;
    message->wants_staging = notice->wants_staging;
    message->posted = notice->posted;
    message->text = bytes_from_proto(notice->message);
    message->stack = bytes_from_proto(notice->stack);
    message->groups = bytes_from_proto(notice->groups);
    message->chain = bytes_from_proto(notice->chain);
    return true;
}

bool wire_decode(struct bytes input, struct wire_message *message, struct wire_storage *storage,
                 struct error *error)
{
    *message = (struct wire_message){0};
    storage->selection = NULL;
    arena_init(&storage->arena, UNPACK_BUDGET);

    size_t at;
    size_t size;
    if (!find_trailer(input, &at, error) || !wire_frame_size(input, &size, error))
        return false;
    if (at == 0 || input.size < MAX(at, size))
        return REFUSE(error, "the message is cut short at %zu bytes", input.size);
    message->type = input.data[AT_TYPE];
    bool is_tensorflows = input.size == at && !is_notice(message->type);
    if (!is_tensorflows && input.size != size)
        return REFUSE(error, "the size after byte %zu does not match the %zu bytes of the message",
                      at, input.size);

    size_t tail_start = MIN(at + SIZE_PREFIX, input.size);
    struct bytes tail = {input.data + tail_start, input.size - tail_start};
    if (is_notice(message->type))
        return load_notice(tail, message, storage, error);
    message->request_index = load_le(input.data + AT_REQUEST_INDEX, 8);
    return is_request(message->type) ? load_request(input.data, tail, message, storage, error)
                                     : load_answer(input.data, tail, message, storage, error);
}

void wire_storage_release(struct wire_storage *storage)
{
    free(storage->selection);
    arena_release(&storage->arena);
}
