/* libtensord: publish and receive tensors through this host's tensord.
 * The guide is c-api.md, which is installed in share/doc/tensord with two examples.
 *
 * Failure.  A call that can fail returns a status. Its last argument may be NULL; otherwise a
 *           failure puts an error there, which the caller frees, and a success leaves it alone.
 * Threads.  Any thread may make any call at any time, but must not use what another is freeing.
 *           The library installs no signal handler, prints nothing and never exits. It makes
 *           progress only inside calls, unless tensord_start_thread has given it a thread.
 * Fork.     In a child, an inherited client's calls fail with FAILED_PRECONDITION, and freeing
 *           what was inherited is harmless. Connect again there. The parent never reuses a block
 *           that it held at a fork, so the child's view changes only if the parent writes to it.
 * Restart.  If the daemon dies, operations in progress fail with UNAVAILABLE once it can no longer
 *           touch their buffers. The next call connects again; blocks and sites stay usable.
 * Growth.   Options begin with their size, and zero is every field's default. Structs that the
 *           library returns by pointer may gain fields at their end. The others never change.
 * Time.     Durations are nanoseconds. In options, 0 is the default and a negative one has run out
 *           already, so make sure that `deadline - now` is never 0. A wait or a poll only looks if
 *           its timeout is 0 or negative: unlike poll(2), "for ever" is TENSORD_FOREVER, not -1. */
#ifndef TENSORD_H
#define TENSORD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TENSORD_SECOND INT64_C(1000000000)
#define TENSORD_FOREVER INT64_MAX
#define TENSORD_NAME_MAX 512
#define TENSORD_DIMS_MAX 32
#define TENSORD_USER_DATA_MAX 4096
#define TENSORD_RUN_MAX 64
#define TENSORD_RANKS_MAX 65536

typedef struct tensord_client tensord_client; /* a connection, and its memory */
typedef struct tensord_op tensord_op;         /* one operation, and later its result */
typedef struct tensord_block tensord_block;   /* shared memory */
typedef struct tensord_group tensord_group;   /* the contents list of one published group */
typedef struct tensord_error tensord_error;
typedef struct tensord_subscription tensord_subscription; /* a reader's place in a name's steps */
typedef struct tensord_fence tensord_fence;               /* a point in the work of GPU streams */

/* The library's version, as "1.2.3". */
const char *tensord_version(void);

/* ---- Errors ---- */

/* gRPC's codes. */
typedef enum tensord_status {
    TENSORD_OK,
    TENSORD_CANCELLED,
    TENSORD_UNKNOWN,
    TENSORD_INVALID_ARGUMENT,
    TENSORD_DEADLINE_EXCEEDED,
    TENSORD_NOT_FOUND,
    TENSORD_ALREADY_EXISTS,
    TENSORD_PERMISSION_DENIED,
    TENSORD_RESOURCE_EXHAUSTED,
    TENSORD_FAILED_PRECONDITION,
    TENSORD_ABORTED,
    TENSORD_OUT_OF_RANGE,
    TENSORD_UNIMPLEMENTED,
    TENSORD_INTERNAL,
    TENSORD_UNAVAILABLE,
    TENSORD_DATA_LOSS,
    TENSORD_UNAUTHENTICATED,
} tensord_status;

const char *tensord_status_name(tensord_status status); /* "NOT_FOUND" */

/* The strings are UTF-8 and live as long as the error. The message may quote other people's text.
 * The report is the daemon's account of a failed transfer, with both call stacks, as its log has
 * it. Both forms of it are "" where there is none. */
tensord_status tensord_error_status(const tensord_error *error);
const char *tensord_error_message(const tensord_error *error);
const char *tensord_error_report(const tensord_error *error);
const char *tensord_error_json(const tensord_error *error);
void tensord_error_free(tensord_error *error); /* accepts NULL, as every *_free does */

/* For a library that is built on this one. It copies `message`, and never returns NULL. */
tensord_error *tensord_error_new(tensord_status status, const char *message);

/* ---- Element types ---- */

/* TensorFlow's numbers. tensord_dtype_by_name knows the rarer types too. */
enum {
    TENSORD_FLOAT32 = 1,
    TENSORD_FLOAT64 = 2,
    TENSORD_INT32 = 3,
    TENSORD_UINT8 = 4,
    TENSORD_INT16 = 5,
    TENSORD_INT8 = 6,
    TENSORD_STRING = 7,
    TENSORD_COMPLEX64 = 8,
    TENSORD_INT64 = 9,
    TENSORD_BOOL = 10,
    TENSORD_BFLOAT16 = 14,
    TENSORD_UINT16 = 17,
    TENSORD_COMPLEX128 = 18,
    TENSORD_FLOAT16 = 19,
    TENSORD_UINT32 = 22,
    TENSORD_UINT64 = 23,
    TENSORD_FLOAT8_E5M2 = 24,
    TENSORD_FLOAT8_E4M3FN = 25,
};

const char *tensord_dtype_name(uint32_t dtype);   /* "bfloat16", or NULL */
uint32_t tensord_dtype_by_name(const char *name); /* 0 if there is none */
unsigned tensord_dtype_bits(uint32_t dtype);      /* 0 for strings and unknown types */

/* ---- Connecting ---- */

/* A pointer to options in C: TENSORD_OPTIONS(receive, .peer = "node1", .name = "x"). */
#define TENSORD_OPTIONS(kind, ...)                                                       \
    (&(struct tensord_##kind##_options){.size = sizeof(struct tensord_##kind##_options), \
                                        __VA_ARGS__})

struct tensord_connect_options {
    size_t size;
    const char *socket;  /* default: $TENSORD_SOCKET, else the user's daemon, else the system's */
    const char *process; /* this process's name in reports; default: the program's */
    const char *space;   /* the namespace of calls that name none; default: the user's */
    int64_t timeout_ns;  /* for the daemon's greeting; default 10 s */
    uint64_t idle_bytes; /* unused memory to keep for reuse; default: an eighth of the host's */
};

/* `options` may be NULL. */
tensord_status tensord_connect(const struct tensord_connect_options *options,
                               tensord_client **client, tensord_error **error);

