#include "client/lib/op/fence.h"

#include <stdlib.h>

/* A wait is made longer by an eighth at most. */
#define PAUSE_SHARE 8
#define PAUSE_LEAST (20 * MICROSECOND)
#define PAUSE_MOST MILLISECOND

static tensord_fence *fence_new(tensord_client *client, struct error *error)
{
    tensord_fence *fence = malloc(sizeof(*fence));
    if (!fence) {
        error_no_memory(error);
        return NULL;
    }
    *fence = (tensord_fence){.client = client, .references = 1};
    client->users++;
    return fence;
}

void fence_unref(tensord_fence *fence)
{
    if (!fence || --fence->references)
        return;
    for (const struct fence_mark *mark = fence->marks; fence->count--; mark++) {
        int saved;
        if (!gpu_enter_to_free(mark->driver, mark->context, &saved))
            continue;
        mark->driver->free_mark(mark->event);
        mark->driver->leave(saved);
    }
    fence->client->users--;
    free(fence->marks);
    free(fence);
}

static bool add_mark(tensord_fence *fence, const struct gpu_driver *driver, void *context,
                     void *stream, struct error *error)
{
    struct fence_mark mark = {driver, context, NULL};
    int saved;
    if (!array_reserve(&fence->marks, &fence->capacity, fence->count + 1, sizeof(mark), error) ||
        !driver->enter(context, &saved, error))
        return false;
    bool ok = driver->mark(stream, &mark.event, error);
    driver->leave(saved);
    if (ok)
        fence->marks[fence->count++] = mark;
    return ok;
}

/* Marks the stream, unless it is a default one. Those have no context of their own. */
static bool mark_own_stream(tensord_fence *fence, void *stream, bool *is_default,
                            struct error *error)
{
    const struct gpu_driver *driver = cuda_driver(error);
    void *context = NULL;
    bool ok = driver && driver->context_of_stream(stream, &context, error);
    *is_default = !context;
    return ok && (!context || add_mark(fence, driver, context, stream, error));
}

tensord_fence *fence_of_stream(tensord_client *client, void *stream, struct error *error)
{
    tensord_fence *fence = fence_new(client, error);
    bool is_default;
    if (!fence || !mark_own_stream(fence, stream, &is_default, error)) {
        fence_unref(fence);
        return NULL;
    }
    fence->is_sealed = !is_default;
    fence->default_stream = stream;
    return fence;
}

bool fence_check_flag(const tensord_op *op, const void *stream, const tensord_fence *given,
                      struct error *error)
{
    return op->flags & TENSORD_GPU || !(stream || given) ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "a stream or a fence needs the flag TENSORD_GPU");
}

bool fence_attach(tensord_op *op, void *stream, tensord_fence *given, struct error *error)
{
    if (!(op->flags & TENSORD_GPU))
        return fence_check_flag(op, stream, given, error);
    if (op->parent)
        given = op->parent->fence;
    if (!given)
        return op->parent || (op->fence = fence_of_stream(op->client, stream, error));
    if (given->client != op->client)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the fence is another client's");
    given->is_sealed = true;
    given->references++;
    op->fence = given;
    return true;
}

static bool has_mark_in(const tensord_fence *fence, const struct gpu *gpu)
{
    for (size_t i = 0; i < fence->count; i++)
        if (fence->marks[i].context == gpu->device.context)
            return true;
    return false;
}

bool fence_cover(tensord_fence *fence, const struct layout *layout, struct error *error)
{
    for (size_t i = 0; !fence->is_sealed && i < layout->count; i++) {
        const struct gpu *gpu = layout->segments[i].gpu;
        if (gpu && !has_mark_in(fence, gpu) &&
            !add_mark(fence, gpu->driver, gpu->device.context, fence->default_stream, error))
            return false;
    }
    return true;
}

bool fence_attach_for_parts(tensord_op *op, void *stream, tensord_fence *given,
                            const struct tensord_part *parts, size_t count, struct error *error)
{
    if (!parts && op->flags & TENSORD_GPU)
        return true;
    if (!fence_attach(op, stream, given, error))
        return false;
    for (const struct tensord_part *part = parts; op->fence && count--; part++) {
        struct layout layout = {0};
        bool ok = !(part->data || part->ranges) ||
                  (layout_add(&layout, &op->client->memory, part->data, part->bytes, part->ranges,
                              part->range_count, PLACE_STAGED | PLACE_MAY_BE_GPU, error) &&
                   fence_cover(op->fence, &layout, error));
        layout_release(&layout);
        if (!ok)
            return part->name && *part->name && error_prefix(error, "\"%s\"", part->name);
    }
    return true;
}

static bool check_mark(const struct fence_mark *mark, bool waits, bool *has_passed,
                       struct error *error)
{
    int saved;
    if (!mark->driver->enter(mark->context, &saved, error))
        return false;
    bool ok = mark->driver->check_mark(mark->event, waits, has_passed, error);
    mark->driver->leave(saved);
    return ok;
}

bool fence_check(tensord_fence *fence, bool waits, struct error *error)
{
    bool ok = true;
    bool has_passed = true;
    if (fence->has_passed)
        return true;
    fence->is_sealed = true;
    client_unlock(fence->client);
    for (size_t i = 0; ok && has_passed && i < fence->count; i++)
        ok = check_mark(&fence->marks[i], waits, &has_passed, error);
    client_relock(fence->client);
    fence->has_passed |= ok && has_passed;
    return ok;
}

int64_t fence_next_check(int64_t since)
{
    int64_t now = monotonic_now();
    return now + MIN(MAX((now - since) / PAUSE_SHARE, PAUSE_LEAST), PAUSE_MOST);
}

static bool add_for_caller(tensord_client *client, tensord_fence *fence, const void *address,
                           void *stream, struct error *error)
{
    struct gpu_finder finder = {.gpus = &client->memory.gpus};
    struct gpu *gpu;
    bool is_default;
    if (fence->client != client || fence->is_sealed)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "the fence is another client's, or has been used already");
    if (!gpu_find(&finder, (uintptr_t)address, (uintptr_t)address + 1, &gpu, error))
        return false;
    if (!gpu)
        return error_set(error, STATUS_INVALID_ARGUMENT, "%p is not in the memory of a CUDA GPU",
                         address);
    return mark_own_stream(fence, stream, &is_default, error) &&
           (!is_default || add_mark(fence, gpu->driver, gpu->device.context, stream, error));
}

tensord_status tensord_fence_add(tensord_client *client, tensord_fence **fence, const void *address,
                                 void *stream, tensord_error **error_out)
{
    struct error error;
    if (!client_enter(client, &error))
        return api_fail(&error, error_out);
    tensord_fence *grown = *fence ? *fence : fence_new(client, &error);
    bool ok = grown && add_for_caller(client, grown, address, stream, &error);
    if (ok)
        *fence = grown;
    else if (!*fence)
        fence_unref(grown);
    client_leave(client);
    return ok ? TENSORD_OK : api_fail(&error, error_out);
}

void tensord_fence_free(tensord_fence *fence)
{
    tensord_client *client = fence ? fence->client : NULL;
    if (!client_lock(client))
        return;
    fence_unref(fence);
    client_leave(client);
}
