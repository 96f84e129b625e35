/* Keeps the latest survey, and has a new one taken when a device changes or when somebody uses an
 * old one. An idle daemon takes none. */
#include "daemon/transport/verbs/rdma.h"

#include "daemon/report/log.h"
#include "daemon/transport/verbs/pin.h"
#include "daemon/transport/verbs/survey.h"
#include "daemon/workers.h"

#include <event2/event.h>
#include <stdalign.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <unistd.h>

/* Many links that come up together share one look at the ports. */
#define SURVEY_LIFE (100 * MILLISECOND)

struct survey_job {
    struct job job;
    struct context *context;
    struct rdma *rdma; /* NULL once that is freed */
    struct survey survey;
    bool follows_port_change;
};

struct rdma {
    struct context *context;
    struct survey survey;
    int64_t fresh_until;
    struct survey_job *running;
    bool needs_another; /* something happened after the running one began */
    bool has_port_changed;
    bool is_doctor_waiting;
    TAILQ_HEAD(, survey_wait) waits;
    LIST_HEAD(, survey_watch) watches;
    struct event *node_watch;
};

static void start_survey(struct rdma *rdma);

void survey_watch_start(struct rdma *rdma, struct survey_watch *watch,
                        void (*changed)(struct survey_watch *watch, const struct survey *survey))
{
    watch->changed = changed;
    LIST_INSERT_HEAD(&rdma->watches, watch, link);
}

void survey_watch_stop(struct survey_watch *watch)
{
    LIST_REMOVE(watch, link);
}

static void choose_rails(struct rdma *rdma)
{
    survey_choose(&rdma->survey, &rdma->context->settings->rdma);
    struct survey_watch *watch;
    LIST_FOREACH (watch, &rdma->watches, link)
        watch->changed(watch, &rdma->survey);
}

static void give_up_device(struct device *device)
{
    device_abandon(device);
    pins_release_device(device);
}

static void lose_device(struct device *device)
{
    log_warning("RDMA device %s was removed or has failed", device->name);
    give_up_device(device);
}

static void on_device_changed(void *owner, struct device *device)
{
    struct rdma *rdma = owner;
    if (device->gone) {
        lose_device(device);
        choose_rails(rdma);
    } else {
        rdma->has_port_changed = true;
    }
    start_survey(rdma);
}

/* Some drivers raise no event when their device is removed, and instead hold up the removal until
 * everyone has closed it. The first sign is that the device's node goes. */
static void on_node_removed(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct rdma *rdma = argument;
    alignas(struct inotify_event) char notices[4096];
    ssize_t size = read(fd, notices, sizeof(notices));
    for (ssize_t at = 0; at < size;) {
        const struct inotify_event *notice = (const struct inotify_event *)(notices + at);
        for (size_t i = 0; notice->len && i < rdma->survey.adapter_count; i++) {
            struct device *device = rdma->survey.adapters[i].device;
            if (device && strcmp(device->node, notice->name) == 0) {
                device_abandon(device);
                on_device_changed(rdma, device);
            }
        }
        at += (ssize_t)(sizeof(*notice) + notice->len);
    }
}

/* Without it, a removal is still seen at the next survey. */
static void watch_nodes(struct rdma *rdma)
{
    if (!rdma->node_watch) {
        int fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
        if (fd < 0)
            return;
        rdma->node_watch =
            event_new(rdma->context->base, fd, EV_READ | EV_PERSIST, on_node_removed, rdma);
        if (!rdma->node_watch) {
            close(fd);
            return;
        }
        event_add(rdma->node_watch, NULL);
    }
    /* The folder itself goes with the last device. */
    inotify_add_watch(event_get_fd(rdma->node_watch), DEVICE_NODE_FOLDER, IN_DELETE);
}

/* Takes the contents of `survey`. */
static void adopt(struct rdma *rdma, const struct survey *survey)
{
    survey_release(&rdma->survey);
    rdma->survey = *survey;
    for (size_t i = 0; i < survey->adapter_count; i++) {
        struct device *device = survey->adapters[i].device;
        if (!device || device->gone)
            continue;
        bool is_new = !device->changed;
        if (is_new)
            watch_nodes(rdma);
        if (!survey->adapters[i].is_listed ||
            (is_new && !device_watch(device, on_device_changed, rdma)))
            lose_device(device);
    }
    choose_rails(rdma);
    rdma->fresh_until = monotonic_now() + SURVEY_LIFE;
}

static void show_ports_to_lanes(const struct survey *survey)
{
    for (size_t i = 0; i < survey->port_count; i++) {
        struct device *device = survey_adapter(survey, survey->ports[i].device)->device;
        if (device)
            device_report_port(device, &survey->ports[i]);
    }
}

