/* The public calls that record a trace. */
#include "client/files/api.h"
#include "client/files/timeline.h"
#include "common/proto_convert.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>

#define DEFAULT_TIMEOUT (10 * SECOND)

struct recorded_host {
    char *peer;
    tensord_op *question; /* NULL once it is left out, or has told all */
};

struct tensord_trace {
    tensord_client *client;
    char argument[48];
    int64_t timeout;
    struct sink_set sinks;
    struct sink *file;
    size_t host_count;
    struct recorded_host hosts[]; /* the first is this one */
};

static bool ask(tensord_trace *trace, struct recorded_host *host, const char *topic,
                struct error *error)
{
    tensord_error *failure;
    tensord_op_free(host->question);
    return tensord_query(trace->client,
                         TENSORD_OPTIONS(query, .flags = TENSORD_ASYNC, .topic = topic,
                                         .argument = trace->argument, .peer = host->peer,
                                         .timeout_ns = trace->timeout),
                         &host->question, &failure) == TENSORD_OK ||
           files_adopt_failure(failure, error);
}

static void forget(struct recorded_host *host)
{
    tensord_op_free(host->question);
    host->question = NULL;
}

/* The caller frees it. Only this host's failure is an error: any other host is left out. */
static Pb__TracePage *await_page(tensord_trace *trace, struct recorded_host *host,
                                 struct error *error)
{
    while (tensord_wait(host->question, TENSORD_FOREVER) != TENSORD_READY)
        continue;
    tensord_error *failure;
    const struct tensord_result *result = tensord_op_result(host->question);
    Pb__TracePage *page =
        result ? pb__trace_page__unpack(NULL, result->user_data_size, result->user_data) : NULL;
    if (page)
        return page;
    if (tensord_op_status(host->question, &failure) != TENSORD_OK)
        files_adopt_failure(failure, error);
    else
        error_set(error, STATUS_DATA_LOSS, "the recording is damaged");
    if (host != trace->hosts)
        meter_warn(&trace->sinks.meter, "the trace lacks %s: %s", host->peer, error->message);
    forget(host);
    return NULL;
}

static bool start(tensord_trace *trace, const struct tensord_trace_options *options,
                  const char *path, struct error *error)
{
    uint64_t id;
    if (getrandom(&id, sizeof(id), 0) < 0)
        return error_set_errno(error, errno, "cannot number the trace");
    snprintf(trace->argument, sizeof(trace->argument), "%" PRIu64 " %" PRId64, id,
             options->duration_ns ? MAX(options->duration_ns, 1) : 0);
    if (!(trace->file = sink_open(&trace->sinks, path, error)))
        return false;
    for (size_t i = 0; i < trace->host_count; i++) {
        const char *peer = i && options->peers[i - 1] ? options->peers[i - 1] : "local";
        if (!(trace->hosts[i].peer = strdup(peer)))
            return error_no_memory(error);
        if (!ask(trace, &trace->hosts[i], "trace_start", error))
            return false;
    }
    json_t *boots = json_object();
    for (size_t i = 0; i < trace->host_count && trace->hosts->question; i++) {
        Pb__TracePage *page = await_page(trace, &trace->hosts[i], error);
        if (!page)
            continue;
        char boot[24];
        snprintf(boot, sizeof(boot), "%" PRIx64, page->boot);
        if (json_object_get(boots, boot))
            forget(&trace->hosts[i]); /* it has been named twice */
        json_object_set(boots, boot, json_true());
        pb__trace_page__free_unpacked(page, NULL);
    }
    json_decref(boots);
    return trace->hosts->question != NULL;
}

tensord_status tensord_trace_start(tensord_client *client,
                                   const struct tensord_trace_options *options,
                                   const struct tensord_file_options *file, tensord_trace **trace,
                                   tensord_error **error)
{
    struct error fault;
    struct tensord_trace_options given;
    struct tensord_file_options output;
    *trace = NULL;
    if (!files_copy_options(&given, sizeof(given), options, &fault) ||
        !files_read_options(&output, file, &fault))
        return files_fail(&fault, error);
    size_t count = 1 + (given.peers ? MIN(given.peer_count, UINT32_MAX) : 0);
    tensord_trace *made = calloc(1, sizeof(*made) + count * sizeof(made->hosts[0]));
    if (!made) {
        error_no_memory(&fault);
        return files_fail(&fault, error);
    }
    made->client = client;
    made->timeout = given.timeout_ns ? given.timeout_ns : DEFAULT_TIMEOUT;
    made->host_count = count;
    sink_set_init(&made->sinks, meter_for(&output));
    if (!start(made, &given, output.path, &fault)) {
        tensord_trace_free(made);
        return files_fail(&fault, error);
    }
    *trace = made;
    return TENSORD_OK;
}

static bool collect(tensord_trace *trace, struct recorded_host *host, struct timeline *timeline,
                    struct error *error)
{
    while (host->question) {
        Pb__TracePage *page = await_page(trace, host, error);
        if (!page)
            return host != trace->hosts;
        if (page->dropped && !page->has_more)
            meter_warn(&trace->sinks.meter, "the trace lacks the last %" PRIu64 " events of %.*s",
                       page->dropped, BYTES_FORMAT(bytes_from_proto(page->host)));
        forget(host);
        bool is_added = timeline_add_page(timeline, page, error) &&
                        (!page->has_more || ask(trace, host, "trace_take", error));
        pb__trace_page__free_unpacked(page, NULL);
        if (!is_added)
            return false;
    }
    return true;
}

tensord_status tensord_trace_finish(tensord_trace *trace, tensord_error **error)
{
    struct error fault;
    struct timeline timeline;
    timeline_init(&timeline);
    bool is_done = trace->hosts->question ||
                   error_set(&fault, STATUS_FAILED_PRECONDITION, "the trace has been finished");
    /* All hosts stop together, before any is read to its end. */
    for (size_t i = 0; is_done && i < trace->host_count; i++)
        is_done = !trace->hosts[i].question || ask(trace, &trace->hosts[i], "trace_take", &fault);
    for (size_t i = 0; is_done && i < trace->host_count; i++)
        is_done = collect(trace, &trace->hosts[i], &timeline, &fault);
    is_done = is_done && timeline_write(&timeline, trace->file, &fault) &&
              sink_set_commit(&trace->sinks, &fault);
    timeline_release(&timeline);
    return is_done ? TENSORD_OK : files_fail(&fault, error);
}

void tensord_trace_free(tensord_trace *trace)
{
    if (!trace)
        return;
    for (size_t i = 0; i < trace->host_count; i++) {
        struct error ignored;
        if (trace->hosts[i].question)
            ask(trace, &trace->hosts[i], "trace_take", &ignored); /* which stops the recording */
        forget(&trace->hosts[i]);
        free(trace->hosts[i].peer);
    }
    sink_set_release(&trace->sinks);
    free(trace);
}
