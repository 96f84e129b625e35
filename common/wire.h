/* The messages between daemons: TensorFlow's four, byte for byte, and what tensord adds.
 * docs/protocol.md has the layout. */
#pragma once

#include "common/arena.h"
#include "common/ranges.h"
#include "common/tensor.h"

#define WIRE_FIXED_SIZE 583
#define WIRE_STATUS_MAX 4092
#define WIRE_FRAME_MAX (16 * MIB)

/* Immediates of RDMA writes. Any lower value is the request index of content. */
#define WIRE_IMMEDIATE_MESSAGE 0xFFFFFFFFU
#define WIRE_IMMEDIATE_ACK 0xFFFFFFFEU

enum wire_type {
    WIRE_META_DATA_UPDATE,
    WIRE_TENSOR_RE_REQUEST,
    WIRE_TENSOR_REQUEST,
    WIRE_ERROR_STATUS,
    WIRE_SETTLE = 16,
    WIRE_SETTLED,
    WIRE_SETTLE_ACK,
    WIRE_PING,
    WIRE_PONG,
    WIRE_INQUIRY,
    WIRE_HINT,
    WIRE_TCP_PATH,
};

/* As Mode in proto/tensor.proto. */
enum read_mode {
    MODE_READ,
    MODE_PEEK,
    MODE_STAT,
    MODE_DECLINE,
    MODE_RENEW,
    MODE_MAP,
    MODE_WATCH,
    MODE_LIST,
    MODE_ASK,
    MODE_COUNT,
};

/* What a reader asks for besides the key. */
struct read_options {
    enum read_mode mode;
    bool newest;
    bool no_wait;
    bool checksum;
    uint64_t publication; /* not 0: this one and no other */
    int64_t ttl;
};

/* Where a sender writes. */
struct wire_target {
    uint64_t remote_addr;
    uint32_t rkey;
    struct bytes scatter; /* the transport's own, where one address and key do not say it all */
};

/* One message. It borrows everything that it points to. proto/peer.proto explains the additions. */
struct wire_message {
    enum wire_type type;
    uint64_t request_index;
    uint64_t number; /* the receive's id, or a notice's number */
    struct tensor_key key;
    const struct tensor_meta *meta; /* NULL: a cache miss */

    /* Requests. */
    struct wire_target target;
    uint64_t capacity;
    uint64_t part_start;
    struct bytes user;
    struct bytes groups;
    struct read_options options;
    const struct range_list *selection;
    bool expects_details;
    struct bytes question;

    /* META_DATA_UPDATE. */
    bool content_follows;
    bool sends_parts;
    bool has_checksum;
    uint64_t checksum;
    uint64_t publication;
    struct bytes user_data;
    struct bytes news;
    int64_t snapshot_time;

    /* ERROR_STATUS and notices. */
    bool wants_answer;
    bool wants_staging;
    int32_t code;
    struct bytes text;
    struct bytes stack; /* ERROR_STATUS's error_details */
    uint64_t posted;
    struct bytes chain;
};

/* What a decoded message points into, besides its input. */
struct wire_storage {
    struct tensor_meta meta;
    struct range_list *selection;
    struct arena arena;
};

const char *wire_type_name(enum wire_type type);

/* Writes the message with its trailer, if it fits in `capacity`, and returns its size either way.
 * Returns 0 without memory. A status is shortened to fit TensorFlow's limit. */
size_t wire_encode(const struct wire_message *message, uint8_t *output, size_t capacity);

/* The size of the message that `stream` starts with, trailer included, or 0 if more bytes are
 * needed to tell. False if it cannot be the start of a message. */
bool wire_frame_size(struct bytes stream, size_t *size, struct error *error);

/* Reads one whole message, with or without a trailer. Release `storage` whatever the result. */
bool wire_decode(struct bytes input, struct wire_message *message, struct wire_storage *storage,
                 struct error *error);

void wire_storage_release(struct wire_storage *storage);
