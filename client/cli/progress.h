/* A progress bar on stderr. It shows only on a terminal, and only for work that takes a while. */
#pragma once

#include "common/util.h"

/* Begins a stage. A `total` of 0 is unknown. `label` must last until the next call. */
void progress_start(const char *label, uint64_t total);

/* Counts bytes, and redraws now and then. 0 just redraws. */
void progress_advance(uint64_t bytes);

/* An on_progress for libtensord-files, whose context is the label. */
void progress_of_file(void *label, uint64_t done, uint64_t total);

/* An on_warning for libtensord-files, which takes the bar's line. */
void progress_warn(void *label, const char *text);

/* Shows a line in its place, for work that must not be disturbed by redrawing. */
void progress_note(const char *text);

/* Ends the stage and wipes the line. */
void progress_end(void);
