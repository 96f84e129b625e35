#include "daemon/config/entries.h"

#include "common/text.h"
#include "daemon/config/keys.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <strings.h>

#define WORD_MAX 64
#define SPACES " \t\r\n"

struct word {
    char text[WORD_MAX + 1];
};

struct nearest_key {
    const char *section, *name;
    unsigned distance;
};

/* Letter case does not matter, and a dash or a space is an underscore. */
static struct word word_of(const char *text)
{
    struct word word = {0};
    for (size_t i = 0; i < WORD_MAX && text[i]; i++)
        word.text[i] = text[i] == '-' || text[i] == ' ' ? '_' : (char)tolower((uint8_t)text[i]);
    return word;
}

static unsigned distance_to(const struct word *word, const char *name)
{
    return text_distance(bytes_of_string(word->text), bytes_of_string(name), WORD_MAX);
}

static void consider(struct nearest_key *nearest, const char *section, const char *name,
                     unsigned distance)
{
    if (distance < nearest->distance)
        *nearest = (struct nearest_key){section, name, distance};
}

static char *trim(char *text)
{
    text += strspn(text, SPACES);
    size_t size = strlen(text);
    while (size > 0 && strchr(SPACES, text[size - 1]))
        text[--size] = '\0';
    return text;
}

char *entry_unwrap(char *text)
{
    text = trim(text);
    size_t size = strlen(text);
    if ((*text != '"' && *text != '\'') || strchr(text + 1, *text) != text + size - 1)
        return text;
    text[size - 1] = '\0';
    return text + 1;
}

bool entries_is_namespace(const char *section)
{
    return strncmp(section, SECTION_NAMESPACE, strlen(SECTION_NAMESPACE)) == 0;
}

char *entry_value(const char *section, char *text)
{
    return entries_is_namespace(section) ? trim(text) : entry_unwrap(text);
}

static const char *add_section(json_t *entries, const char *title, struct error *error)
{
    if (!json_object_get(entries, title) && json_object_set_new(entries, title, json_object())) {
        error_no_memory(error);
        return NULL;
    }
    return json_object_iter_key(json_object_iter_at(entries, title));
}

static bool check_name(const char *kind, const char *name, struct error *error)
{
    struct bytes bytes = bytes_of_string(name);
    if (bytes.size == 0 || bytes.size > NAME_SIZE_MAX || !utf8_is_valid(bytes))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a %s needs a name of 1 to %d bytes of UTF-8", kind, NAME_SIZE_MAX);
    return true;
}

static const char *open_namespace(json_t *entries, const char *rest, struct error *error)
{
    char written[2 * NAME_SIZE_MAX];
    char title[sizeof(SECTION_NAMESPACE) + sizeof(written)];
    snprintf(written, sizeof(written), "%s", rest + (*rest == '.' || *rest == ':'));
    const char *name = entry_unwrap(written);
    if (!check_name("[namespace NAME] section", name, error))
        return NULL;
    snprintf(title, sizeof(title), SECTION_NAMESPACE "%s", name);
    return add_section(entries, title, error);
}

const char *entries_open_section(json_t *entries, const char *title, struct error *error)
{
    size_t size = strcspn(title, " \t.:");
    if (size == strlen("namespace") && strncasecmp(title, "namespace", size) == 0)
        return open_namespace(entries, title + size, error);

    struct word word = word_of(title);
    bool is_known = strcmp(word.text, SECTION_PEERS) == 0;
    for (size_t i = 0; !is_known && i < key_count; i++)
        is_known = strcmp(word.text, keys[i].section) == 0;
    if (is_known)
        return add_section(entries, word.text, error);

    struct nearest_key nearest = {SECTION_PEERS, NULL, distance_to(&word, SECTION_PEERS)};
    for (size_t i = 0; i < key_count; i++)
        consider(&nearest, keys[i].section, NULL, distance_to(&word, keys[i].section));
    word.text[MIN(size, WORD_MAX)] = '\0';
    consider(&nearest, "namespace NAME", NULL, distance_to(&word, "namespace"));
    error_set(error, STATUS_INVALID_ARGUMENT, "unknown section [%.100s]; did you mean [%s]?", title,
              nearest.section);
    return NULL;
}

static const char *find_key(const char *section, const char *name)
{
    struct word word = word_of(name);
    if (entries_is_namespace(section))
        return strcmp(word.text, "users") == 0    ? "users"
               : strcmp(word.text, "groups") == 0 ? "groups"
                                                  : NULL;
    for (size_t i = 0; i < key_count; i++)
        if (strcmp(word.text, keys[i].name) == 0 && strcmp(section, keys[i].section) == 0)
            return keys[i].name;
    return NULL;
}

/* A key of another section is suggested only when it is clearly closer. */
static struct nearest_key nearest_key(const char *section, const char *name)
{
    struct word word = word_of(name);
    struct nearest_key nearest = {.distance = UINT_MAX};
    if (entries_is_namespace(section)) {
        consider(&nearest, section, "users", distance_to(&word, "users"));
        consider(&nearest, section, "groups", distance_to(&word, "groups"));
    }
    for (size_t i = 0; i < key_count; i++) {
        unsigned distance = distance_to(&word, keys[i].name);
        if (strcmp(section, keys[i].section) != 0)
            distance = 2 * distance + 1;
        else if (strstr(word.text, keys[i].name) || strstr(keys[i].name, word.text))
            distance = MIN(distance, 3);
        consider(&nearest, keys[i].section, keys[i].name, distance);
    }
    return nearest;
}

