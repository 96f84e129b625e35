#include "daemon/local/recorder.h"

#include "common/framing.h"
#include "common/proto_convert.h"

#include <endian.h>
#include <event2/event.h>
#include <stdlib.h>
#include <time.h>

#define RECORDERS_PER_USER 4
#define RECORDING_MAX (64 * MIB)
#define CHUNK_SIZE (256 * KIB) /* also a page */
#define RECORD_SIZE_MAX (4 * KIB)
#define DURATION_DEFAULT (3600 * SECOND)
#define KEPT_FOR (60 * SECOND) /* after its end, and after each page */

struct chunk {
    STAILQ_ENTRY(chunk) link;
    size_t size;
    uint8_t data[CHUNK_SIZE];
};

struct known_site {
    struct ordered_node node;
    uint32_t number;
};

struct recorder {
    struct recorder *next; /* of the same user */
    LIST_ENTRY(recorder) link;
    struct account *account;
    uint64_t id;
    int64_t end;
    struct event *expiry;
    STAILQ_HEAD(, chunk) chunks;
    struct chunk *last;
    size_t charged;
    uint64_t dropped;
    struct ordered_set sites;
    uint32_t site_count;
    struct arena arena; /* holds the sites */
};

static void recorder_free(struct recorder *recorder)
{
    struct recorder **place = &recorder->account->recorders;
    while (*place != recorder)
        place = &(*place)->next;
    *place = recorder->next;
    LIST_REMOVE(recorder, link);
    for (struct chunk *chunk = STAILQ_FIRST(&recorder->chunks), *next; chunk; chunk = next) {
        next = STAILQ_NEXT(chunk, link);
        free(chunk);
    }
    event_free(recorder->expiry);
    arena_release(&recorder->arena);
    bookkeeping_refund(recorder->account, &recorder->charged);
    account_unref(recorder->account);
    free(recorder);
}

void recorders_free_all(struct local *local)
{
    struct recorder *recorder;
    struct recorder *next;
    LIST_FOREACH_SAFE (recorder, &local->recorders, link, next)
        recorder_free(recorder);
}

static void expire(evutil_socket_t fd, short what, void *recorder)
{
    (void)fd;
    (void)what;
    recorder_free(recorder);
}

static bool make_room(struct recorder *recorder)
{
    struct error ignored;
    if (recorder->last && recorder->last->size + 2 * RECORD_SIZE_MAX <= CHUNK_SIZE)
        return true;
    struct chunk *chunk = recorder->charged < RECORDING_MAX &&
                                  bookkeeping_check(recorder->account, CHUNK_SIZE, &ignored)
                              ? malloc(sizeof(*chunk))
                              : NULL;
    if (!chunk)
        return false;
    bookkeeping_add(recorder->account, &recorder->charged, CHUNK_SIZE);
    chunk->size = 0;
    STAILQ_INSERT_TAIL(&recorder->chunks, chunk, link);
    recorder->last = chunk;
    return true;
}

/* Every text in a record has a limit, so none needs to be measured first. */
static void append(struct chunk *chunk, const Pb__TraceRecord *record)
{
    uint8_t *head = chunk->data + chunk->size;
    size_t size = pb__trace_record__pack(record, head + FRAMING_HEADER_SIZE);
    AUDIT(size + FRAMING_HEADER_SIZE <= RECORD_SIZE_MAX);
    memcpy(head, &(uint32_t){htole32((uint32_t)size)}, FRAMING_HEADER_SIZE);
    chunk->size += FRAMING_HEADER_SIZE + size;
}

static uint32_t number_of_site(struct recorder *recorder, const struct site *site)
{
    uint64_t minor = site->caller->number << 32 | site->table;
    struct known_site *known =
        ORDERED_OWNER(ordered_find(&recorder->sites, site->handle, minor), struct known_site, node);
    if (known || !(known = arena_allocate(&recorder->arena, sizeof(*known))))
        return known ? known->number : 0;
    ordered_insert(&recorder->sites, &known->node, site->handle, minor);
    char *line = site_line(site);
    Pb__TraceRecord record = PB__TRACE_RECORD__INIT;
    record.site = known->number = ++recorder->site_count;
    record.name = bytes_to_proto(bytes_of_string(site->caller->process));
    record.step = site->caller->pid;
    record.space = bytes_to_proto(bytes_of_string(line));
    append(recorder->last, &record);
    free(line);
    return known->number;
}

static ProtobufCBinaryData bounded(struct bytes text)
{
    return (ProtobufCBinaryData){MIN(text.size, TENSOR_NAME_MAX), (uint8_t *)text.data};
}