/* Cancels what is in progress and waits until its buffers are quiet. What was published stays.
 * Other threads' waits return. Operations, blocks and groups stay valid until they are freed, and
 * while one of them is, calls on `client` fail cleanly. Accepts NULL. */
void tensord_close(tensord_client *client);

/* All of tensord_close but letting go of `client`, for a caller whose other threads may still use
 * it. It may be called more than once, and tensord_close must still follow. */
void tensord_disconnect(tensord_client *client);

/* tensord_disconnect, but it waits no longer than `timeout_ns` for a daemon that does not answer.
 * False means that the daemon may still write to a destination: call again, or poll, until it has
 * ended. After true, tensord_close does not wait. */
bool tensord_disconnect_within(tensord_client *client, int64_t timeout_ns);

/* Whether it has been disconnected, or belongs to the parent of this process. */
bool tensord_is_closed(tensord_client *client);

struct tensord_thread_options {
    size_t size;
    /* May be NULL. Runs on the thread whenever events wait, and must take them all, with
     * tensord_poll and a timeout of 0. It may make any call. Nothing progresses while it runs. */
    void (*on_events)(void *context);
    void *context;
    /* May be NULL. Runs on the thread with what the daemon has logged of a receive that has waited
     * ten seconds: what its timeout would say. The text may quote other people's. */
    void (*on_hint)(void *context, const char *text);
};

/* Gives the client its one progress thread, which blocks every signal. Operations and flows then
 * move, and idle memory is given back, while the caller computes; and slow work, such as making a
 * receive's block or copying out of it, never happens inside tensord_poll. Disconnecting ends the
 * thread, and waits for `on_events` to return. `options` may be NULL. */
tensord_status tensord_start_thread(tensord_client *client,
                                    const struct tensord_thread_options *options,
                                    tensord_error **error);

/* This struct and tensord_memory_info share their names with functions, so C++ needs the typedefs.
 */
#if defined(__cplusplus) && defined(__GNUC__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wshadow"
#endif

typedef struct tensord_daemon_info {
    uint64_t boot; /* changes when the daemon restarts */
    char host[256];
    char address[320]; /* what other hosts dial */
    char user[256];    /* the user's own namespace */
    char socket[112];
} tensord_daemon_info_t;

/* What the daemon said when it last greeted this client. */
void tensord_daemon_info(tensord_client *client, struct tensord_daemon_info *info);

/* ---- Shared memory ---- */

/* Memory that the daemon reads and writes in place, aligned to 64 bytes, with undefined contents.
 * Other calls recognise it by its address, and keep the block alive while they use it. */
tensord_status tensord_alloc(tensord_client *client, size_t size, tensord_block **block,
                             tensord_error **error);

/* tensord_alloc, for a block that tensors only pass through, as on their way to a GPU. A receive
 * into it may fail while the daemon can still write to it, and so ends by its deadline even if the
 * daemon is frozen. After any failure, free the block and do not use it again. */
tensord_status tensord_alloc_stage(tensord_client *client, size_t size, tensord_block **block,
                                   tensord_error **error);

/* Makes a block of the caller's own memfd, which must be sealed with F_SEAL_SHRINK. The caller
 * keeps `fd`. `mapping` is the caller's shared mapping of all of it, which must outlive the block's
 * use, or NULL to have one made. Freeing the block detaches it. */
tensord_status tensord_attach(tensord_client *client, int fd, void *mapping, tensord_block **block,
                              tensord_error **error);

void *tensord_block_data(const tensord_block *block);
size_t tensord_block_size(const tensord_block *block);

/* Blocks count references: each tensord_block_ref needs one more tensord_block_free. */
tensord_block *tensord_block_ref(tensord_block *block);
void tensord_block_free(tensord_block *block);

/* A reference to the whole region that `block` was carved from, as for pinning it for a GPU. It
 * keeps the region mapped at its address, and keeps none of the region's blocks from reuse. */
tensord_block *tensord_block_region(tensord_block *block);

/* Whether these bytes lie in one block of `client`, and so can be lent or received in place. */
bool tensord_is_shared(tensord_client *client, const void *data, size_t size);

/* Gives every unused region back to the system now. */
void tensord_trim(tensord_client *client);

typedef struct tensord_memory_info {
    uint64_t regions;      /* now */
    uint64_t region_bytes; /* their size */
    uint64_t used_bytes;   /* in blocks, snapshots that are still published included */
    uint64_t regions_made; /* ever */
} tensord_memory_info_t;
void tensord_memory_info(tensord_client *client, struct tensord_memory_info *info);

#if defined(__cplusplus) && defined(__GNUC__)
#pragma GCC diagnostic pop
#endif

/* ---- Ranges and slices ---- */

/* `count` pieces of `length` bytes. Piece i is at base + offset + stride * i, or with `indexes` at
 * base + offset + stride * indexes[i]. Without `indexes`, a count of 0 means 1. A list's pieces,
 * one after another, are the tensor's bytes. In a selection `base` is NULL, and offsets are in the
 * published bytes. A destination whose pieces overlap is refused. */
struct tensord_range {
    void *base;
    uint64_t offset;
    uint64_t length;
    uint64_t count;
    uint64_t stride;
    const uint32_t *indexes;
};

/* INVALID_ARGUMENT if the ranges name any byte twice. It looks only at addresses, so the memory may
 * be of any kind. */
tensord_status tensord_ranges_apart(const struct tensord_range *ranges, size_t count,
                                    tensord_error **error);

/* Elements start <= i < stop along one dimension. */
struct tensord_slice {
    uint64_t dim;
    uint64_t start;
    uint64_t stop;
};

/* The ranges that hold a slice of a row-major tensor, with at most one entry of `slices` for each
 * dimension. With `base` NULL they are a selection; otherwise they name that part of a tensor at
 * `base`. The caller frees *ranges with free(). */
tensord_status tensord_slice_ranges(uint32_t dtype, const uint64_t *dims, size_t rank,
                                    const struct tensord_slice *slices, size_t slice_count,
                                    void *base, struct tensord_range **ranges, size_t *range_count,
                                    tensord_error **error);

/* Chosen positions along one dimension of one part, in this order, as for some experts of many. The
 * part then has `count` elements along `dim`, and must have no slice of that dimension. */
struct tensord_pick {
    size_t part; /* its position among the parts */
    uint64_t dim;
    const uint64_t *indexes;
    size_t count;
};

