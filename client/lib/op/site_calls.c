/* What callers ask of call sites: scopes, stacks and archives. */
#include "client/lib/op/call.h"
#include "common/callstack/spool.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

tensord_status tensord_scope_push_at(const char *file, int line, const char *function,
                                     tensord_client *client, const char *name, const char *kind,
                                     tensord_error **error_out)
{
    struct error error;
    if (!client_enter(client, &error))
        return api_fail(&error, error_out);
    bool ok = sites_push_scope(&client->sites, (struct source_line){file, line, function},
                               name ? name : "", kind ? kind : "", &error);
    client_leave(client);
    return ok ? TENSORD_OK : api_fail(&error, error_out);
}

void tensord_scope_pop(tensord_client *client)
{
    if (!client_lock(client))
        return;
    sites_pop_scope(&client->sites);
    client_leave(client);
}

tensord_status tensord_intern_stack(tensord_client *client, const struct tensord_frame *frames,
                                    size_t count, struct tensord_site *site,
                                    tensord_error **error_out)
{
    struct error error;
    *site = (struct tensord_site){0};
    if (!count)
        return TENSORD_OK;
    if (!client_enter(client, &error))
        return api_fail(&error, error_out);
    bool ok = sites_intern(&client->sites, frames, count, site, &error);
    client_leave(client);
    return ok ? TENSORD_OK : api_fail(&error, error_out);
}

struct archive_options {
    TENSORD_COMMON_OPTIONS;
    int *fd; /* taken over, and set to -1, once there is a table */
    uint32_t *table;
};

static void on_archive_read(tensord_op *op, const Pb__Done *done)
{
    if (done->code)
        sites_drop_archive(&op->client->sites, op->site.table);
    request_conclude(op, done);
}

static bool start_archive(tensord_op *op, const void *argument, struct error *error)
{
    const struct archive_options *options = argument;
    tensord_client *client = op->client;
    int fd = *options->fd;
    if (!connection_ensure(&client->connection, error))
        return false;
    op->site.table = sites_add_archive(&client->sites, fd, client->connection.epoch, error);
    if (!op->site.table)
        return false;
    *options->fd = -1;
    *options->table = op->site.table;
    Pb__AddTable message = PB__ADD_TABLE__INIT;
    message.table = op->site.table;
    message.has_descriptor = true;
    Pb__Request request = REQUEST(ADD_TABLE, .add_table = &message);
    return request_queue(op, &request, fd, error);
}

static int memfd_of_bytes(const uint8_t *data, size_t size, struct error *error)
{
    int fd = memfd_create("tensord-archive", MFD_CLOEXEC);
    for (size_t at = 0; fd >= 0 && at < size;) {
        ssize_t written = TEMP_FAILURE_RETRY(pwrite(fd, data + at, size - at, (off_t)at));
        if (written < 0) {
            error_set_errno(error, errno, "cannot copy the archive");
            close(fd);
            return -1;
        }
        at += (size_t)written;
    }
    if (fd < 0)
        error_set_errno(error, errno, "cannot make a memfd");
    return fd;
}

tensord_status tensord_add_archive(tensord_client *client, int fd, const void *data, size_t size,
                                   uint32_t *table, tensord_error **error_out)
{
    static const struct op_type type = {.name = "add_archive",
                                        .name_is_prefix = true,
                                        .start = start_archive,
                                        .on_done = on_archive_read};
    struct error error;
    *table = 0;
    int own = fd < 0 ? memfd_of_bytes(data, size, &error) : archive_spool(fd, &error);
    if (own < 0)
        return api_fail(&error, error_out);
    struct archive_options options = {.fd = &own, .table = table};
    tensord_status status =
        op_run(client, &type, (struct source_line){0}, &options, NULL, NULL, error_out);
    if (own >= 0)
        close(own);
    if (status)
        *table = 0;
    return status;
}
