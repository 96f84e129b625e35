/* tensorctl doctor PEER --full: runs of bench on every rail, at every size and in both directions,
 * and one file with the results. docs/hardware-report.md has its format. */
#pragma once

#include "client/cli/bench/bench.h"

#include <limits.h>
#include <stdio.h>

#define TRIAL_SIZES_MAX 16

extern const struct flag full_flag, report_flag, trial_sizes_flag;

/* Start from zeros. */
struct hardware_report {
    struct session *session;
    struct bench_plan plan; /* what all runs share */
    uint64_t sizes[TRIAL_SIZES_MAX];
    size_t size_count;
    char path[PATH_MAX];
    FILE *file;
};

/* Checks the flags. With --full it opens the file, so that a bad path costs no minutes. */
bool hardware_report_prepare(struct hardware_report *report, struct session *session,
                             struct error *error);

/* Adds members to doctor's answer. Whatever goes wrong becomes one of its checks. */
void hardware_report_fill(struct hardware_report *report, json_t *answer);

/* Prints the tables, and writes and closes the file. */
bool hardware_report_finish(struct hardware_report *report, json_t *answer, struct error *error);

/* trials.c: appends to the answer's "runs" and "checks". It needs its "here" and "there". */
void trials_run(const struct hardware_report *report, json_t *answer);
