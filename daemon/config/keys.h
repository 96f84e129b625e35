/* The one table of keys. Parsing, defaults, printing and reloading all follow from it. */
#pragma once

#include "common/error.h"
#include "daemon/settings.h"

#include <stdio.h>

#define NAME_SIZE_MAX 255

enum key_type {
    KEY_TEXT,     /* char *, NULL when empty */
    KEY_PATH,     /* the same, and anchored to the file that names it */
    KEY_ADDRESS,  /* the same, holding host[:port] */
    KEY_LIST,     /* struct string_list */
    KEY_FLAG,     /* bool */
    KEY_CHOICE,   /* an enum, in the order of `choices` */
    KEY_COUNT,    /* int64_t */
    KEY_MTU,      /* int64_t, a power of two */
    KEY_MODE,     /* int64_t, octal */
    KEY_SIZE,     /* uint64_t */
    KEY_DURATION, /* int64_t */
};

/* A key with this default also takes it as a value. It is stored as NULL, as SETTING_AUTO, or as a
 * size of 0. Only a key whose default is "" may be left empty. */
#define KEY_AUTO "auto"

struct key {
    const char *section;
    const char *name;
    size_t offset; /* in struct settings */
    enum key_type type;
    const char *initial; /* the default, as it would be typed */
    bool reloads;
    const char *help;
    int64_t min, max;           /* of a number; a max of 0 means none */
    const char *const *choices; /* ends with NULL */
    const char *variables[2];   /* TensorFlow's names for it; the first outranks the second */
};

extern const struct key keys[];
extern const size_t key_count;

/* Stores the value of `text` in the key's field, which must hold nothing yet. */
bool key_parse(const struct key *key, const char *text, struct settings *settings,
               struct error *error);

/* Writes the value as a file would have it. */
void key_print(FILE *stream, const struct key *key, const struct settings *settings);
void value_print(FILE *stream, const char *text);

bool key_is_equal(const struct key *key, const struct settings *a, const struct settings *b);

/* Fails only without memory. */
bool key_copy(const struct key *key, struct settings *to, const struct settings *from);

void key_clear(const struct key *key, struct settings *settings);

/* Items are separated by commas, and outside quotes also by spaces. */
bool string_list_parse(const char *text, struct string_list *list, struct error *error);
PRINTF_LIKE(3)
bool string_list_add(struct string_list *list, struct error *error, const char *format, ...);
void string_list_print(FILE *stream, const struct string_list *list);
void string_list_clear(struct string_list *list);
