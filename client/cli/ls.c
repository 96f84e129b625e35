/* ls and namespaces: what this host's table holds, or a peer's. */
#include "client/cli/ls.h"

#include "client/cli/columns.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/session.h"

static const struct flag all_flag = {
    "all", NULL, "every namespace: all users' tensors for root, and otherwise your own", 0};

static const struct flag peer_flag = {"peer", "PEER", "list that host's table instead", 0};

static void cell_content(FILE *cell, const json_t *row, const char *key)
{
    json_int_t tensors = member_integer(row, "tensors");
    if (tensors) {
        fprintf(cell, "a group of %lld tensor%s", tensors, tensors == 1 ? "" : "s");
        return;
    }
    if (strcmp(member_text(row, key), "failed") != 0) {
        fputs(member_meta(row).text, cell);
        return;
    }
    fputs("failed: ", cell);
    cell_plain(cell, row, "code");
    fprintf(cell, ": %s", member_text(row, "message"));
}

static void cell_readers(FILE *cell, const json_t *row, const char *key)
{
    if (strcmp(member_text(row, "state"), "failed") == 0)
        return;
    if (json_is_null(json_object_get(row, key)))
        fputs("any", cell);
    cell_plain(cell, row, key);
    if (member_integer(row, "claimed"))
        fprintf(cell, ", %lld reading", member_integer(row, "claimed"));
}

/* Without --all, the first two are the same in every row, and are left out. */
static const struct column listing_columns[] = {
    {"USER", "user", cell_plain},       {"NAMESPACE", "namespace", cell_plain},
    {"NAME", "name", cell_plain},       {"STEP", "step", cell_plain},
    {"SIZE", "bytes", cell_size},       {"READERS", "readers", cell_readers},
    {"TTL", "ttl_s", cell_duration},    {"PUBLISHER", "process", cell_process},
    {"CONTENT", "state", cell_content}, {0},
};

static void print_all(const json_t *listing)
{
    print_columns(NULL, listing_columns, json_object_get(listing, "tensors"));
}

static void print_one_namespace(const json_t *listing)
{
    print_columns(NULL, listing_columns + 2, json_object_get(listing, "tensors"));
}

static bool prepare_ls(struct session *session, void *state, struct error *error)
{
    (void)state;
    const char *peer = session->settings.queried_peer = flag_value(session->call, &peer_flag);
    return flags_exclude(session->call, &all_flag, &namespace_flag, error) &&
           flags_exclude(session->call, &all_flag, &peer_flag, error) &&
           (!peer || check_peer(peer, error)) &&
           check_name(session->call->arguments[0], true, error);
}

static bool list_tensors(struct session *session, void *state, struct error *error)
{
    (void)state;
    bool is_all = flag_is_set(session->call, &all_flag);
    json_t *listing = session_query_pages(session, is_all ? "list_all" : "list",
                                          session->call->arguments[0], "tensors", error);
    return session_show(session, listing, is_all ? print_all : print_one_namespace, error);
}

static enum exit_code run_ls(const struct invocation *call, struct error *error)
{
    return session_run(call, prepare_ls, list_tensors, NULL, error);
}

void print_namespaces(const char *heading, const json_t *rows)
{
    print_columns(heading,
                  COLUMNS({"NAMESPACE", "namespace", cell_plain}, {"USER", "user", cell_plain},
                          {"TENSORS", "tensors", cell_plain}, {"SIZE", "bytes", cell_size}),
                  rows);
}

static void print_answer(const json_t *answer)
{
    print_namespaces(NULL, json_object_get(answer, "namespaces"));
}

static bool list_namespaces(struct session *session, void *state, struct error *error)
{
    (void)state;
    json_t *answer = session_query_pages(session, "namespaces", NULL, "namespaces", error);
    return session_show(session, answer, print_answer, error);
}

static enum exit_code run_namespaces(const struct invocation *call, struct error *error)
{
    return session_run(call, NULL, list_namespaces, NULL, error);
}

const struct command ls_command = {
    .name = "ls",
    .arguments = "[PREFIX]",
    .most_arguments = 1,
    .summary = "List what this host, or a peer, has published",
    .flags = FLAGS(&peer_flag, &namespace_flag, &all_flag, &timeout_flag, &json_flag),
    .run = run_ls,
};

const struct command namespaces_command = {
    .name = "namespaces",
    .arguments = "",
    .summary = "List the namespaces in which you have tensors; for root, everyone's",
    .flags = FLAGS(&json_flag),
    .run = run_namespaces,
};
