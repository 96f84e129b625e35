/* Clients' memory, registered with devices. A pin is one region on one device. It has parts, each
 * registered on a worker when a transfer first touches it. A part stays registered as long as the
 * region and the device last, unless locked memory runs out while no transfer uses it. The address
 * of a byte is its offset in the region. Loop thread only. */
#pragma once

#include "common/ranges.h"
#include "daemon/transport/memory.h"
#include "daemon/transport/verbs/device.h"

struct pin_job;

struct pin_part {
    struct ibv_mr *registration; /* or NULL */
    struct pin_job *job;         /* while it is being registered */
    uint64_t marked_in;          /* the latest search for idle parts that found it in use */
};

struct pin {
    struct device *device;
    struct memory *memory;
    uint64_t part_size;
    size_t part_count;
    size_t registered_parts;
    size_t running_jobs;
    LIST_ENTRY(pin) of_memory;
    LIST_ENTRY(pin) of_device;
    TAILQ_ENTRY(pin) by_last_use;
    uint64_t used_in; /* the turn of the loop */

    struct pin_part parts[];
};

enum pin_result {
    PINS_READY,
    PINS_PENDING,
    PINS_FAILED,
};

/* The caller sets the fields up to `done`, zeroes the rest, and keeps all that they point to. */
struct pin_wait {
    const struct range_list *ranges;
    uint64_t start; /* the transfer lies between these positions of the ranges' stream */
    uint64_t end;
    uint64_t bytes;                /* and moves this many */
    struct device *const *devices; /* by rail; an entry may become NULL */
    rail_set rails;
    rail_set needed; /* those of `rails` that the transfer cannot do without */
    void (*done)(struct pin_wait *wait, const struct error *error); /* NULL on success */

    size_t next_range;
    uint64_t next_offset; /* that range is registered below here */
    struct pin_job *job;
    TAILQ_ENTRY(pin_wait) link;
};

/* Registers what the transfer touches. A rail on which that fails leaves `rails`, unless it is
 * needed or the last. So a failure leaves `rails` empty only if all the devices have gone. `done`
 * follows only PINS_PENDING. From this call until the transfer is over, a pin_user must mark it. */
enum pin_result pins_acquire(struct pin_wait *wait, struct error *error);

/* `done` is not called. It does nothing to a wait that is over. */
void pins_cancel(struct pin_wait *wait);

/* NULL if there is none. */
struct pin *pin_find(const struct memory *memory, const struct device *device);

/* The access flags of clients' memory. */
int pin_access(const struct rdma_settings *settings);

uint64_t pin_part_size(const struct memory *memory, const struct device *device);

static inline const struct pin_part *pin_part_at(const struct pin *pin, uint64_t offset)
{
    return &pin->parts[offset < pin->part_size ? 0 : quick_quotient(offset, pin->part_size)];
}

/* Undoes the pins of a device that is gone, so that it can be closed. */
void pins_release_device(struct device *device);

/* Transfers keep no count in the parts that they use. Instead, when locked memory runs out, each
 * user is asked to call pins_mark for all its transfers. */
struct pin_user {
    void (*mark)(struct pin_user *user);
    LIST_ENTRY(pin_user) link;
};

void pins_add_user(struct pin_user *user);
void pins_remove_user(struct pin_user *user);
/* Accepts a wait without ranges. */
void pins_mark(const struct pin_wait *wait);

/* Work that locks memory, and is tried again whenever some has been released. */
struct room_wait {
    void (*attempt)(struct room_wait *wait);
    uint64_t releases_before;
    STAILQ_ENTRY(room_wait) link;
};

/* Makes the first attempt. */
void room_wait_start(struct room_wait *wait, void (*attempt)(struct room_wait *wait));

/* After an attempt has failed to lock about `bytes`: releases idle parts, those of the least
 * recently used pins first. Another attempt follows, unless this returns false. */
bool pins_make_room(struct room_wait *wait, uint64_t bytes);
