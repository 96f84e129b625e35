#include "daemon/local/identity.h"

#include "common/text.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdlib.h>

/* A group's entry lists all its members, which can be many. */
#define ENTRY_SIZE_MAX (16 * MIB)

bool identity_read(struct client_identity *identity, int fd, struct error *error)
{
    socklen_t size = sizeof(identity->credentials);
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &identity->credentials, &size) < 0)
        return error_set_errno(error, errno, "cannot read the client's credentials");

    /* With no room, this fails and says how much it needs. */
    size = 0;
    getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &size);
    identity->group_ids = malloc(sizeof(gid_t) + size);
    if (!identity->group_ids)
        return error_no_memory(error);
    identity->group_ids[0] = identity->credentials.gid;
    if (size && getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, identity->group_ids + 1, &size) < 0)
        size = 0;
    identity->group_count = 1 + size / sizeof(gid_t);
    return true;
}

/* "/" would make one user's namespace part of another's, and "," and ":" have their own uses. */
static bool is_usable(const char *name)
{
    struct bytes text = bytes_of_string(name);
    return text.size && text.size <= TENSOR_SPACE_MAX && !strpbrk(name, "/,:") &&
           utf8_is_valid(text);
}

static void find_name(bool is_user, unsigned id, char name[TENSOR_SPACE_MAX + 1])
{
    snprintf(name, TENSOR_SPACE_MAX + 1, "%s:%u", is_user ? "uid" : "gid", id);
    int result = ERANGE;
    for (size_t size = 4 * KIB; result == ERANGE && size <= ENTRY_SIZE_MAX; size *= 8) {
        char *strings = malloc(size);
        if (!strings)
            return;
        struct passwd user;
        struct passwd *found_user = NULL;
        struct group group;
        struct group *found_group = NULL;
        result = is_user ? getpwuid_r(id, &user, strings, size, &found_user)
                         : getgrgid_r(id, &group, strings, size, &found_group);
        const char *found = found_user ? user.pw_name : found_group ? group.gr_name : NULL;
        if (found && is_usable(found))
            memcpy(name, found, strlen(found) + 1);
        free(strings);
    }
}

void identity_look_up(struct client_identity *identity)
{
    find_name(true, identity->credentials.uid, identity->user);
    size_t size;
    FILE *groups = open_memstream(&identity->groups, &size);
    if (!groups)
        return;
    for (size_t i = 0; i < identity->group_count; i++) {
        char name[TENSOR_SPACE_MAX + 1];
        find_name(false, identity->group_ids[i], name);
        fprintf(groups, "%s%s", i ? "," : "", name);
    }
    fclose(groups);
}

void identity_free(struct client_identity *identity)
{
    free(identity->groups);
    free(identity->group_ids);
}
