#include "common/text.h"

#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <wchar.h>

#define DISTANCE_TEXT_MAX 512

#define GAP_START "[... "
#define GAP_END " bytes left out ...]"
#define GAP_DIGITS_MAX 12
#define GAP_SIZE_MAX (sizeof(GAP_START GAP_END) + GAP_DIGITS_MAX)

static bool is_continuation(uint8_t byte)
{
    return (byte & 0xC0) == 0x80;
}

static uint32_t code_point(const uint8_t *data, size_t size)
{
    uint32_t value = size == 1 ? data[0] : data[0] & (0x7FU >> size);
    for (size_t i = 1; i < size; i++)
        value = value << 6 | (data[i] & 0x3FU);
    return value;
}

size_t utf8_sequence_size(struct bytes text)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    if (text.size == 0)
        return 0;
    uint8_t lead = text.data[0];
    if (lead < 0x80)
        return 1;
    size_t size = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
    if (lead < 0xC0 || lead > 0xF4 || size > text.size)
        return 0;
    for (size_t i = 1; i < size; i++)
        if (!is_continuation(text.data[i]))
            return 0;
    uint32_t value = code_point(text.data, size);
    bool is_surrogate = value >= 0xD800 && value <= 0xDFFF;
    return value < smallest[size] || value > 0x10FFFF || is_surrogate ? 0 : size;
}

static size_t sequence_size_at(struct bytes text, size_t at)
{
    return utf8_sequence_size((struct bytes){text.data + at, text.size - at});
}

bool utf8_is_valid(struct bytes text)
{
    for (size_t at = 0, size; at < text.size; at += size) {
        size = text.data[at] < 0x80 ? 1 : sequence_size_at(text, at);
        if (size == 0)
            return false;
    }
    return true;
}

struct bytes utf8_cut(struct bytes text, size_t limit)
{
    if (text.size <= limit)
        return text;
    size_t size = limit;
    while (size > 0 && limit - size < 3 && is_continuation(text.data[size]))
        size--;
    return (struct bytes){text.data, size};
}

void utf8_copy(char *copy, size_t capacity, struct bytes text)
{
    snprintf(copy, capacity, "%.*s", BYTES_FORMAT(utf8_cut(text, capacity - 1)));
}

/* The size of the mark of a gap at `at`, or 0. */
static size_t read_gap(struct bytes text, size_t at, uint64_t *count)
{
    size_t end = at + strlen(GAP_START);
    if (!bytes_start_with((struct bytes){text.data + at, text.size - at},
                          bytes_of_string(GAP_START)))
        return 0;
    *count = 0;
    for (size_t last = MIN(end + GAP_DIGITS_MAX - 2, text.size);
         end < last && text.data[end] >= '0' && text.data[end] <= '9'; end++)
        *count = 10 * *count + (text.data[end] - '0');
    bool is_gap = bytes_start_with((struct bytes){text.data + end, text.size - end},
                                   bytes_of_string(GAP_END));
    return is_gap ? end + strlen(GAP_END) - at : 0;
}

struct bytes text_shorten(struct bytes text, size_t limit, void *room)
{
    if (text.size <= limit || limit < GAP_SIZE_MAX)
        return utf8_cut(text, limit);
    size_t head = utf8_cut(text, (limit - GAP_SIZE_MAX) / 2).size;
    size_t tail = text.size - (limit - GAP_SIZE_MAX) / 2;
    while (tail < text.size && is_continuation(text.data[tail]))
        tail++;
    uint64_t earlier = 0;
    size_t marks = 0;
    for (size_t at = head - MIN(head, GAP_SIZE_MAX); at < tail; at++) {
        uint64_t count;
        size_t size = text.data[at] == GAP_START[0] ? read_gap(text, at, &count) : 0;
        if (size && at + size > head) {
            head = MIN(head, at);
            tail = MAX(tail, at + size);
            earlier += count;
            marks += size;
        }
    }
    char gap[GAP_SIZE_MAX];
    snprintf(gap, sizeof(gap), GAP_START "%" PRIu64 GAP_END, tail - head - marks + earlier);
    char *end = mempcpy(mempcpy(room, text.data, head), gap, strlen(gap));
    end = mempcpy(end, text.data + tail, text.size - tail);
    return (struct bytes){room, (size_t)(end - (char *)room)};
}

size_t text_columns(struct bytes text)
{
    locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    locale_t before = uselocale(unicode);
    size_t columns = 0;
    for (size_t at = 0, size; at < text.size; at += size) {
        size = MAX(sequence_size_at(text, at), 1);
        int width = wcwidth((wchar_t)code_point(text.data + at, size));
        columns += width < 0 ? 1 : (size_t)width;
    }
    uselocale(before);
    if (unicode)
        freelocale(unicode);
    return columns;
}

