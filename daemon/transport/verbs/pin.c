#include "daemon/transport/verbs/pin.h"

#include "common/text.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* Up to this size a registration takes milliseconds, and does not queue behind larger ones. */
#define QUICK_REGISTRATION_MAX (32 * MIB)

/* So that a transfer from a large region still fits under a low limit. */
#define PARTS_IN_LIMIT 8

struct pin_set {
    struct registration registration;
    LIST_HEAD(, pin) pins;
    struct pin *shortcuts[RAILS_MAX]; /* by device number: a pin that was found before, or NULL */
};

/* Registers one part. */
struct pin_job {
    struct job job;
    struct room_wait room;
    struct pin *pin;
    size_t part;
    int access;
    struct ibv_mr *registration;
    int failure; /* an errno */
    TAILQ_HEAD(, pin_wait) waits;
};

/* Undoes registrations that have been taken out of a pin. */
struct release_job {
    struct job job;
    struct device *device;
    size_t count;
    struct ibv_mr *registrations[];
};

/* There is one, because the locked-memory limit is the process's. */
static struct {
    TAILQ_HEAD(, pin) pins; /* the least recently used first */
    LIST_HEAD(, pin_user) users;
    STAILQ_HEAD(, room_wait) waits;
    uint64_t searches;
    uint64_t releases; /* that have finished */
    size_t running_releases;
} pool = {.pins = TAILQ_HEAD_INITIALIZER(pool.pins), .waits = STAILQ_HEAD_INITIALIZER(pool.waits)};

/* A dma-buf does not count against the locked-memory limit. */
static bool is_locked(const struct memory *memory)
{
    return memory->kind == MEMORY_MEMFD;
}

static uint64_t size_of_part(const struct pin *pin, size_t part)
{
    return MIN(pin->part_size, pin->memory->size - part * pin->part_size);
}

static struct ibv_mr *take_registration(struct pin *pin, size_t part)
{
    struct counters *counters = &pin->device->context->counters;
    struct ibv_mr *registration = pin->parts[part].registration;
    pin->parts[part].registration = NULL;
    pin->registered_parts--;
    counters->live_registrations--;
    counters->registered_bytes -= size_of_part(pin, part);
    return registration;
}

static struct pin_set *set_of(const struct memory *memory)
{
    return memory->registration ? CONTAINER_OF(memory->registration, struct pin_set, registration)
                                : NULL;
}

static void pin_free(struct pin *pin)
{
    set_of(pin->memory)->shortcuts[pin->device->number % RAILS_MAX] = NULL;
    LIST_REMOVE(pin, of_memory);
    LIST_REMOVE(pin, of_device);
    TAILQ_REMOVE(&pool.pins, pin, by_last_use);
    device_unref(pin->device);
    free(pin);
}

void room_wait_start(struct room_wait *wait, void (*attempt)(struct room_wait *wait))
{
    wait->attempt = attempt;
    wait->releases_before = pool.releases;
    attempt(wait);
}

static void on_released(void)
{
    pool.releases++;
    for (struct room_wait *wait; (wait = STAILQ_FIRST(&pool.waits));) {
        STAILQ_REMOVE_HEAD(&pool.waits, link);
        room_wait_start(wait, wait->attempt);
    }
}

static void undo_set(struct registration *registration)
{
    struct pin *pin;
    LIST_FOREACH (pin, &CONTAINER_OF(registration, struct pin_set, registration)->pins, of_memory)
        for (size_t i = 0; i < pin->part_count; i++)
            if (pin->parts[i].registration)
                ibv_dereg_mr(pin->parts[i].registration);
}

static void destroy_set(struct registration *registration)
{
    struct pin_set *set = CONTAINER_OF(registration, struct pin_set, registration);
    struct pin *pin;
    struct pin *next;
    bool has_released = false;
    LIST_FOREACH_SAFE (pin, &set->pins, of_memory, next) {
        has_released |= pin->registered_parts != 0;
        for (size_t i = 0; i < pin->part_count; i++)
            if (pin->parts[i].registration)
                take_registration(pin, i);
        pin_free(pin);
    }
    free(set);
    if (has_released)
        on_released();
}

struct pin *pin_find(const struct memory *memory, const struct device *device)
{
    struct pin_set *set = set_of(memory);
    if (!set || !device)
        return NULL;
    struct pin **shortcut = &set->shortcuts[device->number % RAILS_MAX];
    if (!*shortcut || (*shortcut)->device != device)
        LIST_FOREACH (*shortcut, &set->pins, of_memory)
            if ((*shortcut)->device == device)
                break;
    return *shortcut;
}

