#include "common/callstack/pickle.h"

#include "common/callstack/opcodes.h"

#include <endian.h>
#include <stdlib.h>

#define FIRST_CAPACITY 64

struct values {
    struct value *items;
    size_t count;
    size_t capacity;
};

struct unpickler {
    struct bytes input;
    size_t at;
    struct arena *arena;
    struct values stack;
    struct values memo;
    struct error *error;
};

static bool refuse(struct unpickler *reader, const char *cause)
{
    error_set(reader->error, STATUS_INVALID_ARGUMENT, "%s, at byte %zu", cause, reader->at);
    return false;
}

static bool refuse_size(struct unpickler *reader)
{
    error_set(reader->error, STATUS_RESOURCE_EXHAUSTED, "it takes too much memory to unpickle");
    return false;
}

static bool append(struct unpickler *reader, struct values *values, struct value value)
{
    if (values->count == values->capacity) {
        size_t more = MAX(values->capacity, FIRST_CAPACITY);
        if (more * sizeof(value) > reader->arena->budget)
            return refuse_size(reader);
        struct value *items = reallocarray(values->items, values->capacity + more, sizeof(value));
        if (!items)
            return refuse_size(reader);
        reader->arena->budget -= more * sizeof(value);
        values->items = items;
        values->capacity += more;
    }
    values->items[values->count++] = value;
    return true;
}

static bool push(struct unpickler *reader, struct value value)
{
    return append(reader, &reader->stack, value);
}

/* The value `position` places below the top. Below the bottom there seem to be marks. */
static struct value peek(const struct unpickler *reader, size_t position)
{
    if (position >= reader->stack.count)
        return (struct value){.type = VALUE_MARK};
    return reader->stack.items[reader->stack.count - 1 - position];
}

static bool is_finished(struct value value)
{
    return value.type <= VALUE_INT_LIST;
}

static bool take(struct unpickler *reader, uint64_t size, const uint8_t **data)
{
    if (size > reader->input.size - reader->at)
        return refuse(reader, "the pickle is cut short");
    *data = reader->input.data + reader->at;
    reader->at += size;
    return true;
}

static bool take_number(struct unpickler *reader, size_t width, uint64_t *number)
{
    const uint8_t *data;
    if (!take(reader, width, &data))
        return false;
    uint64_t little_endian = 0;
    memcpy(&little_endian, data, width);
    *number = le64toh(little_endian);
    return true;
}

static bool read_integer(struct unpickler *reader, size_t width, bool is_signed)
{
    uint64_t number;
    if (width > sizeof(number))
        return refuse(reader, "an integer has more than 64 bits");
    if (!take_number(reader, width, &number))
        return false;
    if (is_signed && width > 0 && width < sizeof(number) && number >> (8 * width - 1))
        number |= UINT64_MAX << (8 * width);
    return push(reader, (struct value){.type = VALUE_INTEGER, .integer = (int64_t)number});
}

static bool read_long(struct unpickler *reader)
{
    uint64_t width;
    return take_number(reader, 1, &width) && read_integer(reader, width, true);
}

static bool read_string(struct unpickler *reader)
{
    uint64_t size;
    const uint8_t *text;
    return take_number(reader, 4, &size) && take(reader, size, &text) &&
           push(reader, (struct value){.type = VALUE_STRING, .size = (uint32_t)size, .text = text});
}

static bool read_global(struct unpickler *reader)
{
    struct bytes known = bytes_of_string(PICKLE_INT_LIST_GLOBAL);
    struct bytes rest = {reader->input.data + reader->at, reader->input.size - reader->at};
    if (!bytes_start_with(rest, known))
        return refuse(reader, "the pickle names a global other than build_intlist");
    reader->at += known.size;
    return push(reader, (struct value){.type = VALUE_GLOBAL});
}

/* Replaces the top `count` values, and `below` more under them, with one that holds the former. */
static bool collect(struct unpickler *reader, enum value_type type, size_t count, size_t below)
{
    struct value made = {.type = type, .size = (uint32_t)count};
    made.sequence = arena_allocate(reader->arena, sizeof(struct sequence) + count * sizeof(made));
    if (!made.sequence)
        return refuse_size(reader);
    *made.sequence = (struct sequence){0};
    for (size_t i = 0; i < count; i++) {
        struct value item = peek(reader, count - 1 - i);
        if (type == VALUE_OPEN_LIST && item.type != VALUE_INTEGER)
            return refuse(reader, "a list holds something other than integers");
        if (!is_finished(item))
            return refuse(reader, "a tuple lacks an item, or holds an unfinished one");
        made.sequence->items[i] = item;
        made.depth = MAX(made.depth, item.depth);
    }
    if (++made.depth > PICKLE_DEPTH_MAX)
        return error_set(reader->error, STATUS_INVALID_ARGUMENT,
                         "tuples are nested more than %d deep", PICKLE_DEPTH_MAX);
    reader->stack.count -= count + below;
    return push(reader, made);
}

