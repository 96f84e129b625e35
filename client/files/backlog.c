#include "client/files/backlog.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define BUFFER_SIZE MIB

bool backlog_open(struct backlog *backlog, const char *folder, struct error *error)
{
    *backlog =
        (struct backlog){.fd = scratch_file_open(folder, error), .buffer = malloc(BUFFER_SIZE)};
    return backlog->fd >= 0 && (backlog->buffer || error_no_memory(error));
}

bool backlog_append(struct backlog *backlog, const void *data, uint64_t size, struct error *error)
{
    for (uint64_t done = 0; done < size;) {
        ssize_t count = write(backlog->fd, (const uint8_t *)data + done, size - done);
        if (count < 0 && errno != EINTR)
            return error_set_errno(error, errno, "cannot write the stream to a temporary file");
        done += (uint64_t)MAX(count, 0);
    }
    backlog->size += size;
    return true;
}

bool backlog_move(struct backlog *backlog, uint64_t offset, uint64_t size, struct sink *sink,
                  struct error *error)
{
    for (uint64_t end = offset + size; offset < end;) {
        ssize_t count =
            pread(backlog->fd, backlog->buffer, MIN(end - offset, BUFFER_SIZE), (off_t)offset);
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0)
            return error_set_errno(error, count ? errno : EIO,
                                   "cannot read the stream back from a temporary file");
        /* Where the file system cannot do this, the space comes back at the end. */
        fallocate(backlog->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, count);
        if (!sink_write(sink, backlog->buffer, (uint64_t)count, error))
            return false;
        offset += (uint64_t)count;
    }
    return true;
}

void backlog_close(struct backlog *backlog)
{
    if (backlog->fd >= 0)
        close(backlog->fd);
    free(backlog->buffer);
}
