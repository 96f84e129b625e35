#include "daemon/libsystemd.h"
#include "daemon/report/log.h"
#include "daemon/report/log_queue.h"
#include "tests/unit/daemon/report_fixture.h"
#include "tests/unit/suite.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

/* In place of libsystemd's, so that the fields land in the fixture's log and not in the machine's.
 */
static int send_to_fixture(const struct iovec *iov, int n)
{
    for (int i = 0; i < n; i++)
        dprintf(STDERR_FILENO, "[%.*s]", (int)iov[i].iov_len, (const char *)iov[i].iov_base);
    return 0;
}

START_TEST(lower_levels_are_left_out)
{
    log_configure(LEVEL_WARNING, FORMAT_TEXT);
    log_info("quiet");
    log_warning("loud %d", 1);
    ck_assert_str_eq(fixture_log() + strlen(log_time_now().text), " warning: loud 1\n");
}
END_TEST

START_TEST(the_journal_gets_fields_only_if_it_is_our_stderr)
{
    struct stat status;
    char stream[64];
    fstat(STDERR_FILENO, &status);
    snprintf(stream, sizeof(stream), "%ju:%ju", (uintmax_t)status.st_dev,
             (uintmax_t)status.st_ino + (uintmax_t)_i);
    setenv("JOURNAL_STREAM", stream, 1);
    ck_assert_ptr_nonnull(libsystemd());
    libsystemd()->journal_sendv = send_to_fixture;
    log_configure(LEVEL_INFO, FORMAT_AUTO);
    json_t *fields = json_pack("{ss si sn s[i]}", "name", "a\nb", "step", 7, "dtype", "shape", 2);
    log_with_fields(LEVEL_ERROR, "failed\n  here", "failure", fields);
    json_decref(fields);
    if (_i)
        assert_contains(fixture_log(), "Z error: failed\n  here\n");
    else
        ck_assert_str_eq(fixture_log(),
                         "[MESSAGE=failed\n  here][PRIORITY=3][SYSLOG_IDENTIFIER=tensord]"
                         "[TENSORD_NAME=a\\nb][TENSORD_STEP=7][TENSORD_SHAPE=[2]]");
}
END_TEST

START_TEST(a_full_pipe_blocks_nobody_and_every_loss_is_counted)
{
    const unsigned long total = 2 * LOG_QUEUE_BYTES / 4000;
    int ends[2];
    ck_assert_int_eq(pipe2(ends, _i ? O_NONBLOCK : 0), 0);
    dup2(ends[1], STDERR_FILENO);
    for (unsigned long i = 0; i < total; i++)
        log_info("%4000s", "entry");
    log_queue_drain(MILLISECOND);

    fcntl(ends[0], F_SETFL, 0);
    FILE *reader = fdopen(ends[0], "r");
    char line[4200];
    unsigned long written = 0;
    while (fgets(line, sizeof(line), reader) && strstr(line, " entry\n"))
        written++;
    assert_contains(line, "log entries were dropped");
    ck_assert_uint_eq(written + strtoul(strstr(line, ": ") + 2, NULL, 10), total);
    fclose(reader);
}
END_TEST

START_TEST(a_closed_pipe_ends_nothing)
{
    int ends[2];
    ck_assert_int_eq(pipe(ends), 0);
    close(ends[0]);
    dup2(ends[1], STDERR_FILENO);
    log_info("lost");
    fixture_log();
    dup2(fixture.log_fd, STDERR_FILENO);
    log_info("found");
    assert_contains(fixture_log(), "info: found");
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, report_fixture_open, report_fixture_close);
    tcase_add_test(tests, lower_levels_are_left_out);
    tcase_add_loop_test(tests, the_journal_gets_fields_only_if_it_is_our_stderr, 0, 2);
    tcase_add_loop_test(tests, a_full_pipe_blocks_nobody_and_every_loss_is_counted, 0, 2);
    tcase_add_test(tests, a_closed_pipe_ends_nothing);
}