static void run_release(struct job *job)
{
    struct release_job *release = CONTAINER_OF(job, struct release_job, job);
    for (size_t i = 0; i < release->count; i++)
        ibv_dereg_mr(release->registrations[i]);
}

static void finish_release(struct job *job)
{
    struct release_job *release = CONTAINER_OF(job, struct release_job, job);
    device_unref(release->device);
    free(release);
    pool.running_releases--;
    on_released();
}

/* Releases parts that the latest search has not marked, until they add up to `wanted` bytes.
 * Returns how many bytes they are; 0 without memory. */
static uint64_t release_unmarked(struct pin *pin, uint64_t wanted)
{
    struct release_job *release = NULL;
    uint64_t bytes = 0;
    for (size_t i = 0; i < pin->part_count && bytes < wanted; i++) {
        if (!pin->parts[i].registration || pin->parts[i].marked_in == pool.searches)
            continue;
        if (!release)
            release = calloc(1, sizeof(*release) + pin->registered_parts * sizeof(struct ibv_mr *));
        if (!release)
            break;
        release->registrations[release->count++] = take_registration(pin, i);
        bytes += size_of_part(pin, i);
    }
    if (release) {
        release->job = (struct job){.run = run_release, .finish = finish_release};
        release->device = device_ref(pin->device);
        pool.running_releases++;
        workers_submit(pin->device->context->workers, QUEUE_TEARDOWN, &release->job);
    }
    return bytes;
}

/* For a device that is gone. A pin that cannot be freed now goes with its last job or its region.
 */
static void drop_pin(struct pin *pin)
{
    if (!pin->memory->references)
        return;
    pool.searches++;
    release_unmarked(pin, UINT64_MAX);
    if (!pin->running_jobs && !pin->registered_parts)
        pin_free(pin);
}

void pins_release_device(struct device *device)
{
    struct pin *pin;
    struct pin *next;
    LIST_FOREACH_SAFE (pin, &device->pins, of_device, next)
        drop_pin(pin);
}

void pins_add_user(struct pin_user *user)
{
    LIST_INSERT_HEAD(&pool.users, user, link);
}

void pins_remove_user(struct pin_user *user)
{
    LIST_REMOVE(user, link);
}

/* Offsets in a region. */
struct span {
    uint64_t start;
    uint64_t end;
};

/* What the transfer may touch of a range. It is empty if that is nothing. */
static struct span span_of(const struct pin_wait *wait, const struct range *range)
{
    uint64_t first = MAX(wait->start, range->start);
    uint64_t end = MIN(wait->end, range->start + range->length * range->count);
    if (first >= end)
        return (struct span){0};
    if (range->count > 1)
        return (struct span){range->offset, range->end};
    /* The one piece ends where the range does, whatever its index. */
    uint64_t offset = range->end - range->length;
    return (struct span){offset + (first - range->start), offset + (end - range->start)};
}

void pins_mark(const struct pin_wait *wait)
{
    for (size_t i = 0; wait->ranges && i < wait->ranges->count; i++) {
        const struct range *range = &wait->ranges->ranges[i];
        struct span span = span_of(wait, range);
        for (rail_set left = wait->rails; left; left &= left - 1) {
            struct pin *pin = pin_find(range->memory, wait->devices[first_rail(left)]);
            for (size_t part = pin ? span.start / pin->part_size : 0;
                 pin && part * pin->part_size < span.end; part++)
                pin->parts[part].marked_in = pool.searches;
        }
    }
}

bool pins_make_room(struct room_wait *wait, uint64_t bytes)
{
    if (bytes > locked_memory_limit())
        return false;
    if (wait->releases_before != pool.releases) {
        room_wait_start(wait, wait->attempt);
        return true;
    }
    pool.searches++;
    struct pin_user *user;
    LIST_FOREACH (user, &pool.users, link)
        user->mark(user);

    /* Twice what is needed, so that not every registration has to fail first. */
    uint64_t released = 0;
    bool is_region_going = false;
    for (struct pin *pin = TAILQ_FIRST(&pool.pins); pin && released < 2 * bytes;
         pin = TAILQ_NEXT(pin, by_last_use)) {
        if (!is_locked(pin->memory))
            continue;
        if (pin->memory->references)
            released += release_unmarked(pin, 2 * bytes - released);
        else
            is_region_going |= pin->registered_parts != 0;
    }
    if (!pool.running_releases && !is_region_going)
        return false;
    STAILQ_INSERT_TAIL(&pool.waits, wait, link);
    return true;
}

