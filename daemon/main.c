/* The process around the daemon: its command line, limits, signals and exit code. */
#include "common/text.h"
#include "daemon/config/key_file.h"
#include "daemon/config/options.h"
#include "daemon/daemon.h"
#include "daemon/reload.h"
#include "daemon/report/log.h"
#include "daemon/report/metrics.h"
#include "daemon/socket_folder.h"
#include "daemon/systemd.h"
#include "daemon/upgrade/take_over.h"
#include "daemon/upgrade/upgrade.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/thread.h>
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#define EXIT_USAGE 2

static const int handled_signals[] = {SIGTERM, SIGINT, SIGHUP};

struct process {
    struct program program;
    struct take_over *take_over; /* NULL unless this program replaces another */
    struct upgrade upgrade;
    struct reload reload;
    struct settings *settings;
    struct event_base *base;
    struct event *signals[ARRAY_SIZE(handled_signals)];
    struct event *heartbeat;
    struct daemon *daemon;
    struct metrics *metrics;
};

static void complain(const char *kind, const struct error *error)
{
    fprintf(stderr, "tensord: %s", kind);
    text_print_escaped(stderr, bytes_of_string(error->message));
    fputc('\n', stderr);
}

static void on_signal(evutil_socket_t number, short what, void *argument)
{
    (void)what;
    struct process *process = argument;
    if (number != SIGHUP) {
        process->reload.is_stopping = true;
        systemd_notify_stopping(daemon_context(process->daemon));
        daemon_stop(process->daemon);
    } else {
        reload_start(&process->reload);
    }
}

static void on_libevent_message(int severity, const char *message)
{
    log_message(severity >= EVENT_LOG_WARN ? LEVEL_WARNING : LEVEL_DEBUG, "libevent: %s", message);
}

static void raise_soft_limit(int resource)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(resource, &limit);
    }
}

/* Otherwise a client's socket could become descriptor 2, and be sent the log. */
static void fill_standard_descriptors(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
            return;
}

static bool make_loop(struct process *process, struct error *error)
{
    event_set_log_callback(on_libevent_message);
    struct event_config *config = evthread_use_pthreads() == 0 ? event_config_new() : NULL;
    if (config) {
        event_config_set_flag(config, EVENT_BASE_FLAG_IGNORE_ENV);
        process->base = event_base_new_with_config(config);
        event_config_free(config);
    }
    bool ok = process->base;
    sigemptyset(&process->upgrade.signals);
    for (size_t i = 0; ok && i < ARRAY_SIZE(handled_signals); i++) {
        sigaddset(&process->upgrade.signals, handled_signals[i]);
        process->signals[i] = evsignal_new(process->base, handled_signals[i], on_signal, process);
        ok = process->signals[i] && event_add(process->signals[i], NULL) == 0;
    }
    return ok || error_set_errno(error, errno, "cannot make the event loop");
}

static json_t *describe(void *daemon)
{
    return daemon_status(daemon);
}

static bool start(struct process *process, int socket_fd, struct error *error)
{
    struct take_over *take_over = process->take_over;
    bool is_check = take_over && take_over->is_check;
    if (!make_loop(process, error) ||
        (!is_check && !socket_folder_prepare(process->settings, error)))
        return false;
    struct daemon *daemon = process->daemon =
        take_over ? take_over_daemon(take_over, process->base, process->settings, error)
                  : daemon_new(process->base, process->settings, socket_fd, error);
    if (!daemon)
        return false;
    int metrics_fd = take_over ? take_over->process->metrics_fd : -1;
    if (process->settings->metrics &&
        !(process->metrics =
              metrics_new(daemon_context(daemon), metrics_fd, describe, daemon, error)))
        return false;
    process->reload.daemon = process->upgrade.daemon = daemon;
    process->upgrade.program = &process->program;
    process->upgrade.metrics_fd = process->metrics ? metrics_listener_fd(process->metrics) : -1;
    daemon_allow_upgrade(daemon, &process->upgrade);
    /* An upgrade blocks them until the new program has its handlers. */
    pthread_sigmask(SIG_UNBLOCK, &process->upgrade.signals, NULL);
    return systemd_start_heartbeat(daemon_context(daemon), &process->heartbeat, error);
}

static void announce(struct process *process)
{
    json_t *status = daemon_status(process->daemon);
    const char *address = json_string_value(json_object_get(status, "address"));
    log_info("ready: tensord " TENSORD_VERSION " as %s, socket %s, address %s%s%s",
             process->settings->name, process->settings->socket,
             address ? address : process->settings->listen, process->metrics ? ", metrics " : "",
             process->metrics ? metrics_address(process->metrics) : "");
    json_decref(status);
    systemd_notify_ready(daemon_context(process->daemon));
    if (process->take_over)
        take_over_announce(process->take_over, process->daemon, process->program.path);
}