static void release_devices(struct survey *survey)
{
    for (size_t i = 0; i < survey->adapter_count; i++)
        if (survey->adapters[i].device)
            give_up_device(survey->adapters[i].device);
    survey_release(survey);
}

static void run_survey(struct job *job)
{
    struct survey_job *running = CONTAINER_OF(job, struct survey_job, job);
    survey_take(&running->survey, running->context);
}

static void finish_survey(struct job *job)
{
    struct survey_job *finished = CONTAINER_OF(job, struct survey_job, job);
    struct rdma *rdma = finished->rdma;
    if (!rdma) {
        release_devices(&finished->survey);
        free(finished);
        return;
    }
    rdma->running = NULL;
    adopt(rdma, &finished->survey);
    if (finished->follows_port_change)
        show_ports_to_lanes(&rdma->survey);
    free(finished);
    if (rdma->needs_another)
        start_survey(rdma);
    rdma->is_doctor_waiting &= rdma->running != NULL;
    for (struct survey_wait *wait; !rdma->running && (wait = TAILQ_FIRST(&rdma->waits));) {
        survey_wait_cancel(wait);
        wait->done(wait);
    }
}

/* Without memory the last survey stays in use. */
static void start_survey(struct rdma *rdma)
{
    rdma->fresh_until = 0;
    rdma->needs_another = rdma->running != NULL;
    if (rdma->running || rdma->context->settings->transport == TRANSPORT_TCP)
        return;
    struct survey_job *running = calloc(1, sizeof(*running));
    if (!running || !survey_prepare(&running->survey, &rdma->survey)) {
        free(running);
        return;
    }
    running->job = (struct job){.run = run_survey, .finish = finish_survey};
    running->context = rdma->context;
    running->survey.is_for_doctor = rdma->is_doctor_waiting;
    running->rdma = rdma;
    running->follows_port_change = rdma->has_port_changed;
    rdma->has_port_changed = false;
    rdma->running = running;
    workers_submit(rdma->context->workers, QUEUE_HOST, &running->job);
}

const struct survey *rdma_survey(struct rdma *rdma)
{
    if (!rdma->running && TAILQ_EMPTY(&rdma->waits) && monotonic_now() >= rdma->fresh_until)
        start_survey(rdma);
    return &rdma->survey;
}

const struct survey *rdma_latest_survey(const struct rdma *rdma)
{
    return &rdma->survey;
}

struct context *rdma_context(const struct rdma *rdma)
{
    return rdma->context;
}

bool rdma_await_survey(struct rdma *rdma, struct survey_wait *wait, bool is_for_doctor)
{
    rdma->is_doctor_waiting |= is_for_doctor;
    if (is_for_doctor)
        start_survey(rdma);
    else
        rdma_survey(rdma);
    if (!rdma->running)
        return false;
    wait->rdma = rdma;
    TAILQ_INSERT_TAIL(&rdma->waits, wait, link);
    return true;
}

void survey_wait_cancel(struct survey_wait *wait)
{
    if (wait->rdma)
        TAILQ_REMOVE(&wait->rdma->waits, wait, link);
    wait->rdma = NULL;
}

bool rdma_is_usable(struct rdma *rdma, struct error *why_not)
{
    const struct survey *survey = rdma_survey(rdma);
    if (survey->used_count)
        return true;
    if (!survey->port_count)
        return error_set(why_not, STATUS_UNAVAILABLE, "%s", survey_why_empty(survey));
    for (size_t i = 0; i < survey->port_count; i++)
        if (survey->choices[i].wanted)
            return error_set(why_not, STATUS_UNAVAILABLE, "no usable RDMA port: %s: %s",
                             survey->ports[i].device, survey->choices[i].reason);
    return error_set(why_not, STATUS_UNAVAILABLE,
                     "no RDMA port matches rdma.device and rdma.port; the first device is %s",
                     survey->ports[0].device);
}

struct rdma *rdma_new(struct context *context, struct error *error)
{
    struct rdma *rdma = calloc(1, sizeof(*rdma));
    if (!rdma) {
        error_no_memory(error);
        return NULL;
    }
    rdma->context = context;
    TAILQ_INIT(&rdma->waits);
    if (context->settings->transport == TRANSPORT_TCP)
        return rdma;
    /* Otherwise libibverbs refuses to free what belonged to a device that was removed. */
    setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 0);
    struct survey first = {0};
    survey_take(&first, context);
    adopt(rdma, &first);
    return rdma;
}

void rdma_free(struct rdma *rdma)
{
    if (!rdma)
        return;
    AUDIT(TAILQ_EMPTY(&rdma->waits));
    if (rdma->running)
        rdma->running->rdma = NULL;
    release_devices(&rdma->survey);
    if (rdma->node_watch) {
        int fd = event_get_fd(rdma->node_watch);
        event_free(rdma->node_watch);
        close(fd);
    }
    free(rdma);
}
