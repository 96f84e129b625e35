/* What the commands that talk to the daemon share: flags, connecting, and the library's errors. */
#pragma once

#include "client/cli/command.h"
#include "client/lib/tensord.h"
#include "client/tensor_meta.h"

#include <jansson.h>

extern const struct flag namespace_flag, step_flag, ttl_flag, timeout_flag, checksum_flag;
extern const struct flag newest_flag, no_wait_flag, priority_flag, wait_for_peer_flag;
extern const struct flag stream_flag, debug_info_flag, handle_flag;

/* What the flags above, and --socket, say. */
struct session_settings {
    const char *socket;
    const char *space;
    const char *queried_peer; /* no flag of those: a command sets it for its queries */
    int64_t step;
    int64_t ttl;
    int64_t timeout;
    const char *debug_info;
    int64_t handle;
};

struct session {
    const struct invocation *call;
    struct session_settings settings;
    uint64_t idle_bytes; /* for session_connect; 0 is the library's default */
    tensord_client *client;
    struct tensord_site site; /* from --debug-info, or else the command line itself */
    tensord_op *op;           /* the command's operation, which the session frees */
};

/* Commands go in two steps, so that every fault of usage is found before anything is done.
 * `prepare` may be NULL, and fails with EXIT_USAGE; `act` has a connection, and fails with
 * EXIT_FAILED. Both get `state`. */
typedef bool session_step(struct session *session, void *state, struct error *error);
enum exit_code session_run(const struct invocation *call, session_step *prepare, session_step *act,
                           void *state, struct error *error);

/* The pieces of that, for a command that can do without a daemon or needs two connections. */
bool session_init(struct session *session, const struct invocation *call, struct error *error);
bool session_connect(struct session *session, struct error *error);
void session_close(struct session *session);

/* Checks of arguments, for `prepare`. */
bool check_name(const char *name, bool is_prefix, struct error *error);
bool check_peer(const char *peer, struct error *error);

/* Fills in the key, the timeout and the flags. `source` is the PEER of `PEER NAME`, or with one
 * argument a REFERENCE. */
bool session_parse_source(struct session *session, const char *source,
                          struct tensord_receive_options *options, struct error *error);

/* Waits for `session->op`, and shows on a terminal how long it has waited. */
bool session_await(struct session *session, struct error *error);

/* Receives into `session->op`. */
bool session_receive(struct session *session, struct tensord_receive_options *options,
                     struct error *error);

/* The daemon's answer, or NULL. `name` and `argument` may be NULL. */
json_t *session_query(struct session *session, const char *topic, const char *name,
                      const char *argument, struct error *error);

/* The same for an answer in pages, whose arrays under the key `list` are joined. */
json_t *session_query_pages(struct session *session, const char *topic, const char *name,
                            const char *list, struct error *error);

/* Prints an answer as JSON or with `print`, and drops the reference. NULL means that it failed. */
bool session_show(const struct session *session, json_t *answer, void (*print)(const json_t *),
                  struct error *error);

/* Turns a failure of the library into ours, frees it, and returns false. Use it as in
 * `tensord_call(..., &failure) == TENSORD_OK || adopt_failure(failure, error)`. */
bool adopt_failure(tensord_error *failure, struct error *error);

/* The daemon's report of the last failure that this thread adopted, or "". */
const char *session_failure_report(void);

/* {"name", "step", "dtype", "shape", "bytes", "dead", "group", "reference"} for a receive. */
json_t *session_describe_result(struct session *session,
                                const struct tensord_receive_options *options);

/* With --json, prints {"name", "step", "seconds"} for a stream that has ended. */
bool session_show_stream(const struct session *session, const char *name, int64_t started,
                         struct error *error);