static void run_registration(struct job *job)
{
    struct pin_job *self = CONTAINER_OF(job, struct pin_job, job);
    const struct pin *pin = self->pin;
    uint64_t offset = self->part * pin->part_size;
    uint64_t size = size_of_part(pin, self->part);
    struct ibv_pd *domain = pin->device->domain;
    self->registration =
        is_locked(pin->memory)
            ? ibv_reg_mr_iova2(domain, pin->memory->base + offset, size, offset, self->access)
            : ibv_reg_dmabuf_mr(domain, offset, size, offset, pin->memory->fd, self->access);
    self->failure = errno ? errno : EIO;
}

static void explain_failure(const struct pin_job *job, struct error *error)
{
    const struct pin *pin = job->pin;
    char what[96];
    if (pin->part_count == 1)
        snprintf(what, sizeof(what), "register a region of %s",
                 text_of_size(pin->memory->size).text);
    else
        snprintf(what, sizeof(what), "register %s of a region of %s",
                 text_of_size(size_of_part(pin, job->part)).text,
                 text_of_size(pin->memory->size).text);
    if (is_locked(pin->memory))
        device_error(error, job->failure, what, pin->device->name);
    else
        error_set(error, STATUS_UNAVAILABLE, "cannot %s of GPU memory on %s: %s", what,
                  pin->device->name, strerror(job->failure));
}

/* False if the transfer cannot do without the device. */
static bool leave_out(struct pin_wait *wait, const struct device *device)
{
    rail_set kept = 0;
    for (rail_set left = wait->rails; left; left &= left - 1)
        if (wait->devices[first_rail(left)] != device)
            kept |= RAIL_BIT(first_rail(left));
    if (!kept || (wait->needed & ~kept))
        return false;
    wait->rails = kept;
    return true;
}

static void finish_registration(struct job *job)
{
    struct pin_job *self = CONTAINER_OF(job, struct pin_job, job);
    struct pin *pin = self->pin;
    struct memory *memory = pin->memory;
    uint64_t size = size_of_part(pin, self->part);
    struct error error;
    if (self->registration) {
        struct counters *counters = &memory->context->counters;
        counters->registrations++;
        counters->live_registrations++;
        counters->registered_bytes += size;
        pin->registered_parts++;
    } else {
        explain_failure(self, &error);
        if (error.status == STATUS_RESOURCE_EXHAUSTED && !TAILQ_EMPTY(&self->waits) &&
            !pin->device->gone && pins_make_room(&self->room, size))
            return;
    }
    /* After a failure, whoever comes next tries afresh. */
    pin->parts[self->part] = (struct pin_part){.registration = self->registration};
    pin->running_jobs--;
    const struct device *device = pin->device;
    bool failed = !device->gone && !self->registration;
    if (device->gone)
        drop_pin(pin);

    for (struct pin_wait *wait; (wait = TAILQ_FIRST(&self->waits));) {
        pins_cancel(wait);
        struct error later;
        if (failed && !leave_out(wait, device)) {
            wait->done(wait, &error);
            continue;
        }
        enum pin_result result = pins_acquire(wait, &later);
        if (result != PINS_PENDING)
            wait->done(wait, result == PINS_READY ? NULL : &later);
    }
    free(self);
    memory_unref(memory);
}

static void submit_registration(struct room_wait *room)
{
    struct pin_job *job = CONTAINER_OF(room, struct pin_job, room);
    bool is_quick = size_of_part(job->pin, job->part) <= QUICK_REGISTRATION_MAX;
    workers_submit(job->pin->device->context->workers, is_quick ? QUEUE_ADAPTER : QUEUE_MEMORY,
                   &job->job);
}

int pin_access(const struct rdma_settings *settings)
{
    return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
           (settings->relaxed_ordering ? IBV_ACCESS_RELAXED_ORDERING : 0);
}

/* The job that registers the part, which is started if there is none. NULL without memory. */
static struct pin_job *ensure_job(struct pin *pin, size_t part)
{
    struct pin_job *job = pin->parts[part].job;
    if (job || !(job = malloc(sizeof(*job))))
        return job;
    *job = (struct pin_job){
        .job = {.run = run_registration, .finish = finish_registration},
        .pin = pin,
        .part = part,
        .access = pin_access(&pin->device->context->settings->rdma),
    };
    TAILQ_INIT(&job->waits);
    memory_ref(pin->memory);
    pin->parts[part].job = job;
    pin->running_jobs++;
    room_wait_start(&job->room, submit_registration);
    return job;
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

uint64_t pin_part_size(const struct memory *memory, const struct device *device)
{
    const struct rdma_settings *settings = &device->context->settings->rdma;
    uint64_t page = (uint64_t)getpagesize();
    uint64_t largest = device->limits.max_mr_size;
    if (is_locked(memory))
        largest = MIN(largest, device->locking_limit / PARTS_IN_LIMIT);
    if (settings->max_registration)
        largest = MIN(largest, settings->max_registration);
    return MIN(MAX(largest / page, 1), howmany(memory->size, page)) * page;
}

static struct pin *pin_new(struct memory *memory, struct device *device)
{
    uint64_t part_size = pin_part_size(memory, device);
    size_t part_count = howmany(memory->size, part_size);

