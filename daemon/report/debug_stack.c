/* Turns a handle into a CallStack message that fits a given size. */
#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/report/call_stack.h"
#include "daemon/report/debug_ticket.h"
#include "daemon/report/places.h"
#include "proto/error_status.pb-c.h"

#include <inttypes.h>
#include <stdlib.h>

#define NAME_SHOWN 128
#define FILE_SHOWN 256
#define PATH_SHOWN 512
#define SOURCE_SHOWN 200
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
};

static struct bytes skip(struct bytes text, size_t count)
{
    return count ? (struct bytes){text.data + count, text.size - count} : text;
}

/* The nearest start of a character at or after `offset`. */
static size_t character_start(struct bytes text, size_t offset)
{
    for (int i = 0; i < 3 && offset < text.size && (text.data[offset] & 0xC0) == 0x80; i++)
        offset++;
    return offset;
}

/* The end of a path says most. */
static struct bytes shown_file(struct bytes file)
{
    return file.size > FILE_SHOWN ? skip(file, character_start(file, file.size - FILE_SHOWN))
                                  : file;
}

static ProtobufCBinaryData shown_name(struct bytes name)
{
    return bytes_to_proto(utf8_cut(name, NAME_SHOWN));
}

/* The range's first line, or the part of a long one where the range starts. */
static void set_source(Pb__StackFrame *frame, const struct table_range *site)
{
    const struct table_source *source = site->source;
    struct bytes line = source_line(source, source_line_index(source, site->start));
    size_t offset = (size_t)(line.data - source->text.data);
    size_t start = character_start(line, MIN(site->start - offset, line.size));
    size_t end = character_start(line, MIN(site->end - offset, line.size));

    size_t first = 0;
    if (line.size > SOURCE_SHOWN && start > SOURCE_SHOWN / 2)
        first = character_start(line, start - SOURCE_SHOWN / 2);
    size_t last = MIN(line.size, first + SOURCE_SHOWN);
    while (first < last && (line.data[first] == ' ' || line.data[first] == '\t'))
        first++;
    struct bytes shown = utf8_cut(skip(line, first), SOURCE_SHOWN);
    frame->source = bytes_to_proto(shown);
    frame->start = (uint32_t)MIN(start - MIN(start, first), shown.size);
    frame->end = (uint32_t)MIN(end - MIN(end, first), shown.size);
}

/* Fills `frame`, and takes its size from `room` if it fits. */
static bool fit_frame(Pb__StackFrame *frame, const struct place *place, bool with_source,
                      size_t *room)
{
    *frame = (Pb__StackFrame)PB__STACK_FRAME__INIT;
    frame->file = bytes_to_proto(shown_file(place->file));
    frame->line = (uint32_t)place_line(place);
    frame->function = shown_name(place->function);
    if (with_source && place->site)
        set_source(frame, place->site);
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
        if (!fit_frame(frame, place, encoder->request->with_source, &room) &&
            (inner > 0 || !fit_frame(frame, place, false, &room)))
            break;
        *(is_inner ? &inner : &outer) += 1;
    }

    message->frames = encoder->order;
    message->n_frames = outer + inner;
    for (size_t i = 0; i < outer + inner; i++)
        encoder->order[i] =
            &encoder->frames[i < outer ? i : CALL_STACK_FRAMES_MAX - inner - outer + i];
    message->omitted = (uint32_t)(places->count - outer - inner);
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
    encoder->places.count = 0;
    if (entry) {
        size_t capacity = MIN(PATH_SHOWN, encoder->budget / 4);
        size_t size = module_path(table, entry, encoder->path, capacity);
        encoder->message.module_path = (ProtobufCBinaryData){MIN(size, capacity), encoder->path};
        encoder->message.operation = shown_name(entry->operation);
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
    encoder.budget = MIN(request->budget, CALL_STACK_SIZE_MAX);
    Pb__CallStack *message = &encoder.message;
    *message = (Pb__CallStack)PB__CALL_STACK__INIT;
    message->host = shown_name(bytes_of_string(request->host));
    message->process = shown_name(bytes_of_string(request->process));
    message->pid = request->pid;
    message->user = shown_name(bytes_of_string(request->user));
    message->role = (Pb__CallStack__Role)request->role;
    describe_handle(&encoder);
    add_frames(&encoder);

    size_t size = pb__call_stack__get_packed_size(message);
    uint8_t *data = size <= encoder.budget ? malloc(size) : NULL;
    return (struct bytes){data, data ? pb__call_stack__pack(message, data) : 0};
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
    struct bytes file = shown_file(place->file);
    struct bytes function = utf8_cut(place->function, NAME_SHOWN);
    char *line;
    int size = asprintf(&line, "%.*s:%" PRId64 "%s%.*s", BYTES_FORMAT(file), place_line(place),
                        function.size ? " in " : "", BYTES_FORMAT(function));
    return size < 0 ? NULL : line;
}
