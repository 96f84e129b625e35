#include "daemon/transport/verbs/pin.h"

#include "common/text.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

struct pin_set {
    struct registration registration;
    LIST_HEAD(, pin) pins;
};

static void deregister(struct pin *pin)
{
    for (size_t i = 0; i < pin->part_count && pin->parts[i]; i++) {
        ibv_dereg_mr(pin->parts[i]);
        pin->parts[i] = NULL;
    }
}

static void detach(struct pin *pin)
{
    LIST_REMOVE(pin, of_memory);
    LIST_REMOVE(pin, of_device);
    if (!pin->failure) {
        struct counters *counters = &pin->device->context->counters;
        counters->live_registrations -= pin->part_count;
        counters->registered_bytes -= pin->memory->size;
    }
}

static void pin_free(struct pin *pin)
{
    device_unref(pin->device);
    free(pin);
}

static void undo_set(struct registration *registration)
{
    struct pin *pin;
    LIST_FOREACH (pin, &CONTAINER_OF(registration, struct pin_set, registration)->pins, of_memory)
        deregister(pin);
}

static void destroy_set(struct registration *registration)
{
    struct pin_set *set = CONTAINER_OF(registration, struct pin_set, registration);
    struct pin *pin;
    struct pin *next;
    LIST_FOREACH_SAFE (pin, &set->pins, of_memory, next) {
        detach(pin);
        pin_free(pin);
    }
    free(set);
}

static struct pin_set *set_of(const struct memory *memory)
{
    return memory->registration ? CONTAINER_OF(memory->registration, struct pin_set, registration)
                                : NULL;
}

struct pin *pin_find(const struct memory *memory, const struct device *device)
{
    struct pin_set *set = set_of(memory);
    struct pin *pin = set ? LIST_FIRST(&set->pins) : NULL;
    while (pin && pin->device != device)
        pin = LIST_NEXT(pin, of_memory);
    return pin;
}

static void run_release(struct job *job)
{
    deregister(CONTAINER_OF(job, struct pin, job));
}

static void finish_release(struct job *job)
{
    pin_free(CONTAINER_OF(job, struct pin, job));
}

static void release(struct pin *pin)
{
    detach(pin);
    pin->job = (struct job){.run = run_release, .finish = finish_release};
    workers_submit(pin->device->context->workers, QUEUE_MEMORY, &pin->job);
}

void pins_release_device(struct device *device)
{
    struct pin *pin;
    struct pin *next;
    /* Skip the pins that a worker is making, or is undoing along with their region. */
    LIST_FOREACH_SAFE (pin, &device->pins, of_device, next)
        if (!pin->pending && pin->memory->references)
            release(pin);
}

static void run_registration(struct job *job)
{
    struct pin *pin = CONTAINER_OF(job, struct pin, job);
    const struct memory *memory = pin->memory;
    for (size_t i = 0; i < pin->part_count; i++) {
        uint64_t offset = i * pin->part_size;
        pin->parts[i] =
            ibv_reg_mr_iova2(pin->device->domain, memory->base + offset,
                             MIN(pin->part_size, memory->size - offset), offset, pin->access);
        if (!pin->parts[i]) {
            pin->failure = errno ? errno : EIO;
            deregister(pin);
            return;
        }
    }
}

static bool is_gone(const struct device *device, struct error *error)
{
    if (device->gone)
        error_set(error, STATUS_UNAVAILABLE, "%s was removed or has failed", device->name);
    return device->gone;
}