void local_on_traced(struct account *account, const struct traced *event)
{
    Pb__TraceRecord record = PB__TRACE_RECORD__INIT;
    record.kind = (Pb__TraceRecord__Kind)event->kind;
    record.name = bounded(event->key.name);
    record.step = event->key.step;
    record.space = bounded(event->key.space);
    record.start_ns = event->start;
    record.bytes = event->bytes;
    record.peer = bounded(bytes_of_string(event->peer));
    record.peer_boot = event->peer_boot;
    record.transport = bounded(bytes_of_string(event->transport));
    record.code = event->status;
    record.snapshot_ns = (uint64_t)event->snapshot_time;
    record.publish_wait_ns = (uint64_t)event->phases[PHASE_PUBLISH];
    record.buffer_wait_ns = (uint64_t)event->phases[PHASE_BUFFER];
    record.wire_ns = (uint64_t)event->phases[PHASE_WIRE];
    record.copy_ns = (uint64_t)event->copy_time;
    for (struct recorder *recorder = account->recorders; recorder; recorder = recorder->next) {
        if (event->start > recorder->end)
            continue;
        if (!make_room(recorder)) {
            recorder->dropped++;
            continue;
        }
        record.site = event->site ? number_of_site(recorder, event->site) : 0;
        append(recorder->last, &record);
    }
}

static struct recorder *recorder_new(struct local *local, struct account *account,
                                     const Pb__Ask *ask, struct error *error)
{
    struct recorder *oldest = account->recorders;
    int count = oldest != NULL;
    for (; oldest && oldest->next; oldest = oldest->next)
        count++;
    if (count == RECORDERS_PER_USER)
        recorder_free(oldest); /* whoever began it has most likely gone */
    struct recorder *recorder = calloc(1, sizeof(*recorder));
    if (!recorder ||
        !(recorder->expiry = evtimer_new(local->services.context->base, expire, recorder))) {
        free(recorder);
        error_no_memory(error);
        return NULL;
    }
    recorder->account = account_ref(account);
    recorder->id = ask->trace;
    recorder->end =
        monotonic_now() +
        (ask->duration_ns ? (int64_t)MIN(ask->duration_ns, DURATION_MAX) : DURATION_DEFAULT);
    STAILQ_INIT(&recorder->chunks);
    arena_init(&recorder->arena, RECORDING_MAX / 16);
    recorder->next = account->recorders;
    account->recorders = recorder;
    LIST_INSERT_HEAD(&local->recorders, recorder, link);
    return recorder;
}

static struct bytes pack_page(const struct local *local, Pb__TracePage *page, struct error *error)
{
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    page->wall_offset_ns = wall.tv_sec * SECOND + wall.tv_nsec - monotonic_now();
    page->host = bytes_to_proto(bytes_of_string(local->services.context->settings->name));
    page->boot = local->services.context->boot;
    uint8_t *data = malloc(pb__trace_page__get_packed_size(page));
    if (!data)
        error_no_memory(error);
    return (struct bytes){data, data ? pb__trace_page__pack(page, data) : 0};
}

struct bytes recorder_answer(struct local *local, struct account *account, const Pb__Ask *ask,
                             struct error *error)
{
    bool starts = ask->topic == PB__ASK__TOPIC__TRACE_START;
    struct recorder *recorder = account->recorders;
    while (recorder && recorder->id != ask->trace)
        recorder = recorder->next;
    if (!recorder && !starts)
        error_set(error, STATUS_NOT_FOUND,
                  "the recording is gone: it has expired, %d later ones have begun, or the daemon "
                  "was restarted or upgraded",
                  RECORDERS_PER_USER);
    if (!recorder && !(starts && (recorder = recorder_new(local, account, ask, error))))
        return (struct bytes){0};

    Pb__TracePage page = PB__TRACE_PAGE__INIT;
    struct chunk *chunk = starts ? NULL : STAILQ_FIRST(&recorder->chunks);
    if (!starts)
        recorder->end = INT64_MIN;
    if (chunk) {
        STAILQ_REMOVE_HEAD(&recorder->chunks, link);
        page.records = (ProtobufCBinaryData){chunk->size, chunk->data};
    }
    page.has_more = starts || !STAILQ_EMPTY(&recorder->chunks);
    page.dropped = recorder->dropped;
    struct bytes packed = pack_page(local, &page, error);
    free(chunk);
    struct timeval delay = timeval_of((starts ? recorder->end - monotonic_now() : 0) + KEPT_FOR);
    if (page.has_more)
        event_add(recorder->expiry, &delay);
    else
        recorder_free(recorder);
    return packed;
}
