#include "common/framing.h"

#include <endian.h>

uint8_t *framing_add(struct byte_queue *queue, size_t body_size)
{
    uint8_t *room =
        body_size <= UINT32_MAX ? byte_queue_extend(queue, FRAMING_HEADER_SIZE + body_size) : NULL;
    if (!room)
        return NULL;
    memcpy(room, &(uint32_t){htole32((uint32_t)body_size)}, FRAMING_HEADER_SIZE);
    return room + FRAMING_HEADER_SIZE;
}

bool framing_add_message(struct byte_queue *queue, const ProtobufCMessage *message)
{
    uint8_t *body = framing_add(queue, protobuf_c_message_get_packed_size(message));
    if (body)
        protobuf_c_message_pack(message, body);
    return body != NULL;
}

size_t framing_body_size(const struct byte_queue *queue)
{
    uint32_t size = 0;
    if (byte_queue_size(queue) >= FRAMING_HEADER_SIZE)
        memcpy(&size, queue->data + queue->start, FRAMING_HEADER_SIZE);
    return le32toh(size);
}

size_t framing_missing(const struct byte_queue *queue)
{
    size_t whole = FRAMING_HEADER_SIZE + framing_body_size(queue);
    return whole - MIN(whole, byte_queue_size(queue));
}

bool framing_take(struct byte_queue *queue, struct bytes *body)
{
    if (framing_missing(queue))
        return false;
    size_t size = framing_body_size(queue);
    struct bytes frame = byte_queue_pop(queue, FRAMING_HEADER_SIZE + size);
    *body = (struct bytes){frame.data + FRAMING_HEADER_SIZE, size};
    return true;
}