static void finish_registration(struct job *job)
{
    struct pin *pin = CONTAINER_OF(job, struct pin, job);
    struct memory *memory = pin->memory;
    struct error error;
    pin->pending = false;
    if (pin->failure) {
        char what[80];
        snprintf(what, sizeof(what), "register a region of %s", text_of_size(memory->size).text);
        device_error(&error, pin->failure, what, pin->device->name);
    } else {
        struct counters *counters = &memory->context->counters;
        counters->registrations += pin->part_count;
        counters->live_registrations += pin->part_count;
        counters->registered_bytes += memory->size;
    }
    /* The pin is freed on a later turn of the loop, and whoever comes next tries afresh. */
    bool failed = is_gone(pin->device, &error) || pin->failure;
    if (failed)
        release(pin);

    for (struct pin_wait *wait; (wait = TAILQ_FIRST(&pin->waits));) {
        pins_cancel(wait);
        enum pin_result result = failed ? PINS_FAILED : pins_acquire(wait, &error);
        if (result != PINS_PENDING)
            wait->done(wait, result == PINS_READY ? NULL : &error);
    }
    memory_unref(memory);
}

static struct pin_set *ensure_set(struct memory *memory)
{
    struct pin_set *set = set_of(memory);
    if (!set && (set = malloc(sizeof(*set)))) {
        *set = (struct pin_set){.registration = {undo_set, destroy_set}};
        memory->registration = &set->registration;
    }
    return set;
}

static struct pin *pin_new(struct memory *memory, struct device *device, struct error *error)
{
    const struct rdma_settings *settings = &device->context->settings->rdma;
    uint64_t page = (uint64_t)getpagesize();
    uint64_t largest = MIN(settings->max_registration ? settings->max_registration : UINT64_MAX,
                           device->limits.max_mr_size);
    uint64_t part_size = MIN(MAX(largest / page, 1), howmany(memory->size, page)) * page;
    size_t part_count = howmany(memory->size, part_size);

    struct pin_set *set = ensure_set(memory);
    struct pin *pin = set ? calloc(1, sizeof(*pin) + part_count * sizeof(struct ibv_mr *)) : NULL;
    if (!pin) {
        error_no_memory(error);
        return NULL;
    }
    pin->device = device_ref(device);
    pin->part_size = part_size;
    pin->part_count = part_count;
    pin->memory = memory_ref(memory); /* until the worker is done */
    pin->pending = true;
    pin->access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                  (settings->relaxed_ordering ? IBV_ACCESS_RELAXED_ORDERING : 0);
    pin->job = (struct job){.run = run_registration, .finish = finish_registration};
    TAILQ_INIT(&pin->waits);
    LIST_INSERT_HEAD(&set->pins, pin, of_memory);
    LIST_INSERT_HEAD(&device->pins, pin, of_device);
    workers_submit(device->context->workers, QUEUE_MEMORY, &pin->job);
    return pin;
}

/* Starts the region's missing pins. `pending` gets one that is not ready yet, if there is any. */
static bool pin_region(const struct pin_wait *wait, struct memory *memory, struct pin **pending,
                       struct error *error)
{
    for (size_t i = 0; i < wait->device_count; i++) {
        struct device *device = wait->devices[i];
        if (is_gone(device, error))
            return false;
        struct pin *pin = pin_find(memory, device);
        if (!pin && !(pin = pin_new(memory, device, error)))
            return false;
        if (pin->pending)
            *pending = pin;
    }
    return true;
}

enum pin_result pins_acquire(struct pin_wait *wait, struct error *error)
{
    const struct memory *previous = NULL;
    for (; wait->next_range < wait->ranges->count; wait->next_range++) {
        struct memory *memory = wait->ranges->ranges[wait->next_range].memory;
        if (memory == previous)
            continue;
        previous = memory;
        struct pin *pending = NULL;
        if (!pin_region(wait, memory, &pending, error))
            return PINS_FAILED;
        if (pending) {
            wait->pin = pending;
            TAILQ_INSERT_TAIL(&pending->waits, wait, link);
            return PINS_PENDING;
        }
    }
    /* A device that went while this waited took the earlier regions' pins with it. */
    for (size_t i = 0; i < wait->device_count; i++)
        if (is_gone(wait->devices[i], error))
            return PINS_FAILED;
    return PINS_READY;
}

void pins_cancel(struct pin_wait *wait)
{
    if (wait->pin)
        TAILQ_REMOVE(&wait->pin->waits, wait, link);
    wait->pin = NULL;
}
