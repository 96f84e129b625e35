#include "daemon/report/call_stack.h"

#include "common/json.h"
#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/report/log.h"
#include "daemon/report/source_text.h"
#include "proto/error_status.pb-c.h"

#include <stdlib.h>
#include <xxhash.h>

#define UNPACK_BUDGET (256 * KIB)
#define SOURCE_INDENT "\n" SOURCE_MARGIN

static const char *const role_names[] = {
    [ROLE_REQUESTED] = "requested",
    [ROLE_FAILED] = "failed",
    [ROLE_PUBLISHED] = "published",
    [ROLE_PROMISED] = "promised",
};

static void print_field(FILE *stream, const char *before, ProtobufCBinaryData text)
{
    if (text.len == 0)
        return;
    fputs(before, stream);
    text_print_escaped(stream, bytes_from_proto(text));
}

/* How many columns the text takes once it is escaped. */
static size_t printed_width(const uint8_t *data, size_t size)
{
    char *text = NULL;
    size_t text_size = 0;
    FILE *stream = open_memstream(&text, &text_size);
    if (!stream)
        return size;
    text_print_escaped(stream, (struct bytes){data, size});
    fclose(stream);
    size_t width = text ? text_columns((struct bytes){(uint8_t *)text, text_size}) : size;
    free(text);
    return width;
}

static void print_underline(FILE *stream, const Pb__StackFrame *frame)
{
    size_t indent = printed_width(frame->source.data, frame->start);
    fprintf(stream, SOURCE_INDENT "%*s", (int)indent, "");
    for (size_t i = printed_width(frame->source.data, frame->end); i > indent; i--)
        fputc('~', stream);
    fputs(" <--- HERE", stream);
}

/* A line that starts with the margin does not get it again. */
static void print_lines(FILE *stream, ProtobufCBinaryData field, const char *margin)
{
    for (struct bytes text = bytes_from_proto(field); text.size;) {
        struct bytes line = text_take_line(&text);
        fprintf(stream, "\n%s", bytes_start_with(line, bytes_of_string(margin)) ? "" : margin);
        text_print_escaped(stream, line);
    }
}

static void print_frame(FILE *stream, const Pb__StackFrame *frame, bool is_innermost)
{
    if (frame->file.len) {
        print_field(stream, "\n    File \"", frame->file);
        fprintf(stream, "\", line %u", frame->line);
    } else {
        fputs("\n    Unknown file", stream);
    }
    print_field(stream, ", in ", frame->function);
    print_field(stream, SOURCE_INDENT, frame->source);
    if (is_innermost && frame->start < frame->end)
        print_underline(stream, frame);
    print_lines(stream, frame->more, MORE_SOURCE_MARGIN);
}

static void print_stack(FILE *stream, const Pb__CallStack *message)
{
    fprintf(stream, "\n  %s", role_names[message->role]);
    print_field(stream, " on ", message->host);
    print_field(stream, message->role == PB__CALL_STACK__ROLE__FAILED ? " in " : " by ",
                message->process);
    if (message->pid)
        fprintf(stream, " (pid %u)", message->pid);
    print_field(stream, ", module ", message->module_path);
    fputc(':', stream);
    for (size_t i = 0; i <= message->n_frames; i++) {
        if (message->omitted && i == message->omitted_at)
            fprintf(stream, "\n    ... %u frame%s left out ...", message->omitted,
                    message->omitted == 1 ? "" : "s");
        if (i < message->n_frames)
            print_frame(stream, message->frames[i], i + 1 == message->n_frames);
    }
    print_field(stream, "\n    no call stack: ", message->note);
    print_lines(stream, message->origin, "  ");
}

static char *text_of_stack(const Pb__CallStack *message)
{
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return NULL;
    print_stack(stream, message);
    fclose(stream);
    return text;
}

static json_t *json_of_field(ProtobufCBinaryData text)
{
    return text.len ? json_of_bytes(bytes_from_proto(text)) : json_null();
}

