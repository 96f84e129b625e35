#include "tests/unit/client/running_daemon.h"

#include <fcntl.h>
#include <ftw.h>
#include <jansson.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

struct running_daemon home;
tensord_client *writer;
tensord_client *reader;
tensord_error *failure;

/* Beside the last folder called "tests" in this program's own path. */
static const char *built_daemon(void)
{
    static char path[PATH_MAX + sizeof("/tensord")];
    char *end = path + MAX(readlink("/proc/self/exe", path, PATH_MAX), 0);
    while (end > path && strncmp(end, "/tests/", strlen("/tests/")) != 0)
        end--;
    strcpy(end, "/tensord");
    return path;
}

static void become_daemon(const struct running_daemon *daemon, const char *setting)
{
    const char *program = getenv("TENSORD_PROGRAM") ?: built_daemon();
    char log[128];
    snprintf(log, sizeof(log), "%s/log", daemon->folder);
    dup2(open(log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600), STDERR_FILENO);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setenv("HOME", home.folder, true);
    unsetenv("XDG_CONFIG_HOME");
    setenv("TSAN_OPTIONS", "atexit_sleep_ms=0", false); /* or each test waits a second more */
    char socket[128];
    snprintf(socket, sizeof(socket), "daemon.socket=%s", daemon->socket);
    execl(program, "tensord", "--config", "/dev/null", "--set", socket, "--set",
          "daemon.listen=127.0.0.1:0", "--set", "daemon.transport=tcp", setting ? "--set" : NULL,
          setting, NULL);
    _exit(EXIT_FAILURE);
}

void daemon_start(struct running_daemon *daemon, const char *setting)
{
    if (!*daemon->folder) {
        ck_assert_ptr_nonnull(mkdtemp(strcpy(daemon->folder, "/tmp/tensord-test-XXXXXX")));
        snprintf(daemon->socket, sizeof(daemon->socket), "%s/socket", daemon->folder);
    }
    daemon->pid = fork();
    if (daemon->pid == 0)
        become_daemon(daemon, setting);
    ck_assert_int_gt(daemon->pid, 0);

    tensord_client *probe;
    while (tensord_connect(TENSORD_OPTIONS(connect, .socket = daemon->socket), &probe, NULL)) {
        ck_assert_msg(waitpid(daemon->pid, NULL, WNOHANG) == 0, "tensord did not start: see %s/log",
                      daemon->folder);
        usleep(2000);
    }
    tensord_close(probe);
}

void daemon_end(struct running_daemon *daemon, int signal)
{
    int status;
    ck_assert_int_gt(daemon->pid, 0);
    kill(daemon->pid, signal);
    ck_assert_int_eq(waitpid(daemon->pid, &status, 0), daemon->pid);
    daemon->pid = 0;
    ck_assert_msg(signal == SIGKILL || status == 0, "tensord ended with status %#x: see %s/log",
                  status, daemon->folder);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

void daemon_remove(struct running_daemon *daemon)
{
    if (daemon->pid)
        daemon_end(daemon, SIGTERM);
    nftw(daemon->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    *daemon = (struct running_daemon){0};
}

void daemon_freeze(const struct running_daemon *daemon)
{
    kill(daemon->pid, SIGSTOP);
    ck_assert_int_eq(waitpid(daemon->pid, NULL, WUNTRACED), daemon->pid);
}

tensord_client *daemon_connect(const struct running_daemon *daemon)
{
    tensord_client *client;
    assert_ok(
        tensord_connect(TENSORD_OPTIONS(connect, .socket = daemon->socket), &client, &failure));
    return client;
}

static void set_up(void)
{
    daemon_start(&home, NULL);
    writer = daemon_connect(&home);
    reader = daemon_connect(&home);
}

static void tear_down(void)
{
    tensord_close(writer);
    tensord_close(reader);
    tensord_error_free(failure);
    writer = reader = NULL;
    failure = NULL;
    daemon_remove(&home);
}

void use_daemon(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
}

void expect(tensord_status status, tensord_status expected, const char *phrase, const char *file,
            int line)
{
    const char *message = status ? tensord_error_message(failure) : "";
    const char *report = status ? tensord_error_report(failure) : "";
    if (status != expected || (!strstr(message, phrase) && !strstr(report, phrase)))
        ck_abort_msg("%s:%d: wanted %s \"%s\", got %s \"%s\"\n%.1500s", file, line,
                     tensord_status_name(expected), phrase, tensord_status_name(status), message,
                     report);
    if (status) {
        ck_assert_int_eq(tensord_error_status(failure), status);
        tensord_error_free(failure);
        failure = NULL;
    }
}

tensord_status outcome(tensord_op *op)
{
    if (tensord_wait(op, PATIENCE) != TENSORD_READY)
        ck_abort_msg("the operation did not end");
    return tensord_op_status(op, &failure);
}

tensord_release wait_for_release(tensord_op *op)
{
    ck_assert_int_eq(tensord_wait_released(op, PATIENCE), TENSORD_READY);
    return tensord_op_release(op);
}

void synchronise(tensord_client *client)
{
    assert_ok(tensord_query(client, TENSORD_OPTIONS(query, .topic = "waits"), NULL, &failure));
}

size_t count_keys(tensord_client *client)
{
    tensord_op *op;
    assert_ok(tensord_query(client, TENSORD_OPTIONS(query, .topic = "list"), &op, &failure));
    json_t *page = json_loads(tensord_op_result(op)->json, 0, NULL);
    size_t count = 0;
    size_t position;
    json_t *key;
    ck_assert(json_is_array(json_object_get(page, "tensors")));
    json_array_foreach (json_object_get(page, "tensors"), position, key)
        count += strcmp(json_string_value(json_object_get(key, "state")), "published") == 0;
    json_decref(page);
    tensord_op_free(op);
    return count;
}

void wait_until_empty(tensord_client *client)
{
    for (int64_t deadline = monotonic_now() + PATIENCE / 3; count_keys(client); usleep(5000))
        ck_assert_msg(monotonic_now() < deadline, "%zu tensors stay", count_keys(client));
}

tensord_block *pattern_block(tensord_client *client, size_t size, uint64_t seed)
{
    tensord_block *block;
    assert_ok(tensord_alloc(client, size, &block, &failure));
    fill_pattern(tensord_block_data(block), size, seed);
    return block;
}

void publish_pattern(const char *name, int64_t step, size_t size, uint64_t seed)
{
    void *data = fill_pattern(malloc(size + 1), size, seed);
    assert_ok(PUBLISH(NULL, .name = name, .step = step, BYTES(data, size)));
    free(data);
}

void assert_pattern(tensord_op *op, size_t size, uint64_t seed)
{
    assert_ok(outcome(op));
    const struct tensord_result *result = tensord_op_result(op);
    if (result->received != size || !has_pattern(result->tensor->data, size, seed))
        ck_abort_msg("wanted %zu bytes of pattern %d, and got %zu others", size, (int)seed,
                     (size_t)result->received);
    tensord_op_free(op);
}

struct tensord_memory_info memory_of(tensord_client *client)
{
    struct tensord_memory_info info;
    tensord_memory_info(client, &info);
    return info;
}
