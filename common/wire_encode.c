#include "common/dtype.h"
#include "common/proto_convert.h"
#include "common/text.h"
#include "common/wire_layout.h"
#include "proto/error_status.pb-c.h"
#include "proto/peer.pb-c.h"

/* The code and the tags and sizes of the two other fields. */
#define STATUS_OVERHEAD 17
/* A tag and a varint. */
#define FIELD_SIZE_MAX 15

static const struct tensor_meta unknown_meta = {.dtype = DTYPE_NONE};

static uint8_t shape_tag(const struct tensor_meta *meta)
{
    uint64_t largest = 0;
    for (size_t i = 0; i < meta->rank; i++)
        largest = MAX(largest, meta->dims[i]);
    uint8_t tag = 0;
    while (tag < SHAPE_TAG_OUT_OF_LINE &&
           (meta->rank > shape_forms[tag].max_rank || largest > shape_forms[tag].max_dim))
        tag++;
    return tag;
}

static bool needs_trailer(const struct tensor_meta *meta)
{
    return meta && (meta->dtype >= DTYPE_EXTENDED_BASE || shape_tag(meta) == SHAPE_TAG_OUT_OF_LINE);
}

static void store_meta(uint8_t *output, const struct tensor_meta *meta)
{
    uint32_t dtype = meta->dtype < DTYPE_EXTENDED_BASE ? meta->dtype : DTYPE_NONE;
    uint8_t tag = shape_tag(meta);
    uint64_t elements = 0;
    tensor_meta_elements(meta, &elements);

    output[AT_IS_DEAD] = meta->dead;
    store_le(output + AT_DATA_TYPE, 4, dtype);
    for (size_t i = 0; tag < SHAPE_TAG_OUT_OF_LINE && i < meta->rank; i++)
        store_le(output + AT_DIMS + i * shape_forms[tag].width, shape_forms[tag].width,
                 meta->dims[i]);
    output[AT_SHAPE_DATA_TYPE] = (uint8_t)dtype;
    output[AT_RANK] = meta->rank;
    output[AT_SHAPE_TAG] = tag;
    store_le(output + AT_ELEMENTS, 8, elements);
    store_le(output + AT_TENSOR_BYTES, 8, meta->bytes);
}

static void store_fixed_part(uint8_t *output, const struct wire_message *message)
{
    memset(output, 0, WIRE_FIXED_SIZE);
    output[AT_TYPE] = (uint8_t)message->type;
    store_le(output + AT_REQUEST_INDEX, 8, message->request_index);
    if (message->type == WIRE_META_DATA_UPDATE) {
        store_le(output + AT_CHECKSUM, 8, message->checksum);
    } else {
        struct bytes name = utf8_cut(message->key.name, TENSOR_NAME_MAX);
        store_le(output + AT_NAME_SIZE, 2, name.size);
        if (name.size)
            memcpy(output + AT_NAME, name.data, name.size);
        store_le(output + AT_STEP, 8, (uint64_t)message->key.step);
    }
    if (is_request(message->type)) {
        store_le(output + AT_REMOTE_ADDR, 8, message->target.remote_addr);
        store_le(output + AT_RKEY, 4, message->target.rkey);
    }
    if (message->type != WIRE_ERROR_STATUS)
        store_meta(output, message->meta ? message->meta : &unknown_meta);
}

static size_t append_unchecked(const ProtobufCMessage *part, size_t at, uint8_t *output)
{
    size_t size = protobuf_c_message_pack(part, output + at + SIZE_PREFIX);
    store_le(output + at, SIZE_PREFIX, size);
    return at + SIZE_PREFIX + size;
}

/* Appends the protobuf with its size, if there is room, and returns where it would end. */
static size_t append(const ProtobufCMessage *part, size_t at, uint8_t *output, size_t capacity)
{
    size_t end = at + SIZE_PREFIX + protobuf_c_message_get_packed_size(part);
    return end <= capacity ? append_unchecked(part, at, output) : end;
}

/* The same for one that has only numbers, and `bytes` in its strings. It seldom needs measuring. */
static size_t append_flat(const ProtobufCMessage *part, size_t bytes, size_t at, uint8_t *output,
                          size_t capacity)
{
    size_t most = SIZE_PREFIX + (size_t)part->descriptor->n_fields * FIELD_SIZE_MAX + bytes;
    return at + most <= capacity ? append_unchecked(part, at, output)
                                 : append(part, at, output, capacity);
}

static bool has_options(const struct wire_message *message)
{
    const struct read_options *options = &message->options;
    return message->key.space.size || message->groups.size || message->selection ||
           options->mode != MODE_READ || options->newest || options->no_wait || options->checksum ||
           options->publication || options->ttl || needs_trailer(message->meta);
}