/* ---- Call sites ---- */

/* Where a call came from. All zeros: the C caller's file, line and function, inside its thread's
 * scopes. For source text or a whole stack in reports, make a site with tensord_intern_stack. */
struct tensord_site {
    uint32_t table;
    int64_t handle;
};

/* Any string may be NULL. */
struct tensord_frame {
    const char *file;
    const char *function;
    const char *source;          /* the text of `line`, and of following lines if wanted */
    const char *module_class;    /* the module whose method this frame runs, as "Attention", */
    const char *module_instance; /* and its name in its parent, as "attn" */
    uint32_t line;
    uint32_t start; /* the bytes of `source` to underline; both 0: all of it */
    uint32_t end;
};

/* A site for a stack, outermost frame first. The first use of a stack sends it to the daemon,
 * without waiting; a repeat costs a lookup. A site is valid for as long as its client. */
tensord_status tensord_intern_stack(tensord_client *client, const struct tensord_frame *frames,
                                    size_t count, struct tensord_site *site, tensord_error **error);

/* Registers a PyTorch archive, from `fd` or, if that is -1, from bytes; the caller keeps both.
 * Its handles are then sites: {*table, handle}. Waits for the daemon to read it. */
tensord_status tensord_add_archive(tensord_client *client, int fd, const void *data, size_t size,
                                   uint32_t *table, tensord_error **error);

/* Until the matching pop, this thread's calls are reported as made inside module `name`, of class
 * `kind` (may be NULL), entered at the line of the push. The strings are copied. */
#define tensord_scope_push(...) tensord_scope_push_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_scope_push_at(const char *file, int line, const char *function,
                                     tensord_client *client, const char *name, const char *kind,
                                     tensord_error **error);
void tensord_scope_pop(tensord_client *client);

/* The first three arguments of each *_at function, which the macro of the same name supplies.
 * The strings must never change or go away. Bindings pass NULL, 0, NULL, and set `site`. */
#define TENSORD_HERE __FILE__, __LINE__, __func__

/* ---- Operations ----
 *
 * Each takes (client, options, op, error), and by default blocks until it has ended, signals or
 * not. With TENSORD_ASYNC it returns once started, and the status is only that of starting.
 *
 * `op` may be NULL. Otherwise a call that returns TENSORD_OK sets *op, which the caller frees, and
 * any other sets it to NULL. Options, and all that they point to, are read during the call; only
 * lent memory and a receive's destination are used later.
 *
 * A start that fails makes no event, so check its status. With `op` NULL, only a TENSORD_NOTIFY
 * event can tell of a later failure or a release, and a receive with no destination uses up its
 * share and throws the bytes away.
 *
 * Without a progress thread, a receive into a new block needs a call into the library between the
 * publish and its deadline, because the library makes the block once it knows the size. */

enum {
    TENSORD_ASYNC = 1 << 0,
    TENSORD_NOTIFY = 1 << 1, /* ASYNC, and tensord_poll reports its end */
    TENSORD_MORE = 1 << 2,   /* ASYNC, and may wait for the next call, wait, poll or flush, so that
                                many operations share one write */

    TENSORD_CHECKSUM = 1 << 3, /* publish: readers verify the bytes; receive: verify them anyway */

    /* Publish. */
    TENSORD_LEND = 1 << 4, /* no copy: leave the shared memory unchanged until its release */
    TENSORD_HAND_OVER =
        1 << 5,             /* no copy and no release: the caller never writes the block again */
    TENSORD_KEEP = 1 << 6,  /* for any number of readers, until dropped or expired */
    TENSORD_DEAD = 1 << 7,  /* this step has no value */
    TENSORD_GROUP = 1 << 8, /* publish `items` as one */

    /* Receive. */
    TENSORD_NEWEST = 1 << 9,         /* the highest step at or after `step` */
    TENSORD_NO_WAIT = 1 << 10,       /* NOT_FOUND instead of waiting for the publish */
    TENSORD_FAIL_FAST = 1 << 11,     /* UNAVAILABLE as soon as the peer cannot be reached */
    TENSORD_CONFIRM_LATER = 1 << 12, /* the reader counts only after tensord_finish */
    TENSORD_MAY_ALLOCATE = 1 << 13,  /* if the destination is too small, use a new block instead */

    /* Fail and remove. */
    TENSORD_PREFIX = 1 << 14,    /* `name` is a prefix: this makes them abort and clear */
    TENSORD_ALL_STEPS = 1 << 15, /* remove: every step of `name` */

    /* Receive and flows. A daemon that lacks one fails the start as UNIMPLEMENTED. */
    TENSORD_LOW_PRIORITY = 1 << 16,  /* other receives of this host go first */
    TENSORD_WAIT_FOR_PEER = 1 << 17, /* try a peer that refuses connections until the deadline */

    /* Receive, with TENSORD_CONFIRM_LATER and a progress thread. Confirming a small tensor from
     * another host then shares a write with the next call, or waits 2 ms. In return, such a share
     * counts if the process ends before it has been confirmed or given back. */
    TENSORD_CONFIRM_LAZILY = 1 << 18,

    /* Receive and flows. An older daemon ignores them. */
    TENSORD_PATIENT = 1 << 19, /* the wait is meant to be long, so nothing is logged of it */
    TENSORD_TIMED = 1 << 20,   /* one more message gives the snapshot's time, and sharper phases */

    /* Publish, but not with TENSORD_LEND. The snapshot is compared with this client's last one of
     * the name, if that is still published, and subscribers then read only what has changed. */
    TENSORD_DELTA = 1 << 21,

    /* Any of the call's addresses may be in GPU memory: see "GPU memory" below. */
    TENSORD_GPU = 1 << 22,
};

/* How the options of every operation begin. */
#define TENSORD_COMMON_OPTIONS                            \
    size_t size;                                          \
    uint64_t flags;                                       \
    uint64_t tag; /* the caller's own, for its events */  \
    struct tensord_site site;                             \
    const char *space; /* the namespace; NULL: default */ \
    const char *name;                                     \
    int64_t step

/* How the options end of those that take TENSORD_GPU. */
#define TENSORD_GPU_OPTIONS                                                                \
    void *stream;        /* a cudaStream_t; NULL: the default stream of each GPU in use */ \
    tensord_fence *fence /* in place of `stream` */

