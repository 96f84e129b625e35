/* Turns a handle into a CallStack message that fits a given size. */
#include "common/callstack/places.h"
#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/report/call_stack.h"
#include "daemon/report/debug_ticket.h"
#include "daemon/report/source_text.h"
#include "proto/error_status.pb-c.h"

#include <inttypes.h>
#include <stdlib.h>

#define NAME_SHOWN 128
#define FILE_SHOWN 256
#define PATH_SHOWN 512
#define SOURCE_SHOWN 240
#define SOURCE_SHARE 12 /* a larger budget shows up to this fraction of itself */
#define NOTE_SIZE 320
#define FRAME_OVERHEAD 3    /* a frame's tag and length */
#define OMISSION_OVERHEAD 8 /* the fields `omitted` and `omitted_at` */

_Static_assert(PLACES_OUTER + PLACES_INNER <= CALL_STACK_FRAMES_MAX, "peers would refuse more");

struct encoder {
    const struct stack_request *request;
    size_t budget;
    Pb__CallStack message;
    struct places places;
    /* Outer frames fill this from its start, and inner ones from its end. */
    Pb__StackFrame frames[CALL_STACK_FRAMES_MAX];
    Pb__StackFrame *order[CALL_STACK_FRAMES_MAX];
    uint8_t path[PATH_SHOWN];
    char note[NOTE_SIZE];
    struct arena arena;
};

static struct bytes shortened(struct bytes text, size_t limit, struct arena *arena)
{
    void *room = text.size > limit ? arena_allocate(arena, limit) : NULL;
    return room ? text_shorten(text, limit, room) : utf8_cut(text, limit);
}

static ProtobufCBinaryData shown_name(struct encoder *encoder, struct bytes name)
{
    return bytes_to_proto(shortened(name, NAME_SHOWN, &encoder->arena));
}

/* Fills `frame`, and takes its size from `room` if it fits. */
static bool fit_frame(struct encoder *encoder, Pb__StackFrame *frame, const struct place *place,
                      bool with_source, size_t *room)
{
    *frame = (Pb__StackFrame)PB__STACK_FRAME__INIT;
    frame->file = bytes_to_proto(shortened(place->file, FILE_SHOWN, &encoder->arena));
    frame->line = (uint32_t)place_line(place);
    frame->function = shown_name(encoder, place->function);
    if (with_source && place->site)
        source_text_set(frame, place->site, MAX(encoder->budget / SOURCE_SHARE, SOURCE_SHOWN),
                        &encoder->arena);
    size_t size = pb__stack_frame__get_packed_size(frame) + FRAME_OVERHEAD;
    if (size > *room)
        return false;
    *room -= size;
    return true;
}

/* Takes frames from both ends while they fit, two inner ones for each outer one. */
static void add_frames(struct encoder *encoder)
{
    const struct places *places = &encoder->places;
    Pb__CallStack *message = &encoder->message;
    size_t used = pb__call_stack__get_packed_size(message) + OMISSION_OVERHEAD;
    size_t room = encoder->budget - MIN(used, encoder->budget);
    size_t outer = 0;
    size_t inner = 0;
    while (outer + inner < MIN(places->count, PLACES_OUTER + PLACES_INNER)) {
        bool is_inner = inner < PLACES_INNER && (inner <= 2 * outer || outer == PLACES_OUTER);
        Pb__StackFrame *frame =
            &encoder->frames[is_inner ? CALL_STACK_FRAMES_MAX - 1 - inner : outer];
        const struct place *place = places_at(places, is_inner ? places->count - 1 - inner : outer);
        if (!fit_frame(encoder, frame, place, encoder->request->with_source, &room) &&
            (inner > 0 || !fit_frame(encoder, frame, place, false, &room)))
            break;
        *(is_inner ? &inner : &outer) += 1;
    }

    message->frames = encoder->order;
    message->n_frames = outer + inner;
    for (size_t i = 0; i < outer + inner; i++)
        encoder->order[i] =
            &encoder->frames[i < outer ? i : CALL_STACK_FRAMES_MAX - inner - outer + i];
    message->omitted = (uint32_t)MIN(places->count + places->left_out - outer - inner, UINT32_MAX);
    message->omitted_at = message->omitted ? (uint32_t)outer : 0;
}

