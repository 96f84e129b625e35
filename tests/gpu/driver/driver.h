/* A libcuda.so.1 without a GPU, which is as awkward as CUDA's documents allow. One lock guards
 * everything: each call takes it with ENTER, and every function here expects it to be held. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include "tests/gpu/cuda_test_calls.h"

#define DECLARE_CALL(name, ...) int name(__VA_ARGS__);
CUDA_EVERY_CALL(DECLARE_CALL)
#define DECLARE_CONTROL(type, name, ...) type test_driver_##name(__VA_ARGS__);
TEST_DRIVER_CONTROLS(DECLARE_CONTROL)

#define DEVICES 2
#define DEVICE_BYTES ((size_t)80 << 30) /* the most in one allocation */
#define TRY(call)             \
    do {                      \
        int failure = (call); \
        if (failure)          \
            return failure;   \
    } while (0)

/* ---- call.c: what every call goes through ---- */

enum call_traits {
    NEEDS_CONTEXT = 1,
    CLEANS_UP = 2,         /* takes effect even when it fails, and so returns `caller.owed` */
    UNSAFE_IN_CAPTURE = 4, /* barred by a graph capture, unless the thread's mode is relaxed */
    SURVIVES_FAULT = 8,
    INITIALISES = 16,
};

struct caller {
    uint64_t id;
    const char *call;
    int owed;
    int as_test; /* above 0 while the test calls, rather than the library under test */
    bool in_host_function;
    int capture_mode;
    struct context *stack[32]; /* the first is cuCtxSetCurrent's */
    unsigned pushes;
};

extern __thread struct caller caller;
extern pthread_mutex_t driver_lock;
extern pthread_cond_t driver_changed;

int call_enter(const char *name, unsigned traits);
void driver_unlock(const int *unused);
#define LOCKED __attribute__((cleanup(driver_unlock))) int locked = pthread_mutex_lock(&driver_lock)
#define ENTER(traits) \
    LOCKED;           \
    TRY(call_enter(__func__, traits))