/* `dims` counts only together with `rank`, and a rank of 0 is a scalar. In C this sets both:
 * TENSORD_OPTIONS(publish, .dtype = TENSORD_FLOAT32, TENSORD_SHAPE(2, 3), ...). */
#define TENSORD_SHAPE(...)                                                                   \
    .rank = sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t), .dims = (const uint64_t[]) \
    {                                                                                        \
        __VA_ARGS__                                                                          \
    }

/* One tensor of a group, to publish. Items with the same `data` and size are tied: they move once.
 */
struct tensord_item {
    const char *name;
    uint32_t dtype;
    uint32_t rank;
    const uint64_t *dims;
    const void *data;                   /* row-major, */
    const struct tensord_range *ranges; /* or in pieces */
    size_t range_count;
    uint64_t bytes; /* needed only for strings */
    bool copy;      /* take a snapshot of this one even if the group is lent or handed over */
};

/* Says that an item is a box of a larger tensor. Both lists are as long as the item's `dims`. With
 * `shape` NULL the item is the whole tensor. A box may be empty, and boxes may overlap: wherever
 * two ranks have the same element, they are taken to be replicas. A rank with several boxes of one
 * tensor gives several items of that name. */
struct tensord_shard {
    const uint64_t *shape;  /* of the whole tensor */
    const uint64_t *offset; /* of the item's first element in it; NULL: all zeros */
};

struct tensord_publish_options {
    TENSORD_COMMON_OPTIONS;
    uint32_t dtype;
    uint32_t rank;
    const uint64_t *dims;
    const void *data;                   /* row-major, in any memory unless it is lent, */
    const struct tensord_range *ranges; /* or in pieces */
    size_t range_count;
    uint64_t bytes; /* the size of `data`: needed for strings, and otherwise checked if not 0 */

    uint32_t readers;   /* default 1 */
    uint32_t keep_last; /* if not 0, all but this many highest steps of the name are dropped */
    int64_t ttl_ns;     /* default: the daemon's */
    const void *user_data;
    size_t user_data_size; /* up to TENSORD_USER_DATA_MAX; for a group, 32 less */

    /* With TENSORD_GROUP, in place of dtype to bytes. */
    const struct tensord_item *items;
    size_t item_count;
    const void *metadata; /* anything about the group, of any size */
    size_t metadata_size;

    /* Bytes that say how the group's tensors nest, for tensord_group_tree. The library does not
     * read them. Release 0.1.0 refuses to list a group that has a tree, or is a rank's. */
    const void *tree;
    size_t tree_size;

    /* With `shard_ranks`, the group is one rank's share of `name`, and its key is NAME/@RUN/RANK.
     * Readers use tensord_gather with `hosts`. `readers` and `keep_last` count for each rank, and
     * with `keep_last` a new run also drops what earlier runs left of `name` on this host. */
    const struct tensord_shard *shards; /* NULL, or one for each item */
    uint32_t shard_rank;                /* from 0 */
    uint32_t shard_ranks;               /* up to TENSORD_RANKS_MAX */
    const char *run; /* the same for all ranks, and new after a restart: up to TENSORD_RUN_MAX bytes
                        without a slash */

    /* For tensord_push. */
    uint32_t max_unread; /* default: no limit */
    int64_t timeout_ns;  /* for room in the queue; default: none */

    TENSORD_GPU_OPTIONS;
};

/* Puts a tensor in this host's table, where it outlives its publisher. Unless it is lent or handed
 * over it is copied before the call returns, even with TENSORD_ASYNC. If `keep_last` drops it at
 * once, because higher steps are there, it succeeds with a warning. */
#define tensord_publish(...) tensord_publish_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_publish_at(const char *file, int line, const char *function,
                                  tensord_client *client,
                                  const struct tensord_publish_options *options, tensord_op **op,
                                  tensord_error **error);

typedef enum tensord_mode {
    TENSORD_READ,    /* moves the bytes, and counts as one reader */
    TENSORD_PEEK,    /* moves the bytes, and does not count */
    TENSORD_STAT,    /* only the dtype, shape and user data */
    TENSORD_DECLINE, /* counts as one reader, and moves nothing */
    TENSORD_RENEW,   /* sets the time to live to `ttl_ns` */
    TENSORD_MAP,     /* same host and user: the publisher's own memory, read-only. It counts as one
                        reader when the operation and its block have both been freed */
    TENSORD_OPEN,    /* STAT, and for a group also fetches its contents: see tensord_op_group */
} tensord_mode;

/* One tensor of a group, or a slice of it, to read. Two parts may have exactly the same
 * destination, as tied weights do: the read then fails, and uses no share, unless their bytes are
 * equal. Any other overlap is refused. */
struct tensord_part {
    const char *name;
    const struct tensord_slice *slices;
    size_t slice_count;
    void *data;                         /* where it goes: here, with room for exactly `bytes`, */
    const struct tensord_range *ranges; /* or in these pieces, or with neither in a new block */
    size_t range_count;
    uint64_t bytes;
};

struct tensord_receive_options {
    TENSORD_COMMON_OPTIONS;
    const char *peer;      /* a name from [peers], host[:port] or [v6]:port; default "local" */
    const char *reference; /* in place of peer, space, name and step */
    tensord_mode mode;
    int64_t timeout_ns; /* default: the daemon's */
    int64_t ttl_ns;     /* for TENSORD_RENEW */

    /* The destination, filled from its start; it may be larger than needed. With none, the result
     * is in a new block. Shared memory is written in place, and other memory through a copy. */
    void *data;
    uint64_t bytes;
    const struct tensord_range *ranges;
    size_t range_count;

    /* If dtype is not 0, a whole tensor of any other dtype or shape fails, and stays published. */
    uint32_t dtype;
    uint32_t rank;
    const uint64_t *dims;

    const struct tensord_range *selection; /* not NULL: only these of the published bytes */
    size_t selection_count;

    /* Reads from an opened group, in place of the key, the destination and the selection. With
     * `parts` NULL, every tensor goes into one new block. However many parts, it is one reader. */
    tensord_group *group;
    const struct tensord_part *parts;
    size_t part_count;