/* Fills in all but the frames, or a note that says why there are none. */
static void describe_handle(struct encoder *encoder)
{
    const struct stack_request *request = encoder->request;
    const char *problem = request->handle ? "its debug table is missing" : "none was recorded";
    const struct debug_table *table =
        request->ticket ? debug_ticket_table(request->ticket, &problem) : NULL;
    const struct table_entry *entry = table ? debug_table_find(table, request->handle) : NULL;
    encoder->places.count = encoder->places.left_out = 0;
    if (entry) {
        size_t capacity = MIN(PATH_SHOWN, encoder->budget / 4);
        size_t size = module_path(table, entry, encoder->path, capacity);
        encoder->message.module_path = (ProtobufCBinaryData){MIN(size, capacity), encoder->path};
        encoder->message.operation = shown_name(encoder, entry->operation);
        places_collect(&encoder->places, entry);
    }
    if (encoder->places.count)
        return;

    if (table)
        snprintf(encoder->note, NOTE_SIZE, "handle %" PRId64 " %s its debug table", request->handle,
                 entry ? "has no source location in" : "is not in");
    else if (request->ticket || request->handle)
        snprintf(encoder->note, NOTE_SIZE, "handle %" PRId64 ", but %s", request->handle, problem);
    else
        snprintf(encoder->note, NOTE_SIZE, "%s", problem);
    encoder->message.note =
        bytes_to_proto(utf8_cut(bytes_of_string(encoder->note), encoder->budget / 2));
}

struct bytes debug_stack_encode(const struct stack_request *request)
{
    struct encoder encoder; /* large, and filled as it is used */
    encoder.request = request;
    encoder.budget = MIN(request->budget, CALL_STACK_BUDGET_MAX);
    arena_init(&encoder.arena, SIZE_MAX);
    Pb__CallStack *message = &encoder.message;
    *message = (Pb__CallStack)PB__CALL_STACK__INIT;
    message->host = shown_name(&encoder, bytes_of_string(request->host));
    message->process = shown_name(&encoder, bytes_of_string(request->process));
    message->pid = request->pid;
    message->user = shown_name(&encoder, bytes_of_string(request->user));
    message->role = (Pb__CallStack__Role)request->role;
    describe_handle(&encoder);
    add_frames(&encoder);

    bool fits = pb__call_stack__get_packed_size(message) <= encoder.budget;
    message->origin = bytes_to_proto(request->with_source
                                         ? request->origin
                                         : origin_without_source(request->origin, &encoder.arena));
    uint8_t *data = fits ? malloc(pb__call_stack__get_packed_size(message)) : NULL;
    struct bytes encoded = {data, data ? pb__call_stack__pack(message, data) : 0};
    arena_release(&encoder.arena);
    return encoded;
}

char *debug_stack_line(const struct debug_ticket *ticket, int64_t handle)
{
    const char *problem;
    const struct debug_table *table = ticket ? debug_ticket_table(ticket, &problem) : NULL;
    const struct table_entry *entry = table ? debug_table_find(table, handle) : NULL;
    if (!entry)
        return NULL;
    struct places places;
    places_collect(&places, entry);
    if (places.count == 0)
        return NULL;
    const struct place *place = places_at(&places, places.count - 1);
    uint8_t room[FILE_SHOWN + NAME_SHOWN];
    struct bytes file = text_shorten(place->file, FILE_SHOWN, room);
    struct bytes function = text_shorten(place->function, NAME_SHOWN, room + FILE_SHOWN);
    char *line;
    int size = asprintf(&line, "%.*s:%" PRId64 "%s%.*s", BYTES_FORMAT(file), place_line(place),
                        function.size ? " in " : "", BYTES_FORMAT(function));
    return size < 0 ? NULL : line;
}
