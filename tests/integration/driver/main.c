#include "tests/integration/driver/driver.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static json_t *connect_client(json_t *arguments, tensord_client **client)
{
    tensord_error *error = NULL;
    tensord_status status =
        tensord_connect(TENSORD_OPTIONS(connect, .socket = text_field(arguments, "socket"),
                                        .process = text_field(arguments, "process"),
                                        .space = text_field(arguments, "space"),
                                        .timeout_ns = number_field(arguments, "timeout")),
                        client, &error);
    json_t *answer = outcome(status, error);
    if (status) {
        *client = NULL;
        return answer;
    }
    struct tensord_daemon_info info;
    tensord_daemon_info(*client, &info);
    json_object_update_new(answer, json_pack("{ssss}", "address", info.address, "user", info.user));
    return answer;
}

static json_t *do_connect(struct driver *driver, json_t *arguments)
{
    return connect_client(arguments, &driver->client);
}

/* One more connection, which stays idle until this driver disconnects. */
static json_t *do_join(struct driver *driver, json_t *arguments)
{
    tensord_client *client = NULL;
    json_t *answer = connect_client(arguments, &client);
    handles_add(&driver->crowd, client);
    return answer;
}

static json_t *do_disconnect(struct driver *driver, json_t *arguments)
{
    (void)arguments;
    tensord_close(driver->client);
    driver->client = NULL;
    while (driver->ops.count)
        tensord_op_free(driver->ops.items[--driver->ops.count]);
    while (driver->buffers.count)
        buffer_free(driver->buffers.items[--driver->buffers.count]);
    while (driver->crowd.count)
        tensord_close(driver->crowd.items[--driver->crowd.count]);
    return json_object();
}

static json_t *do_trim(struct driver *driver, json_t *arguments)
{
    (void)arguments;
    tensord_trim(driver->client);
    return json_object();
}

static json_t *do_add_archive(struct driver *driver, json_t *arguments)
{
    int fd = open(text_field(arguments, "path"), O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        die("cannot open the archive");
    uint32_t table = 0;
    tensord_error *error = NULL;
    tensord_status status = tensord_add_archive(driver->client, fd, NULL, 0, &table, &error);
    close(fd);
    json_t *answer = outcome(status, error);
    json_object_set_new(answer, "table", json_integer(table));
    return answer;
}

/* The child holds every descriptor open until it is killed. */
static json_t *do_fork(struct driver *driver, json_t *arguments)
{
    (void)driver;
    (void)arguments;
    pid_t child = fork();
    if (child < 0)
        die("cannot fork");
    if (child > 0)
        return json_pack("{si}", "pid", child);
    for (;;)
        pause();
}

#define COMMAND(name)    \
    {                    \
#name, do_##name \
    }

static const struct {
    const char *name;
    command *run;
} commands[] = {
    COMMAND(connect), COMMAND(join),    COMMAND(disconnect),  COMMAND(trim),     COMMAND(fork),
    COMMAND(alloc),   COMMAND(fill),    COMMAND(check),       COMMAND(read),     COMMAND(punch),
    COMMAND(free),    COMMAND(publish), COMMAND(receive),     COMMAND(fail),     COMMAND(remove),
    COMMAND(promise), COMMAND(finish),  COMMAND(query),       COMMAND(wait),     COMMAND(wait_all),
    COMMAND(cancel),  COMMAND(forget),  COMMAND(add_archive), COMMAND(released), COMMAND(gather),
    COMMAND(pull),
};

static json_t *obey(struct driver *driver, json_t *arguments)
{
    const char *name = text_field(arguments, "do");
    for (size_t i = 0; name && i < ARRAY_SIZE(commands); i++) {
        if (strcmp(name, commands[i].name) == 0)
            return commands[i].run(driver, arguments);
    }
    die("no such command");
}

int main(void)
{
    struct driver driver = {0};
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        json_t *arguments = json_loads(line, 0, NULL);
        json_t *answer = obey(&driver, arguments);
        if (json_dumpf(answer, stdout, JSON_COMPACT) < 0 || puts("") < 0 || fflush(stdout) != 0)
            die("cannot answer");
        json_decref(answer);
        json_decref(arguments);
        while (driver.scratch.count)
            free(driver.scratch.items[--driver.scratch.count]);
    }
    json_decref(do_disconnect(&driver, NULL));
    free(driver.ops.items);
    free(driver.buffers.items);
    free(driver.crowd.items);
    free(driver.scratch.items);
    free(line);
    return 0;
}