    TENSORD_GPU_OPTIONS;
};

/* Asks for a tensor, and waits for its publish until the timeout. Once it has ended, in any way,
 * nothing writes to its destination; after a failure the contents are undefined.
 *
 * If this host's daemon is frozen, a receive still ends shortly after its deadline, with two
 * exceptions: one whose destination is shared memory, which could not be kept quiet, and an
 * asynchronous read without TENSORD_CONFIRM_LATER, which could still use up its share. */
#define tensord_receive(...) tensord_receive_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_receive_at(const char *file, int line, const char *function,
                                  tensord_client *client,
                                  const struct tensord_receive_options *options, tensord_op **op,
                                  tensord_error **error);

struct tensord_fail_options {
    TENSORD_COMMON_OPTIONS;
    tensord_status code;
    const char *message; /* beyond 2 KiB it loses its middle */
    int64_t ttl_ns;
    /* May be NULL. Lines that say what led to it, which end the readers' reports; for a failure
     * that is passed on, tensord_error_report of the one before. Lines that are indented by six
     * spaces count as source text. Beyond 32 KiB it loses its middle. */
    const char *origin;
};

/* Answers present and future readers of a key with a status and this call's stack. With
 * TENSORD_PREFIX it aborts the step of every name under a prefix, and frees those tensors. */
#define tensord_fail(...) tensord_fail_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_fail_at(const char *file, int line, const char *function,
                               tensord_client *client, const struct tensord_fail_options *options,
                               tensord_op **op, tensord_error **error);

struct tensord_key_options {
    TENSORD_COMMON_OPTIONS;
};

/* Drops a key, or with TENSORD_ALL_STEPS a name. With TENSORD_PREFIX it clears: forgets every
 * tensor and failure under a prefix at all steps. A name's shards on this host go with it, and with
 * TENSORD_ALL_STEPS so do the items of its queue. The result has the count. */
#define tensord_remove(...) tensord_remove_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_remove_at(const char *file, int line, const char *function,
                                 tensord_client *client, const struct tensord_key_options *options,
                                 tensord_op **op, tensord_error **error);

/* Says that this process will publish under the prefix `name` at `step`. It stands until
 * tensord_finish. If the process dies or frees `op` first, readers fail at once. */
#define tensord_promise(...) tensord_promise_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_promise_at(const char *file, int line, const char *function,
                                  tensord_client *client, const struct tensord_key_options *options,
                                  tensord_op **op, tensord_error **error);

/* Ends `target`: a promise, a stream that is being published, or a receive or flow with
 * TENSORD_CONFIRM_LATER. The code TENSORD_OK keeps the promise, ends the stream or confirms the
 * delivery. Any other fails the readers with this call's stack, or leaves the tensor for another
 * reader. The key in `options`, which may be NULL, is ignored. */
#define tensord_finish(...) tensord_finish_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_finish_at(const char *file, int line, const char *function,
                                 tensord_op *target, const struct tensord_fail_options *options,
                                 tensord_op **op, tensord_error **error);

/* For a receive or flow with TENSORD_CONFIRM_LATER: confirms the delivery now, or as soon as it has
 * succeeded. Unlike tensord_finish it waits for nothing, and cannot fail. */
void tensord_confirm(tensord_op *op);

/* Takes back a tensord_confirm. False if it is too late: the reader has counted. */
bool tensord_hold(tensord_op *op);

struct tensord_query_options {
    TENSORD_COMMON_OPTIONS;
    /* "status", "failures" or "waits"; "ping" or "doctor", with a peer as the argument; or "list",
     * for a page of the keys under the prefix `name`, with the last page's "next" as argument. */
    const char *topic;
    const char *argument;
    int64_t timeout_ns;
    /* For "list": whose table, as far as this user may read it; default "local". So too for
     * "own_waits", which is "waits" for this user alone, with the host's name and its peers. */
    const char *peer;
};

/* The result has JSON text. */
tensord_status tensord_query(tensord_client *client, const struct tensord_query_options *options,
                             tensord_op **op, tensord_error **error);

/* ---- Waiting ---- */

typedef enum tensord_wait_result {
    TENSORD_READY,
    TENSORD_TIMED_OUT,
    TENSORD_INTERRUPTED, /* a signal handler ran on this thread */
} tensord_wait_result;

/* Waits until `op` has ended. A timeout of 0 only looks. Giving up does not cancel. */
tensord_wait_result tensord_wait(tensord_op *op, int64_t timeout_ns);

/* The same, until nothing reads a lent publish's memory any more. */
tensord_wait_result tensord_wait_released(tensord_op *op, int64_t timeout_ns);

/* Asks that a receive or a flow end now. It still has to be waited for, and may yet succeed. Other
 * operations, and those that have ended, are not affected. */
void tensord_cancel(tensord_op *op);

typedef enum tensord_event_kind {
    TENSORD_EVENT_DONE,
    /* Once, for a lent publish whose DONE had TENSORD_OK, and never in the same batch as that. Free
     * such an operation only now, or this event is lost. A lend that failed has none. */
    TENSORD_EVENT_RELEASED,
    TENSORD_EVENT_READY, /* a stream for which tensord_stream_wait timed out is ready now */
} tensord_event_kind;

struct tensord_event {
    uint64_t tag;
    tensord_op *op; /* the caller's handle, not a new one; NULL if it took none */
    tensord_event_kind kind;
    tensord_status status;
};

/* Collects up to `capacity` events of operations started with TENSORD_NOTIFY, waiting for the
 * first. A batch has at most one event of each operation. Returns 0 after a timeout, a signal or
 * tensord_wake. After tensord_disconnect it gives the events of all that was cancelled, and then
 * returns 0 at once: see tensord_is_closed.
 *
 * Without a progress thread, a poll also makes receives' blocks and copies out of them, whatever
 * its timeout. An event loop should start the thread, or receive into blocks that it made before.
 */
size_t tensord_poll(tensord_client *client, struct tensord_event *events, size_t capacity,
                    int64_t timeout_ns);

/* Gives an operation the events of TENSORD_NOTIFY after its start, those that it has missed too. */
void tensord_notify(tensord_op *op, uint64_t tag);

/* Makes one tensord_poll return, the present one or else the next. */
void tensord_wake(tensord_client *client);