char *utf8_repair(struct bytes text, size_t *size)
{
    static const uint8_t replacement[] = {0xEF, 0xBF, 0xBD};
    bool is_valid = utf8_is_valid(text);
    char *copy = malloc((is_valid ? 1 : sizeof(replacement)) * text.size + 1);
    if (!copy)
        return NULL;
    char *end = copy;
    for (size_t at = 0; at < text.size;) {
        size_t valid = is_valid ? text.size : sequence_size_at(text, at);
        end = valid ? mempcpy(end, text.data + at, valid)
                    : mempcpy(end, replacement, sizeof(replacement));
        at += MAX(valid, 1);
    }
    *end = '\0';
    if (size)
        *size = (size_t)(end - copy);
    return copy;
}

static bool moves_the_cursor(uint32_t value)
{
    return (value >= 0x80 && value <= 0x9F) || (value >= 0x2028 && value <= 0x202E) ||
           (value >= 0x2066 && value <= 0x2069) || value == 0x061C || value == 0x200E ||
           value == 0x200F;
}

void text_print_json(FILE *stream, struct bytes json)
{
    size_t printed = 0;
    for (size_t at = 0, size; at < json.size; at += size) {
        size = json.data[at] < 0x7F ? 1 : MAX(sequence_size_at(json, at), 1);
        uint32_t value = code_point(json.data + at, size);
        if (value == 0x7F || moves_the_cursor(value)) {
            fwrite(json.data + printed, 1, at - printed, stream);
            fprintf(stream, "\\u%04x", value);
            printed = at + size;
        }
    }
    if (printed < json.size)
        fwrite(json.data + printed, 1, json.size - printed, stream);
}

void text_print_escaped(FILE *stream, struct bytes text)
{
    for (size_t at = 0; at < text.size;) {
        size_t plain = 0;
        while (at + plain < text.size && text.data[at + plain] >= ' ' &&
               text.data[at + plain] <= '~')
            plain++;
        if (plain) {
            fwrite(text.data + at, 1, plain, stream);
            at += plain;
            continue;
        }
        size_t size = sequence_size_at(text, at);
        uint32_t value = code_point(text.data + at, MAX(size, 1));
        if (value == '\n' || value == '\r' || value == '\t')
            fputs(value == '\n' ? "\\n" : value == '\r' ? "\\r" : "\\t", stream);
        else if (size == 0 || value < 0x20 || value == 0x7F)
            fprintf(stream, "\\x%02x", value);
        else if (moves_the_cursor(value))
            fprintf(stream, "\\u%04x", value);
        else
            fwrite(text.data + at, 1, size, stream);
        at += MAX(size, 1);
    }
}

unsigned text_distance(struct bytes a, struct bytes b, unsigned limit)
{
    if (MAX(a.size, b.size) > DISTANCE_TEXT_MAX ||
        MAX(a.size, b.size) - MIN(a.size, b.size) > limit)
        return limit + 1;

    /* Only cells within `limit` of the diagonal can lead to a distance within it. */
    unsigned rows[3][DISTANCE_TEXT_MAX + 2];
    for (size_t i = 0; i <= a.size; i++) {
        unsigned *row = rows[i % 3];
        const unsigned *above = rows[(i + 2) % 3];
        const unsigned *two_above = rows[(i + 1) % 3];
        size_t first = i > limit ? i - limit : 0;
        size_t last = MIN(b.size, i + limit);
        for (size_t j = first; j <= last; j++) {
            if (i == 0 || j == 0) {
                row[j] = (unsigned)(i + j);
                continue;
            }
            unsigned best = MIN(above[j - 1] + (a.data[i - 1] != b.data[j - 1]), above[j] + 1);
            if (j > first)
                best = MIN(best, row[j - 1] + 1);
            if (i > 1 && j > 1 && a.data[i - 1] == b.data[j - 2] && a.data[i - 2] == b.data[j - 1])
                best = MIN(best, two_above[j - 2] + 1);
            row[j] = best;
        }
        row[last + 1] = limit + 1;
    }
    return MIN(rows[a.size % 3][b.size], limit + 1);
}

struct short_text text_of_size(uint64_t size)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)size;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    struct short_text result;
    snprintf(result.text, sizeof(result.text), "%.4g %s", value, units[unit]);
    return result;
}

struct short_text text_of_duration(int64_t nanoseconds)
{
    struct short_text result;
    double value = (double)nanoseconds;
    if (nanoseconds >= 100 * SECOND)
        snprintf(result.text, sizeof(result.text), "%.0f s", value / SECOND);
    else if (nanoseconds >= 999500 * MICROSECOND)
        snprintf(result.text, sizeof(result.text), "%.3g s", value / SECOND);
    else if (nanoseconds >= 999500)
        snprintf(result.text, sizeof(result.text), "%.3g ms", value / MILLISECOND);
    else
        snprintf(result.text, sizeof(result.text), "%.3g us", value / MICROSECOND);
    return result;
}
