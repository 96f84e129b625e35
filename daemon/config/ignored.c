#include "daemon/config/ignored.h"

#include "daemon/config/keys.h"

#include <grp.h>
#include <stdlib.h>
#include <sys/stat.h>

#define IN_THE_UNIT \
    " is ignored, since the socket unit decides: run `systemctl edit tensord.socket`"
#define GROUP_ENTRY_SIZE MIB /* it lists the members */

static bool names_group(const char *text, gid_t wanted)
{
    char *end;
    unsigned long number = strtoul(text, &end, 10);
    if (!*end)
        return number == wanted;
    struct group entry;
    struct group *found = NULL;
    char *strings = malloc(GROUP_ENTRY_SIZE);
    if (strings)
        getgrnam_r(text, &entry, strings, GROUP_ENTRY_SIZE, &found);
    free(strings);
    return found && entry.gr_gid == wanted;
}

/* A setting that says what the unit has done anyway is no cause for a warning. */
static bool find_in_socket(struct settings *settings, const char *wanted_socket,
                           struct error *error)
{
    struct string_list *ignored = &settings->ignored;
    struct stat given;
    bool is_known = stat(settings->socket, &given) == 0;
    const char *group = settings->socket_group;
    int64_t mode = settings->socket_mode == SETTING_AUTO && group ? 0660 : settings->socket_mode;
    if (wanted_socket && strcmp(wanted_socket, settings->socket) != 0 &&
        !string_list_add(ignored, error, "daemon.socket" IN_THE_UNIT " and set ListenStream=%s",
                         wanted_socket))
        return false;
    if (group && !(is_known && names_group(group, given.st_gid)) &&
        !string_list_add(ignored, error,
                         "daemon.socket_group" IN_THE_UNIT " and set SocketGroup=%s", group))
        return false;
    return mode == SETTING_AUTO || (is_known && (given.st_mode & ALLPERMS) == mode) ||
           string_list_add(ignored, error,
                           "daemon.socket_mode" IN_THE_UNIT " and set SocketMode=%04o",
                           (unsigned)mode);
}

static bool is_for_another_transport(const struct key *key, enum transport_choice transport)
{
    if (transport == TRANSPORT_TCP)
        return strcmp(key->section, "rdma") == 0 ||
               key->offset == offsetof(struct settings, timeouts.rdma_retry);
    /* An RDMA link has a TCP connection too, which tcp.congestion applies to. */
    return transport == TRANSPORT_RDMA && (key->offset == offsetof(struct settings, tcp.encrypt) ||
                                           key->offset == offsetof(struct settings, tcp.streams));
}

static bool find_unused(struct settings *settings, struct error *error)
{
    bool ok = true;
    for (const struct key *key = keys; ok && key < keys + key_count; key++) {
        if (!is_for_another_transport(key, settings->transport))
            continue;
        struct settings initial = {0};
        ok = key_parse(key, key->initial, &initial, error) &&
             (key_is_equal(key, settings, &initial) ||
              string_list_add(&settings->unused, error, "%s.%s is ignored with transport = %s",
                              key->section, key->name,
                              settings->transport == TRANSPORT_TCP ? "tcp" : "rdma"));
        key_clear(key, &initial);
    }
    return ok;
}

bool ignored_find(struct settings *settings, const char *wanted_socket, struct error *error)
{
    return (!settings->socket_is_given || find_in_socket(settings, wanted_socket, error)) &&
           find_unused(settings, error);
}