/* A descriptor that is readable when tensord_poll with a timeout of 0 has work, which may bring no
 * event. It is the same across reconnections, and the client owns it. -1 if none can be made.
 * Once it exists, starts and flushes never wait for room in the socket. */
int tensord_fd(tensord_client *client);

/* Sends what TENSORD_MORE has held back. */
void tensord_flush(tensord_client *client);

/* ---- Results ---- */

typedef enum tensord_release {
    TENSORD_NOT_RELEASED,
    TENSORD_RELEASE_READ,
    TENSORD_RELEASE_DECLINED,
    TENSORD_RELEASE_EXPIRED,
    TENSORD_RELEASE_DROPPED,
    TENSORD_RELEASE_STOPPED, /* the daemon stopped or died with the tensor unread */
    TENSORD_RELEASE_FAILED,  /* it was never published */
    TENSORD_RELEASE_UNKNOWN, /* the connection ended first: the memory may still be read */
} tensord_release;

struct tensord_tensor {
    const char *name; /* in a group; otherwise NULL */
    uint32_t dtype;
    uint32_t rank;
    const uint64_t *dims;
    uint64_t bytes;
    void *data;      /* where the received bytes are; NULL if none, or if they are in pieces */
    uint64_t offset; /* in a group: where it is in the published bytes; tied tensors share one */
};

/* Where a transfer's time went. The phases of a flow's requests overlap: it has the longest of each
 * wait, the sum of the copies, and the rest on the wire. */
struct tensord_timing {
    int64_t snapshot_ns; /* the publisher's copy; a receive is sure of it only if TENSORD_TIMED */
    int64_t publish_wait_ns; /* with the wait for a link, and one round trip */
    int64_t buffer_wait_ns;  /* for a buffer, a registration or its turn to arrive */
    int64_t wire_ns;         /* with the checksum */
    int64_t copy_ns;         /* out of shared memory */
};

struct tensord_result {
    const struct tensord_tensor *tensor; /* dtype, dims and bytes are the whole tensor's */
    uint64_t received;                   /* bytes */
    int64_t step;
    bool dead;
    bool is_group; /* `tensor` is then the group's uint8 payload */
    const void *user_data;
    size_t user_data_size;
    const struct tensord_range *mapped; /* TENSORD_MAP: the pieces */
    size_t mapped_count;
    uint64_t count;      /* of keys removed, or of parts read */
    const char *json;    /* a query's answer */
    const char *warning; /* NULL, or what a person should know although it has succeeded */

    /* For a pull, and a gather with `hosts`. */
    const char *source;   /* the host of the item, of the replica, or of the lowest rank */
    const char *run;      /* of shards; otherwise NULL */
    uint32_t ranks;       /* that the run has; 0 if these are no shards */
    uint32_t ranks_found; /* fewer only for TENSORD_STAT, or if replicas stood in for the rest */

    struct tensord_timing timing;
    uint64_t saved; /* bytes that did not have to move, thanks to a delta */
};

/* Whether `op` is known to have ended. This does no I/O: tensord_wait does. */
bool tensord_op_done(const tensord_op *op);

/* How it ended; FAILED_PRECONDITION if it has not. */
tensord_status tensord_op_status(const tensord_op *op, tensord_error **error);

/* NULL unless it succeeded. All that these return lives as long as `op`. */
const struct tensord_result *tensord_op_result(const tensord_op *op);

/* What a read from a group gave for one part, with the slice's shape. NULL past the last. */
const struct tensord_tensor *tensord_op_part(const tensord_op *op, size_t position);

/* The block that the library made for a receive, or NULL. tensord_block_ref keeps it longer. */
tensord_block *tensord_op_block(const tensord_op *op);

/* Printable text that names exactly this publication from any host: for a publish, and for a
 * receive that was by reference, for the newest step, or not TENSORD_READ. Otherwise NULL. */
const char *tensord_op_reference(tensord_op *op);

tensord_release tensord_op_release(const tensord_op *op);

/* Forgets `op` and its events not yet collected. A receive in progress is cancelled, and ordinary
 * memory is not written again. But the daemon may write to a destination in shared memory for a
 * while yet, and only the allocator waits for that. To use such a block again yourself, first
 * tensord_cancel, then tensord_wait, and only then free. */
void tensord_op_free(tensord_op *op);

/* ---- References ---- */

struct tensord_reference {
    uint64_t boot;
    uint64_t publication;
    int64_t step;
    char address[320];
    char space[256];
    char name[TENSORD_NAME_MAX + 1];
};

tensord_status tensord_reference_parse(const char *text, struct tensord_reference *reference,
                                       tensord_error **error);

/* ---- Groups ---- */

/* The contents of the group that `op` opened, or received or mapped whole. The caller frees it.
 * After a whole receive, a tensor's bytes are at its `offset` from the result's data. After
 * TENSORD_OPEN, tensord_receive can read from it, and gets that publication or fails. */
tensord_status tensord_op_group(tensord_op *op, tensord_group **group, tensord_error **error);

/* Tensors are in the publisher's order. What these return lives as long as the group. */
size_t tensord_group_count(const tensord_group *group);
const struct tensord_tensor *tensord_group_at(const tensord_group *group, size_t position);
const struct tensord_tensor *tensord_group_find(const tensord_group *group, const char *name);
const void *tensord_group_metadata(const tensord_group *group, size_t *size);

/* NULL if the publisher gave none. */
const void *tensord_group_tree(const tensord_group *group, size_t *size);

/* Where a tensor of one rank's group lies in the whole. False if the group is no rank's. */
bool tensord_group_shard(const tensord_group *group, size_t position, struct tensord_shard *shard);

/* Equal for groups that differ in nothing but their tensors' values: a key for caches. */
uint64_t tensord_group_hash(const tensord_group *group);
void tensord_group_free(tensord_group *group);

/* ---- Flows ----
 *
 * A flow is many requests for one purpose, and is waited for, cancelled and freed as one operation.
 * It moves only during calls on its client, unless that has a progress thread. */

/* Where one shard is: at `peer`, or wherever `reference` says. */
struct tensord_source {
    const char *peer;
    const char *name; /* NULL: the gather's own */
    const char *reference;
};

