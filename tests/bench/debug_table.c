/* debug_table TENSORD: what call stacks cost, against a private daemon. It shows a transfer with a
 * shallow and a deep call site, the loading of 100,000 handles while transfers go on, and a storm.
 */
#include "client/lib/tensord.h"
#include "common/callstack/writer.h"

#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include <zip.h>

#define HANDLES 100000
#define DEPTH 8
#define DEEP_FRAMES 200
#define ROUNDS 2000
#define LOADS 5
#define STORM 100000
#define STORM_WINDOW 1000

static char folder[] = "/tmp/tensord-bench-XXXXXX";
static pid_t daemon_pid;

static void check(bool holds, const char *what)
{
    if (!holds)
        errx(EXIT_FAILURE, "cannot %s", what);
}

static void stop_daemon(void)
{
    if (daemon_pid && kill(daemon_pid, SIGTERM) == 0)
        waitpid(daemon_pid, NULL, 0);
    unlink("key");
    unlink("model.ptl");
    unlink("socket.lock");
    rmdir(folder);
}

static void start_daemon(const char *path)
{
    char *program = realpath(path, NULL);
    check(program && mkdtemp(folder) && chdir(folder) == 0, "prepare a folder for the daemon");
    atexit(stop_daemon);
    int key = open("key", O_WRONLY | O_CREAT, 0600);
    dprintf(key, "%08x%056d\n", arc4random(), 0);
    close(key);

    char *argv[] = {program,
                    "--config=/dev/null",
                    "--set=daemon.socket=socket",
                    "--set=daemon.key_file=key",
                    "--set=daemon.listen=127.0.0.1:0",
                    "--set=daemon.transport=tcp",
                    "--set=daemon.log_level=error",
                    NULL};
    check(posix_spawn(&daemon_pid, program, NULL, NULL, argv, environ) == 0, "start the daemon");
    free(program);
}

static tensord_client *connect_client(void)
{
    tensord_client *client = NULL;
    for (int tries = 0;
         tensord_connect(TENSORD_OPTIONS(connect, .socket = "socket"), &client, NULL); tries++) {
        check(tries < 1000, "reach the daemon");
        usleep(10000);
    }
    return client;
}

static int64_t time_transfer(tensord_client *client, struct tensord_site site)
{
    uint64_t value = 0;
    int64_t start = monotonic_now();
    check(!tensord_publish(client,
                           TENSORD_OPTIONS(publish, .site = site, .name = "x",
                                           .dtype = TENSORD_INT64, .data = &value),
                           NULL, NULL) &&
              !tensord_receive(client, TENSORD_OPTIONS(receive, .site = site, .name = "x"), NULL,
                               NULL),
          "move a tensor");
    return monotonic_now() - start;
}

