#include "common/callstack/places.h"

#include <ctype.h>

/* These bound the work for one failure, whatever a table holds. */
#define TRACE_SIZE_MAX (32 * KIB)
#define DEFINITION_SEARCH 512
#define LINE_DIGITS_MAX 9

struct walk {
    place_visitor *visit;
    void *argument;
};

static void add(void *argument, struct place place)
{
    struct places *places = argument;
    if (bytes_equal(place.function, bytes_of_string(FRAMES_LEFT_OUT))) {
        places->left_out += (size_t)MAX(place_line(&place), 0);
        return;
    }
    if (places->count < PLACES_OUTER)
        places->outer[places->count] = place;
    places->inner[places->count++ % PLACES_INNER] = place;
}

const struct place *places_at(const struct places *places, size_t index)
{
    return index < PLACES_OUTER ? &places->outer[index] : &places->inner[index % PLACES_INNER];
}

static const uint8_t *find(struct bytes text, const char *wanted)
{
    return text.size ? memmem(text.data, text.size, wanted, strlen(wanted)) : NULL;
}

/* "model.py(12): forward". */
static bool parse_traced_frame(struct bytes line, struct place *place)
{
    const uint8_t *close = find(line, "): ");
    const uint8_t *open = close ? memrchr(line.data, '(', (size_t)(close - line.data)) : NULL;
    if (!open || close == open + 1 || close > open + 1 + LINE_DIGITS_MAX)
        return false;
    const uint8_t *function = close + strlen("): ");
    *place = (struct place){.file = {line.data, (size_t)(open - line.data)},
                            .function = {function, (size_t)(line.data + line.size - function)}};
    for (const uint8_t *digit = open + 1; digit < close; digit++) {
        if (!isdigit(*digit))
            return false;
        place->line = 10 * place->line + (*digit - '0');
    }
    return true;
}

static bool is_plumbing(struct bytes file)
{
    return find(file, "torch/nn/modules/module.py") || find(file, "torch/jit/_trace.py");
}

/* A trace lists its innermost frame first. False if the source is no trace. */
static bool add_trace(struct walk walk, const struct table_range *site)
{
    const struct table_source *source = site->source;
    if (!range_is_whole_source(site) || source->text.size > TRACE_SIZE_MAX)
        return false;
    bool is_trace = false;
    for (size_t i = source->break_count + 1; i-- > 0;) {
        struct place place;
        if (parse_traced_frame(source_line(source, i), &place) && !is_plumbing(place.file)) {
            walk.visit(walk.argument, place);
            is_trace = true;
        }
    }
    return is_trace;
}

/* An archive does not name its outermost function, but the source is that function's text. */
static struct bytes defined_function(struct bytes source, struct bytes otherwise)
{
    source.size = MIN(source.size, DEFINITION_SEARCH);
    const uint8_t *name = find(source, "def ");
    if (!name)
        return otherwise;
    name += strlen("def ");
    const uint8_t *end = memchr(name, '(', (size_t)(source.data + source.size - name));
    return end ? (struct bytes){name, (size_t)(end - name)} : otherwise;
}

void places_visit(const struct table_entry *entry, place_visitor *visit, void *argument)
{
    struct frame_walk frame = frame_walk_start(entry);
    do {
        const struct table_range *site = frame.site;
        if (!site || (!frame.call && add_trace((struct walk){visit, argument}, site)))
            continue;
        struct place place = {.file = range_file(site), .function = frame.function, .site = site};
        if (frame.call == entry->calls)
            place.function = defined_function(site->source->text, frame.function);
        if (place.file.size || site->source->text.size)
            visit(argument, place);
    } while (frame_walk_next(&frame));
}

void places_collect(struct places *places, const struct table_entry *entry)
{
    places->count = places->left_out = 0;
    places_visit(entry, add, places);
}
