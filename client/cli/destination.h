/* Where get writes: its -o and --format. */
#pragma once

#include "client/cli/command.h"
#include "client/files/tensord_files.h"

#include <signal.h>

extern const struct flag output_flag, format_flag;

struct destination {
    struct tensord_file_options options;
    tensord_output *output;
    volatile sig_atomic_t defers_signals;
};

bool destination_parse(struct destination *destination, const struct invocation *call,
                       struct error *error);

/* From here on a closed pipe is an error instead of a signal, and a signal that ends the program
 * first removes what is unfinished. One destination can be open at a time. */
bool destination_open(struct destination *destination, struct error *error);

void destination_close(struct destination *destination);

/* With `defers_signals`, the first signal only stops the call, so that the producer learns that
 * this reader has left. Once the connection is closed, this ends the program by that signal. */
void destination_raise_deferred_signal(void);
