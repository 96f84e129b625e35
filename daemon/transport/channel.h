/* The one interface over verbs, TCP and this host's own memory.
 *
 * A channel joins two daemons. It carries an ordered stream of message bytes, and content, which
 * is ordered neither against the stream nor within itself. The one exception is an empty write:
 * once posted, it arrives before any later message that closes its buffer, or not at all.
 *
 * Loop thread only. No call into a channel raises an event before it returns, and an event's
 * handler may make any call, `close` included. */
#pragma once

#include "common/wire.h"

/* A buffer that waits for content. The caller keeps it, and its memory, until all content that was
 * admitted or posted has arrived, or until `closed`. */
struct inbound {
    uint32_t index;
    const struct range_list *ranges; /* NULL only if `bytes` is 0 */
    uint64_t bytes;                  /* how much of the ranges' stream is open, from its start */

    /* A transport that writes the buffer itself adds each chunk here before it touches it, and
     * fails the channel if the sum would pass `bytes`. */
    uint64_t admitted;
    /* Some of the bytes that `content` has counted went down with a path, and will never come. Once
     * all are counted the buffer is quiet, and the caller asks for them again. */
    bool has_lost_content;
    /* Content came by TCP for ranges on a GPU. It is counted, but was thrown away. */
    bool has_discarded_content;

    /* Set by `expose`. The caller frees target.scatter. */
    struct wire_target target;
    uint32_t rails; /* the RDMA transport's own */
};

/* Content to send. The caller keeps it, and all that it points to, until `written` or `closed`. */
struct outbound {
    uint32_t index;
    const struct range_list *layout;    /* NULL only if `bytes` is 0 */
    const struct range_list *selection; /* NULL: the whole layout */
    uint64_t bytes;                     /* 0 still sends one empty write */
    uint64_t offset;                    /* where they go in the peer's buffer */
    struct wire_target target;          /* from the peer, so not to be trusted */
    bool is_slice;                      /* the caller's note: one of several writes to the buffer */

    uint64_t posted;         /* how many bytes the peer will see arrive; final at `written` */
    struct channel *channel; /* the caller's note of which of its channels has the write */
    void *transport_data;
};

/* Only RDMA takes ranges that are on a GPU. A refusal of them has one of these statuses, or else
 * tells of a registration that failed. */
#define REFUSED_FOR_TCP STATUS_UNIMPLEMENTED
#define REFUSED_FOR_NO_RAIL STATUS_FAILED_PRECONDITION

enum exposure {
    EXPOSURE_READY,
    EXPOSURE_PENDING, /* `exposed` or `closed` follows, and the caller keeps the buffer till then */
    EXPOSURE_FAILED,
};

struct channel_events {
    /* The next bytes of the message stream, cut anywhere. They last until the handler returns. */
    void (*messages)(void *owner, struct bytes stream);
    /* The buffer that is open under this index, or NULL, for which the channel fails. */
    struct inbound *(*find_inbound)(void *owner, uint32_t index);
    /* That many more bytes are in the buffer, with their final values. 0 is an empty write. */
    void (*content)(void *owner, uint32_t index, uint64_t bytes);
    /* `error` is NULL on success. */
    void (*exposed)(void *owner, struct inbound *inbound, const struct error *error);
    /* Nothing reads the source any more. An error here fails this write alone. */
    void (*written)(void *owner, struct outbound *outbound, const struct error *error);
    /* The channel is of no more use. The owner calls `close`. */
    void (*failed)(void *owner, const struct error *error);
    /* After `close`: no buffer is read or written any more, and the channel is freed. */
    void (*closed)(void *owner);
};

struct channel;

struct channel_ops {
    const char *name; /* "rdma", "tcp" or "local" */

    /* Queues bytes for the message stream. With no memory, or a peer that takes none for too long,
     * the channel fails. */
    void (*send)(struct channel *channel, struct bytes message);
    /* Sends what `send` and `write` have queued. A channel may also do so earlier. */
    void (*flush)(struct channel *channel);
    /* Makes the buffer writable by the peer, and says where it is. */
    enum exposure (*expose)(struct channel *channel, struct inbound *inbound, struct error *error);
    /* One `written` follows, unless this returns false or the channel is closed first. */
    bool (*write)(struct channel *channel, struct outbound *outbound, struct error *error);
    /* Posts no more of an unfinished write. Its `written` event still comes. */
    void (*stop_write)(struct channel *channel, struct outbound *outbound);
    /* Destroys every lane. The only event after this is `closed`. */
    void (*close)(struct channel *channel);
};

struct channel {
    const struct channel_ops *ops;
    const struct channel_events *events;
    void *owner;
};
