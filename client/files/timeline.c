#include "client/files/timeline.h"

#include "common/framing.h"
#include "common/json.h"
#include "common/proto_convert.h"

#include <inttypes.h>
#include <stdlib.h>

/* A viewer wants a row's slices not to overlap, so a track has a row for each transfer in flight.
 */
#define ROWS_MAX 4096

struct trace_site {
    unsigned track;
    ProtobufCBinaryData line;
};

struct span {
    const Pb__TraceRecord *record;
    ProtobufCBinaryData host;
    ProtobufCBinaryData line;
    uint64_t source_boot;
    bool is_on_link;
    unsigned track;
    unsigned row;
    int64_t start; /* since 1970 */
    int64_t end;
};

struct boot_text {
    char text[17];
};

static struct boot_text text_of_boot(uint64_t boot)
{
    struct boot_text result;
    snprintf(result.text, sizeof(result.text), "%016" PRIx64, boot);
    return result;
}

static json_t *json_of_field(ProtobufCBinaryData text)
{
    return json_of_bytes(bytes_from_proto(text));
}

static int64_t bounded(uint64_t duration)
{
    return (int64_t)MIN(duration, DURATION_MAX / 8);
}

void timeline_init(struct timeline *timeline)
{
    *timeline = (struct timeline){.tracks = json_object(), .hosts = json_object()};
    arena_init(&timeline->arena, SIZE_MAX);
}

/* From 1; 0 without memory. */
PRINTF_LIKE(2) static unsigned track_named(struct timeline *timeline, const char *format, ...)
{
    char text[2 * KIB];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    json_t *title = json_of_string(text);
    const char *key = json_string_value(title);
    if (key && !json_object_get(timeline->tracks, key))
        json_object_set_new(timeline->tracks, key,
                            json_integer((json_int_t)json_object_size(timeline->tracks) + 1));
    unsigned track = (unsigned)json_integer_value(json_object_get(timeline->tracks, key));
    json_decref(title);
    return track;
}

static bool add_span(struct timeline *timeline, struct span span)
{
    return byte_queue_append(&timeline->spans, (struct bytes){(uint8_t *)&span, sizeof(span)});
}

static bool add_to_link(struct timeline *timeline, struct span span)
{
    const Pb__TraceRecord *record = span.record;
    bool is_sent = record->kind == PB__TRACE_RECORD__KIND__SEND;
    span.is_on_link = true;
    span.start = span.end - bounded(record->copy_ns) - bounded(record->wire_ns);
    span.end = span.start + bounded(record->wire_ns);
    span.track = track_named(timeline, "link %.*s -> %.*s",
                             BYTES_FORMAT(bytes_from_proto(is_sent ? span.host : record->peer)),
                             BYTES_FORMAT(bytes_from_proto(is_sent ? record->peer : span.host)));
    return add_span(timeline, span);
}

static bool add_record(struct timeline *timeline, const Pb__TracePage *page,
                       ProtobufCBinaryData host, const Pb__TraceRecord *record)
{
    if (record->kind == PB__TRACE_RECORD__KIND__SITE) {
        struct trace_site site = {track_named(timeline, "%.*s: %.*s (pid %" PRId64 ")",
                                              BYTES_FORMAT(bytes_from_proto(host)),
                                              BYTES_FORMAT(bytes_from_proto(record->name)),
                                              record->step),
                                  record->space};
        return byte_queue_append(&timeline->sites, (struct bytes){(uint8_t *)&site, sizeof(site)});
    }
    bool is_receive = record->kind == PB__TRACE_RECORD__KIND__RECEIVE;
    struct span span = {
        .record = record,
        .host = host,
        .source_boot = is_receive ? record->peer_boot : page->boot,
        .start = (int64_t)(((uint64_t)record->start_ns + (uint64_t)page->wall_offset_ns) &
                           INT64_MAX / 2),
    };
    span.end = span.start + bounded(record->snapshot_ns) + bounded(record->publish_wait_ns) +
               bounded(record->buffer_wait_ns) + bounded(record->wire_ns) +
               bounded(record->copy_ns);
    if (record->kind == PB__TRACE_RECORD__KIND__SEND)
        return add_to_link(timeline, span);
    const struct trace_site *sites = (const void *)byte_queue_peek(&timeline->sites).data;
    if (record->site - 1 >= byte_queue_size(&timeline->sites) / sizeof(*sites))
        return true;
    span.track = sites[record->site - 1].track;
    span.line = sites[record->site - 1].line;
    span.end = MAX(span.end, span.start + 1); /* an arrow needs a slice to start in */
    return add_span(timeline, span) &&
           (!is_receive || !record->bytes || record->peer_boot == page->boot ||
            add_to_link(timeline, span));
}

