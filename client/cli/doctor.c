/* The daemon makes most checks, since it is the daemon's rights and limits that count. Here are
 * those for when it cannot be asked. */
#include "client/cli/bench/hardware_report.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/session.h"
#include "common/socket_path.h"

#include <glob.h>
#include <grp.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* A NULL remedy means that it passed. */
static void add_check(json_t *checks, const char *name, const char *detail, const char *remedy)
{
    json_array_append_new(checks,
                          json_pack("{ss sb so so}", "check", name, "ok", !remedy, "detail",
                                    json_of_string(detail), "remedy", json_of_string(remedy)));
}

static void explain_denial(const char *socket, char *remedy, size_t size)
{
    struct stat status;
    const struct group *group = stat(socket, &status) == 0 ? getgrgid(status.st_gid) : NULL;
    if (group && (status.st_mode & S_IWGRP))
        snprintf(remedy, size, "join the socket's group (`usermod -aG %s $USER`), and log in again",
                 group->gr_name);
    else
        snprintf(remedy, size,
                 "have the daemon's owner open the socket and its folder to you (socket_mode and "
                 "socket_group under [daemon]), or run a `tensord` of your own");
}

static void check_absent_daemon(const struct session *session, const struct error *cause,
                                json_t *checks)
{
    const char *socket =
        session->settings.socket ? session->settings.socket : getenv("TENSORD_SOCKET");
    char remedy[512] = "start `tensord`, or `systemctl start tensord`; if it runs, pass its socket "
                       "with --socket; if it will not start, `tensord --check` says why";
    if (cause->status == STATUS_PERMISSION_DENIED)
        explain_denial(socket && *socket ? socket : SOCKET_PATH_SYSTEM, remedy, sizeof(remedy));
    else if (cause->status == STATUS_DEADLINE_EXCEEDED)
        snprintf(remedy, sizeof(remedy),
                 "it is stopped or overloaded: read its log, or restart it");
    add_check(checks, "daemon", cause->message, remedy);
}

/* What a daemon started from this shell would find. */
static void check_own_devices(json_t *checks)
{
    glob_t devices;
    if (glob("/dev/infiniband/uverbs*", 0, NULL, &devices) != 0) {
        add_check(checks, "device", "no RDMA device under /dev/infiniband, so links would use TCP",
                  NULL);
        return;
    }
    for (size_t i = 0; i < devices.gl_pathc; i++)
        add_check(
            checks, "permissions", devices.gl_pathv[i],
            access(devices.gl_pathv[i], R_OK | W_OK) == 0
                ? NULL
                : "the daemon's user must read and write it; rdma-core's udev rules allow that");
    globfree(&devices);

    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0)
        return;
    bool is_unlimited = limit.rlim_max == RLIM_INFINITY;
    add_check(checks, "locked memory",
              is_unlimited ? "unlimited" : text_of_size(limit.rlim_max).text,
              is_unlimited ? NULL
                           : "RDMA pins every tensor: use the systemd unit, or set memlock to "
                             "unlimited in /etc/security/limits.conf");
}

static void ask_daemon(struct session *session, json_t *checks)
{
    struct tensord_daemon_info info;
    tensord_daemon_info(session->client, &info);
    char detail[sizeof(info.host) + sizeof(info.socket) + 16];
    snprintf(detail, sizeof(detail), "%s answers at %s", info.host, info.socket);
    add_check(checks, "daemon", detail, NULL);

    struct error cause;
    json_t *answer = session_query(session, "doctor", NULL, session->call->arguments[0], &cause);
    if (answer)
        json_array_extend(checks, json_object_get(answer, "checks"));
    else
        add_check(checks, "diagnosis", cause.message,
                  "check the peer's name, try a longer --timeout, and read the daemon's log");
    json_decref(answer);
}

/* `answer` has the checks. */
static bool report(const struct invocation *call, struct hardware_report *full, json_t *answer,
                   struct error *error)
{
    bool as_json = flag_is_set(call, &json_flag);
    const json_t *checks = json_object_get(answer, "checks");
    const json_t *first_failed = NULL;
    size_t failed = 0;
    size_t i;
    json_t *check;
    json_array_foreach (checks, i, check) {
        bool passed = member_is_true(check, "ok");
        if (!passed && failed++ == 0)
            first_failed = check;
        if (as_json)
            continue;
        print_line(stdout, "%-4s  %s: %s", passed ? "ok" : "FAIL", member_text(check, "check"),
                   member_text(check, "detail"));
        if (*member_text(check, "remedy"))
            print_line(stdout, "      -> %s", member_text(check, "remedy"));
    }
    json_object_set_new(answer, "ok", json_boolean(!failed));
    if (flag_is_set(call, &full_flag) && !hardware_report_finish(full, answer, error))
        return false;
    if (as_json && !print_json(json_incref(answer), error))
        return false;
    return !failed ||
           error_set(error, STATUS_FAILED_PRECONDITION, "%zu of %zu checks failed, first \"%s\"",
                     failed, json_array_size(checks), member_text(first_failed, "check"));
}

static enum exit_code run(const struct invocation *call, struct error *error)
{
    struct session session;
    struct hardware_report full = {0};
    if (!session_init(&session, call, error) ||
        (call->arguments[0] && !check_peer(call->arguments[0], error)) ||
        !hardware_report_prepare(&full, &session, error))
        return EXIT_USAGE;
    json_t *answer = json_pack("{sb s[]}", "ok", false, "checks");
    if (!answer)
        return exit_code_of(error_no_memory(error));

    json_t *checks = json_object_get(answer, "checks");
    if (session_connect(&session, error)) {
        ask_daemon(&session, checks);
        if (flag_is_set(call, &full_flag))
            hardware_report_fill(&full, answer);
    } else {
        check_absent_daemon(&session, error, checks);
        check_own_devices(checks);
    }
    session_close(&session);
    bool passed = report(call, &full, answer, error);
    json_decref(answer);
    return exit_code_of(passed);
}

const struct command doctor_command = {
    .name = "doctor",
    .arguments = "[PEER]",
    .most_arguments = 1,
    .summary = "Check this host, and the path to a peer, and say what to mend",
    .details = "For --full, run `tensorctl bench --serve` on PEER first. It takes a few minutes.\n",
    .flags =
        FLAGS(&full_flag, &report_flag, &trial_sizes_flag, &bench_depth_flag, &bench_count_flag,
              &bench_duration_flag, &namespace_flag, &timeout_flag, &json_flag),
    .run = run,
};
