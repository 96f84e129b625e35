#include "client/files/npy_strings.h"

#include "common/text.h"

#include <inttypes.h>
#include <stdlib.h>

/* Returns the size, or 0 for what is no character. */
static size_t encode_character(uint32_t point, uint8_t *output)
{
    static const uint8_t leads[] = {0, 0x00, 0xC0, 0xE0, 0xF0};
    if (point > 0x10FFFF || (point >= 0xD800 && point <= 0xDFFF))
        return 0;
    size_t size = point < 0x80 ? 1 : point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i > 0; i--, point >>= 6)
        output[i] = 0x80 | (point & 0x3F);
    output[0] = leads[size] | (uint8_t)point;
    return size;
}

/* Takes one character off valid UTF-8. */
static uint32_t take_character(struct bytes *text)
{
    size_t size = utf8_sequence_size(*text);
    uint32_t point = size == 1 ? text->data[0] : text->data[0] & (0x7FU >> size);
    for (size_t i = 1; i < size; i++)
        point = point << 6 | (text->data[i] & 0x3F);
    *text = (struct bytes){text->data + size, text->size - size};
    return point;
}

/* No character takes more room as UTF-8, so writing never overtakes reading. */
static bool to_utf8(uint8_t *item, size_t *size)
{
    size_t written = 0;
    for (size_t at = 0; at < *size; at += sizeof(uint32_t)) {
        uint32_t point;
        memcpy(&point, item + at, sizeof(point));
        size_t added = encode_character(point, item + written);
        if (added == 0)
            return false;
        written += added;
    }
    *size = written;
    return true;
}

bool npy_strings_unpad(const struct npy_header *header, uint8_t *items,
                       struct tensord_string *strings, struct error *error)
{
    uint64_t count;
    tensor_meta_elements(&header->meta, &count);
    for (uint64_t i = 0; i < count; i++) {
        uint8_t *item = items + i * header->item_size;
        size_t size = header->item_size;
        if (header->kind == 'U' && !to_utf8(item, &size))
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "string %" PRIu64 " is not valid Unicode", i);
        while (size > 0 && item[size - 1] == '\0')
            size--;
        strings[i] = (struct tensord_string){(const char *)item, size};
    }
    return true;
}

static struct bytes bytes_of(struct tensord_string string)
{
    return (struct bytes){(const uint8_t *)string.data, string.size};
}

/* Returns the number of characters. `item` may be NULL. */
static size_t fill_item(struct bytes text, bool as_bytes, void *item)
{
    if (as_bytes) {
        if (item && text.size)
            memcpy(item, text.data, text.size);
        return text.size;
    }
    size_t count = 0;
    for (; text.size > 0; count++) {
        uint32_t point = take_character(&text);
        if (item)
            ((uint32_t *)item)[count] = point;
    }
    return count;
}

static bool write_items(struct sink *sink, const struct tensor_meta *meta,
                        const struct tensord_string *strings, size_t count, bool as_bytes,
                        struct error *error)
{
    for (size_t i = 0; i < count; i++) {
        if (strings[i].size > 0 && strings[i].data[strings[i].size - 1] == '\0')
            return error_set(error, STATUS_FAILED_PRECONDITION,
                             ".npy cannot hold string %zu, which ends in a NUL; use --format raw",
                             i);
        as_bytes |= !utf8_is_valid(bytes_of(strings[i]));
    }
    size_t width = 1;
    for (size_t i = 0; i < count; i++)
        width = MAX(width, fill_item(bytes_of(strings[i]), as_bytes, NULL));

    char type[24];
    snprintf(type, sizeof(type), "%c%zu", as_bytes ? 'S' : 'U', width);
    struct npy_preamble preamble = npy_preamble(type, meta);
    size_t item_size = as_bytes ? width : width * sizeof(uint32_t);
    void *item = malloc(item_size);
    if (!item)
        return error_no_memory(error);
    bool is_written = sink_write(sink, preamble.data, preamble.size, error);
    for (size_t i = 0; is_written && i < count; i++) {
        fill_item(bytes_of(strings[i]), as_bytes, memset(item, 0, item_size));
        is_written = sink_write(sink, item, item_size, error);
    }
    free(item);
    return is_written;
}

bool npy_strings_write(struct sink *sink, const struct tensor_meta *meta, const void *data,
                       bool as_bytes, struct error *error)
{
    /* Each string takes a byte at least, so the shape alone cannot ask for much memory. */
    uint64_t count;
    bool is_possible = tensor_meta_elements(meta, &count) && count <= meta->bytes;
    struct tensord_string *strings = calloc(is_possible ? count + 1 : 1, sizeof(*strings));
    if (!strings)
        return error_no_memory(error);

    bool is_written =
        is_possible && tensord_strings_decode(data, meta->bytes, strings, count, NULL) == TENSORD_OK
            ? write_items(sink, meta, strings, count, as_bytes, error)
            : error_set(error, STATUS_DATA_LOSS,
                        "the bytes are not those of a %s; --format raw writes them as they are",
                        tensor_meta_text(meta).text);
    free(strings);
    return is_written;
}
