#include "client/lib/tensor/member.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define SEPARATOR "/@"

bool member_name_of_producer(const char *name, const char *producer, struct member_name *member,
                             struct error *error)
{
    int room = TENSORD_NAME_MAX - (int)strlen(SEPARATOR) - (int)strlen(producer);
    if (!name || !*name || strlen(name) > (size_t)room)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the name needs 1 to %d bytes, to leave room for \"" SEPARATOR "%s\"",
                         room, producer);
    stpcpy(stpcpy(stpcpy(member->text, name), SEPARATOR), producer);
    return true;
}

bool member_name_of_shard(const char *name, const char *run, uint32_t rank,
                          struct member_name *member, struct error *error)
{
    if (!run || !*run || strlen(run) > TENSORD_RUN_MAX || strchr(run, '/'))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "shards need a run that all ranks share: 1 to %d bytes without a slash",
                         TENSORD_RUN_MAX);
    char suffix[TENSORD_RUN_MAX + 16];
    snprintf(suffix, sizeof(suffix), "%s/%" PRIu32, run, rank);
    return member_name_of_producer(name, suffix, member, error);
}

bool member_parse_shard(struct bytes suffix, char *run, uint32_t *rank)
{
    char text[TENSORD_RUN_MAX + 16];
    if (!bytes_start_with(suffix, bytes_of_string(SEPARATOR)) || suffix.size >= sizeof(text))
        return false;
    snprintf(text, sizeof(text), "%.*s", BYTES_FORMAT(suffix));
    const char *start = text + strlen(SEPARATOR);
    const char *slash = strchr(start, '/');
    if (!slash || slash == start || slash - start > TENSORD_RUN_MAX)
        return false;
    *(char *)mempcpy(run, start, (size_t)(slash - start)) = '\0';
    char *end;
    *rank = (uint32_t)MIN(strtoul(slash + 1, &end, 10), UINT32_MAX);
    return end > slash + 1 && !*end;
}
