/* The input as a message between daemons. Whatever decodes must encode to something that does. */
#include "common/wire.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void encode_again(const struct wire_message *message)
{
    size_t size = wire_encode(message, NULL, 0);
    uint8_t *encoded = malloc(size);
    size_t written = wire_encode(message, encoded, size);
    struct wire_message again;
    struct wire_storage storage;
    struct error error;
    bool decodes = wire_decode((struct bytes){encoded, written}, &again, &storage, &error);
    assert(decodes && again.type == message->type && again.number == message->number);
    assert(!again.meta == !message->meta);
    assert(!again.meta || tensor_meta_equal(again.meta, message->meta));
    assert(!message->selection || again.selection->bytes == message->selection->bytes);
    wire_storage_release(&storage);
    free(encoded);
}

static void decode(struct bytes input)
{
    struct wire_message message;
    struct wire_storage storage;
    struct error error = {0};
    if (wire_decode(input, &message, &storage, &error))
        encode_again(&message);
    else
        assert(error.status != STATUS_OK && error.message[0]);
    wire_storage_release(&storage);
}

/* Chance alone seldom gets a long message's sizes right, so the input is also tried as just the
 * type, the last fields of the fixed part, and the trailer. */
static void decode_with_padding(const uint8_t *data, size_t size)
{
    enum {
        FIELDS = 37
    };
    if (size < 1 + FIELDS)
        return;
    uint32_t trailer = (uint32_t)(size - 1 - FIELDS);
    size_t total = WIRE_FIXED_SIZE + sizeof(trailer) + trailer;
    uint8_t *padded = calloc(1, total);
    padded[0] = data[0];
    memcpy(padded + WIRE_FIXED_SIZE - FIELDS, data + 1, FIELDS);
    memcpy(mempcpy(padded + WIRE_FIXED_SIZE, &trailer, sizeof(trailer)), data + 1 + FIELDS,
           trailer);
    decode((struct bytes){padded, total});
    free(padded);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    decode((struct bytes){data, size});
    decode_with_padding(data, size);
    return 0;
}
