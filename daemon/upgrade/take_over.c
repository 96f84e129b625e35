#include "daemon/upgrade/take_over.h"

#include "common/json.h"
#include "common/text.h"
#include "daemon/local/saved.h"
#include "daemon/parts.h"
#include "daemon/report/log.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

bool take_over_is_asked(struct take_over *take_over, int *argc, char ***argv)
{
    const size_t flag_size = strlen(TAKE_OVER_CHECK_FLAG);
    char **arguments = *argv;
    bool is_check = *argc > 1 && strncmp(arguments[1], TAKE_OVER_CHECK_FLAG, flag_size) == 0;
    const char *number = is_check ? arguments[1] + flag_size : getenv(TAKE_OVER_VARIABLE);
    if (!number)
        return false;
    char *end;
    long fd = strtol(number, &end, 10);
    *take_over = (struct take_over){
        .is_check = is_check,
        .file.fd = end != number && !*end && fd >= 0 && fd <= INT_MAX ? (int)fd : -1,
    };
    arena_init(&take_over->arena, SIZE_MAX);
    unsetenv(TAKE_OVER_VARIABLE);
    if (is_check) {
        arguments[1] = arguments[0];
        ++*argv;
        --*argc;
    }
    return true;
}

static bool read_head(struct take_over *take_over, struct error *error)
{
    const Pb__SavedRecord *record = state_file_get(&take_over->file, &take_over->arena, error);
    if (!record)
        return false;
    if (record->kind_case != PB__SAVED_RECORD__KIND_PROCESS || record->process->version == 0)
        return error_set(error, STATUS_DATA_LOSS, "the saved state has no version");
    take_over->process = record->process;
    return record->process->version <= STATE_VERSION ||
           error_set(error, STATUS_FAILED_PRECONDITION,
                     "tensord %.32s saves its state in version %" PRIu32
                     ", and tensord " TENSORD_VERSION " reads up to version %d: restart instead",
                     record->process->release, record->process->version, STATE_VERSION);
}

/* What is in force is the new settings with the kept ones on top. Comparing the two, as a reload
 * does, notes each change that has to wait for a restart. */
static bool keep_settings(struct take_over *take_over, struct config_source source,
                          struct settings *settings, struct error *error)
{
    const Pb__SavedProcess *saved = take_over->process;
    size_t count = source.override_count + saved->n_kept_settings;
    const char **overrides = arena_allocate(&take_over->arena, (count + 1) * sizeof(*overrides));
    if (!overrides)
        return error_no_memory(error);
    for (size_t i = 0; i < count; i++)
        overrides[i] = i < source.override_count ? source.overrides[i]
                                                 : saved->kept_settings[i - source.override_count];
    source.overrides = overrides;
    source.override_count = count;
    struct settings in_force;
    if (!config_load(&source, &in_force, error))
        return false;
    in_force.socket_is_default =
        settings->socket_is_default && strcmp(settings->socket, in_force.socket) == 0;
    bool is_kept = config_keep_restart_keys(settings, &in_force, error);
    config_free(&in_force);
    return is_kept;
}

bool take_over_load_settings(struct take_over *take_over, struct config_source *source,
                             struct settings *settings, struct error *error)
{
    if (!read_head(take_over, error) || !config_can_be_read_again(source, error))
        return false;
    const char *given = take_over->process->given_socket;
    source->given_socket = given[0] ? given : NULL;
    return config_load(source, settings, error) &&
           keep_settings(take_over, *source, settings, error);
}

static void restore_counters(struct counters *counters, const Pb__SavedProcess *saved)
{
    for (size_t i = 0; i < saved->n_counters; i++) {
#define X(counter, help)                                 \
    if (strcmp(saved->counters[i]->name, #counter) == 0) \
        counters->counter = saved->counters[i]->value;
        GROWING_LIST(X)
#undef X
    }
    for (size_t i = 0; i < MIN(saved->n_transfers, ARRAY_SIZE(counters->transfers)); i++)
        counters->transfers[i] = saved->transfers[i];
    for (size_t i = 0; i < MIN(saved->n_latency, ARRAY_SIZE(counters->latency)); i++)
        counters->latency[i] = saved->latency[i];
    for (size_t i = 0; i < MIN(saved->n_staged, ARRAY_SIZE(counters->staged)); i++)
        counters->staged[i] = saved->staged[i];
    counters->latency_sum = saved->latency_sum;
    counters->draining = saved->is_draining;
    counters->upgrades++;
}

static bool restore_records(struct state_file *file, struct local_restoration *restoration,
                            struct error *error)
{
    for (bool is_at_end = false; !is_at_end;) {
        struct arena arena;
        arena_init(&arena, SIZE_MAX);
        const Pb__SavedRecord *record = state_file_get(file, &arena, error);
        is_at_end = record && record->kind_case == PB__SAVED_RECORD__KIND_END;
        for (size_t i = 0; is_at_end && i < record->end->n_descriptors; i++)
            fcntl(record->end->descriptors[i], F_SETFD, FD_CLOEXEC);
        bool is_good = is_at_end || (record && local_restore(restoration, record, error));
        arena_release(&arena);
        if (!is_good)
            return false;
    }
    return true;
}

struct daemon *take_over_daemon(struct take_over *take_over, struct event_base *base,
                                struct settings *settings, struct error *error)
{
    const Pb__SavedProcess *saved = take_over->process;
    struct inheritance inheritance = {saved->boot, saved->start_time,
                                      bytes_from_proto(saved->peers)};
    struct daemon *daemon = daemon_inherit(base, settings, saved->socket_fd, &inheritance, error);
    if (!daemon)
        return NULL;
    restore_counters(&daemon->context.counters, saved);
    struct local_restoration *restoration = local_restore_begin(daemon->local);
    if (!(restoration ? restore_records(&take_over->file, restoration, error)
                      : error_no_memory(error)))
        return NULL;
    local_restore_end(restoration);
    state_file_close(&take_over->file);
    return daemon;
}

void take_over_announce(const struct take_over *take_over, struct daemon *daemon,
                        const char *program)
{
    const char *from = take_over->process->release;
    int64_t pause = monotonic_now() - take_over->process->paused_at;
    uint64_t tensors = accounts_total(daemon->rv).tensors;
    log_info("upgraded from tensord %s: kept %" PRIu64 " tensors, and clients paused for %s", from,
             tensors, text_of_duration(pause).text);
    local_answer_upgrade(daemon->local,
                         json_pack("{so ss so sI sf}", "from", json_of_string(from), "to",
                                   TENSORD_VERSION, "program", json_of_string(program), "tensors",
                                   (json_int_t)tensors, "pause_s", (double)pause / SECOND),
                         NULL);
}

void take_over_free(struct take_over *take_over)
{
    state_file_close(&take_over->file);
    arena_release(&take_over->arena);
}
