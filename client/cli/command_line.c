/* Parses by hand, because getopt_long takes "-1" for a flag, and accepts abbreviations that any new
 * flag may break. */
#include "client/cli/command_line.h"

#include "common/text.h"

#include <ctype.h>
#include <stdlib.h>

#define SUGGESTION_DISTANCE 2

const struct flag help_flag = {"help", NULL, "print this help", 'h'};
const struct flag version_flag = {"version", NULL, "print the version", 0};

static const struct flag *const global_flags[] = {&socket_flag, &help_flag, &version_flag, NULL};

/* "--name", "--name=value", "-x" or "-xvalue", taken apart. */
struct flag_word {
    struct bytes spelling; /* with its dashes */
    const char *value;     /* NULL if it has none of its own */
};

struct suggestion {
    struct bytes typed;
    const char *name;
    unsigned distance;
};

static void consider(struct suggestion *nearest, const char *name)
{
    struct bytes candidate = bytes_of_string(name);
    unsigned distance = nearest->typed.size > 1 && bytes_start_with(candidate, nearest->typed)
                            ? 1
                            : text_distance(nearest->typed, candidate, SUGGESTION_DISTANCE);
    if (distance <= SUGGESTION_DISTANCE && (!nearest->name || distance < nearest->distance)) {
        nearest->name = name;
        nearest->distance = distance;
    }
}

static bool is_flag(const char *word)
{
    return word[0] == '-' && word[1] != '\0' && !isdigit((unsigned char)word[1]);
}

static struct flag_word split_flag(const char *word)
{
    bool is_long = word[1] == '-';
    size_t size = is_long ? strcspn(word, "=") : 2;
    const char *rest = word + size;
    return (struct flag_word){{(const uint8_t *)word, size}, *rest ? rest + (*rest == '=') : NULL};
}

static struct bytes long_name(struct flag_word word)
{
    return (struct bytes){word.spelling.data + 2, word.spelling.size - 2};
}

static const struct flag *find_flag(const struct flag *const *flags, struct flag_word word)
{
    for (; flags && *flags; flags++)
        if (word.spelling.data[1] == '-'
                ? bytes_equal(long_name(word), bytes_of_string((*flags)->name))
                : (char)word.spelling.data[1] == (*flags)->letter)
            return *flags;
    return NULL;
}

static bool refuse_flag(const struct command *command, struct flag_word word, struct error *error)
{
    struct suggestion nearest = {.typed = long_name(word)};
    const struct flag *const *lists[] = {command ? command->flags : NULL, global_flags};
    for (size_t i = 0; nearest.typed.size > 0 && i < ARRAY_SIZE(lists); i++)
        for (const struct flag *const *flag = lists[i]; flag && *flag; flag++)
            consider(&nearest, (*flag)->name);
    if (nearest.name)
        return error_set(error, STATUS_INVALID_ARGUMENT, "unknown option %.*s; did you mean --%s?",
                         BYTES_FORMAT(word.spelling), nearest.name);
    return error_set(error, STATUS_INVALID_ARGUMENT, "unknown option %.*s; see --help",
                     BYTES_FORMAT(word.spelling));
}

/* The position of the first word that is neither a flag nor a flag's value, or argc. Flags of the
 * same name take a value in every command or in none. */
static int find_command_word(const struct command *const *commands, int argc, char *const *argv)
{
    int at = 1;
    for (; at < argc && is_flag(argv[at]); at++) {
        struct flag_word word = split_flag(argv[at]);
        const struct flag *flag = find_flag(global_flags, word);
        for (size_t i = 0; !flag && commands[i]; i++)
            flag = find_flag(commands[i]->flags, word);
        at += flag && flag->value && !word.value;
    }
    return MIN(at, argc);
}

static const struct command *find_command(const struct command *const *commands, const char *name,
                                          struct error *error)
{
    struct suggestion nearest = {.typed = bytes_of_string(name)};
    for (; *commands; commands++) {
        if (strcmp((*commands)->name, name) == 0)
            return *commands;
        consider(&nearest, (*commands)->name);
    }
    if (nearest.name)
        error_set(error, STATUS_INVALID_ARGUMENT, "unknown command \"%s\"; did you mean %s?", name,
                  nearest.name);
    else
        error_set(error, STATUS_INVALID_ARGUMENT, "unknown command \"%.100s\"; see --help", name);
    return NULL;
}