static json_t *json_of_frame(const Pb__StackFrame *frame)
{
    ProtobufCBinaryData marked = {0};
    if (frame->start < frame->end)
        marked =
            (ProtobufCBinaryData){frame->end - frame->start, frame->source.data + frame->start};
    return json_pack("{so sI so so so so*}", "file", json_of_bytes(bytes_from_proto(frame->file)),
                     "line", (json_int_t)frame->line, "function",
                     json_of_bytes(bytes_from_proto(frame->function)), "source",
                     json_of_field(frame->source), "text", json_of_field(marked), "more",
                     frame->more.len ? json_of_field(frame->more) : NULL);
}

static json_t *json_of_stack(const Pb__CallStack *message)
{
    json_t *frames = json_array();
    for (size_t i = 0; i < message->n_frames; i++)
        json_array_append_new(frames, json_of_frame(message->frames[i]));
    return json_pack(
        "{ss so so sI so so so so sI sI so so}", "role", role_names[message->role], "host",
        json_of_field(message->host), "process", json_of_field(message->process), "pid",
        (json_int_t)message->pid, "user", json_of_field(message->user), "module_path",
        json_of_field(message->module_path), "operation", json_of_field(message->operation),
        "frames", frames, "omitted", (json_int_t)message->omitted, "omitted_at",
        (json_int_t)message->omitted_at, "note", json_of_field(message->note), "origin",
        json_of_field(message->origin));
}

static uint64_t mix(uint64_t hash, ProtobufCBinaryData text)
{
    return XXH3_64bits_withSeed(text.data, text.len, hash);
}

static uint64_t likeness_of(const Pb__CallStack *message)
{
    uint64_t hash = mix(message->role, message->host);
    for (size_t i = 0; i < message->n_frames; i++) {
        const Pb__StackFrame *frame = message->frames[i];
        hash = mix(mix(hash + frame->line, frame->file), frame->function);
    }
    return message->n_frames ? hash : mix(mix(hash, message->process), message->note);
}

/* Brings every number within range. False if the message is beyond use. */
static bool repair(Pb__CallStack *message, enum stack_role usual_role)
{
    if (message->n_frames > CALL_STACK_FRAMES_MAX)
        return false;
    if ((unsigned)message->role >= ARRAY_SIZE(role_names))
        message->role = (Pb__CallStack__Role)usual_role;
    message->omitted_at = MIN(message->omitted_at, message->n_frames);
    for (size_t i = 0; i < message->n_frames; i++) {
        Pb__StackFrame *frame = message->frames[i];
        frame->end = MIN(frame->end, frame->source.len);
        frame->start = MIN(frame->start, frame->end);
    }
    return true;
}

bool call_stack_render(struct call_stack *stack, struct bytes encoded, enum stack_role usual_role)
{
    Pb__CallStack unreadable = PB__CALL_STACK__INIT;
    unreadable.role = (Pb__CallStack__Role)usual_role;
    unreadable.note = bytes_to_proto(bytes_of_string("what the peer sent is not one"));

    struct arena arena;
    arena_init(&arena, UNPACK_BUDGET);
    Pb__CallStack *message = NULL;
    if (encoded.size <= CALL_STACK_SIZE_MAX)
        message = pb__call_stack__unpack(&arena.allocator, encoded.size, encoded.data);
    if (!message || !repair(message, usual_role))
        message = &unreadable;
    *stack = (struct call_stack){.text = text_of_stack(message),
                                 .json = json_of_stack(message),
                                 .likeness = likeness_of(message)};
    arena_release(&arena);

    stack->json_text = stack->json ? json_to_text(stack->json, LOG_JSON_FLAGS) : NULL;
    if (stack->text && stack->json_text)
        return true;
    call_stack_release(stack);
    return false;
}

void call_stack_release(struct call_stack *stack)
{
    free(stack->text);
    json_decref(stack->json);
    free(stack->json_text);
    *stack = (struct call_stack){0};
}