static void tear_down(struct process *process)
{
    process->reload.is_stopping = true;
    metrics_free(process->metrics);
    if (process->heartbeat)
        event_free(process->heartbeat);
    /* A late signal must not kill a process that is about to exit cleanly. */
    for (size_t i = 0; i < ARRAY_SIZE(handled_signals); i++) {
        if (process->signals[i])
            event_free(process->signals[i]);
        signal(handled_signals[i], SIG_IGN);
    }
    daemon_free(process->daemon);
    socket_folder_clean(process->settings);
    if (process->base)
        event_base_free(process->base);
    libevent_global_shutdown();
}

static bool blames_the_settings(enum status status)
{
    return status == STATUS_INVALID_ARGUMENT || status == STATUS_NOT_FOUND ||
           status == STATUS_PERMISSION_DENIED;
}

/* It exits without a teardown, which would end the connections of the daemon that asked. */
__attribute__((noreturn)) static void check_take_over(struct process *process)
{
    struct error error;
    log_configure(LEVEL_ERROR, FORMAT_TEXT);
    bool is_good = start(process, -1, &error);
    if (is_good)
        fputs(TAKE_OVER_PROOF "\n", stderr);
    else
        complain("", &error);
    _exit(is_good ? EXIT_SUCCESS : EXIT_FAILURE);
}

static int serve(struct process *process, int socket_fd)
{
    signal(SIGPIPE, SIG_IGN);
    /* Otherwise malloc merges a million small freed blocks in one call, and stalls the loop. */
    mallopt(M_MXFAST, 0);
    raise_soft_limit(RLIMIT_MEMLOCK);
    raise_soft_limit(RLIMIT_NOFILE);
    log_configure(process->settings->log_level, process->settings->log_format);
    config_log_ignored(process->settings);

    struct error error;
    int code = EXIT_SUCCESS;
    if (start(process, socket_fd, &error)) {
        announce(process);
        if (!daemon_run(process->daemon))
            code = EXIT_FAILURE;
    } else {
        log_error("cannot start: %s", error.message);
        code = blames_the_settings(error.status) ? EXIT_USAGE : EXIT_FAILURE;
        if (process->take_over) {
            log_flush();
            _exit(EXIT_FAILURE);
        }
    }
    tear_down(process);
    log_flush();
    return code;
}

/* A bad key is only a warning: files are often checked on another host, or by another user. */
static void check(const struct settings *settings, bool quiet)
{
    struct cluster_keys keys;
    struct error error;
    const char *path = settings->key_file;
    bool is_made_later = !path || (settings->key_file_is_default && access(path, F_OK) < 0);
    if (!is_made_later && !key_file_read(path, settings->key_original, &keys, &error))
        complain("warning: ", &error);
    config_log_ignored(settings);
    log_flush();
    explicit_bzero(&keys, sizeof(keys));
    if (!quiet)
        config_print(stdout, settings);
}

static int check_key(const char *path)
{
    struct cluster_keys keys;
    struct error error;
    bool is_good = cluster_keys_read(path, &keys, &error);
    explicit_bzero(&keys, sizeof(keys));
    if (!is_good)
        complain("", &error);
    return is_good ? EXIT_SUCCESS : EXIT_USAGE;
}

static int run(struct process *process, const struct options *options)
{
    struct config_source source = options->source;
    struct settings settings;
    struct socket_path given;
    struct error error;
    int socket_fd;
    bool ok = systemd_take_socket(&socket_fd, &given, &error);
    source.given_socket = socket_fd >= 0 ? given.text : NULL;
    struct take_over *take_over = process->take_over;
    if (!ok || !(take_over ? take_over_load_settings(take_over, &source, &settings, &error)
                           : config_load(&source, &settings, &error))) {
        complain("", &error);
        return EXIT_USAGE;
    }
    process->reload.source = &source;
    process->settings = &settings;
    int code = EXIT_SUCCESS;
    if (options->action == ACTION_CHECK)
        check(&settings, options->quiet);
    else if (take_over && take_over->is_check)
        check_take_over(process);
    else
        code = serve(process, socket_fd);
    config_free(&settings);
    return code;
}

int main(int argc, char **argv)
{
    fill_standard_descriptors();
    struct take_over take_over;
    struct process process = {0};
    if (take_over_is_asked(&take_over, &argc, &argv))
        process.take_over = &take_over;
    program_init(&process.program, argv);
    struct options options;
    struct error error;
    int code = EXIT_SUCCESS;
    if (!options_parse(argc, argv, &options, &error)) {
        complain("", &error);
        code = EXIT_USAGE;
    } else if (options.action == ACTION_HELP) {
        fputs(options_help, stdout);
    } else if (options.action == ACTION_VERSION) {
        puts("tensord " TENSORD_VERSION);
    } else if (options.action == ACTION_CHECK_KEY) {
        code = check_key(options.key_to_check);
    } else if (options.action == ACTION_KEYS) {
        config_print_keys(stdout);
    } else {
        code = run(&process, &options);
    }
    options_free(&options);
    if (process.take_over)
        take_over_free(&take_over);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        perror("tensord: cannot write the output");
        code = EXIT_FAILURE;
    }
    return code;
}
