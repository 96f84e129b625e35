/* What the files that answer queries share. docs/cli.md has the answers' fields. */
#pragma once

#include "common/json.h"
#include "common/proto_convert.h"
#include "daemon/local/client.h"

/* Unless it fails, it replies, now or later. */
typedef bool query_handler(struct client *client, const struct call *call, const Pb__Query *query,
                           struct error *error);

query_handler query_list, query_list_all, query_namespaces; /* query_keys.c */
query_handler query_status, query_waits;                    /* query_activity.c */

/* Both take their argument, which is NULL only without memory. */
void client_reply_text(struct client *client, uint64_t id, char *json);
void client_reply_json(struct client *client, uint64_t id, json_t *answer);
char *answer_text(json_t *answer);

static inline json_t *json_of_seconds(int64_t duration)
{
    int64_t milliseconds = MAX(duration, 0) / MILLISECOND;
    return json_real((double)milliseconds / 1000);
}

static inline void set(json_t *object, const char *field, json_t *value)
{
    json_object_set_new(object, field, value);
}

static inline json_t *json_of_key(const struct tensor_key *key, const char *name_field)
{
    return json_pack("{so so sI}", "namespace", json_of_bytes(key->space), name_field,
                     json_of_bytes(key->name), "step", (json_int_t)key->step);
}

static inline void set_process(json_t *object, const char *process, uint32_t pid, const char *user)
{
    set(object, "process", json_of_string(process));
    set(object, "pid", json_integer(pid));
    set(object, "user", json_of_string(user));
}
