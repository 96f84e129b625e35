/* The host's libsystemd, opened at run time, so that neither a build nor a host needs it. */
#pragma once

#include "common/util.h"

#include <sys/uio.h>

/* The first descriptor that systemd passes. */
#define LISTEN_FDS_START 3

/* Each is the function of that name after "sd_". */
struct libsystemd {
    int (*is_socket_unix)(int fd, int type, int listening, const char *path, size_t length);
    int (*journal_sendv)(const struct iovec *fields, int count);
    int (*listen_fds)(int unset_environment);
    int (*notifyf)(int unset_environment, const char *format, ...) PRINTF_LIKE(2);
    int (*watchdog_enabled)(int unset_environment, uint64_t *microseconds);
};

/* Returns NULL on a host without it. Any thread may call. */
struct libsystemd *libsystemd(void);
