#include "common/units.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#define MINUTE (60 * SECOND)
#define HOUR (60 * MINUTE)
#define TIB (1024 * GIB)
#define PIB (1024 * TIB)
#define FRACTION_SCALE_MAX 1000000000000ULL

typedef unsigned __int128 wide;

struct unit {
    const char *names; /* separated by spaces; the first is the one that is printed */
    uint64_t factor;
};

struct quantity {
    const char *noun;
    const char *examples;
    const struct unit *units; /* the printed ones first, largest first */
    uint64_t bare_factor;
    uint64_t max;
    bool adds_terms;
    bool is_exact;
};

static const struct unit size_units[] = {
    {"P Pi PiB", PIB},     {"T Ti TiB", TIB},        {"G Gi GiB", GIB},
    {"M Mi MiB", MIB},     {"K Ki KiB", KIB},        {"B byte bytes", 1},
    {"KB", 1000},          {"MB", 1000000},          {"GB", 1000000000},
    {"TB", 1000000000000}, {"PB", 1000000000000000}, {NULL, 0},
};

static const struct unit duration_units[] = {
    {"d day days", 24 * HOUR},
    {"h hr hrs hour hours", HOUR},
    {"m min mins minute minutes", MINUTE},
    {"s sec secs second seconds", SECOND},
    {"ms msec millisecond milliseconds", MILLISECOND},
    {"us usec \xC2\xB5s \xCE\xBCs microsecond microseconds", MICROSECOND},
    {"ns nsec", 1},
    {NULL, 0},
};

static const struct unit count_units[] = {
    {"K", 1000}, {"M", 1000000}, {"G", 1000000000}, {"Ki", KIB}, {"Mi", MIB}, {NULL, 0},
};

static const struct quantity sizes = {"size",    "4096, 512M or 64 GiB", size_units, 1,
                                      INT64_MAX, .adds_terms = false};
static const struct quantity durations = {"duration", "500ms, 5s, 10m or 1h", duration_units,
                                          SECOND,     DURATION_MAX,           .adds_terms = true};
static const struct quantity counts = {"whole number", "16 or 4096",    count_units, 1,
                                       INT64_MAX,      .is_exact = true};

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static const char *skip_spaces(const char *text)
{
    return text + strspn(text, " \t");
}

static uint64_t find_factor(const struct unit *units, const char *word, size_t size)
{
    for (; units->names; units++) {
        for (const char *name = units->names; *name;) {
            size_t name_size = strcspn(name, " ");
            if (name_size == size && strncasecmp(name, word, size) == 0)
                return units->factor;
            name = skip_spaces(name + name_size);
        }
    }
    return 0;
}

/* Reads a decimal as digits / scale, without floating point, so that it is exact. */
static const char *read_decimal(const char *text, wide *digits, uint64_t *scale)
{
    const char *start = text;
    *digits = 0;
    *scale = 1;
    for (; is_digit(*text) || (*text == '_' && text > start && is_digit(text[1])); text++)
        if (*text != '_')
            *digits = MIN(*digits * 10 + (unsigned)(*text - '0'), UINT64_MAX);
    if (*text == '.' && (text > start || is_digit(text[1]))) {
        for (text++; is_digit(*text); text++) {
            if (*scale < FRACTION_SCALE_MAX) {
                *digits = *digits * 10 + (unsigned)(*text - '0');
                *scale *= 10;
            }
        }
    }
    return text > start ? text : NULL;
}

/* Adds one number and its unit to `total`. Returns what follows it, or NULL. */
static const char *read_term(const char *text, const struct quantity *kind, bool is_first,
                             wide *total)
{
    wide digits;
    uint64_t scale;
    text = read_decimal(text, &digits, &scale);
    if (!text)
        return NULL;
    text = skip_spaces(text);
    size_t size = strcspn(text, " \t0123456789");
    if (size == 0 && (!is_first || *text))
        return NULL;
    uint64_t factor = size ? find_factor(kind->units, text, size) : kind->bare_factor;
    wide fraction = digits % scale * factor;
    if (factor == 0 || (kind->is_exact && fraction % scale))
        return NULL;
    *total += MIN(digits / scale * factor + fraction / scale, UINT64_MAX);
    return skip_spaces(text + size);
}

static bool parse(const char *text, const struct quantity *kind, uint64_t *value,
                  struct error *error)
{
    const char *rest = skip_spaces(text);
    wide total = 0;
    rest = read_term(rest + (*rest == '+'), kind, true, &total);
    while (rest && *rest)
        rest = kind->adds_terms ? read_term(rest, kind, false, &total) : NULL;
    if (!rest)
        return error_set(error, STATUS_INVALID_ARGUMENT, "\"%.100s\" is not a %s such as %s", text,
                         kind->noun, kind->examples);
    if (total > kind->max)
        return error_set(error, STATUS_INVALID_ARGUMENT, "\"%.100s\" is too large", text);
    *value = (uint64_t)total;
    return true;
}

bool units_parse_size(const char *text, uint64_t *size, struct error *error)
{
    return parse(text, &sizes, size, error);
}

bool units_parse_duration(const char *text, int64_t *duration, struct error *error)
{
    return parse(text, &durations, (uint64_t *)duration, error);
}

bool units_parse_count(const char *text, int64_t *count, struct error *error)
{
    if (strncasecmp(text, "0x", 2) == 0) {
        char *end;
        errno = 0;
        long long value = strtoll(text, &end, 16);
        if (errno == 0 && !*skip_spaces(end)) {
            *count = value;
            return true;
        }
    }
    return parse(text, &counts, (uint64_t *)count, error);
}

static struct short_text format(uint64_t value, const struct quantity *kind)
{
    const struct unit *unit = kind->units;
    while (value % unit->factor)
        unit++;
    bool is_bare = value == 0 || (unit->factor == 1 && kind->bare_factor == 1);
    struct short_text result;
    snprintf(result.text, sizeof(result.text), "%" PRIu64 "%.*s", value / unit->factor,
             is_bare ? 0 : (int)strcspn(unit->names, " "), unit->names);
    return result;
}

struct short_text units_format_size(uint64_t size)
{
    return format(size, &sizes);
}

struct short_text units_format_duration(int64_t duration)
{
    return format((uint64_t)duration, &durations);
}
