/* How a tensorctl command is declared. main.c lists the commands; parsing, --help and the
 * reporting of errors follow from the declaration. */
#pragma once

#include "common/error.h"

#define COMMAND_ARGUMENTS_MAX 3

enum exit_code {
    EXIT_DONE,
    EXIT_FAILED, /* the operation failed, and the status is named */
    EXIT_USAGE,
};

struct flag {
    const char *name;  /* without the dashes */
    const char *value; /* what --help calls its value; NULL for a switch */
    const char *help;
    char letter; /* a short form, or 0 */
};

/* The flags of a command, as in `.flags = FLAGS(&json_flag)`. */
#define FLAGS(...) ((const struct flag *const[]){__VA_ARGS__, NULL})

extern const struct flag json_flag;
extern const struct flag socket_flag; /* every command takes it, and --help */

struct given_flag {
    const struct flag *flag;
    const char *value;
};

/* A parsed command line. Its strings are argv's. */
struct invocation {
    const struct command *command;
    const char *arguments[COMMAND_ARGUMENTS_MAX]; /* NULL for those left out */
    size_t argument_count;
    struct given_flag *given; /* in their order, repeats included */
    size_t given_count;
};

struct command {
    const char *name;
    const char *arguments; /* for --help, as "MODEL [HANDLE]" */
    size_t least_arguments;
    size_t most_arguments;
    const char *summary; /* one line */
    const char *details; /* more for --help, in lines that end in a newline; or NULL */
    const struct flag *const *flags;

    /* Results go to stdout. Unless it returns EXIT_DONE it fills `error`, which main prints. */
    enum exit_code (*run)(const struct invocation *call, struct error *error);
};

/* The flag's value: "" for a switch, and NULL if it was not given. Of several the last one
 * counts, so that a wrapper's defaults can be overridden. */
const char *flag_value(const struct invocation *call, const struct flag *flag);

/* For a flag that may be repeated: its next value from *position on, which starts at 0; or NULL. */
const char *flag_next_value(const struct invocation *call, const struct flag *flag,
                            size_t *position);

static inline bool flag_is_set(const struct invocation *call, const struct flag *flag)
{
    return flag_value(call, flag) != NULL;
}

static inline enum exit_code exit_code_of(bool succeeded)
{
    return succeeded ? EXIT_DONE : EXIT_FAILED;
}

/* Fills `error` and returns EXIT_USAGE. */
PRINTF_LIKE(2) enum exit_code usage_error(struct error *error, const char *format, ...);

/* A decimal number within the bounds. `what` names it in the message, as "--step" or "HANDLE". */
bool parse_integer(const char *text, const char *what, int64_t least, int64_t most, int64_t *value,
                   struct error *error);

/* Each leaves the value alone if the flag was not given. A duration is above 0; `5`, `500ms`. */
bool flag_integer(const struct invocation *call, const struct flag *flag, int64_t least,
                  int64_t most, int64_t *value, struct error *error);
bool flag_duration(const struct invocation *call, const struct flag *flag, int64_t *value,
                   struct error *error);

/* Fails if both were given. */
bool flags_exclude(const struct invocation *call, const struct flag *one, const struct flag *other,
                   struct error *error);

/* Fails if `dependent` was given without `needed`. */
bool flag_needs(const struct invocation *call, const struct flag *dependent,
                const struct flag *needed, struct error *error);

/* Fails if `flag` was given with any of `others`, which come from FLAGS. */
bool flag_excludes_all(const struct invocation *call, const struct flag *flag,
                       const struct flag *const *others, struct error *error);

/* The words between commas, without the spaces around them. Start with zeros. */
struct word_list {
    const char **words;
    size_t count;
    char *storage;
};

/* Release the list whatever the result. It has at least one word, which may be empty. */
bool word_list_split(struct word_list *list, const char *text, struct error *error);
void word_list_release(struct word_list *list);