bool timeline_add_page(struct timeline *timeline, const Pb__TracePage *page, struct error *error)
{
    if (!json_object_get(timeline->hosts, text_of_boot(page->boot).text))
        byte_queue_release(&timeline->sites);
    ProtobufCBinaryData host = {page->host.len,
                                arena_allocate(&timeline->arena, page->host.len + 1)};
    struct byte_queue records = {0};
    bool is_added =
        host.data &&
        json_object_set(timeline->hosts, text_of_boot(page->boot).text, json_true()) == 0 &&
        (!page->records.len || byte_queue_append(&records, bytes_from_proto(page->records)));
    if (is_added && host.len)
        memcpy(host.data, page->host.data, host.len);
    for (struct bytes body; is_added && framing_take(&records, &body);) {
        const Pb__TraceRecord *record =
            pb__trace_record__unpack(&timeline->arena.allocator, body.size, body.data);
        is_added = record && add_record(timeline, page, host, record);
    }
    byte_queue_release(&records);
    return is_added || error_set(error, STATUS_RESOURCE_EXHAUSTED,
                                 "the recording is damaged, or there is no memory for it");
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int by_track(const void *left, const void *right)
{
    const struct span *a = left;
    const struct span *b = right;
    return a->track != b->track ? ORDER(a->track, b->track) : ORDER(a->start, b->start);
}

static int compare_keys(const struct span *a, const struct span *b)
{
    int order = ORDER(a->source_boot, b->source_boot);
    order = order ? order : ORDER(a->record->step, b->record->step);
    order =
        order ? order
              : bytes_compare(bytes_from_proto(a->record->name), bytes_from_proto(b->record->name));
    return order ? order
                 : bytes_compare(bytes_from_proto(a->record->space),
                                 bytes_from_proto(b->record->space));
}

static bool is_publish(const struct span *span)
{
    return span->record->kind == PB__TRACE_RECORD__KIND__PUBLISH;
}

/* Puts each receive after the publish that it has read. */
static int by_key(const void *left, const void *right)
{
    const struct span *a = left;
    const struct span *b = right;
    int order = compare_keys(a, b);
    return order ? order
                 : ORDER(is_publish(a) ? a->start : a->end, is_publish(b) ? b->start : b->end);
}

static void assign_rows(struct span *spans, size_t count)
{
    int64_t ends[ROWS_MAX];
    unsigned rows = 0;
    unsigned row = 0;
    qsort(spans, count, sizeof(*spans), by_track);
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || spans[i].track != spans[i - 1].track)
            rows = 0;
        /* Among many in flight, the row after the last one's is the likeliest to be free. */
        unsigned first = rows > 16 ? row + 1 : 0;
        unsigned tried = 0;
        while (tried < rows && ends[(first + tried) % rows] > spans[i].start)
            tried++;
        row = tried == rows && rows < ROWS_MAX ? rows++ : (first + tried) % rows;
        ends[row] = spans[i].end;
        spans[i].row = row;
    }
}

struct writer {
    struct sink *sink;
    int64_t base;
    size_t count;
    bool has_failed;
    struct error *error;
};

static void put_text(struct writer *writer, const char *text)
{
    if (!writer->has_failed)
        writer->has_failed = text ? !sink_write(writer->sink, text, strlen(text), writer->error)
                                  : !error_no_memory(writer->error);
}

/* Takes the event. */
static void put(struct writer *writer, json_t *event)
{
    char *text = event ? json_to_text(event, JSON_COMPACT | JSON_REAL_PRECISION(15)) : NULL;
    put_text(writer, writer->count++ ? ",\n" : "\n");
    put_text(writer, text);
    free(text);
    json_decref(event);
}

static json_t *event_at(const struct writer *writer, const struct span *span, const char *kind,
                        const char *category, json_t *name, int64_t time)
{
    return json_pack("{ss ss so sI sI sf}", "ph", kind, "cat", category, "name", name, "pid",
                     (json_int_t)span->track, "tid", (json_int_t)span->track * ROWS_MAX + span->row,
                     "ts", (double)(time - writer->base) / MICROSECOND);
}

static json_t *slice(const struct writer *writer, const struct span *span, const char *category,
                     json_t *name, int64_t start, int64_t end)
{
    json_t *event = event_at(writer, span, "X", category, name, start);
    json_object_set_new(event, "dur", json_real((double)(end - start) / MICROSECOND));
    return event;
}