/* The shards of the tensor `name` join along `dim`, which counts from the end if it is negative.
 * A NULL name stands for every tensor that no other entry names. */
struct tensord_join {
    const char *name;
    int64_t dim;
};

struct tensord_gather_options {
    TENSORD_COMMON_OPTIONS;
    const struct tensord_source *sources; /* in the order in which they join */
    size_t source_count;
    const struct tensord_join *joins; /* any other tensor comes from the first source that has it */
    size_t join_count;
    tensord_mode mode;  /* TENSORD_READ, TENSORD_PEEK, or TENSORD_OPEN to only describe the parts */
    int64_t timeout_ns; /* for all of it; default: the daemon's, for each request */

    /* Slices are in the joined tensor. Sources that are no groups hold one tensor, whose name is ""
     * or NULL. With `parts` NULL it is every tensor, whole, into one new block. */
    const struct tensord_part *parts;
    size_t part_count;

    /* A gather with TENSORD_OPEN that has succeeded, in place of all that says where to read. */
    tensord_op *opened;

    /* Peers in any order, in place of sources and joins: see below. */
    const char *const *hosts;
    size_t host_count;
    tensord_subscription *subscription; /* in place of the hosts and the key */

    /* With `hosts` and TENSORD_OPEN: the tensors that will be read, if the caller knows. */
    const char *const *keys;
    size_t key_count;

    const struct tensord_pick *picks; /* in the order of their parts */
    size_t pick_count;

    TENSORD_GPU_OPTIONS;
};

/* Reads tensors that are split over several sources, which must be all groups, all dead, or
 * all tensors that join. Only the bytes asked for move. It counts as one reader of every source, or
 * of none. With TENSORD_NEWEST all sources are at one step, and if that step is dropped before it
 * has been read, the gather starts over. It takes the flags of a receive, but for
 * TENSORD_MAY_ALLOCATE.
 *
 * tensord_op_part gives each part, and tied ones have the same `offset`. The rest of the result,
 * and tensord_op_group, are the first source's. It warns of a source that it ignores because no
 * join names its tensors.
 *
 * With `hosts` it finds the sources itself, and waits until one run has every rank at the step.
 * TENSORD_NEWEST is the highest complete step of the latest run that has one. Slices are in the
 * whole tensors, and tensord_op_group lists those, with the lowest rank's metadata and tree. Plain
 * publications of the key on several hosts are replicas, and it reads one of them. If a host fails,
 * replicas take its place. A rank whose host was lost before it was seen can be done without only
 * if `parts` or `keys` say what is wanted, or the client has read this run before. The mode may
 * also be TENSORD_STAT, which is TENSORD_OPEN for whichever ranks are there, and cannot be read
 * from. */
#define tensord_gather(...) tensord_gather_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_gather_at(const char *file, int line, const char *function,
                                 tensord_client *client,
                                 const struct tensord_gather_options *options, tensord_op **op,
                                 tensord_error **error);

/* The own group of each source of a gather that has succeeded, or of each rank that it found, in
 * order. The caller frees it. OUT_OF_RANGE past the last. */
tensord_status tensord_op_source_group(tensord_op *op, size_t position, tensord_group **group,
                                       tensord_error **error);

struct tensord_subscribe_options {
    size_t size;
    const char *space;
    const char *name;
    const char *const *hosts;
    size_t host_count;
};

/* Follows a name. This does no I/O: each tensord_gather with the subscription gives the complete
 * step that was published last, once that is later than the one before. The order is that of
 * publication, so step numbers may go back. Such a gather has no deadline by default, and waits for
 * hosts that are down. A step is given again until a read of it has been confirmed, if only one of
 * no parts, or until a peek without `opened` has succeeded. One gather at a time may use a
 * subscription, and keeps it alive. If the parts' destinations still hold the step that was read
 * last, it takes deltas where there are any. It checks the result, so they may hold anything. */
tensord_status tensord_subscribe(tensord_client *client,
                                 const struct tensord_subscribe_options *options,
                                 tensord_subscription **subscription, tensord_error **error);
void tensord_subscription_free(tensord_subscription *subscription);

/* Adds an item to the queue `name` on this host, for one consumer. It takes a publish's options but
 * for the step, the readers, `keep_last` and shards, and copies as a publish does. While
 * `max_unread` of this client's items are unread it waits, and until then it can be cancelled. The
 * item's key is NAME/@PRODUCER, and its step counts this client's items from 0. */
#define tensord_push(...) tensord_push_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_push_at(const char *file, int line, const char *function,
                               tensord_client *client,
                               const struct tensord_publish_options *options, tensord_op **op,
                               tensord_error **error);

struct tensord_pull_options {
    TENSORD_COMMON_OPTIONS; /* the step is ignored */
    const char *const *hosts;
    size_t host_count;
    int64_t timeout_ns; /* default: the daemon's */
};

/* Takes one item from the queue: the hosts take turns, and each gives its oldest. Hosts that are
 * down are passed over. The result is that of a whole receive into a new block. With
 * TENSORD_CONFIRM_LATER the item goes to another consumer unless this one confirms it. It also
 * takes TENSORD_NO_WAIT, TENSORD_CHECKSUM and the flags for "receive and flows". */
#define tensord_pull(...) tensord_pull_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_pull_at(const char *file, int line, const char *function,
                               tensord_client *client, const struct tensord_pull_options *options,
                               tensord_op **op, tensord_error **error);

struct tensord_broadcast_options {
    TENSORD_COMMON_OPTIONS;
    const char *peer; /* the source, as for a receive */
    const char *reference;
    const char *const *hosts; /* the readers' peers: the same list for each of them */
    size_t host_count;
    size_t position;     /* this reader's place, from 1; default: by its daemon's name or address */
    int64_t timeout_ns;  /* for all of it; default: the daemon's, for each request */
    int64_t patience_ns; /* how long a reader waits for the one before it; default 10 s */

    /* Destinations, without slices; a tensor that is in no group has the name "" or NULL. With
     * `parts` NULL, the result is that of a whole receive into a new block. */
    const struct tensord_part *parts;
    size_t part_count;

    TENSORD_GPU_OPTIONS;
};

