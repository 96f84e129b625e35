#include "daemon/report/staged_notes.h"

#include "common/error.h"
#include "common/json.h"
#include "common/text.h"
#include "daemon/report/log.h"

#include <inttypes.h>

#define LOG_INTERVAL (60 * SECOND)

static const char *const names[] = {
#define X(name, text) text,
    STAGED_REASON_LIST(X)
#undef X
};

/* These follow from what was asked for, and nothing is amiss. */
static bool is_expected(enum staged_reason reason)
{
    return reason == STAGED_SWITCHED_OFF || reason == STAGED_SAME_HOST || reason == STAGED_CHECKSUM;
}

void staged_note(struct context *context, enum staged_reason reason, const char *why,
                 const struct caller *teller)
{
    struct staged_note *note = &context->staged_notes[reason];
    uint64_t count = ++context->counters.staged[reason];
    utf8_copy(note->latest, sizeof(note->latest), bytes_of_string(why));
    int64_t time = monotonic_now();
    if (note->logged_at && time - note->logged_at < LOG_INTERVAL)
        return;
    note->logged_at = time;
    struct error source = {0};
    if (teller)
        error_set(&source, STATUS_OK, ", says %s (pid %" PRIu32 ")", teller->process, teller->pid);
    log_message(is_expected(reason) ? LEVEL_INFO : LEVEL_WARNING,
                "GPU memory is staged through host memory (%s, %" PRIu64 " so far): %s%s",
                names[reason], count, note->latest, source.message);
}

json_t *staged_describe(const struct context *context)
{
    json_t *rows = json_array();
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        json_array_append_new(rows, json_pack("{ss sI so}", "reason", names[i], "transfers",
                                              (json_int_t)context->counters.staged[i], "latest",
                                              json_of_string(context->staged_notes[i].latest)));
    return json_pack("{ss so}", "direct", gpu_direct_names[context->settings->gpu.direct], "staged",
                     rows);
}