static void put_phases(struct writer *writer, const struct span *span)
{
    const Pb__TraceRecord *record = span->record;
    const struct {
        const char *name;
        uint64_t duration;
    } phases[] = {
        {"snapshot", record->snapshot_ns},
        {"waiting for the publish", record->publish_wait_ns},
        {"waiting for a buffer", record->buffer_wait_ns},
        {"on the wire", record->wire_ns},
        {"copying out", record->copy_ns},
    };
    int64_t start = span->start;
    for (size_t i = 0; i < ARRAY_SIZE(phases); start += bounded(phases[i++].duration))
        if (phases[i].duration)
            put(writer, slice(writer, span, "phase", json_string(phases[i].name), start,
                              start + bounded(phases[i].duration)));
}

static void put_span(struct writer *writer, const struct span *span)
{
    const Pb__TraceRecord *record = span->record;
    const char *verb = span->is_on_link ? "move" : is_publish(span) ? "publish" : "receive";
    char title[KIB];
    snprintf(title, sizeof(title), "%s %.*s", verb, BYTES_FORMAT(bytes_from_proto(record->name)));
    json_t *event = slice(writer, span, verb, json_of_string(title), span->start, span->end);
    json_object_set_new(
        event, "args",
        json_pack("{so so sI sI ss so* so* so*}", "namespace", json_of_field(record->space), "name",
                  json_of_field(record->name), "step", (json_int_t)record->step, "bytes",
                  (json_int_t)(record->bytes & INT64_MAX), "status",
                  status_name(record->code ? status_of_failure(record->code) : STATUS_OK), "peer",
                  record->peer.len ? json_of_field(record->peer) : NULL, "transport",
                  record->transport.len ? json_of_field(record->transport) : NULL, "line",
                  span->line.len ? json_of_field(span->line) : NULL));
    put(writer, event);
    if (!span->is_on_link)
        put_phases(writer, span);
}

static void put_arrow(struct writer *writer, const struct span *from, const struct span *to)
{
    json_int_t id = (json_int_t)writer->count;
    json_t *tail = event_at(writer, from, "s", "tensor", json_string("tensor"), from->end - 1);
    json_t *head = event_at(writer, to, "f", "tensor", json_string("tensor"),
                            to->end - bounded(to->record->copy_ns) - 1);
    json_object_set_new(tail, "id", json_integer(id));
    json_object_set_new(head, "id", json_integer(id));
    json_object_set_new(head, "bp", json_string("e"));
    put(writer, tail);
    put(writer, head);
}

/* Where both hosts were recorded, the reader's record of a transfer stands for it on their link. */
static size_t drop_repeats(struct timeline *timeline, struct span *spans, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (spans[i].record->kind != PB__TRACE_RECORD__KIND__SEND ||
            !json_object_get(timeline->hosts, text_of_boot(spans[i].record->peer_boot).text))
            spans[kept++] = spans[i];
    return kept;
}

static void put_spans(struct writer *writer, struct span *spans, size_t count)
{
    assign_rows(spans, count);
    for (size_t i = 0; i < count && !writer->has_failed; i++)
        put_span(writer, &spans[i]);
    qsort(spans, count, sizeof(*spans), by_key);
    const struct span *publish = NULL;
    for (const struct span *span = spans; span < spans + count && !writer->has_failed; span++) {
        if (is_publish(span))
            publish = span;
        else if (publish && !span->is_on_link && !span->record->code &&
                 !compare_keys(publish, span))
            put_arrow(writer, publish, span);
    }
}

bool timeline_write(struct timeline *timeline, struct sink *sink, struct error *error)
{
    struct span *spans = (struct span *)byte_queue_peek(&timeline->spans).data;
    size_t count =
        drop_repeats(timeline, spans, byte_queue_size(&timeline->spans) / sizeof(*spans));
    struct writer writer = {.sink = sink, .base = count ? spans->start : 0, .error = error};
    for (size_t i = 0; i < count; i++)
        writer.base = MIN(writer.base, spans[i].start);

    /* Times count from the first event, since a double cannot hold nanoseconds since 1970. */
    char head[128];
    snprintf(head, sizeof(head), "{\"baseTimeNanoseconds\":%" PRId64 ",\"traceEvents\":[",
             writer.base);
    put_text(&writer, head);
    const char *title;
    json_t *track;
    json_object_foreach (timeline->tracks, title, track)
        put(&writer, json_pack("{ss ss sO s{ss}}", "ph", "M", "name", "process_name", "pid", track,
                               "args", "name", title));
    if (count)
        put_spans(&writer, spans, count);
    put_text(&writer, "\n]}\n");
    return !writer.has_failed;
}

void timeline_release(struct timeline *timeline)
{
    byte_queue_release(&timeline->spans);
    byte_queue_release(&timeline->sites);
    json_decref(timeline->tracks);
    json_decref(timeline->hosts);
    arena_release(&timeline->arena);
}