static bool check_peer_name(const char *name, struct error *error)
{
    if (strcasecmp(name, "local") == 0)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a peer cannot be named \"local\", which always means this host");
    if (name[strcspn(name, SPACES ":=[]\"'#;")])
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "\"%.100s\" cannot name a peer; write NAME = HOST:PORT", name);
    return check_name("peer", name, error);
}

static const char *spell_key(const char *section, const char *name, struct error *error)
{
    if (strcmp(section, SECTION_PEERS) == 0)
        return check_peer_name(name, error) ? name : NULL;
    const char *known = find_key(section, name);
    if (known)
        return known;
    struct nearest_key nearest = nearest_key(section, name);
    if (!*section)
        error_set(error, STATUS_INVALID_ARGUMENT,
                  "\"%.100s\" comes before any section; did you mean %s in [%s]?", name,
                  nearest.name, nearest.section);
    else
        error_set(error, STATUS_INVALID_ARGUMENT,
                  "unknown key \"%.100s\" in [%s]; did you mean %s in [%s]?", name, section,
                  nearest.name, nearest.section);
    return NULL;
}

struct config_entry entry_of(const json_t *object)
{
    return (struct config_entry){json_string_value(json_object_get(object, "value")),
                                 json_string_value(json_object_get(object, "origin")),
                                 json_string_value(json_object_get(object, "file"))};
}

/* Paths need not be UTF-8. */
static bool put_text(json_t *object, const char *field, const char *text)
{
    return !text || json_object_set_new(object, field, json_string_nocheck(text)) == 0;
}

static const char *in_lower_case(const char *name, char lower[NAME_SIZE_MAX + 1])
{
    snprintf(lower, NAME_SIZE_MAX + 1, "%s", name);
    for (char *at = lower; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    return lower;
}

bool entries_set(json_t *entries, const char *section, const char *name, struct config_entry entry,
                 struct error *error)
{
    name = spell_key(section, name, error);
    if (!name)
        return false;
    char folded[NAME_SIZE_MAX + 1];
    const char *key = strcmp(section, SECTION_PEERS) == 0 ? in_lower_case(name, folded) : name;
    json_t *members = json_object_get(entries, section);
    struct config_entry earlier = entry_of(json_object_get(members, key));
    if (entry.file && earlier.file && strcmp(entry.file, earlier.file) == 0 &&
        strcmp(entry.value, earlier.value) != 0)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s.%s already has another value, at %s; remove one of them", section,
                         name, earlier.origin);
    json_t *object = json_object();
    if (json_object_set_new(members, key, object) || !put_text(object, "name", name) ||
        !put_text(object, "value", entry.value) || !put_text(object, "origin", entry.origin) ||
        !put_text(object, "file", entry.file))
        return error_no_memory(error);
    return true;
}

static bool add_override(json_t *entries, char *text, const char *origin, struct error *error)
{
    char *value = text;
    strsep(&value, "=");
    text = entry_unwrap(text);
    /* The names of namespaces and of peers may both have dots. */
    bool is_namespace = strncasecmp(text, "namespace", strlen("namespace")) == 0;
    char *dot = is_namespace ? strrchr(text, '.') : strchr(text, '.');
    if (!value)
        return error_set(error, STATUS_INVALID_ARGUMENT, "expected SECTION.KEY=VALUE");
    if (!dot) {
        struct nearest_key nearest = nearest_key("", text);
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "expected SECTION.KEY=VALUE; did you mean %s.%s?", nearest.section,
                         nearest.name);
    }
    *dot = '\0';
    const char *section = entries_open_section(entries, text, error);
    if (!section)
        return false;
    struct config_entry entry = {entry_value(section, value), origin, NULL};
    return entries_set(entries, section, dot + 1, entry, error);
}

bool entries_add_override(json_t *entries, const char *text, struct error *error)
{
    char origin[2 * NAME_SIZE_MAX];
    snprintf(origin, sizeof(origin), "--set %s", text);
    char *copy = strdup(text);
    bool ok = copy ? add_override(entries, copy, origin, error) : error_no_memory(error);
    free(copy);
    return ok || error_prefix(error, "%s", origin);
}

bool entries_add_variables(json_t *entries, struct error *error)
{
    for (const struct key *key = keys; key < keys + key_count; key++) {
        for (size_t i = ARRAY_SIZE(key->variables); i-- > 0;) {
            const char *value = key->variables[i] ? getenv(key->variables[i]) : NULL;
            if (!value || !*value)
                continue;
            struct config_entry entry = {value, key->variables[i], NULL};
            if (!add_section(entries, key->section, error) ||
                !entries_set(entries, key->section, key->name, entry, error))
                return false;
        }
    }
    return true;
}
