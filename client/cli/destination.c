#include "client/cli/destination.h"

#include "client/cli/progress.h"
#include "client/cli/session.h"

#include <signal.h>
#include <strings.h>

const struct flag output_flag = {"output", "FILE", "where it goes; `-` is standard output", 'o'};
const struct flag format_flag = {"format", "FORMAT",
                                 "npy, safetensors, shards or raw; default: by FILE", 0};

static struct destination *volatile open_destination;
static volatile sig_atomic_t deferred_signal;

static bool has_deferred_signal(void *context)
{
    (void)context;
    return deferred_signal != 0;
}

static bool parse_format(const char *name, tensord_format *format, struct error *error)
{
    static const char *const names[] = {
        [TENSORD_FORMAT_NPY] = "npy",
        [TENSORD_FORMAT_SAFETENSORS] = "safetensors",
        [TENSORD_FORMAT_SHARDS] = "shards",
        [TENSORD_FORMAT_RAW] = "raw",
    };
    for (*format = TENSORD_FORMAT_NPY; *format < ARRAY_SIZE(names); (*format)++)
        if (strcasecmp(name + (name[0] == '.'), names[*format]) == 0)
            return true;
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "unknown format \"%.100s\"; there are npy, safetensors, shards and raw", name);
}

bool destination_parse(struct destination *destination, const struct invocation *call,
                       struct error *error)
{
    struct tensord_file_options *options = &destination->options;
    *options = *TENSORD_OPTIONS(file, .path = flag_value(call, &output_flag),
                                .on_progress = progress_of_file, .context = "writing",
                                .on_warning = progress_warn);
    if (!options->path || !*options->path)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "get needs -o FILE, or `-o -` for standard output");
    options->should_stop = has_deferred_signal;
    const char *format = flag_value(call, &format_flag);
    if (format && !parse_format(format, &options->format, error))
        return false;
    if (strcmp(options->path, "-") == 0 &&
        (flag_is_set(call, &json_flag) || options->format == TENSORD_FORMAT_SHARDS))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "`-o -` cannot be used with --json or --format shards");
    return true;
}

static void on_signal(int number)
{
    if (open_destination && open_destination->defers_signals && !deferred_signal) {
        deferred_signal = number;
        return;
    }
    if (open_destination)
        tensord_output_abandon(open_destination->output);
    signal(number, SIG_DFL);
    raise(number);
}

static void catch_signals(void)
{
    static const int endings[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU};
    const struct sigaction action = {.sa_handler = on_signal};
    for (size_t i = 0; i < ARRAY_SIZE(endings); i++) {
        struct sigaction before;
        if (sigaction(endings[i], NULL, &before) == 0 && before.sa_handler == SIG_DFL)
            sigaction(endings[i], &action, NULL);
    }
    signal(SIGPIPE, SIG_IGN);
}

bool destination_open(struct destination *destination, struct error *error)
{
    open_destination = destination;
    catch_signals();
    tensord_error *failure;
    if (tensord_output_open(&destination->options, &destination->output, &failure) == TENSORD_OK)
        return true;
    open_destination = NULL;
    return adopt_failure(failure, error);
}

void destination_close(struct destination *destination)
{
    /* So that no signal ends the program between forgetting the output and removing it. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    open_destination = NULL;
    tensord_output_free(destination->output);
    destination->output = NULL;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void destination_raise_deferred_signal(void)
{
    if (deferred_signal)
        raise(deferred_signal);
}
