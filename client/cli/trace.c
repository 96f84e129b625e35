/* tensorctl trace: a timeline of the user's transfers. */
#include "client/cli/commands.h"
#include "client/cli/destination.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "client/cli/survey.h"

#include <stdlib.h>

#define DEFAULT_DURATION (10 * SECOND)

static const struct flag duration_flag = {"duration", "SECONDS",
                                          "how long to record, or until Ctrl-C; default 10", 0};

static bool prepare(struct session *session, void *duration, struct error *error)
{
    const char *path = flag_value(session->call, &output_flag);
    return path && *path ? flag_duration(session->call, &duration_flag, duration, error)
                         : error_set(error, STATUS_INVALID_ARGUMENT, "trace needs -o FILE");
}

static bool start(struct session *session, const json_t *survey, int64_t duration,
                  tensord_trace **trace, struct error *error)
{
    const json_t *hosts = json_object_get(survey, "hosts");
    const char **peers = (const char **)calloc(json_array_size(hosts) + 1, sizeof(*peers));
    if (!peers)
        return error_no_memory(error);
    size_t i;
    json_t *host;
    json_array_foreach (hosts, i, host)
        peers[i] = member_text(host, "address");
    json_array_foreach (json_object_get(survey, "silent"), i, host)
        print_line(stderr, "tensorctl: warning: the trace lacks %s: %s",
                   member_text(host, "address"), member_text(host, "error"));
    tensord_error *failure;
    tensord_status status = tensord_trace_start(
        session->client,
        TENSORD_OPTIONS(trace, .peers = peers, .peer_count = json_array_size(hosts),
                        .duration_ns = duration + SECOND, .timeout_ns = session->settings.timeout),
        TENSORD_OPTIONS(file, .path = flag_value(session->call, &output_flag),
                        .on_warning = progress_warn),
        trace, &failure);
    free((void *)peers);
    return status == TENSORD_OK || adopt_failure(failure, error);
}

static bool record(struct session *session, void *state, struct error *error)
{
    int64_t duration = *(int64_t *)state;
    json_t *survey = NULL;
    if (flag_is_set(session->call, &peers_flag) && !(survey = survey_hosts(session, false, error)))
        return false;
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &endings, NULL);
    tensord_trace *trace = NULL;
    bool is_done = start(session, survey, duration, &trace, error);
    json_decref(survey);
    if (!is_done)
        return false;
    print_line(stderr, "tensorctl: recording for %s", text_of_duration(duration).text);
    sigtimedwait(&endings, NULL, &(struct timespec){duration / SECOND, duration % SECOND});
    pthread_sigmask(SIG_UNBLOCK, &endings, NULL);
    tensord_error *failure;
    is_done = tensord_trace_finish(trace, &failure) == TENSORD_OK || adopt_failure(failure, error);
    tensord_trace_free(trace);
    return is_done;
}

static enum exit_code run(const struct invocation *call, struct error *error)
{
    return session_run(call, prepare, record, &(int64_t){DEFAULT_DURATION}, error);
}

const struct command trace_command = {
    .name = "trace",
    .arguments = "-o FILE",
    .summary = "Record a timeline of your transfers, which Perfetto opens",
    .flags = FLAGS(&output_flag, &duration_flag, &peers_flag, &timeout_flag),
    .run = run,
};
