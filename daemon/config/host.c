#include "daemon/config/host.h"

#include "common/socket_path.h"

#include <glob.h>
#include <inttypes.h>
#include <limits.h>
#include <pwd.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define KEY_NAME "cluster.key"
#define KEY_OF_SYSTEM "/etc/tensord/" KEY_NAME
#define KEY_IN_HOME ".config/tensord/" KEY_NAME

/* What one thread encrypts and sends with ease. */
#define MEGABITS_PER_STREAM 10000
#define STREAMS_MIN 2
#define STREAMS_MAX 16
#define STREAMS_AT_UNKNOWN_SPEED 4

static char *join(struct bytes folder, const char *name, struct error *error)
{
    char *path;
    if (asprintf(&path, "%.*s%s%s", BYTES_FORMAT(folder), folder.size ? "/" : "", name) >= 0)
        return path;
    error_no_memory(error);
    return NULL;
}

static char *path_in_home(const char *name, struct error *error)
{
    const char *home = getenv("HOME");
    struct passwd entry;
    char strings[16 * KIB];
    if (!home || home[0] != '/') {
        struct passwd *user = NULL;
        getpwuid_r(geteuid(), &entry, strings, sizeof(strings), &user);
        home = user ? user->pw_dir : NULL;
    }
    if (home)
        return join(bytes_of_string(home), name, error);
    error_set(error, STATUS_INVALID_ARGUMENT, "user %u has no home to hold ~/%s; set HOME",
              (unsigned)geteuid(), name);
    return NULL;
}

char *host_anchor_path(const char *path, const char *file, struct error *error)
{
    if (strncmp(path, "~/", 2) == 0)
        return path_in_home(path + 2, error);
    const char *slash = file && *path && *path != '/' ? strrchr(file, '/') : NULL;
    struct bytes folder = {(const uint8_t *)file, slash ? MAX((size_t)(slash - file), 1) : 0};
    return join(folder, path, error);
}

static uint64_t read_limit(const char *mount, const char *tree, const char *group, const char *name)
{
    char path[PATH_MAX], text[32];
    bool fits = snprintf(path, sizeof(path), "%s%s%s/%s", mount, tree, group, name) < PATH_MAX;
    FILE *file = fits ? fopen(path, "re") : NULL;
    if (!file)
        return UINT64_MAX;
    uint64_t limit = fgets(text, sizeof(text), file) ? strtoull(text, NULL, 10) : 0;
    fclose(file);
    return limit ? limit : UINT64_MAX; /* "max" reads as 0 */
}

uint64_t host_cgroup_memory(const char *membership, const char *mount)
{
    uint64_t lowest = UINT64_MAX;
    FILE *file = fopen(membership, "re");
    if (!file)
        return lowest;
    char line[PATH_MAX];
    while (fgets(line, sizeof(line), file)) {
        line[strcspn(line, "\n")] = '\0';
        char *group = line;
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !strstr(controllers, "memory")))
            continue;
        /* Version 2 names no controllers. */
        const char *tree = *controllers ? "/memory" : "";
        const char *name = *controllers ? "memory.limit_in_bytes" : "memory.max";
        for (char *cut = group + strlen(group); cut; cut = strrchr(group, '/')) {
            *cut = '\0';
            uint64_t limit = read_limit(mount, tree, group, name);
            lowest = MIN(lowest, limit);
        }
    }
    fclose(file);
    return lowest;
}

static void fill_memory(struct limit_settings *limits)
{
    if (!limits->memory) {
        uint64_t ram = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
        uint64_t cgroup = host_cgroup_memory("/proc/self/cgroup", "/sys/fs/cgroup");
        limits->memory = MAX(MIN(ram, cgroup) / MIB, 1) * MIB;
    }
    if (!limits->memory_per_user)
        limits->memory_per_user = limits->memory;
}

int64_t host_tcp_streams(int64_t cores, int64_t megabits)
{
    int64_t wanted = megabits ? howmany(megabits, MEGABITS_PER_STREAM) : STREAMS_AT_UNKNOWN_SPEED;
    int64_t allowed = MIN(cores / 2, STREAMS_MAX);
    return MAX(MIN(wanted, allowed), STREAMS_MIN);
}