/* Receives what all of `hosts` want. They form a chain and each passes every piece on, so the
 * source sends it once; it needs only a publish for that many readers. A reader whose predecessor
 * fails takes the rest from the source. What the next reader has not taken within twice the
 * patience is dropped. Flags: TENSORD_CHECKSUM, TENSORD_CONFIRM_LATER, and those for "receive and
 * flows". */
#define tensord_receive_broadcast(...) tensord_receive_broadcast_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_receive_broadcast_at(const char *file, int line, const char *function,
                                            tensord_client *client,
                                            const struct tensord_broadcast_options *options,
                                            tensord_op **op, tensord_error **error);

/* A stream moves named tensors that need not fit in memory together, as a run of small groups. */
struct tensord_stream_options {
    TENSORD_COMMON_OPTIONS;
    int64_t timeout_ns; /* for each wait for the other end; default: none to publish, and the
                           daemon's to receive */
    const char *peer;   /* to receive */
    uint64_t window;    /* to publish: the most bytes held, or one tensor; default 1 GiB */
    uint32_t readers;   /* to publish; default 1 */
    const void
        *metadata; /* to publish: that of the first piece, which is then sent even if empty */
    size_t metadata_size;

    /* To receive each piece as a broadcast, with these options of one. */
    const char *const *hosts;
    size_t host_count;
    size_t position;
    int64_t patience_ns;

    /* To publish. While the stream lasts, `name` itself is a group with the metadata and no
     * tensors, from which a plain receive can learn of the stream. */
    bool announces;
};

/* Both return at once. Write each tensor, call tensord_finish on *stream, and wait for it: it ends
 * when all has been read, and fails as ABORTED if every reader has left. Readers get the code,
 * message and stack of a tensord_finish that fails, and never a piece of another run. A reader
 * leaves by cancelling or freeing its stream, and the others carry on. */
#define tensord_publish_stream(...) tensord_publish_stream_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_publish_stream_at(const char *file, int line, const char *function,
                                         tensord_client *client,
                                         const struct tensord_stream_options *options,
                                         tensord_op **stream, tensord_error **error);
#define tensord_receive_stream(...) tensord_receive_stream_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_receive_stream_at(const char *file, int line, const char *function,
                                         tensord_client *client,
                                         const struct tensord_stream_options *options,
                                         tensord_op **stream, tensord_error **error);

/* Waits until writing a tensor of `bytes`, or reading, would not wait for the other end. A stream
 * that has ended is ready too. One thread at a time may write to a stream, or read from it. */
tensord_wait_result tensord_stream_wait(tensord_op *op, uint64_t bytes, int64_t timeout_ns);

/* Waits for room, signals or not, and copies the tensor. With the flag TENSORD_HAND_OVER it keeps
 * the caller's block instead, in which the tensor must lie in one piece. If the stream has failed,
 * so does this. */
tensord_status tensord_stream_write(tensord_op *op, const struct tensord_item *item, uint64_t flags,
                                    tensord_error **error);

/* Waits for the next piece, signals or not. *piece is the whole receive of a group, for
 * tensord_op_group, and the caller frees it. After the last, this succeeds and *piece is NULL. */
tensord_status tensord_stream_read(tensord_op *op, tensord_op **piece, tensord_error **error);

/* ---- GPU memory ----
 *
 * With TENSORD_GPU, the data and the destinations of a publish, push, receive, gather or broadcast
 * may be any mixture of host memory and CUDA's, on any of the process's GPUs. The library touches
 * GPU memory only after the work that `stream` had at the call, and waits for no other. Host
 * memory, pinned or not, must be ready at the call. A stream that is capturing a graph is refused.
 * docs/gpu.md says how the bytes travel.
 *
 * A snapshot is whole when the call returns. A receive ends once its bytes are on the GPU, and
 * counts only then; its result has no group, and TENSORD_MAY_ALLOCATE is refused. A loan needs no
 * shared memory. It must stay allocated and unchanged until its release, even if its operation has
 * been freed. It ends with its client, but with TENSORD_RELEASE_UNKNOWN if adapters could read it.
 * It gives the client a progress thread if it has none. Before you destroy or reset a context,
 * close the clients that have used it, and free their operations, blocks and fences.
 *
 * A receive without a destination, a pull and a stream that is being received take the flag too.
 * It puts their results in blocks that tensord_copy moves to a GPU at full speed. */

/* Adds to *fence, which is made if it is NULL, the work that `stream` has now. `address` is any in
 * the GPU that the stream works for, which gives the default streams their meaning. Use a fence for
 * a call that has several streams, or that starts later or on another thread than its stream's
 * work. It belongs to one client, and may be freed once the calls that take it have returned. */
tensord_status tensord_fence_add(tensord_client *client, tensord_fence **fence, const void *address,
                                 void *stream, tensord_error **error);
void tensord_fence_free(tensord_fence *fence);

struct tensord_copy_options {
    TENSORD_COMMON_OPTIONS; /* the key is ignored */
    const struct tensord_range *to;
    size_t to_count;
    const struct tensord_range *from; /* as many bytes, none of which is in `to` */
    size_t from_count;
    int64_t timeout_ns; /* for the stream; default: the daemon's for a receive */
    TENSORD_GPU_OPTIONS;
};

/* Copies within this process, between GPUs and any other memory. It is a flow, and uses both sides
 * until it has ended. */
tensord_status tensord_copy(tensord_client *client, const struct tensord_copy_options *options,
                            tensord_op **op, tensord_error **error);

/* tensord_stream_write, for an item that may be in GPU memory. */
tensord_status tensord_stream_write_gpu(tensord_op *op, const struct tensord_item *item,
                                        void *stream, tensord_error **error);

/* ---- String tensors: their bytes are a serialised TensorProto ---- */

struct tensord_string {
    const char *data; /* not terminated */
    size_t size;
};

/* Encodes one string for each element of the shape, if that fits in `capacity`. Returns the size
 * either way, or 0 for a shape that is not valid. */
size_t tensord_strings_encode(const uint64_t *dims, size_t rank,
                              const struct tensord_string *strings, void *output, size_t capacity);

/* Finds exactly `count` strings, which point into `data`. */
tensord_status tensord_strings_decode(const void *data, size_t size, struct tensord_string *strings,
                                      size_t count, tensord_error **error);

#ifdef __cplusplus
}
#endif

#endif
