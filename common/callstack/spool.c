#include "common/callstack/spool.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define CHUNK_SIZE (16 * KIB)

static bool copy_to_end(int from, int to, struct error *error)
{
    uint8_t chunk[CHUNK_SIZE];
    for (uint64_t total = 0; total <= SPOOL_SIZE_MAX;) {
        ssize_t size = read(from, chunk, sizeof(chunk));
        if (size < 0 && errno != EINTR && errno != EAGAIN)
            return error_set_errno(error, errno, "cannot read the archive");
        if (size < 0) {
            poll(&(struct pollfd){.fd = from, .events = POLLIN}, 1, -1);
            continue;
        }
        if (write(to, chunk, (size_t)size) != size)
            return error_no_memory(error);
        /* What does not start as a zip will be refused, and may be endless. */
        if (size == 0 || (total == 0 && size >= 8 && chunk[0] != 'P'))
            return true;
        total += (uint64_t)size;
    }
    return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                     "an archive from a pipe may take %llu GiB at most; use a file",
                     SPOOL_SIZE_MAX / GIB);
}

int archive_spool(int fd, struct error *error)
{
    struct stat status;
    bool is_file = fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
    int copy = is_file ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : memfd_create("archive", MFD_CLOEXEC);
    if (copy < 0) {
        error_set_errno(error, errno, "cannot open the archive");
    } else if (!is_file && !copy_to_end(fd, copy, error)) {
        close(copy);
        return -1;
    }
    return copy;
}