_Noreturn void broken(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *zeroed(size_t size);

/* ---- controls.c ---- */

enum profile {
    NO_BATCH = 1,
    NO_DMA_BUF = 2,
    NEEDS_FLUSH = 4,
    NO_FLUSH_CALL = 8,
    NO_PIN = 16,
    NO_KERNEL = 32,
    LOAD_SYNCHRONISES = 64,
    MAY_LEAK = 128,
};

/* Totals since the last reset, of what the library did. */
/* clang-format off */
#define TOTALS(X) \
    X(calls) \
    X(copies) \
    X(copied_bytes) \
    X(unpinned_copies) \
    X(kernels) \
    X(kernel_pieces) \
    X(pins) \
    X(most_pinned_bytes) \
    X(exports) \
    X(flushes) \
    X(synchronising_calls) \
    X(injected_failures) \
    X(refused_calls) \
    X(contexts_made_0) \
    X(contexts_made_1)
/* clang-format on */
#define LEVELS(X) X(pinned_bytes) X(queued) X(waiting_threads) X(pushed)
#define COUNTER_FIELD(name) int64_t name;

struct totals {
    TOTALS(COUNTER_FIELD)
};

struct levels {
    LEVELS(COUNTER_FIELD)
};

extern struct totals totals;
extern struct levels levels;
extern unsigned profile;
extern int64_t library_allowance; /* how much more the library's streams may run; negative: all */

#define COUNT(name, amount) (totals.name += caller.as_test ? 0 : (int64_t)(amount))

uint64_t random_below(uint64_t limit);
int injected_failure(const char *call, bool cleans_up);

/* ---- objects.c: everything that must be given back ---- */

enum kind {
    CONTEXT,
    STREAM,
    EVENT,
    MODULE,
    GRAPH,
    BLOCK,
    BACKING,
    RESERVATION,
    KINDS,
};

/* Begins each of them. */
struct object {
    LIST_ENTRY(object) link;
    struct context *context;
    const char *made_by; /* NULL: the driver's own, which nobody has to give back */
    bool by_library;
};

extern LIST_HEAD(object_list, object) objects[KINDS];

#define EACH(type, name, kind)                                         \
    for (struct type *name = (void *)LIST_FIRST(&objects[kind]); name; \
         name = (void *)LIST_NEXT((struct object *)name, link))

void *object_new(enum kind kind, size_t size, struct context *context);
void object_free(void *object);
void *object_of(enum kind kind, const void *handle); /* aborts unless it is alive */
int64_t objects_alive(bool only_library);
void objects_must_be_gone(const struct context *context); /* NULL: all of them */

/* ---- context.c ---- */

struct context {
    struct object object;
    int device;
    int fault;
    bool primary;
    bool needed;    /* it has had memory to work on */
    int retains[2]; /* by the test, and by the library */
};

struct context *current_context(void);
void context_fault(struct context *context);

/* ---- work.c: queues, which run only when somebody waits ---- */

/* A place in a stream. It is reached once the stream has done that much, or is gone. */
struct mark {
    uint64_t stream, count;
};

struct piece {
    cuda_address to, from, bytes;
};

struct work {
    STAILQ_ENTRY(work) link;
    void (*run)(struct work *work); /* NULL: it only keeps order */
    bool on_host;                   /* a host function, whose own thread ends it */
    bool by_library;
    struct context *context;
    struct mark *after;
    size_t after_count;
    unsigned char value;   /* of a memset */
    struct module *module; /* of a kernel */
    cuda_address table;    /* of a kernel, in place of `pieces` */
    size_t count;
    struct piece pieces[];
};

struct stream {
    struct object object;
    uint64_t id, queued, done;
    STAILQ_HEAD(, work) queue;
    bool legacy, blocking, destroyed;
    uint64_t thread; /* whose default stream it is */
    unsigned polls_left;
    int capture, capture_mode;
    uint64_t capture_thread;
};

struct work *work_new(void (*run)(struct work *work), size_t pieces);
void work_after(struct work *work, struct mark mark);
struct mark work_queue(struct stream *stream, struct work *work); /* takes `work` */
struct mark work_so_far(struct stream *stream);
void work_wait(struct mark mark);
bool work_poll(struct mark mark, unsigned *polls_left);
void work_drain(const struct context *context); /* NULL: all of them */
void work_drop(struct stream *stream);
void work_must_not_use(cuda_address base, size_t size);

/* ---- stream.c and capture.c ---- */

int stream_of(void *handle, struct stream **stream);
int stream_for_work(void *handle, struct stream **stream); /* in the current context only */
struct stream *stream_numbered(uint64_t id);
int capture_check_unsafe_call(void);
int capture_check_legacy(const struct stream *stream, bool invalidate);
int capture_check_wait(struct stream *stream);

/* ---- memory.c, pin.c, mapping.c and export.c ---- */

#define PAGE ((size_t)getpagesize())
#define ROUND_UP(size, unit) (((size) + (unit)-1) / (unit) * (unit))

/* A device's bytes, mapped where only the driver knows. */
struct backing {
    struct object object;
    char *bytes;
    size_t size;
    int fd; /* -1 for small ones, so that thousands fit under the limit on descriptors */
    int device, references;
    bool rdma_capable;
};

struct reservation {
    struct object object;
    cuda_address base;
    size_t size;
};

enum block_type {
    ALLOCATED,
    MAPPED,
    MANAGED,
    REGISTERED,
    HOST_ALLOCATED,
};

/* A range of addresses that the driver knows. */
struct block {
    struct object object;
    enum block_type type;
    cuda_address base;
    size_t size;
    char *bytes;
    uint64_t id;
    int device;
    struct backing *backing;
    struct reservation *reservation; /* of a mapping */
    unsigned access;                 /* of a mapping: a bit for each device */
    unsigned flags;                  /* of a pin, like the rest */
    cuda_address alias;              /* its address for kernels */
    unsigned long inode;             /* of what was mapped when it was pinned */
};

bool overlap(cuda_address a, size_t a_size, cuda_address b, size_t b_size);
cuda_address addresses_take(size_t size); /* which the host cannot touch; 0 if there are none */
void addresses_return(cuda_address at);
bool addresses_are_ours(cuda_address at);
struct backing *backing_new(size_t size, int device);
void backing_unref(struct backing *backing);
struct block *block_new(enum block_type type, cuda_address base, size_t size, char *bytes);
struct block *block_at(cuda_address at); /* by its address or its alias */
size_t block_offset(const struct block *block, cuda_address at);
bool block_is_host(const struct block *block);
bool pin_serves(const struct block *pin, const struct context *context);
bool mappings_cover(cuda_address base, size_t size, unsigned access);
void exports_merge(cuda_address base, size_t size);
void exports_forget(cuda_address base, size_t size);

/* ---- copy.c and kernel.c ---- */

bool range_is_whole(const struct block *first, cuda_address at, size_t size, int device);
void pieces_copy(struct piece *pieces, size_t count); /* in a seeded order */
void range_read(void *to, cuda_address from, size_t size);
struct piece *kernel_read_table(const struct work *work); /* the caller frees it */
