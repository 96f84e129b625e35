#include "daemon/report/render.h"

#include "common/dtype.h"
#include "common/json.h"
#include "common/text.h"
#include "daemon/report/log.h"

#include <inttypes.h>
#include <stdlib.h>

/* A peer chooses the size of what it sends, but not of a report. */
static void print_after(FILE *stream, const char *before, struct bytes text)
{
    if (text.size == 0)
        return;
    uint8_t room[TENSOR_FAILURE_MESSAGE_MAX];
    fputs(before, stream);
    text_print_escaped(stream, text_shorten(text, sizeof(room), room));
}

static json_t *json_of_shortened(struct bytes text)
{
    uint8_t room[TENSOR_FAILURE_MESSAGE_MAX];
    return json_of_bytes(text_shorten(text, sizeof(room), room));
}

static bool has_meta(const struct failure *failure)
{
    return failure->meta && (failure->meta->dtype || failure->meta->dead);
}

/* The one whose operation failed. */
static struct bytes user_of(const struct failure *failure)
{
    return failure->reader.size ? failure->reader : failure->producer;
}

static void print_route(FILE *stream, const struct failure *failure)
{
    print_after(stream, failure->destination ? ", " : ", on ", bytes_of_string(failure->source));
    print_after(stream, failure->source ? " -> " : ", to ", bytes_of_string(failure->destination));
    print_after(stream, " over ", bytes_of_string(failure->transport));
}

static void print_circumstances(FILE *stream, const struct failure *failure)
{
    const struct {
        const char *label;
        struct bytes value;
    } items[] = {
        {"namespace ", failure->key.space},
        {"user ", user_of(failure)},
        {"phase: ", bytes_of_string(failure->phase)},
    };
    const char *separator = "\n  ";
    for (size_t i = 0; i < ARRAY_SIZE(items); i++) {
        if (items[i].value.size == 0)
            continue;
        fputs(separator, stream);
        print_after(stream, items[i].label, items[i].value);
        separator = ", ";
    }
}

static void print_facts(FILE *stream, const struct failure *failure)
{
    fprintf(stream, "transfer failed: %s", status_name(failure->status));
    print_after(stream, ": ", failure->message);
    fputs("\n  \"", stream);
    print_after(stream, "", failure->key.name);
    fprintf(stream, "\" step %" PRId64, failure->key.step);
    if (has_meta(failure))
        fprintf(stream, ", %s", tensor_meta_text(failure->meta).text);
    print_route(stream, failure);
    fprintf(stream, ", waited %s", text_of_duration(failure->waited).text);
    print_circumstances(stream, failure);
    if (failure->peer_view.size) {
        const char *source = failure->source ? failure->source : "the source";
        print_after(stream, "\n  as seen by ", bytes_of_string(source));
        print_after(stream, ": ", failure->peer_view);
    }
}

char *render_text(const struct report_parts *parts)
{
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return NULL;
    print_facts(stream, parts->failure);
    if (parts->reader)
        fputs(parts->reader->text, stream);
    if (parts->producer)
        fputs(parts->producer->text, stream);
    fclose(stream);
    return text;
}

static json_t *json_or_null(struct bytes text)
{
    return text.size ? json_of_shortened(text) : json_null();
}

static void add_meta(json_t *report, const struct failure *failure)
{
    const struct tensor_meta *meta = failure->meta;
    const struct dtype *dtype = has_meta(failure) ? dtype_by_id(meta->dtype) : NULL;
    json_t *shape = dtype ? json_array() : json_null();
    for (size_t i = 0; dtype && i < meta->rank; i++)
        json_array_append_new(shape, json_integer((json_int_t)meta->dims[i]));
    json_object_set_new(report, "dtype", json_of_string(dtype ? dtype->name : NULL));
    json_object_set_new(report, "shape", shape);
    json_object_set_new(report, "bytes",
                        dtype ? json_integer((json_int_t)meta->bytes) : json_null());
}

static json_t *json_of_facts(const struct failure *failure)
{
    json_t *report = json_object();
    json_object_set_new(report, "time", json_string(log_time_now().text));
    json_object_set_new(report, "status", json_string(status_name(failure->status)));
    json_object_set_new(report, "message", json_of_shortened(failure->message));
    json_object_set_new(report, "namespace", json_of_shortened(failure->key.space));
    json_object_set_new(report, "name", json_of_shortened(failure->key.name));
    json_object_set_new(report, "step", json_integer(failure->key.step));
    json_object_set_new(report, "user", json_or_null(user_of(failure)));
    add_meta(report, failure);
    json_object_set_new(report, "source", json_of_string(failure->source));
    json_object_set_new(report, "destination", json_of_string(failure->destination));
    json_object_set_new(report, "transport", json_of_string(failure->transport));
    json_object_set_new(report, "phase", json_of_string(failure->phase));
    json_object_set_new(report, "waited_seconds", json_real((double)failure->waited / SECOND));
    json_object_set_new(report, "peer_view", json_or_null(failure->peer_view));
    return report;
}

json_t *render_json(const struct report_parts *parts)
{
    json_t *report = json_of_facts(parts->failure);
    json_object_set(report, "reader", parts->reader ? parts->reader->json : json_null());
    json_object_set(report, "producer", parts->producer ? parts->producer->json : json_null());
    return report;
}

char *render_json_text(const struct report_parts *parts)
{
    json_t *facts = json_of_facts(parts->failure);
    char *members =
        json_object_size(facts) ? json_to_text(facts, LOG_JSON_FLAGS | JSON_EMBED) : NULL;
    json_decref(facts);
    char *text = NULL;
    if (members && asprintf(&text, "{%s,\"reader\":%s,\"producer\":%s}", members,
                            parts->reader ? parts->reader->json_text : "null",
                            parts->producer ? parts->producer->json_text : "null") < 0)
        text = NULL;
    free(members);
    return text;
}
