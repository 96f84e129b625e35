/* The settings that depend on the host and the user. */
#pragma once

#include "common/error.h"
#include "daemon/settings.h"

/* Fills in those that were left at "auto". `file` is the ini file, or NULL. */
bool host_fill_settings(struct settings *settings, const char *file, struct error *error);

/* `path` with "~/" expanded, or, if it is relative, taken from the folder of `file`, which may be
 * NULL. The caller frees it. */
char *host_anchor_path(const char *path, const char *file, struct error *error);

/* The lowest memory limit of a process's cgroup and those above it, or UINT64_MAX. `membership`
 * is a file like /proc/self/cgroup, and `mount` a folder like /sys/fs/cgroup. */
uint64_t host_cgroup_memory(const char *membership, const char *mount);

/* `tcp.streams = auto`, where the fastest interface has this speed, or 0 if that is unknown. */
int64_t host_tcp_streams(int64_t cores, int64_t megabits);