/* 0 if none tells its speed, as in most virtual machines. */
static int64_t fastest_interface_megabits(void)
{
    glob_t devices;
    int64_t fastest = 0;
    /* A veth or a bridge has no device, and claims 10 Gb/s whatever lies behind it. */
    if (glob("/sys/class/net/*/device", 0, NULL, &devices) != 0)
        return 0;
    for (size_t i = 0; i < devices.gl_pathc; i++) {
        *strrchr(devices.gl_pathv[i], '/') = '\0';
        int64_t megabits = (int64_t)read_limit(devices.gl_pathv[i], "", "", "speed");
        fastest = MAX(fastest, megabits);
    }
    globfree(&devices);
    return fastest;
}

static void fill_streams(struct tcp_settings *tcp)
{
    cpu_set_t cpus;
    if (tcp->streams != SETTING_AUTO)
        return;
    int64_t cores = sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
    tcp->streams = host_tcp_streams(cores, fastest_interface_megabits());
}

static bool fill_name(struct settings *settings, struct error *error)
{
    char name[HOST_NAME_MAX + 1] = "";
    if (settings->name)
        return true;
    settings->name = strdup(gethostname(name, HOST_NAME_MAX) == 0 && *name ? name : "localhost");
    return settings->name || error_no_memory(error);
}

static bool fill_socket(struct settings *settings, struct error *error)
{
    struct socket_path path;
    if (!settings->socket && settings->private_folder) {
        settings->socket = join(bytes_of_string(settings->private_folder), "socket", error);
        if (!settings->socket || !socket_path_set(&path, settings->socket, error))
            return error_prefix(error, "--private");
    }
    settings->socket_is_default = !settings->socket;
    if (!settings->socket) {
        if (!socket_path_default(&path, false, error))
            return false;
        settings->socket = strdup(path.text);
        if (!settings->socket)
            return error_no_memory(error);
    }
    bool is_system = strcmp(settings->socket, SOCKET_PATH_SYSTEM) == 0;
    if (settings->socket_mode == SETTING_AUTO)
        settings->socket_mode = settings->socket_group ? 0660 : is_system ? 0666 : 0600;
    return true;
}

/* Only root can read the system's key, so the unit passes it as a credential. A credential never
 * changes while the service runs, so a reload leaves a fresh copy in the runtime directory. */
static bool find_credential(char path[PATH_MAX])
{
    const char *folders[] = {getenv("RUNTIME_DIRECTORY"), getenv("CREDENTIALS_DIRECTORY")};
    for (size_t i = 0; folders[1] && i < ARRAY_SIZE(folders); i++)
        if (folders[i] && snprintf(path, PATH_MAX, "%s/" KEY_NAME, folders[i]) < PATH_MAX &&
            access(path, F_OK) == 0)
            return true;
    return false;
}

/* Under any PREFIX. */
static bool is_system_key(const char *path)
{
    const char *tail = strstr(path, KEY_OF_SYSTEM);
    return tail && strcmp(tail, KEY_OF_SYSTEM) == 0;
}

/* `file` is the ini file, or NULL. */
static bool fill_key_file(struct settings *settings, const char *file, struct error *error)
{
    char credential[PATH_MAX];
    if ((!settings->key_file || is_system_key(settings->key_file)) && find_credential(credential)) {
        /* The unit takes the key from beside the ini file. */
        settings->key_original = settings->key_file ? settings->key_file
                                 : file             ? host_anchor_path(KEY_NAME, file, error)
                                                    : strdup(KEY_OF_SYSTEM);
        settings->key_file = strdup(credential);
        return (settings->key_original && settings->key_file) || error_no_memory(error);
    }
    char *own = path_in_home(KEY_IN_HOME, error);
    settings->key_file_is_default =
        own && (!settings->key_file || strcmp(settings->key_file, own) == 0);
    if (settings->key_file)
        free(own);
    else
        settings->key_file = own;
    return settings->key_file || settings->private_folder ||
           error_prefix(error, "daemon.key_file is not set");
}

bool host_fill_settings(struct settings *settings, const char *file, struct error *error)
{
    fill_memory(&settings->limits);
    fill_streams(&settings->tcp);
    return fill_name(settings, error) && fill_socket(settings, error) &&
           fill_key_file(settings, file, error);
}
