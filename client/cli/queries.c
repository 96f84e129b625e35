/* waits, failures and ping: the daemon's JSON, as it is or for people. */
#include "client/cli/columns.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/survey.h"
#include "client/cli/wait_chains.h"

static void print_waits(const json_t *waits)
{
    const json_t *receives = json_object_get(waits, "receives");
    const json_t *parked = json_object_get(waits, "parked");
    const json_t *promises = json_object_get(waits, "promises");
    const struct column space = {"NAMESPACE", "namespace", cell_plain};
    const struct column name = {"NAME", "name", cell_plain};
    const struct column step = {"STEP", "step", cell_plain};
    const struct column phase = {"PHASE", "phase", cell_plain};
    const struct column waited = {"WAITED", "waited_s", cell_duration};
    const struct column process = {"PROCESS", "process", cell_process};
    const struct column line = {"LINE", "line", cell_plain};

    print_columns("Receives on this host",
                  COLUMNS(space, name, step, {"FROM", "peer", cell_plain}, phase, waited,
                          {"DEADLINE", "deadline_s", cell_duration}, process, line),
                  receives);
    print_columns("Requests to this host",
                  COLUMNS(space, name, step, {"BY", "peer", cell_plain},
                          {"USER", "user", cell_plain}, phase, waited),
                  parked);
    print_columns("Promises on this host",
                  COLUMNS(space, {"PREFIX", "prefix", cell_plain}, step, waited, process, line),
                  promises);
    if (member_integer(waits, "omitted"))
        printf("and %lld more\n", member_integer(waits, "omitted"));
    else if (!json_array_size(receives) && !json_array_size(parked) && !json_array_size(promises))
        puts("nothing is waiting");
}

static void print_failures(const json_t *answer)
{
    const json_t *failures = json_object_get(answer, "failures");
    if (json_array_size(failures) == 0)
        puts("no recent failures");
    size_t i;
    json_t *failure;
    json_array_foreach (failures, i, failure) {
        if (i > 0)
            putchar('\n');
        if (member_integer(failure, "count") > 1)
            print_line(stdout, "%s (%lld times, until %s)", member_text(failure, "time"),
                       member_integer(failure, "count"), member_text(failure, "last_time"));
        else
            print_line(stdout, "%s", member_text(failure, "time"));
        print_lines(stdout, member_text(failure, "text"));
    }
}

static void print_ping(const json_t *answer)
{
    print_line(
        stdout, "%s answered over %s in %s", member_text(answer, "name"),
        member_text(answer, "transport"),
        text_of_duration((int64_t)(member_number(answer, "round_trip_us") * MICROSECOND)).text);
}

/* These three commands are named after their topics. */
static bool query(struct session *session, void *state, struct error *error)
{
    (void)state;
    const struct command *command = session->call->command;
    return session_show(
        session, session_query(session, command->name, NULL, session->call->arguments[0], error),
        command == &waits_command      ? print_waits
        : command == &failures_command ? print_failures
                                       : print_ping,
        error);
}

static bool follow_waits(struct session *session, void *state, struct error *error)
{
    (void)state;
    json_t *survey = survey_hosts(session, true, error);
    if (survey)
        wait_chains_find(survey);
    return session_show(session, survey, wait_chains_print, error);
}

static enum exit_code run_query(const struct invocation *call, struct error *error)
{
    if (call->arguments[0] && !check_peer(call->arguments[0], error))
        return EXIT_USAGE;
    return session_run(call, NULL, flag_is_set(call, &peers_flag) ? follow_waits : query, NULL,
                       error);
}

const struct command waits_command = {
    .name = "waits",
    .arguments = "",
    .summary = "Show what waits on what, for how long, and from which line",
    .details = "With --peers it follows your processes' waits from host to host, to a deadlock or\n"
               "to the process that the others are waiting for.\n",
    .flags = FLAGS(&peers_flag, &timeout_flag, &json_flag),
    .run = run_query,
};

const struct command failures_command = {
    .name = "failures",
    .arguments = "",
    .summary = "Show the reports of recent failed transfers",
    .flags = FLAGS(&json_flag),
    .run = run_query,
};

const struct command ping_command = {
    .name = "ping",
    .arguments = "PEER",
    .least_arguments = 1,
    .most_arguments = 1,
    .summary = "Reach a peer, and show the transport and the round trip",
    .flags = FLAGS(&timeout_flag, &json_flag),
    .run = run_query,
};
