#include "client/lib/memory/pins.h"

#include "client/lib/memory/parallel.h"

struct pinned_pages {
    struct gpu *gpu;
    struct pages pages;
};

bool pin_ensure(struct pin *pin, struct pages pages, struct gpu *gpu, struct error *error)
{
    pthread_mutex_lock(&pin->lock);
    if (!pin->gpu && gpu->driver->pin(pages.base, pages.size, error))
        pin->gpu = gpu;
    bool is_pinned = pin->gpu;
    pthread_mutex_unlock(&pin->lock);
    return is_pinned;
}

static void unpin_and_unmap(struct pinned_pages pinned)
{
    const struct gpu_driver *driver = pinned.gpu->driver;
    int saved;
    if (gpu_enter_to_free(driver, pinned.gpu->device.context, &saved)) {
        driver->unpin(pinned.pages.base);
        driver->leave(saved);
    }
    pages_unmap(pinned.pages);
}

static void *run(void *argument)
{
    struct unpinner *unpinner = argument;
    pthread_mutex_lock(&unpinner->lock);
    for (struct pinned_pages next; byte_queue_take(&unpinner->waiting, &next, sizeof(next));) {
        pthread_mutex_unlock(&unpinner->lock);
        unpin_and_unmap(next);
        pthread_mutex_lock(&unpinner->lock);
    }
    byte_queue_release(&unpinner->waiting);
    unpinner->is_running = false;
    pthread_cond_broadcast(&unpinner->has_ended);
    pthread_mutex_unlock(&unpinner->lock);
    return NULL;
}

static void join_ended_thread(struct unpinner *unpinner)
{
    if (unpinner->must_join)
        pthread_join(unpinner->thread, NULL);
    unpinner->must_join = false;
}

void unpinner_add(struct unpinner *unpinner, struct pin *pin, struct pages pages)
{
    struct pinned_pages pinned = {pin->gpu, pages};
    pthread_mutex_lock(&unpinner->lock);
    if (!unpinner->is_running) {
        join_ended_thread(unpinner);
        unpinner->is_running = unpinner->must_join =
            start_quiet_thread(&unpinner->thread, run, unpinner) == 0;
    }
    bool is_queued =
        unpinner->is_running &&
        byte_queue_append(&unpinner->waiting, (struct bytes){(uint8_t *)&pinned, sizeof(pinned)});
    pthread_mutex_unlock(&unpinner->lock);
    if (!is_queued)
        unpin_and_unmap(pinned);
}

void unpinner_wait(struct unpinner *unpinner)
{
    pthread_mutex_lock(&unpinner->lock);
    while (unpinner->is_running)
        pthread_cond_wait(&unpinner->has_ended, &unpinner->lock);
    join_ended_thread(unpinner);
    pthread_mutex_unlock(&unpinner->lock);
}