static bool make_tuple(struct unpickler *reader, size_t count, size_t marks)
{
    if (count != 1 || peek(reader, 0).type != VALUE_OPEN_LIST)
        return collect(reader, VALUE_TUPLE, count, marks);
    struct value argument = peek(reader, 0);
    argument.type = VALUE_LIST_ARGUMENT;
    reader->stack.count -= count + marks;
    return push(reader, argument);
}

static bool count_to_mark(struct unpickler *reader, size_t *count)
{
    for (*count = 0; peek(reader, *count).type != VALUE_MARK;)
        ++*count;
    return *count < reader->stack.count || refuse(reader, "a MARK is missing");
}

static bool make_marked_tuple(struct unpickler *reader)
{
    size_t count;
    return count_to_mark(reader, &count) && make_tuple(reader, count, 1);
}

static bool fill_list(struct unpickler *reader)
{
    size_t count;
    if (!count_to_mark(reader, &count))
        return false;
    struct value list = peek(reader, count + 1);
    if (list.type != VALUE_OPEN_LIST || list.size != 0)
        return refuse(reader, "APPENDS has no empty list to fill");
    return collect(reader, VALUE_OPEN_LIST, count, 2);
}

static bool finish_list(struct unpickler *reader)
{
    struct value list = peek(reader, 0);
    if (list.type != VALUE_LIST_ARGUMENT || peek(reader, 1).type != VALUE_GLOBAL)
        return refuse(reader, "REDUCE is not build_intlist applied to a list");
    list.type = VALUE_INT_LIST;
    reader->stack.count -= 2;
    return push(reader, list);
}

static bool remember(struct unpickler *reader, size_t width)
{
    uint64_t id;
    if (!take_number(reader, width, &id))
        return false;
    struct value top = peek(reader, 0);
    if (!is_finished(top) && top.type != VALUE_GLOBAL)
        return refuse(reader, "an unfinished value is memoised, which could make a cycle");
    if (id != reader->memo.count)
        return refuse(reader, "memo ids do not count up from 0");
    return append(reader, &reader->memo, top);
}

static bool recall(struct unpickler *reader, size_t width)
{
    uint64_t id;
    if (!take_number(reader, width, &id))
        return false;
    if (id >= reader->memo.count)
        return refuse(reader, "a value is used before it is made, which could make a cycle");
    return push(reader, reader->memo.items[id]);
}

static bool apply(struct unpickler *reader, uint8_t opcode)
{
    switch (opcode) {
    case PICKLE_MARK:
        return push(reader, (struct value){.type = VALUE_MARK});
    case PICKLE_NONE:
        return push(reader, (struct value){.type = VALUE_NONE});
    case PICKLE_BININT1:
        return read_integer(reader, 1, false);
    case PICKLE_BININT2:
        return read_integer(reader, 2, false);
    case PICKLE_BININT:
        return read_integer(reader, 4, true);
    case PICKLE_LONG1:
        return read_long(reader);
    case PICKLE_BINUNICODE:
        return read_string(reader);
    case PICKLE_EMPTY_TUPLE:
        return make_tuple(reader, 0, 0);
    case PICKLE_TUPLE1:
    case PICKLE_TUPLE2:
    case PICKLE_TUPLE3:
        return make_tuple(reader, opcode - PICKLE_TUPLE1 + 1U, 0);
    case PICKLE_TUPLE:
        return make_marked_tuple(reader);
    case PICKLE_GLOBAL:
        return read_global(reader);
    case PICKLE_EMPTY_LIST:
        return collect(reader, VALUE_OPEN_LIST, 0, 0);
    case PICKLE_APPENDS:
        return fill_list(reader);
    case PICKLE_REDUCE:
        return finish_list(reader);
    case PICKLE_BINPUT:
    case PICKLE_LONG_BINPUT:
        return remember(reader, opcode == PICKLE_BINPUT ? 1 : 4);
    case PICKLE_BINGET:
    case PICKLE_LONG_BINGET:
        return recall(reader, opcode == PICKLE_BINGET ? 1 : 4);
    default:
        return error_set(reader->error, STATUS_INVALID_ARGUMENT,
                         "opcode 0x%02x at byte %zu has no place in a debug record", opcode,
                         reader->at - 1);
    }
}

static bool read_to_stop(struct unpickler *reader)
{
    static const uint8_t header[] = {PICKLE_PROTO, PICKLE_PROTOCOL};
    if (!bytes_start_with(reader->input, (struct bytes){header, sizeof(header)}))
        return refuse(reader, "it is not a pickle of protocol 2");
    reader->at = sizeof(header);
    for (const uint8_t *opcode; take(reader, 1, &opcode);) {
        if (*opcode == PICKLE_STOP)
            return (reader->stack.count == 1 && is_finished(peek(reader, 0))) ||
                   refuse(reader, "the pickle does not end with one finished value");
        if (!apply(reader, *opcode))
            break;
    }
    return false;
}

bool pickle_read(struct bytes input, struct arena *arena, struct value *result, struct error *error)
{
    struct unpickler reader = {.input = input, .arena = arena, .error = error};
    bool done = read_to_stop(&reader);
    *result = peek(&reader, 0);
    free(reader.stack.items);
    free(reader.memo.items);
    return done;
}
