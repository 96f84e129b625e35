/* Clients' memory, registered with devices. A pin is one region on one device. It is made on first
 * use, on a worker, and lasts as long as both do. Loop thread only.
 *
 * A region is registered in parts, and the address of a byte is its offset in the region. */
#pragma once

#include "common/ranges.h"
#include "daemon/transport/memory.h"
#include "daemon/transport/verbs/device.h"

struct pin_wait;

struct pin {
    struct device *device;
    uint64_t part_size;
    size_t part_count;

    struct memory *memory;
    bool pending;
    int access;
    int failure; /* an errno */
    struct job job;
    TAILQ_HEAD(, pin_wait) waits;
    LIST_ENTRY(pin) of_memory;
    LIST_ENTRY(pin) of_device;

    struct ibv_mr *parts[];
};

enum pin_result {
    PINS_READY,
    PINS_PENDING,
    PINS_FAILED,
};

/* The caller sets the first four fields, zeroes the rest, and keeps all that they point to. */
struct pin_wait {
    const struct range_list *ranges;
    struct device *const *devices;
    size_t device_count;
    void (*done)(struct pin_wait *wait, const struct error *error); /* NULL on success */

    size_t next_range;
    struct pin *pin;
    TAILQ_ENTRY(pin_wait) link;
};

/* Pins every region of the ranges on every device. `done` follows only PINS_PENDING. */
enum pin_result pins_acquire(struct pin_wait *wait, struct error *error);

/* `done` is not called. It does nothing to a wait that is over. */
void pins_cancel(struct pin_wait *wait);

/* NULL if there is none. */
struct pin *pin_find(const struct memory *memory, const struct device *device);

/* Undoes the pins of a device that is gone, so that it can be closed. */
void pins_release_device(struct device *device);
