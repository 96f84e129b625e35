/* String tensors, as TensorFlow sends them: a TensorProto with the dtype, the shape, and as its
 * content every length as a varint and then all the bytes. The full schema nests without limit, so
 * the few fields needed are read here, and the rest skipped. */
#include "client/lib/base/api.h"
#include "common/dtype.h"
#include "common/tensor.h"

#define TAG(field, type) ((field) << 3 | (type))

enum {
    VARINT = 0,
    FIXED64 = 1,
    DELIMITED = 2,
    FIXED32 = 5
};

enum {
    TAG_DTYPE = TAG(1, VARINT),
    TAG_SHAPE = TAG(2, DELIMITED),
    TAG_CONTENT = TAG(4, DELIMITED),
    TAG_STRING_VALUE = TAG(8, DELIMITED),
    TAG_SHAPE_DIM = TAG(2, DELIMITED),
    TAG_DIM_SIZE = TAG(1, VARINT),
};

static size_t varint_size(uint64_t value)
{
    size_t size = 1;
    while (value >>= 7)
        size++;
    return size;
}

static uint8_t *put_varint(uint8_t *end, uint64_t value)
{
    for (; value > 0x7f; value >>= 7)
        *end++ = (uint8_t)(value | 0x80);
    *end++ = (uint8_t)value;
    return end;
}

static uint8_t *put_field(uint8_t *end, unsigned tag, uint64_t value)
{
    return put_varint(put_varint(end, tag), value);
}

/* A field that is 0 is left out. */
static size_t field_size(uint64_t value)
{
    return value ? 1 + varint_size(value) : 0;
}

size_t tensord_strings_encode(const uint64_t *dims, size_t rank,
                              const struct tensord_string *strings, void *output, size_t capacity)
{
    struct tensor_meta meta;
    struct error error;
    uint64_t count;
    if (!tensor_meta_init(&meta, DTYPE_STRING, dims, rank, 0, &error) ||
        !tensor_meta_elements(&meta, &count))
        return 0;
    size_t shape = 0;
    size_t content = 0;
    for (size_t i = 0; i < rank; i++)
        shape += 2 + field_size(dims[i]);
    for (uint64_t i = 0; i < count; i++)
        content += varint_size(strings[i].size) + strings[i].size;
    size_t size =
        field_size(DTYPE_STRING) + 1 + varint_size(shape) + shape + field_size(content) + content;
    if (size > capacity)
        return size;

    uint8_t *end = put_field(put_field(output, TAG_DTYPE, DTYPE_STRING), TAG_SHAPE, shape);
    for (size_t i = 0; i < rank; i++) {
        end = put_field(end, TAG_SHAPE_DIM, field_size(dims[i]));
        if (dims[i])
            end = put_field(end, TAG_DIM_SIZE, dims[i]);
    }
    if (content)
        end = put_field(end, TAG_CONTENT, content);
    for (uint64_t i = 0; i < count; i++)
        end = put_varint(end, strings[i].size);
    for (uint64_t i = 0; i < count; i++)
        if (strings[i].size)
            end = mempcpy(end, strings[i].data, strings[i].size);
    return size;
}

static bool take_bytes(struct bytes *rest, uint64_t size, struct bytes *taken)
{
    if (size > rest->size)
        return false;
    *taken = (struct bytes){rest->data, size};
    if (size)
        *rest = (struct bytes){rest->data + size, rest->size - size};
    return true;
}

static bool take_varint(struct bytes *rest, uint64_t *value)
{
    struct bytes byte;
    *value = 0;
    for (unsigned shift = 0; shift < 64 && take_bytes(rest, 1, &byte); shift += 7) {
        *value |= (uint64_t)(*byte.data & 0x7f) << shift;
        if (*byte.data < 0x80)
            return true;
    }
    return false;
}

static bool take_field(struct bytes *rest, uint64_t *tag, uint64_t *number, struct bytes *body)
{
    if (!take_varint(rest, tag))
        return false;
    switch (*tag & 7) {
    case VARINT:
        return take_varint(rest, number);
    case FIXED64:
        return take_bytes(rest, 8, body);
    case DELIMITED:
        return take_varint(rest, number) && take_bytes(rest, *number, body);
    case FIXED32:
        return take_bytes(rest, 4, body);
    default:
        return false;
    }
}

static bool split(struct bytes content, struct tensord_string *strings, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t size;
        if (!take_varint(&content, &size))
            return false;
        strings[i].size = size;
    }
    for (size_t i = 0; i < count; i++) {
        struct bytes text;
        if (!take_bytes(&content, strings[i].size, &text))
            return false;
        strings[i].data = (const char *)text.data;
    }
    return content.size == 0;
}

static bool decode(struct bytes rest, struct tensord_string *strings, size_t count)
{
    struct bytes content = {0};
    uint64_t dtype = DTYPE_NONE;
    size_t listed = 0; /* TensorFlow's other form: a field for each string */
    while (rest.size) {
        uint64_t tag;
        uint64_t number = 0;
        struct bytes body = {0};
        if (!take_field(&rest, &tag, &number, &body))
            return false;
        if (tag == TAG_DTYPE)
            dtype = number;
        else if (tag == TAG_CONTENT)
            content = body;
        else if (tag == TAG_STRING_VALUE && listed++ < count)
            strings[listed - 1] = (struct tensord_string){(const char *)body.data, body.size};
    }
    return dtype == DTYPE_STRING &&
           (listed ? listed == count && !content.size : split(content, strings, count));
}

tensord_status tensord_strings_decode(const void *data, size_t size, struct tensord_string *strings,
                                      size_t count, tensord_error **error_out)
{
    if (decode((struct bytes){data, size}, strings, count))
        return TENSORD_OK;
    struct error error;
    error_set(&error, STATUS_DATA_LOSS, "these %zu bytes are not a TensorProto of %zu strings",
              size, count);
    return api_fail(&error, error_out);
}
