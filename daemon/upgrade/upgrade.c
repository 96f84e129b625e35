#include "daemon/upgrade/upgrade.h"

#include "daemon/local/saved.h"
#include "daemon/parts.h"
#include "daemon/peer/peers.h"
#include "daemon/report/log.h"
#include "daemon/upgrade/take_over.h"

#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define CHECK_PATIENCE (40 * SECOND)
#define CHECKED_BYTES_PER_SECOND (20 * MIB)
#define POLL_INTERVAL MILLISECOND
#define TABLE_PATIENCE (2 * SECOND)
#define PAUSE_PATIENCE (20 * SECOND)

static bool put_process(const struct upgrade *upgrade, struct state_file *file,
                        Pb__SavedProcess *saved)
{
    const struct daemon *daemon = upgrade->daemon;
    struct counters counters = daemon->context.counters;
    Pb__SavedCounter values[] = {
#define X(counter, help) \
    {PROTOBUF_C_MESSAGE_INIT(&pb__saved_counter__descriptor), #counter, counters.counter},
        GROWING_LIST(X)
#undef X
    };
    Pb__SavedCounter *pointers[ARRAY_SIZE(values)];
    for (size_t i = 0; i < ARRAY_SIZE(values); i++)
        pointers[i] = &values[i];
    saved->version = STATE_VERSION;
    saved->release = TENSORD_VERSION;
    saved->boot = daemon->context.boot;
    saved->start_time = daemon->start_time;
    saved->paused_at = upgrade->paused_at;
    saved->socket_fd = local_listener_fd(daemon->local);
    saved->metrics_fd = upgrade->metrics_fd;
    saved->given_socket = daemon->settings->socket_is_given ? daemon->settings->socket : NULL;
    saved->is_draining = counters.draining != 0;
    saved->counters = pointers;
    saved->n_counters = ARRAY_SIZE(pointers);
    saved->transfers = counters.transfers;
    saved->n_transfers = ARRAY_SIZE(counters.transfers);
    saved->latency = counters.latency;
    saved->n_latency = ARRAY_SIZE(counters.latency);
    saved->staged = counters.staged;
    saved->n_staged = ARRAY_SIZE(counters.staged);
    saved->latency_sum = counters.latency_sum;
    return state_file_put(file, SAVED_RECORD(PROCESS, process, saved));
}

static bool save_process(const struct upgrade *upgrade, struct state_file *file)
{
    const struct settings *settings = upgrade->daemon->settings;
    const char *const kept[][2] = {{"name", settings->name},
                                   {"socket", settings->socket},
                                   {"listen", settings->listen},
                                   {"metrics", settings->metrics ? settings->metrics : ""}};
    char *lines[ARRAY_SIZE(kept)];
    size_t count = 0;
    while (count < ARRAY_SIZE(kept) &&
           asprintf(&lines[count], "daemon.%s=%s", kept[count][0], kept[count][1]) >= 0)
        count++;
    struct byte_queue peers = {0};
    struct error ignored;
    bool is_saved =
        count == ARRAY_SIZE(kept) && peers_save(upgrade->daemon->peers, &peers, &ignored);
    Pb__SavedProcess saved = PB__SAVED_PROCESS__INIT;
    saved.kept_settings = lines;
    saved.n_kept_settings = count;
    saved.peers = bytes_to_proto(byte_queue_peek(&peers));
    is_saved = is_saved && put_process(upgrade, file, &saved);
    byte_queue_release(&peers);
    while (count)
        free(lines[--count]);
    return is_saved;
}

static bool save(const struct upgrade *upgrade, struct state_file *file, struct byte_queue *kept,
                 struct error *error)
{
    struct daemon *daemon = upgrade->daemon;
    if (file->fd < 0)
        return error_set_errno(error, errno, "cannot make a file for the state");
    int own[] = {file->fd, local_listener_fd(daemon->local), peers_listener_fd(daemon->peers),
                 upgrade->metrics_fd};
    bool is_saved = byte_queue_append(kept, (struct bytes){(uint8_t *)own, sizeof(own)}) &&
                    save_process(upgrade, file) &&
                    local_save(daemon->local, state_file_put, file, kept);
    Pb__SavedEnd end = PB__SAVED_END__INIT;
    end.descriptors = (int32_t *)byte_queue_peek(kept).data;
    end.n_descriptors = byte_queue_size(kept) / sizeof(int);
    return (is_saved && state_file_put(file, SAVED_RECORD(END, end, &end)) &&
            state_file_flush(file)) ||
           error_set_errno(error, file->failure ? file->failure : ENOMEM, "cannot save the state");
}

static void set_descriptor_flags(const struct byte_queue *descriptors, int flags)
{
    const int *fds = (const int *)byte_queue_peek(descriptors).data;
    for (size_t i = 0; i < byte_queue_size(descriptors) / sizeof(int); i++)
        fcntl(fds[i], F_SETFD, flags);
}

/* Returns only on a failure. It holds the loop, so that the state stays as it was saved. */
static void hand_over(struct upgrade *upgrade, struct error *error)
{
    struct state_file file = {.fd = memfd_create("tensord-state", MFD_CLOEXEC)};
    struct byte_queue kept = {0};
    if (save(upgrade, &file, &kept, error)) {
        char flag[64];
        char variable[64];
        snprintf(flag, sizeof(flag), TAKE_OVER_CHECK_FLAG "%d", file.fd);
        snprintf(variable, sizeof(variable), TAKE_OVER_VARIABLE "=%d", file.fd);
        int64_t patience =
            CHECK_PATIENCE + (int64_t)(file.size / CHECKED_BYTES_PER_SECOND) * SECOND;
        set_descriptor_flags(&kept, 0);
        if (program_check(upgrade->program, flag, TAKE_OVER_PROOF, patience, error)) {
            log_flush();
            program_exec(upgrade->program, variable, error);
        } else {
            error_prefix(error, "the installed program cannot take over");
        }
        set_descriptor_flags(&kept, FD_CLOEXEC);
    }
    byte_queue_release(&kept);
    state_file_close(&file);
}

static void give_up(struct upgrade *upgrade)
{
    error_prefix(&upgrade->error, "the running daemon carries on");
    log_error("the upgrade failed, so %s", upgrade->error.message);
    upgrade->is_running = false;
    local_answer_upgrade(upgrade->daemon->local, NULL, &upgrade->error);
}

static void on_poll(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct upgrade *upgrade = argument;
    struct daemon *daemon = upgrade->daemon;
    int64_t waited = monotonic_now() - upgrade->paused_at;
    /* A signal that came just before the pause may have been handled during it. */
    if (daemon->state != DAEMON_RUNNING)
        error_set(&upgrade->error, STATUS_UNAVAILABLE, "the daemon is stopping");
    else if (peers_are_paused(daemon->peers) && rendezvous_can_save(daemon->rv) &&
             (waited >= TABLE_PATIENCE || !local_is_loading_tables(daemon->local)))
        hand_over(upgrade, &upgrade->error);
    else if (waited >= PAUSE_PATIENCE)
        error_set(&upgrade->error, STATUS_DEADLINE_EXCEEDED, "its transfers did not come to rest");
    else
        return;
    event_free(upgrade->poll);
    local_resume(daemon->local);
    peers_resume(daemon->peers);
    pthread_sigmask(SIG_UNBLOCK, &upgrade->signals, NULL);
    give_up(upgrade);
}

static void check_settings(struct job *job)
{
    struct upgrade *upgrade = CONTAINER_OF(job, struct upgrade, job);
    upgrade->are_settings_good =
        program_look(upgrade->program, &upgrade->error) &&
        (program_check(upgrade->program, "--check", "", CHECK_PATIENCE, &upgrade->error) ||
         error_prefix(&upgrade->error, "the installed program cannot check the settings"));
}

static bool start_polling(struct upgrade *upgrade, struct error *error)
{
    if (upgrade->daemon->state != DAEMON_RUNNING)
        return error_set(error, STATUS_UNAVAILABLE, "the daemon is stopping");
    struct timeval interval = timeval_of(POLL_INTERVAL);
    upgrade->poll = event_new(upgrade->daemon->context.base, -1, EV_PERSIST, on_poll, upgrade);
    if (upgrade->poll && event_add(upgrade->poll, &interval) == 0)
        return true;
    if (upgrade->poll)
        event_free(upgrade->poll);
    return error_no_memory(error);
}

static void pause_daemon(struct job *job)
{
    struct upgrade *upgrade = CONTAINER_OF(job, struct upgrade, job);
    if (!upgrade->are_settings_good || !start_polling(upgrade, &upgrade->error)) {
        give_up(upgrade);
        return;
    }
    pthread_sigmask(SIG_BLOCK, &upgrade->signals, NULL);
    upgrade->paused_at = monotonic_now();
    local_pause(upgrade->daemon->local);
    peers_pause(upgrade->daemon->peers);
}

bool upgrade_start(struct upgrade *upgrade, struct error *error)
{
    if (upgrade->is_running)
        return error_set(error, STATUS_ABORTED, "another upgrade is under way");
    log_info("upgrading to %s", upgrade->program->path);
    upgrade->is_running = true;
    upgrade->job = (struct job){.run = check_settings, .finish = pause_daemon};
    workers_submit(upgrade->daemon->context.workers, QUEUE_HOST, &upgrade->job);
    return true;
}