static size_t append_with_options(Pb__RequestTrailer trailer, const struct wire_message *message,
                                  uint8_t *output, size_t capacity)
{
    Pb__RequestOptions options = PB__REQUEST_OPTIONS__INIT;
    options.space = bytes_to_proto(message->key.space);
    options.groups = bytes_to_proto(message->groups);
    options.mode = (Pb__Mode)message->options.mode;
    options.newest = message->options.newest;
    options.no_wait = message->options.no_wait;
    options.checksum = message->options.checksum;
    options.publication = message->options.publication;
    options.ttl_ns = (uint64_t)message->options.ttl;
    options.question = bytes_to_proto(message->question);
    Pb__Meta meta;
    if (needs_trailer(message->meta)) {
        meta = meta_to_proto(message->meta);
        options.meta = &meta;
    }
    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    if (message->selection) {
        options.has_selection = true;
        options.n_selection = message->selection->count;
        options.selection = ranges_to_proto(message->selection, &arena);
    }
    trailer.options = &options;
    size_t size = message->selection && !options.selection
                      ? 0
                      : append(&trailer.base, WIRE_FIXED_SIZE, output, capacity);
    arena_release(&arena);
    return size;
}

static size_t append_request_trailer(const struct wire_message *message, uint8_t *output,
                                     size_t capacity)
{
    Pb__RequestTrailer trailer = PB__REQUEST_TRAILER__INIT;
    trailer.receive_id = message->number;
    trailer.user = bytes_to_proto(message->user);
    trailer.expects_details = message->expects_details;
    trailer.targets = bytes_to_proto(message->target.scatter);
    trailer.capacity = message->capacity;
    trailer.part_start = message->part_start;
    if (has_options(message))
        return append_with_options(trailer, message, output, capacity);
    return append_flat(&trailer.base, trailer.user.len + trailer.targets.len, WIRE_FIXED_SIZE,
                       output, capacity);
}

/* Details are binary, so they go whole or not at all. */
static bool stack_fits_status(const struct wire_message *message)
{
    size_t room = WIRE_STATUS_MAX - STATUS_OVERHEAD;
    return message->stack.size + MIN(message->text.size, room / 4) <= room;
}

static size_t append_status(const struct wire_message *message, uint8_t *output, size_t capacity)
{
    size_t room = WIRE_STATUS_MAX - STATUS_OVERHEAD;
    Pb__ErrorStatus status = PB__ERROR_STATUS__INIT;
    status.error_code = message->code;
    if (stack_fits_status(message))
        status.error_details = bytes_to_proto(message->stack);
    uint8_t shortened[WIRE_STATUS_MAX];
    status.error_message =
        bytes_to_proto(text_shorten(message->text, room - status.error_details.len, shortened));
    return append(&status.base, WIRE_FIXED_SIZE, output, capacity);
}

static size_t append_answer_trailer(const struct wire_message *message, size_t at, uint8_t *output,
                                    size_t capacity)
{
    Pb__AnswerTrailer trailer = PB__ANSWER_TRAILER__INIT;
    trailer.receive_id = message->number;
    trailer.content_follows = message->content_follows;
    trailer.sends_parts = message->sends_parts;
    trailer.has_checksum = message->has_checksum;
    trailer.step = message->key.step;
    trailer.publication = message->publication;
    trailer.user_data = bytes_to_proto(message->user_data);
    trailer.news = bytes_to_proto(message->news);
    trailer.posted = message->posted;
    trailer.snapshot_ns = (uint64_t)message->snapshot_time;
    if (!stack_fits_status(message))
        trailer.stack = bytes_to_proto(message->stack);
    Pb__Meta meta;
    if (message->meta && (message->type == WIRE_ERROR_STATUS || needs_trailer(message->meta))) {
        meta = meta_to_proto(message->meta);
        trailer.meta = &meta;
    }
    return append(&trailer.base, at, output, capacity);
}

static size_t encode_notice(const struct wire_message *message, uint8_t *output, size_t capacity)
{
    Pb__Notice notice = PB__NOTICE__INIT;
    notice.number = message->number;
    notice.code = (uint32_t)message->code;
    notice.wants_answer = message->wants_answer;
    notice.wants_staging = message->wants_staging;
    notice.posted = message->posted;
    notice.message = bytes_to_proto(message->text);
    notice.stack = bytes_to_proto(message->stack);
    notice.groups = bytes_to_proto(message->groups);
    notice.chain = bytes_to_proto(message->chain);
    if (capacity >= NOTICE_HEAD)
        store_le(output, NOTICE_HEAD, message->type);
    return append_flat(&notice.base, notice.message.len + notice.stack.len, NOTICE_HEAD, output,
                       capacity);
}

size_t wire_encode(const struct wire_message *message, uint8_t *output, size_t capacity)
{
    if (is_notice(message->type))
        return encode_notice(message, output, capacity);
    if (capacity >= WIRE_FIXED_SIZE)
        store_fixed_part(output, message);
    if (is_request(message->type))
        return append_request_trailer(message, output, capacity);
    size_t at = message->type == WIRE_ERROR_STATUS ? append_status(message, output, capacity)
                                                   : WIRE_FIXED_SIZE;
    return append_answer_trailer(message, at, output, capacity);
}