/* Moves `*at` on if the next word is the flag's value. argv ends with NULL. */
static bool take_flag(struct invocation *call, char *const *argv, int *at, struct error *error)
{
    struct flag_word word = split_flag(argv[*at]);
    const struct flag *flag = find_flag(global_flags, word);
    if (!flag && call->command)
        flag = find_flag(call->command->flags, word);
    if (!flag)
        return refuse_flag(call->command, word, error);

    if (!flag->value && word.value)
        return error_set(error, STATUS_INVALID_ARGUMENT, "--%s takes no value", flag->name);
    const char *value = !flag->value ? "" : word.value ? word.value : argv[++*at];
    if (!value)
        return error_set(error, STATUS_INVALID_ARGUMENT, "%.*s needs its %s",
                         BYTES_FORMAT(word.spelling), flag->value);

    call->given[call->given_count++] = (struct given_flag){flag, value};
    return true;
}

static bool check_arguments(const struct invocation *call, const char *extra, struct error *error)
{
    const struct command *command = call->command;
    if (flag_is_set(call, &help_flag) || flag_is_set(call, &version_flag))
        return true;
    if (!command)
        return error_set(error, STATUS_INVALID_ARGUMENT, "no command given; see --help");
    if (extra)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "unexpected argument \"%.100s\"; %s takes %s", extra, command->name,
                         command->most_arguments ? command->arguments : "none");
    if (call->argument_count < command->least_arguments)
        return error_set(error, STATUS_INVALID_ARGUMENT, "missing argument; %s takes %s",
                         command->name, command->arguments);
    return true;
}

bool command_line_parse(const struct command *const *commands, int argc, char *const *argv,
                        struct invocation *call, struct error *error)
{
    *call = (struct invocation){.given = calloc((size_t)argc + 1, sizeof(*call->given))};
    if (!call->given)
        return error_no_memory(error);
    int command_at = find_command_word(commands, argc, argv);
    if (command_at < argc && strcmp(argv[command_at], "help") == 0) {
        call->given[call->given_count++] = (struct given_flag){&help_flag, ""};
        const char *topic = argv[command_at + 1];
        return !topic || is_flag(topic) || (call->command = find_command(commands, topic, error));
    }
    if (command_at < argc && !(call->command = find_command(commands, argv[command_at], error)))
        return false;

    const char *extra = NULL;
    bool takes_flags = true;
    for (int at = 1; at < argc; at++) {
        if (at == command_at)
            continue;
        if (takes_flags && strcmp(argv[at], "--") == 0) {
            takes_flags = false;
        } else if (takes_flags && is_flag(argv[at])) {
            if (!take_flag(call, argv, &at, error))
                return false;
        } else if (call->command && call->argument_count < call->command->most_arguments) {
            call->arguments[call->argument_count++] = argv[at];
        } else if (!extra) {
            extra = argv[at];
        }
    }
    return check_arguments(call, extra, error);
}

static void print_flag(const struct flag *flag)
{
    char letter[] = {'-', flag->letter, ',', ' ', '\0'};
    char spelling[64];
    snprintf(spelling, sizeof(spelling), "%s--%s %s", flag->letter ? letter : "", flag->name,
             flag->value ? flag->value : "");
    printf("  %-22s %s\n", spelling, flag->help);
}

void print_overview(const struct command *const *commands)
{
    puts("Usage: tensorctl [--socket PATH] COMMAND [ARGUMENT]... [OPTION]...\n"
         "Moves tensors between hosts through tensord, and shows what the daemon is doing.\n"
         "\nCommands:");
    for (; *commands; commands++)
        printf("  %-10s %s\n", (*commands)->name, (*commands)->summary);
    puts("\nOptions:");
    for (const struct flag *const *flag = global_flags; *flag; flag++)
        print_flag(*flag);
    puts("\nA PEER is a name from [peers], host[:port], [v6]:port or local.\n"
         "Exit codes: 0 done, 1 the operation failed, 2 bad usage or configuration.\n"
         "`tensorctl COMMAND --help` says more.");
}

void print_command_help(const struct command *command)
{
    printf("Usage: tensorctl %s %s%s[OPTION]...\n%s\n", command->name,
           command->most_arguments ? command->arguments : "", command->most_arguments ? " " : "",
           command->summary);
    if (command->details)
        printf("\n%s", command->details);
    puts("\nOptions:");
    for (const struct flag *const *flag = command->flags; flag && *flag; flag++)
        print_flag(*flag);
    print_flag(&socket_flag);
    print_flag(&help_flag);
}