static int compare_times(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

static double median(int64_t *times, size_t count, int64_t unit)
{
    qsort(times, count, sizeof(*times), compare_times);
    size_t middle = count / 2;
    return (double)times[middle] / (double)unit;
}

static struct tensord_site site_of_depth(tensord_client *client, uint32_t depth)
{
    struct tensord_frame frames[DEEP_FRAMES];
    for (uint32_t i = 0; i < depth; i++)
        frames[i] = (struct tensord_frame){
            "model.py", "forward", "x = self.inner(x)", "Block", "inner", i + 1, 0, 0};
    struct tensord_site site;
    check(!tensord_intern_stack(client, frames, depth, &site, NULL), "register a stack");
    return site;
}

static void compare_sites(tensord_client *client, struct tensord_site in_archive)
{
    static int64_t times[3][ROUNDS];
    static const char *const names[] = {"1 frame", "200 frames", "a handle among 100,000"};
    struct tensord_site sites[] = {site_of_depth(client, 1), site_of_depth(client, DEEP_FRAMES),
                                   in_archive};
    for (size_t round = 0; round < ROUNDS; round++)
        for (size_t i = 0; i < ARRAY_SIZE(sites); i++)
            times[i][round] = time_transfer(client, sites[i]);
    for (size_t i = 0; i < ARRAY_SIZE(sites); i++)
        printf("publish and receive with %s: median %.1f us\n", names[i],
               median(times[i], ROUNDS, MICROSECOND));
}

/* Each handle has a line of its own, and each ten of them a chain of calls. */
static void add_handle(struct table_writer *writer, int handle)
{
    char instance[32];
    char text[80];
    snprintf(instance, sizeof(instance), "layers.%d", handle / 10);
    snprintf(text, sizeof(text), "        scores%d = torch.matmul(q, k.transpose(-2, -1))", handle);
    struct stack_frame frames[DEPTH];
    for (int i = 0; i < DEPTH; i++)
        frames[i] = (struct stack_frame){
            .module_class = bytes_of_string("Block"),
            .module_instance = bytes_of_string(instance),
            .function = bytes_of_string("forward"),
            .file = bytes_of_string("model.py"),
            .line = i + 1,
            .text = bytes_of_string(i == DEPTH - 1 ? text : "        x = self.inner(x)")};
    struct error error;
    check(table_writer_add(writer, handle, bytes_of_string("aten::matmul"), frames, DEPTH, &error),
          "add a handle");
}

static void add_record(zip_t *zip, const char *name, struct bytes content)
{
    check(zip_file_add(zip, name, zip_source_buffer(zip, content.data, content.size, 0), 0) >= 0,
          "add a record");
}

static int make_archive(void)
{
    struct table_writer *writer = table_writer_new();
    for (int handle = 0; handle < HANDLES; handle++)
        add_handle(writer, handle);
    struct bytes map;
    struct bytes ranges;
    struct error error;
    zip_t *zip = zip_open("model.ptl", ZIP_CREATE, NULL);
    check(zip && table_writer_finish(writer, &map, &ranges, &error), "finish the table");
    add_record(zip, "model/callstack_debug_map.pkl", map);
    add_record(zip, "model/code/model.py.debug_pkl", ranges);
    check(zip_close(zip) == 0, "write the archive");
    printf("%d handles, %d frames deep, in %.1f MiB of records\n", HANDLES, DEPTH,
           (double)(map.size + ranges.size) / MIB);
    table_writer_free(writer);
    return open("model.ptl", O_RDONLY);
}

struct traffic {
    tensord_client *client;
    atomic_bool stop;
    long count;
    int64_t slowest;
};

static void *keep_transferring(void *argument)
{
    struct traffic *traffic = argument;
    for (; !traffic->stop; traffic->count++) {
        int64_t time = time_transfer(traffic->client, (struct tensord_site){0});
        traffic->slowest = MAX(traffic->slowest, time);
    }
    return NULL;
}

/* Returns the table's number. */
static uint32_t time_loads(tensord_client *client, int archive)
{
    struct traffic traffic = {.client = connect_client()};
    time_transfer(traffic.client, (struct tensord_site){0});
    pthread_t thread;
    check(pthread_create(&thread, NULL, keep_transferring, &traffic) == 0, "start a thread");
    int64_t times[LOADS];
    uint32_t table = 0;
    for (size_t i = 0; i < LOADS; i++) {
        int64_t start = monotonic_now();
        check(!tensord_add_archive(client, archive, NULL, 0, &table, NULL), "load the archive");
        times[i] = monotonic_now() - start;
    }
    traffic.stop = true;
    pthread_join(thread, NULL);
    tensord_close(traffic.client);
    printf("loading them: median %.0f ms; the slowest of %ld transfers meanwhile: %.2f ms\n",
           median(times, LOADS, MILLISECOND), traffic.count, (double)traffic.slowest / MILLISECOND);
    return table;
}

static void time_storm(tensord_client *client, struct tensord_site site)
{
    struct tensord_fail_options *failure = TENSORD_OPTIONS(
        fail, .site = site, .name = "storm", .code = TENSORD_INTERNAL, .message = "as planned");
    check(!tensord_fail(client, failure, NULL, NULL), "fail a key");
    struct tensord_receive_options *receive = TENSORD_OPTIONS(
        receive, .flags = TENSORD_NOTIFY | TENSORD_MORE, .site = site, .name = "storm");
    int64_t start = monotonic_now();
    for (size_t started = 0, ended = 0; ended < STORM;) {
        for (; started < MIN(STORM, ended + STORM_WINDOW); started++)
            check(!tensord_receive(client, receive, NULL, NULL), "start a receive");
        struct tensord_event events[STORM_WINDOW];
        ended += tensord_poll(client, events, STORM_WINDOW, TENSORD_FOREVER);
    }
    printf("%d failed receives, each with its own report: %.1f us each\n", STORM,
           (double)(monotonic_now() - start) / STORM / MICROSECOND);
}

int main(int argc, char **argv)
{
    check(argc == 2, "run without the path of tensord");
    start_daemon(argv[1]);
    tensord_client *client = connect_client();
    int archive = make_archive();
    struct tensord_site site = {time_loads(client, archive), HANDLES - 1};
    close(archive);
    compare_sites(client, site);
    time_storm(client, site);
    tensord_close(client);
    return EXIT_SUCCESS;
}