    struct pin_set *set = ensure_set(memory);
    struct pin *pin = set ? calloc(1, sizeof(*pin) + part_count * sizeof(struct pin_part)) : NULL;
    if (!pin)
        return NULL;
    pin->device = device_ref(device);
    pin->memory = memory;
    pin->part_size = part_size;
    pin->part_count = part_count;
    LIST_INSERT_HEAD(&set->pins, pin, of_memory);
    LIST_INSERT_HEAD(&device->pins, pin, of_device);
    TAILQ_INSERT_TAIL(&pool.pins, pin, by_last_use);
    return pin;
}

/* The pin, now the most recently used. NULL without memory. */
static struct pin *use_pin(struct memory *memory, struct device *device)
{
    struct pin *pin = pin_find(memory, device);
    if (!pin)
        return pin_new(memory, device);
    if (pin->used_in == device->context->turn)
        return pin;
    pin->used_in = device->context->turn;
    TAILQ_REMOVE(&pool.pins, pin, by_last_use);
    TAILQ_INSERT_TAIL(&pool.pins, pin, by_last_use);
    return pin;
}

/* A stretch of a region that is registered on all the devices of a wait. */
struct stretch {
    const struct memory *memory;
    uint64_t start;
    uint64_t end;
};

/* Finds the stretch around `offset`. If that byte is missing anywhere, its registration starts and
 * the wait joins it. So a wait has one part at a time registered, and others get their turns. */
static enum pin_result find_stretch(struct pin_wait *wait, struct memory *memory, uint64_t offset,
                                    struct stretch *stretch, struct error *error)
{
    struct pin_job *awaited = NULL;
    *stretch = (struct stretch){memory, 0, memory->size};
    for (rail_set left = wait->rails; left; left &= left - 1) {
        struct pin *pin = use_pin(memory, wait->devices[first_rail(left)]);
        if (pin && pin->registered_parts == pin->part_count)
            continue;
        size_t part = pin ? quick_quotient(offset, pin->part_size) : 0;
        if (!pin || (!pin->parts[part].registration && !(awaited = ensure_job(pin, part)))) {
            error_no_memory(error);
            return PINS_FAILED;
        }
        stretch->start = MAX(stretch->start, part * pin->part_size);
        stretch->end = MIN(stretch->end, (part + 1) * pin->part_size);
    }
    if (!awaited)
        return PINS_READY;
    wait->job = awaited;
    wait->next_offset = offset;
    TAILQ_INSERT_TAIL(&awaited->waits, wait, link);
    return PINS_PENDING;
}

static bool may_register(struct pin_wait *wait, struct error *error)
{
    for (rail_set left = wait->rails; left; left &= left - 1) {
        const struct device *device = wait->devices[first_rail(left)];
        if (!device || device->gone)
            wait->rails &= ~RAIL_BIT(first_rail(left));
    }
    if (!wait->rails)
        return error_set(error, STATUS_UNAVAILABLE, "the RDMA device was removed or has failed");
    /* Otherwise it would release every idle registration, and then fail all the same. */
    const struct device *device = wait->devices[first_rail(wait->rails)];
    if (MIN(wait->bytes, wait->ranges->end) <= device->locking_limit || wait->ranges->is_on_gpu)
        return true;
    char what[64];
    snprintf(what, sizeof(what), "register %s", text_of_size(wait->bytes).text);
    return device_error(error, ENOMEM, what, device->name);
}

enum pin_result pins_acquire(struct pin_wait *wait, struct error *error)
{
    if (!may_register(wait, error))
        return PINS_FAILED;
    struct stretch known = {0};
    for (; wait->next_range < wait->ranges->count; wait->next_range++, wait->next_offset = 0) {
        const struct range *range = &wait->ranges->ranges[wait->next_range];
        struct span span = span_of(wait, range);
        for (uint64_t at = MAX(span.start, wait->next_offset); at < span.end; at = known.end) {
            if (range->memory == known.memory && at >= known.start && at < known.end)
                continue;
            enum pin_result result = find_stretch(wait, range->memory, at, &known, error);
            if (result != PINS_READY)
                return result;
        }
    }
    return PINS_READY;
}

void pins_cancel(struct pin_wait *wait)
{
    if (wait->job)
        TAILQ_REMOVE(&wait->job->waits, wait, link);
    wait->job = NULL;
}
